// Elementary functions on vectors.
#pragma once

#include "cpu/simd/vector.h"

namespace ascend_ops::ASCEND_OPS_ISA {

// Adding this to a float below 2^22 rounds it to an integer, left in the low bits.
constexpr float kRounder = 0x1.8p23f;

// The coefficients run from the constant upwards.
template <class... Rest>
ASCEND_OPS_INLINE Floats Polynomial(Floats x, float constant, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return Splat(constant);
  } else {
    return MulAdd(Polynomial(x, rest...), x, Splat(constant));
  }
}

// e^x for x <= 0 or NaN, to about 2 ulp. Subnormal results are kept, and e^0 is exactly 1.
ASCEND_OPS_INLINE Floats ExpNonPositive(Floats x) {
  constexpr float kUnderflow = -104.0f;  // Below this the result rounds to 0.
#ifdef ASCEND_OPS_AVX512
  constexpr float kBias = 0, kUnit = 1;
#else
  // 2^n may be subnormal. We build 2^(n + 64) from its bits, and scale the polynomial by 2^-64.
  constexpr float kBias = 127 + 64, kUnit = 0x1p-64f;
  // Masked scores are common, and some processors take a slow path for each result that underflows.
  const Ints vanishes = x < kUnderflow;
  x = (Floats)((Ints)x & ~vanishes);
#endif
  // x = n ln 2 + r with |r| <= ln 2 / 2. The first part of ln 2 is short, so its product is exact.
  const Floats rounded = MulAdd(x, Splat(1.44269504f), Splat(kRounder + kBias));
  const Floats n = rounded - (kRounder + kBias);
  const Floats r = MulAdd(n, Splat(-1.42860682e-6f), MulAdd(n, Splat(-0x1.62e4p-1f), x));
  // The minimax polynomial, with a relative error of 9.2e-8.
  const Floats p = Polynomial(r, kUnit, 0.999999702f * kUnit, 0.499991477f * kUnit,
                              0.166676372f * kUnit, 0.0418981127f * kUnit, 0.0082902899f * kUnit);
#ifdef ASCEND_OPS_AVX512
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, Splat(kUnderflow), _CMP_NLT_UQ), p, n);
#else
  return (Floats)((Ints)(p * (Floats)((Uints)rounded << 23)) & ~vanishes);
#endif
}

struct Logarithm {
  Floats whole;
  Floats fraction;  // From -1/2 to 1/2, good to 1e-7.
};

// log2 x for finite x > 0, in two parts because one float would lose 7 bits of the fraction.
ASCEND_OPS_INLINE Logarithm Log2(Floats x) {
  constexpr uint32_t kRootOfHalf = 0x3f3504f3;
  const Ints subnormal = x < 0x1p-126f;
  const Uints bits = (Uints)(subnormal ? x * 0x1p23f : x) - kRootOfHalf;
  const Floats whole = (Floats)(((Ints)bits >> 23) + (Ints)Splat(kRounder)) -
                       (subnormal ? Splat(kRounder + 23) : Splat(kRounder));
  const Floats r = (Floats)((bits & 0x7fffff) + kRootOfHalf) - 1;
  // The minimax polynomial for log2(1 + r), with an error of 1.8e-8.
  return {whole,
          r * Polynomial(r, 1.4426949f, -0.721347153f, 0.48092252f, -0.360721201f, 0.287656635f,
                         -0.238519296f, 0.217379689f, -0.210304454f, 0.125413001f)};
}

// 2^(whole + fraction) for an integer `whole` and |fraction| <= 1/2, to about 2 ulp.
ASCEND_OPS_INLINE Floats Exp2(Floats whole, Floats fraction) {
  const Floats p = Polynomial(fraction, 1.0f, 0.693147004f, 0.240222394f, 0.0555073619f,
                              0.00967172906f, 0.00132644642f);
#ifdef ASCEND_OPS_AVX512
  return _mm512_scalef_ps(p, whole);
#else
  // In two steps, each a normal number, so that only the last can overflow or round.
  const Floats limited = QuickMax(QuickMin(whole, Splat(252.0f)), Splat(-252.0f));
  const Uints biased = (Uints)(limited + (kRounder + 2 * 127)) & 0x1ff;
  return p * (Floats)(biased >> 1 << 23) * (Floats)((biased + 1) >> 1 << 23);
#endif
}

}  // namespace ascend_ops::ASCEND_OPS_ISA
