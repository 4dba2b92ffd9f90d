// Elementary functions on vectors. The polynomials are minimax fits.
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

constexpr float kLn2 = 0.693147182f;  // Within 2e-9, so one fused step can take out n ln 2.
constexpr float kLog2OfE = 1.44269504f;
constexpr float kLeastNormalLog = -86.0f;  // From here up, e^x is a normal number.
constexpr float kExpUnderflow = -104.0f;   // Below this, e^x rounds to 0.

// e^x for x <= 0 or NaN. The relative error is under 2e-7 + 3e-9 |x|, subnormal results are kept,
// and e^0 is exactly 1. Masked scores are common and some processors take a slow path for each
// result that underflows, so those lanes are left out.
#ifdef ASCEND_OPS_AVX512
ASCEND_OPS_INLINE Floats ExpNonPositive(Floats x) {
  constexpr Floats kPowers[2] = {
      {1.0f, 1.0218972f, 1.04427373f, 1.06714046f, 1.09050775f, 1.1143868f, 1.13878858f, 1.1637249f,
       1.18920708f, 1.21524739f, 1.24185777f, 1.26905096f, 1.29683959f, 1.32523668f, 1.35425556f,
       1.38390994f},
      {1.41421354f, 1.44518077f, 1.47682619f, 1.50916445f, 1.54221082f, 1.5759809f, 1.61049032f,
       1.64575553f, 1.68179286f, 1.71861935f, 1.75625217f, 1.79470909f, 1.8340081f, 1.87416768f,
       1.91520655f, 1.95714414f}};  // 2^(i/32)
  // x = n ln 2 + r, where n is a multiple of 1/32. The low bits of `rounded` index its fraction.
  const Floats rounded = MulAdd(x, Splat(kLog2OfE), Splat(kRounder / 32));
  const Floats n = rounded - kRounder / 32;
  const Floats r = MulAdd(n, Splat(-kLn2), x);
  const Floats power = _mm512_permutex2var_ps(kPowers[0], (__m512i)rounded, kPowers[1]);
  const Floats p = MulAdd(power * r, Polynomial(r, 1.00001466f, 0.50000006f), power);
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, Splat(kExpUnderflow), _CMP_NLT_UQ), p, n);
}
ASCEND_OPS_INLINE Floats QuickExp(Floats x) { return ExpNonPositive(x); }
ASCEND_OPS_INLINE Floats ExpToNormal(Floats x) { return ExpNonPositive(x); }
#else
// With x = n ln 2 + r, builds 2^(n + kShift) from its bits and scales e^r's polynomial to match.
template <int kShift>
ASCEND_OPS_INLINE Floats ExpInRange(Floats x) {
  constexpr float kBias = 127 + kShift, kUnit = 1.0f / (1ull << kShift);
  const Floats rounded = MulAdd(x, Splat(kLog2OfE), Splat(kRounder + kBias));
  const Floats n = rounded - (kRounder + kBias);
#if defined(ASCEND_OPS_AVX2) || defined(ASCEND_OPS_NEON)
  const Floats r = MulAdd(n, Splat(-kLn2), x);
#else
  const Floats r = (x - n * 0x1.62e4p-1f) - n * 1.42860682e-6f;  // The first product is exact.
#endif
  const Floats p = Polynomial(r, kUnit, 0.999999702f * kUnit, 0.499991477f * kUnit,
                              0.166676372f * kUnit, 0.0418981127f * kUnit, 0.0082902899f * kUnit);
  return p * (Floats)((Uints)rounded << 23);
}

ASCEND_OPS_INLINE Floats ExpNonPositive(Floats x) {
  const Ints vanishes = x < kExpUnderflow;
  x = (Floats)((Ints)x & ~vanishes);
  return (Floats)((Ints)ExpInRange<63>(x) & ~vanishes);  // 2^n itself may be subnormal.
}

// The same bits, for x from kLeastNormalLog up.
ASCEND_OPS_INLINE Floats ExpToNormal(Floats x) { return ExpInRange<0>(x); }

// The same, but a result below 2^-126 may be 0. At -88 the bits of 2^n are those of 0.
ASCEND_OPS_INLINE Floats QuickExp(Floats x) { return ExpInRange<0>(QuickMax(Splat(-88.0f), x)); }
#endif

ASCEND_OPS_INLINE Floats Abs(Floats x) { return (Floats)((Uints)x & 0x7fffffff); }

// To about 3 ulp: a Pade approximant near 0, where the form with e^-2x would cancel.
ASCEND_OPS_INLINE Floats Tanh(Floats x) {
  const Floats a = Abs(x), square = a * a, e = QuickExp(-2 * a);
  const Ints small = a < 0.75f;
  const Floats above = small ? a * Polynomial(square, 1.0f, 1.0f / 9, 1.0f / 945) : 1 - e;
  const Floats below = small ? Polynomial(square, 1.0f, 4.0f / 9, 1.0f / 63) : 1 + e;
  return (Floats)((Uints)(above / below) | ((Uints)x & 0x80000000));
}

struct Decomposed {
  Floats exponent;
  Floats mantissa;  // From the root of 1/2 to that of 2.
};

// For finite x > 0, which is mantissa * 2^exponent.
ASCEND_OPS_INLINE Decomposed Decompose(Floats x) {
  constexpr uint32_t kRootOfHalf = 0x3f3504f3;
  const Ints subnormal = x < 0x1p-126f;
  const Uints bits = (Uints)(subnormal ? x * 0x1p23f : x) - kRootOfHalf;
  return {(Floats)(((Ints)bits >> 23) + (Ints)Splat(kRounder)) -
              (subnormal ? Splat(kRounder + 23) : Splat(kRounder)),
          (Floats)((bits & 0x7fffff) + kRootOfHalf)};
}

struct Logarithm {
  Floats whole;
  Floats fraction;  // From -1/2 to 1/2, good to 1e-7.
};

// log2 x for finite x > 0, in two parts because one float would lose 7 bits of the fraction.
ASCEND_OPS_INLINE Logarithm Log2(Floats x) {
  const auto [whole, mantissa] = Decompose(x);
  const Floats r = mantissa - 1;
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

// e^x for any x, to about 3 ulp.
ASCEND_OPS_INLINE Floats Exp(Floats x) {
  x = QuickMin(Splat(89.0f), QuickMax(Splat(kExpUnderflow - 1), x));
  const Floats n = MulAdd(x, Splat(kLog2OfE), Splat(kRounder)) - kRounder;
  const Floats r = MulAdd(n, Splat(-1.42860682e-6f), MulAdd(n, Splat(-0x1.62e4p-1f), x));
  return Exp2(n, r * kLog2OfE);
}

// The natural logarithm of any x, to about 3 ulp.
ASCEND_OPS_INLINE Floats Log(Floats x) {
  const auto [whole, fraction] = Log2(x);
  const Floats positive = x < kInfinity ? MulAdd(whole, Splat(kLn2), fraction * kLn2) : x;
  return x > 0 ? positive : x == 0 ? Splat(-kInfinity) : Splat(kNan);
}

ASCEND_OPS_INLINE Floats Floor(Floats x) {
  const Floats rounded = (Abs(x) + 0x1p23f) - 0x1p23f;
  const Floats nearest = (Floats)((Uints)rounded | ((Uints)x & 0x80000000));
  return Abs(x) < 0x1p23f ? (nearest > x ? nearest - 1 : nearest) : x;
}

}  // namespace ascend_ops::ASCEND_OPS_ISA
