// The vector calls with exactly the vendor's parameters, for kernels that take their addresses.
//
// A direct call never picks these, so it keeps its wide counts and its site: `Exact` is a reference
// only when it is deduced from the type of a pointer to a function.
#pragma once

#include "model/rearrange.h"
#include "model/vector.h"

#define ASCEND_SIM_EXACT typename Exact, std::enable_if_t<std::is_reference_v<Exact>, bool> = true
#define ASCEND_SIM_LIST(...) __VA_ARGS__

#define ASCEND_SIM_FORMS(Name, parameters, arguments)                                           \
  template <typename T, bool kSetMask = true, ASCEND_SIM_EXACT>                                 \
  void Name(const LocalTensor<T>& dst, ASCEND_SIM_LIST parameters, Exact count) {               \
    static_assert(kSetMask, "the model has no address for this form");                          \
    Name(dst, ASCEND_SIM_LIST arguments, count);                                                \
  }                                                                                             \
  template <typename T, bool kSetMask = true, typename Lanes, ASCEND_SIM_EXACT>                 \
  void Name(const LocalTensor<T>& dst, ASCEND_SIM_LIST parameters, Lanes mask, uint8_t repeats, \
            Exact params) {                                                                     \
    Name<T, kSetMask>(dst, ASCEND_SIM_LIST arguments, mask, repeats, params);                   \
  }
#define ASCEND_SIM_UNARY(Name) ASCEND_SIM_FORMS(Name, (const LocalTensor<T>& a), (a))
#define ASCEND_SIM_BINARY(Name) \
  ASCEND_SIM_FORMS(Name, (const LocalTensor<T>& a, const LocalTensor<T>& b), (a, b))
#define ASCEND_SIM_WITH_SCALAR(Name) \
  ASCEND_SIM_FORMS(Name, (const LocalTensor<T>& a, const T& b), (a, b))

namespace AscendC {

ASCEND_SIM_BINARY(Add)
ASCEND_SIM_BINARY(Sub)
ASCEND_SIM_BINARY(Mul)
ASCEND_SIM_BINARY(Div)
ASCEND_SIM_BINARY(Max)
ASCEND_SIM_BINARY(Min)
ASCEND_SIM_BINARY(And)
ASCEND_SIM_BINARY(Or)
ASCEND_SIM_WITH_SCALAR(Adds)
ASCEND_SIM_WITH_SCALAR(Muls)
ASCEND_SIM_WITH_SCALAR(Maxs)
ASCEND_SIM_WITH_SCALAR(Mins)
ASCEND_SIM_WITH_SCALAR(ShiftLeft)
ASCEND_SIM_WITH_SCALAR(ShiftRight)
ASCEND_SIM_WITH_SCALAR(LeakyRelu)
ASCEND_SIM_UNARY(Exp)
ASCEND_SIM_UNARY(Ln)
ASCEND_SIM_UNARY(Sqrt)
ASCEND_SIM_UNARY(Rsqrt)
ASCEND_SIM_UNARY(Reciprocal)
ASCEND_SIM_UNARY(Abs)
ASCEND_SIM_UNARY(Not)
ASCEND_SIM_UNARY(Relu)

template <typename T, typename U, ASCEND_SIM_EXACT>
void Cast(const LocalTensor<T>& dst, const LocalTensor<U>& src, Exact mode, uint32_t count) {
  Cast(dst, src, mode, count);
}

template <typename T, ASCEND_SIM_EXACT>
void Duplicate(const LocalTensor<T>& dst, const T& value, Exact count) {
  Duplicate(dst, value, count);
}

}  // namespace AscendC

#undef ASCEND_SIM_EXACT
#undef ASCEND_SIM_LIST
#undef ASCEND_SIM_FORMS
#undef ASCEND_SIM_UNARY
#undef ASCEND_SIM_BINARY
#undef ASCEND_SIM_WITH_SCALAR
