// What bisheng knows without a header. A user's file gets it before its first line.
#pragma once

#include "model/launch.h"
#include "model/pipe.h"

#define __host__
#define __aicore__
#define __host_aicore__
#define __forceinline__ inline
#define __gm__
#define __cbuf__
#define __ca__
#define __cb__
#define __cc__
#define __fbuf__
#define __schedmode__(mode)
#define __sync_alias__
#define __check_sync_alias__
#define __inout_pipe__(...)
#define __in_pipe__(...)
#define __out_pipe__(...)
#define GM_ADDR __gm__ uint8_t*

#ifndef ASCEND_SIM_TRANSLATED
#define __ubuf__
#else
#define __BLOCK_LOCAL__ __attribute__((section("ascend_sim_locals")))
#define __WORKGROUP_LOCAL__ __BLOCK_LOCAL__
#define __bf16 bfloat16_t
#define __disable_kernel_type_autoinfer__

using float16_t = half;
using float32_t = float;

namespace ascend_ops::sim {

// Where the running core's UB has that offset. A pointer's value stays as it is.
void* PointerIntoUb(uint64_t address);

// The translation sends each cast to a __ubuf__ pointer through this.
struct UbAddress {
  template <typename T>
  UbAddress(T address) : pointer(PointerIntoUb((uint64_t)address)) {}
  template <typename T>
  UbAddress(T* address) : pointer((void*)address) {}
  UbAddress(std::nullptr_t) : pointer(nullptr) {}
  template <typename T>
  operator T*() const {
    return static_cast<T*>(pointer);
  }

  void* pointer;
};

template <typename Pointer>
Pointer UbCast(UbAddress address) {
  return address;
}

// A core does not trap on a remainder by zero, and a - a / 0 * 0 is a whatever the quotient. So the
// translation turns a % b into a % Modulo() % b, and a %= b into a %= Modulo() %= b.
struct Modulo {};
template <typename T>
struct Dividend {
  T value;
};
template <typename T>
struct Divisor {
  T value;
};

template <typename A>
constexpr Dividend<A> operator%(A a, Modulo) {
  return {a};
}
template <typename A, typename B>
constexpr auto operator%(Dividend<A> a, B b) -> decltype(a.value % b) {
  if constexpr (std::is_integral_v<decltype(a.value % b)> && std::is_convertible_v<B, uint64_t>) {
    if (static_cast<uint64_t>(b) == 0) return a.value;
  }
  return a.value % b;
}
template <typename B>
constexpr Divisor<B> operator%=(Modulo, B b) {
  return {b};
}
template <typename A, typename B>
constexpr A& operator%=(A& a, Divisor<B> b) {
  if constexpr (std::is_integral_v<B>) {
    if (b.value == 0) return a;
  }
  return a %= b.value;
}

}  // namespace ascend_ops::sim

#endif
