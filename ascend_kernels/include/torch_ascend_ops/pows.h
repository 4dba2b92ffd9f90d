// Every element of a float32 tile in UB to one power, for use inside fused kernels:
//
//   pipe.InitBuffer(scratch, PowsScratchFloats(count) * sizeof(float));
//   Pows(y, x, 1.7f, scratch.Get<float>(), count);
#pragma once

#include "torch_ascend_ops/detail/columns.h"

namespace ascend_ops {

// A tile's worth, and a bit per element.
__host_aicore__ inline constexpr uint32_t PowsScratchFloats(uint32_t count) {
  return RoundUp(count, kRepeatFloats) + RoundUp(DivideUp(count, 32), kBlockFloats);
}

namespace detail {

// The Reciprocal and Rsqrt instructions are good to three digits only.
__aicore__ inline void Invert(const LocalTensor<float>& y, const LocalTensor<float>& x,
                              const LocalTensor<float>& scratch, uint32_t count) {
  AscendC::Duplicate(scratch, 1.0f, count);
  VectorBarrier();
  AscendC::Div(y, scratch, x, count);
}

// y = replacement, wherever x compares with the scalar as `mode` says.
__aicore__ inline void ReplaceWhere(const LocalTensor<float>& y,
                                    const LocalTensor<float>& replacement,
                                    const LocalTensor<float>& x, AscendC::CMPMODE mode,
                                    float scalar, const LocalTensor<float>& scratch,
                                    uint32_t count) {
  const uint32_t whole = RoundUp(count, kRepeatFloats);
  const LocalTensor<uint8_t> mask = scratch[whole].ReinterpretCast<uint8_t>();
  AscendC::CompareScalar(mask, x, scalar, mode, whole);
  VectorBarrier();
  AscendC::Select(y, mask, replacement, y, AscendC::SELMODE::VSEL_TENSOR_TENSOR_MODE, count);
  VectorBarrier();
}

// y gets the sign bit of x.
__aicore__ inline void CopySign(const LocalTensor<float>& y, const LocalTensor<float>& x,
                                const LocalTensor<float>& scratch, uint32_t count) {
  const LocalTensor<uint32_t> sign = scratch.ReinterpretCast<uint32_t>();
  AscendC::ShiftRight(sign, x.ReinterpretCast<uint32_t>(), 31u, count);
  VectorBarrier();
  AscendC::ShiftLeft(sign, sign, 31u, count);
  VectorBarrier();
  const LocalTensor<uint16_t> words = y.ReinterpretCast<uint16_t>();
  AscendC::Or(words, words, sign.ReinterpretCast<uint16_t>(), 2 * count);
}

// exp(exponent * ln|x|), with the special cases of C's powf. The product is below 89 wherever the
// result is normal, so with Ln and Exp good to 1 ulp the relative error is below 1.5e-5.
__aicore__ inline void GeneralPower(const LocalTensor<float>& y, const LocalTensor<float>& x,
                                    float exponent, const LocalTensor<float>& scratch,
                                    uint32_t count) {
  constexpr float kAllEven = 1 << 24;  // Every float from here on is an even integer.
  const bool small = exponent > -kAllEven && exponent < kAllEven;
  const bool finite = exponent > -kInfinity && exponent < kInfinity;
  const bool infinite = exponent < kLowestFloat || exponent > -kLowestFloat;
  const int32_t truncated = small ? static_cast<int32_t>(exponent) : 0;
  const bool integer = small ? static_cast<float>(truncated) == exponent : finite;

  AscendC::Abs(y, x, count);
  VectorBarrier();
  // Ln turns a negative base into the NaN that a fraction calls for, but -inf counts as +inf.
  if (finite && !integer) ReplaceWhere(y, x, x, AscendC::CMPMODE::GT, -kInfinity, scratch, count);
  AscendC::Ln(y, y, count);
  VectorBarrier();
  AscendC::Muls(y, y, exponent, count);
  VectorBarrier();
  AscendC::Exp(y, y, count);
  VectorBarrier();

  if (truncated % 2 != 0 && integer) CopySign(y, x, scratch, count);
  if (!finite) {  // 1 to any power is 1, and so is -1 to an infinite one.
    AscendC::Duplicate(scratch, 1.0f, count);
    ReplaceWhere(y, scratch, x, AscendC::CMPMODE::EQ, 1.0f, scratch, count);
    if (infinite) ReplaceWhere(y, scratch, x, AscendC::CMPMODE::EQ, -1.0f, scratch, count);
  }
}

}  // namespace detail

// y = x^exponent, with the signs, zeros and infinities of torch.pow. y and x do not overlap, and x
// has room for a multiple of 64 elements. Select is used, so the top 8 KiB of UB must be free.
__aicore__ inline void Pows(const LocalTensor<float>& y, const LocalTensor<float>& x,
                            float exponent, const LocalTensor<float>& scratch, uint32_t count) {
  if (exponent == 0.0f) {
    AscendC::Duplicate(y, 1.0f, count);
  } else if (exponent == 1.0f) {
    CopyElements(y, x, count);
  } else if (exponent == -1.0f) {
    detail::Invert(y, x, scratch, count);
  } else if (exponent == 0.5f || exponent == -0.5f) {
    AscendC::Sqrt(y, x, count);
    if (exponent < 0.0f) detail::Invert(y, y, scratch, count);
  } else if (exponent == 2.0f || exponent == -2.0f || exponent == 3.0f) {
    AscendC::Mul(y, x, x, count);
    VectorBarrier();
    if (exponent == 3.0f) AscendC::Mul(y, y, x, count);
    if (exponent == -2.0f) detail::Invert(y, y, scratch, count);
  } else {
    detail::GeneralPower(y, x, exponent, scratch, count);
  }
  VectorBarrier();
}

}  // namespace ascend_ops
