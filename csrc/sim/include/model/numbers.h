// The element types. Conversions to 16 bits round to nearest, ties to even.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <type_traits>

namespace ascend_ops::sim {

// So that a half can be a constant, where the compiler allows.
#if defined(__clang__) || __GNUC__ >= 11
#define ASCEND_SIM_CONSTEXPR constexpr
template <typename To, typename From>
constexpr To BitCast(const From& from) {
  return __builtin_bit_cast(To, from);
}
#else
#define ASCEND_SIM_CONSTEXPR inline
template <typename To, typename From>
To BitCast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}
#endif

ASCEND_SIM_CONSTEXPR float HalfToFloat(uint16_t bits) {
  const uint32_t sign = (bits & 0x8000u) << 16;
  const uint32_t magnitude = (bits & 0x7fffu) << 13;
  if (magnitude >= 0x0f800000u) return BitCast<float>(sign | magnitude | 0x7f800000u);
  if (magnitude >= 0x00800000u) return BitCast<float>(sign | (magnitude + 0x38000000u));
  return BitCast<float>(sign | BitCast<uint32_t>((bits & 0x3ff) * 0x1p-24f));
}

ASCEND_SIM_CONSTEXPR uint16_t FloatToHalf(float value) {
  const uint32_t sign = BitCast<uint32_t>(value) >> 16 & 0x8000u;
  const uint32_t magnitude = BitCast<uint32_t>(value) & 0x7fffffffu;
  if (magnitude > 0x7f800000u) return sign | 0x7e00u;
  if (magnitude >= 0x47800000u) return sign | 0x7c00u;
  // Adding 0.5 rounds a subnormal to a multiple of 2^-24.
  if (magnitude < 0x38800000u) return sign | BitCast<uint32_t>(BitCast<float>(magnitude) + 0.5f);
  return sign | (magnitude - 0x38000000u + 0xfffu + (magnitude >> 13 & 1)) >> 13;
}

ASCEND_SIM_CONSTEXPR float BfloatToFloat(uint16_t bits) {
  return BitCast<float>(uint32_t{bits} << 16);
}

ASCEND_SIM_CONSTEXPR uint16_t FloatToBfloat(float value) {
  const uint32_t bits = BitCast<uint32_t>(value);
  if (value != value) return bits >> 16 | 0x40u;
  return (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
}

template <float (*Widen)(uint16_t), uint16_t (*Narrow)(float)>
struct Float16 {
  Float16() = default;
  template <typename T, typename = std::enable_if_t<std::is_arithmetic_v<T> || std::is_enum_v<T>>>
  constexpr Float16(T value) : bits(Narrow(static_cast<float>(value))) {}
  constexpr operator float() const { return Widen(bits); }
  Float16& operator+=(float other) { return *this = *this + other; }
  Float16& operator-=(float other) { return *this = *this - other; }
  Float16& operator*=(float other) { return *this = *this * other; }
  Float16& operator/=(float other) { return *this = *this / other; }

  uint16_t bits;
};

using Half = Float16<HalfToFloat, FloatToHalf>;
using Bfloat = Float16<BfloatToFloat, FloatToBfloat>;

// Two to a byte, the first in the low bits. As in CANN, its sizeof is 1.
struct Int4 {
  Int4() = default;
  Int4(int value) : bits(value & 15) {}
  operator int() const { return (bits ^ 8) - 8; }

  uint8_t bits;
};

enum class Type : uint8_t {
  kInt8,
  kUint8,
  kInt16,
  kUint16,
  kInt32,
  kUint32,
  kInt64,
  kUint64,
  kHalf,
  kBfloat,
  kFloat,
  kDouble,
  kInt4,
};

constexpr int SizeOf(Type type) {
  constexpr int kSizes[] = {1, 1, 2, 2, 4, 4, 8, 8, 2, 2, 4, 8, 1};
  return kSizes[static_cast<int>(type)];
}

constexpr int BitsIn(Type type) { return type == Type::kInt4 ? 4 : 8 * SizeOf(type); }

template <typename T>
constexpr Type TypeOf() {
  if constexpr (std::is_const_v<T>) {
    return TypeOf<std::remove_const_t<T>>();
  } else if constexpr (std::is_integral_v<T>) {
    return static_cast<Type>(2 * __builtin_ctz(sizeof(T)) + std::is_unsigned_v<T>);
  } else if constexpr (std::is_floating_point_v<T>) {
    return sizeof(T) == 4 ? Type::kFloat : Type::kDouble;
  } else if constexpr (std::is_same_v<T, Int4>) {
    return Type::kInt4;
  } else {
    static_assert(std::is_same_v<T, Half> || std::is_same_v<T, Bfloat>, "not an element type");
    return std::is_same_v<T, Half> ? Type::kHalf : Type::kBfloat;
  }
}

template <typename T>
constexpr int64_t BytesOf(int64_t count) {
  return std::is_same_v<T, Int4> ? count / 2 : count * int64_t{sizeof(T)};
}

// A scalar operand of any element type, in the low bytes.
template <typename T>
uint64_t BitsOf(const T& value) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  return bits;
}

template <typename T>
T FromBits(uint64_t bits) {
  T value;
  std::memcpy(static_cast<void*>(&value), &bits, sizeof(T));
  return value;
}

// Takes any integer inside braces, where a conversion to int64_t could be narrowing.
struct Integer {
  template <typename T>
  constexpr Integer(T integer) : value(static_cast<int64_t>(integer)) {}
  constexpr operator int64_t() const { return value; }

  int64_t value;
};

}  // namespace ascend_ops::sim

using half = ascend_ops::sim::Half;
using bfloat16_t = ascend_ops::sim::Bfloat;
using int4b_t = ascend_ops::sim::Int4;

namespace AscendC {

using ::int4b_t;

inline float ToFloat(const bfloat16_t& value) { return value; }
inline bfloat16_t ToBfloat16(const float& value) { return value; }

}  // namespace AscendC
