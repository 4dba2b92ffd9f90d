// Arithmetic on single elements, and on their poison.
#pragma once

#include <cmath>

#include "sim/local_memory.h"
#include "sim/violation.h"

namespace ascend_ops::sim {

template <typename T>
T Element(const uint8_t* bytes, int64_t index) {
  T value;
  std::memcpy(static_cast<void*>(&value), bytes + index * sizeof(T), sizeof(T));
  return value;
}

template <typename T>
void SetElement(uint8_t* bytes, int64_t index, T value) {
  std::memcpy(bytes + index * sizeof(T), &value, sizeof(T));
}

// Calls `function` with a zero of the one among Types that `type` names, or refuses the type.
template <typename... Types, typename Function>
void Dispatch(Type type, const Function& function) {
  if (!((TypeOf<Types>() == type && (function(Types{}), true)) || ...)) CheckType(type, {});
}

// Integers wrap.
template <typename T>
T Sum(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    return static_cast<uint32_t>(a) + static_cast<uint32_t>(b);
  } else {
    return a + b;
  }
}

// NaN wins both, and +0 is above -0.
template <typename T>
T Larger(T a, T b) {
  return a != a || a > b || (a == b && !std::signbit(static_cast<float>(a))) ? a : b;
}

template <typename T>
T Smaller(T a, T b) {
  return a != a || a < b || (a == b && std::signbit(static_cast<float>(a))) ? a : b;
}

// Poisons the whole of each `size`-byte element of `out` that has any poison in `a` or `b`.
inline void SpreadPoison(uint8_t* out, const uint8_t* a, const uint8_t* b, int64_t bytes,
                         int size) {
  if (!AnySet(a, bytes) && !AnySet(b, bytes)) {
    std::memset(out, 0, bytes);
    return;
  }
  for (int64_t at = 0; at < bytes; at += size) {
    std::memset(out + at, AnySet(a + at, size) || AnySet(b + at, size) ? 0xff : 0, size);
  }
}

inline int NibbleAt(const uint8_t* bytes, int64_t index) {
  return bytes[index / 2] >> index % 2 * 4 & 15;
}

inline bool BitAt(const uint8_t* bytes, int64_t index) { return bytes[index / 8] >> index % 8 & 1; }

}  // namespace ascend_ops::sim
