// The vendor's helpers for types.
#pragma once

#include "model/numbers.h"

namespace AscendC {

template <typename T>
using PrimT = T;
template <typename T, typename U>
using IsSameType = std::is_same<T, U>;
template <bool kFirst, typename T, typename U>
using Conditional = std::conditional<kFirst, T, U>;

template <typename T, typename... Choices>
constexpr bool SupportType() {
  return (std::is_same_v<T, Choices> || ...);
}

template <auto kValue, auto... kChoices>
constexpr bool SupportEnum() {
  return ((kValue == kChoices) || ...);
}

template <typename T, int... kChoices>
constexpr bool SupportBytes() {
  return ((sizeof(T) == kChoices) || ...);
}

template <typename T>
struct SizeOfBits {
  static constexpr uint32_t value = std::is_same_v<T, int4b_t> ? 4 : 8 * sizeof(T);
};

#ifndef ASCEND_SIM_LIBRARY  // Which has its own.
namespace Std {
using std::bool_constant, std::conditional, std::conditional_t, std::enable_if, std::enable_if_t,
    std::false_type, std::integral_constant, std::is_same, std::is_same_v, std::true_type;
}
#endif

}  // namespace AscendC
