// The compiler's built-in functions that kernels call directly. Each is one of the API's calls.
#pragma once

#include "model/compiler.h"
#include "model/copy.h"
#include "model/load.h"
#include "model/scalar.h"
#include "model/vector.h"
#include "model/vector_intrinsics.h"

#define ASCEND_SIM_HERE ascend_ops::sim::Site site = ascend_ops::sim::Here()

inline void set_flag(pipe_t from, pipe_t to, int id, ASCEND_SIM_HERE) {
  ascend_ops::sim::RaiseFlag({"set_flag", site}, AscendC::HardEvent(from * 8 + to), id);
}
inline void wait_flag(pipe_t from, pipe_t to, int id, ASCEND_SIM_HERE) {
  ascend_ops::sim::AwaitFlag({"wait_flag", site}, AscendC::HardEvent(from * 8 + to), id);
}
inline void pipe_barrier(pipe_t pipe, ASCEND_SIM_HERE) {
  ascend_ops::sim::Barrier({"pipe_barrier", site}, pipe);
}

// Bits 4 and 5 of `message` are the mode, and bits 8 to 11 the flag.
inline void ffts_cross_core_sync(pipe_t pipe, uint64_t message, ASCEND_SIM_HERE) {
  ascend_ops::sim::RaiseCrossCoreFlag({"ffts_cross_core_sync", site}, message >> 4 & 3, pipe,
                                      message >> 8 & 15);
}
inline void wait_flag_dev(int64_t id, ASCEND_SIM_HERE) {
  ascend_ops::sim::AwaitCrossCoreFlag({"wait_flag_dev", site}, id);
}
inline void set_ffts_base_addr(uint64_t) {}

inline void set_mask_norm(ASCEND_SIM_HERE) { AscendC::SetMaskNorm(site); }
inline void set_mask_count(ASCEND_SIM_HERE) { AscendC::SetMaskCount(site); }
inline void set_vector_mask(uint64_t high, uint64_t low, ASCEND_SIM_HERE) {
  AscendC::SetVectorMask<half>(high, low, site);
}
inline void set_atomic_none(ASCEND_SIM_HERE) { AscendC::SetAtomicNone(site); }

enum cache_line_t { SINGLE_CACHE_LINE, ENTIRE_DATA_CACHE };
enum dcci_dst_t { CACHELINE_ALL, CACHELINE_UB, CACHELINE_OUT, CACHELINE_ATOMIC };
inline void dcci(const volatile void* address, uint64_t lines, uint64_t = CACHELINE_OUT,
                 ASCEND_SIM_HERE) {
  namespace sim = ascend_ops::sim;
  sim::FlushDataCache({"dcci", site}, sim::GlobalAt(const_cast<void*>(address)),
                      AscendC::CacheLine(lines));
}
// Hints, which change no result.
inline void dc_preload(const void*, int64_t) {}
inline void icache_preload(int64_t) {}

// The empty pack lets a kernel's own min and max, and std's, come first.
template <typename T, typename U, typename... None,
          typename = std::enable_if_t<std::is_arithmetic_v<T> && std::is_arithmetic_v<U> &&
                                      !sizeof...(None)>>
constexpr std::common_type_t<T, U> min(T a, U b, None...) {
  using Common = std::common_type_t<T, U>;
  return Common(b) < Common(a) ? b : a;
}
template <typename T, typename U, typename... None,
          typename = std::enable_if_t<std::is_arithmetic_v<T> && std::is_arithmetic_v<U> &&
                                      !sizeof...(None)>>
constexpr std::common_type_t<T, U> max(T a, U b, None...) {
  using Common = std::common_type_t<T, U>;
  return Common(a) < Common(b) ? b : a;
}

inline int64_t clz(uint64_t value) { return AscendC::CountLeadingZero(value); }
inline int64_t sff0(uint64_t value) { return AscendC::GetSFFValue<0>(value); }
inline int64_t sff1(uint64_t value) { return AscendC::GetSFFValue<1>(value); }
inline int64_t bcnt0(uint64_t value) { return AscendC::GetBitCount<0>(value); }
inline int64_t bcnt1(uint64_t value) { return AscendC::GetBitCount<1>(value); }
inline uint64_t get_imm(uint64_t value) { return value; }

inline int64_t get_block_idx() { return block_idx; }
inline int64_t get_block_num() { return block_num; }
inline int64_t get_subblockid() { return AscendC::GetSubBlockIdx(); }
inline int64_t get_subblockdim() { return AscendC::GetSubBlockNum(); }

#undef ASCEND_SIM_HERE

namespace AscendC {

inline void PrintTimeStamp(uint32_t) {}    // A mark for the profiler.
inline void SetMMLayoutTransform(bool) {}  // The order in which fractals are made.
inline void SetHF32TransMode(bool) {}
inline void SetHF32Mode(bool on, sim::Site site = sim::Here()) {
  if (on) sim::Lacks({"SetHF32Mode", site}, "HF32");
}

// Inner calls of the vendor's, which CATLASS and its own kernels use.
inline void Load3DSetFMatrixCal(int64_t height, int64_t width, const uint8_t* pads,
                                sim::Site site = sim::Here()) {
  SetFmatrix(height, width, pads, FmatrixMode::FMATRIX_LEFT, site);
}
template <pipe_t kPipe>
void NotifyEvent(uint16_t id, sim::Site site = sim::Here()) {
  CrossCoreSetFlag<2, kPipe>(id, site);
}
inline void WaitEvent(uint16_t id, sim::Site site = sim::Here()) { CrossCoreWaitFlag(id, site); }

struct AscendCUtils {
  static int32_t GetBitSize(int32_t bytes) { return 8 * bytes; }
  static int32_t GetC0Size() { return ONE_BLK_SIZE; }
  static int32_t GetC0Count(int32_t element_bytes) { return ONE_BLK_SIZE / element_bytes; }

  template <typename T, bool kSetMask = true>
  static void SetMask(const uint64_t& high, const uint64_t& low, sim::Site site = sim::Here()) {
    if (kSetMask && !ASCEND_IS_AIC) SetVectorMask<half>(high, low, site);
  }
  template <typename T, bool kSetMask = true>
  static void SetMask(int32_t length, sim::Site site = sim::Here()) {
    if (kSetMask && !ASCEND_IS_AIC) SetVectorMask<T>(length, site);
  }
  static void ResetMask(sim::Site site = sim::Here()) { AscendC::ResetMask(site); }
  // The vendor's own check for overflows, which changes no result.
  static void SetOverflow(uint64_t) {}
};

}  // namespace AscendC
