// Elementary functions on vectors.
#pragma once

#include "cpu/simd/vector.h"

namespace ascend_ops::ASCEND_OPS_ISA {

// Adding this to a float below 2^22 rounds it to an integer, left in the low bits.
constexpr float kRounder = 0x1.8p23f;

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
  Floats p = MulAdd(r, Splat(0.0082902899f * kUnit), Splat(0.0418981127f * kUnit));
  p = MulAdd(p, r, Splat(0.166676372f * kUnit));
  p = MulAdd(p, r, Splat(0.499991477f * kUnit));
  p = MulAdd(p, r, Splat(0.999999702f * kUnit));
  p = MulAdd(p, r, Splat(kUnit));
#ifdef ASCEND_OPS_AVX512
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, Splat(kUnderflow), _CMP_NLT_UQ), p, n);
#else
  return (Floats)((Ints)(p * (Floats)((Uints)rounded << 23)) & ~vanishes);
#endif
}

}  // namespace ascend_ops::ASCEND_OPS_ISA
