// The scalar unit's calls, and the vendor's small helpers for types and sizes.
#pragma once

#include "model/vector_operands.h"

namespace ascend_ops::sim {

uint64_t ReadUncached(const Call&, const Global& element);
void WriteUncached(const Call&, const Global& element, uint64_t bits);
uint64_t ConvertScalar(const Call&, float value, Type to, AscendC::RoundMode);
int64_t SystemTicks(const Call&);

}  // namespace ascend_ops::sim

namespace AscendC {

template <typename T>
T ReadGmByPassDCache(T* address, sim::Site site = sim::Here()) {
  return sim::FromBits<T>(
      sim::ReadUncached({"ReadGmByPassDCache", site},
                        {sim::TypeOf<T>(), false, reinterpret_cast<uintptr_t>(address)}));
}

template <typename T>
void WriteGmByPassDCache(T* address, T value, sim::Site site = sim::Here()) {
  sim::WriteUncached({"WriteGmByPassDCache", site},
                     {sim::TypeOf<T>(), false, reinterpret_cast<uintptr_t>(address)},
                     sim::BitsOf(value));
}

// Hints and marks for the profiler, which change no result.
template <typename T>
void DataCachePreload(const GlobalTensor<uint64_t>&, T) {}
inline void ICachePreLoad(int64_t) {}
inline void MetricsProfStart() {}
inline void MetricsProfStop() {}

inline int64_t GetSystemCycle(sim::Site site = sim::Here()) {
  return sim::SystemTicks({"GetSystemCycle", site});
}

template <typename T, typename U, RoundMode kMode>
U Cast(T value, sim::Site site = sim::Here()) {
  static_assert(std::is_same_v<T, float>, "the scalar unit converts from float");
  return sim::FromBits<U>(sim::ConvertScalar({"Cast", site}, value, sim::TypeOf<U>(), kMode));
}

template <typename T, typename U, RoundMode kMode>
U ScalarCast(T value, sim::Site site = sim::Here()) {
  return Cast<T, U, kMode>(value, site);
}

inline bfloat16_t Cast(const float& value) { return value; }
inline float Cast(const bfloat16_t& value) { return value; }

template <int kBit>
int64_t GetBitCount(uint64_t value) {
  return __builtin_popcountll(kBit ? value : ~value);
}

template <int kBit>
int64_t GetSFFValue(uint64_t value) {
  return __builtin_ffsll(kBit ? value : ~value) - 1;
}

inline int64_t CountLeadingZero(uint64_t value) { return value ? __builtin_clzll(value) : 64; }

// The names that these had until CANN 8.5.
template <int kBit>
int64_t ScalarGetCountOfValue(uint64_t value) {
  return GetBitCount<kBit>(value);
}
template <int kBit>
int64_t ScalarGetSFFValue(uint64_t value) {
  return GetSFFValue<kBit>(value);
}
inline int64_t ScalarCountLeadingZero(uint64_t value) { return CountLeadingZero(value); }

inline int64_t CountBitsCntSameAsSignBit(int64_t value) {
  return value == 0 || value == -1 ? -1 : __builtin_clrsbll(value);
}

constexpr int16_t GetDataBlockSizeInBytes() { return ONE_BLK_SIZE; }
constexpr uint32_t DivCeil(uint32_t value, uint32_t unit) { return (value + unit - 1) / unit; }
constexpr uint32_t ConstCeil(uint32_t value, uint32_t unit) { return DivCeil(value, unit); }
constexpr uint32_t Ceil(uint32_t value, uint32_t unit) { return DivCeil(value, unit); }
constexpr uint32_t AlignUp(uint32_t value, uint32_t unit) { return DivCeil(value, unit) * unit; }
constexpr int32_t CeilDivision(int32_t value, int32_t unit) {
  return unit ? DivCeil(value, unit) : 0;
}

}  // namespace AscendC
