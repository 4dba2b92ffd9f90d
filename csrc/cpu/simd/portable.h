// The primitives in plain C++, for any processor. The other instruction sets define the same ones.
#pragma once

#include "cpu/simd/types.h"

namespace ascend_ops::ASCEND_OPS_ISA {

// a * b + c, fused where the processor can.
ASCEND_OPS_INLINE Floats MulAdd(Floats a, Floats b, Floats c) { return a * b + c; }

// If either is NaN, the result is b or NaN.
ASCEND_OPS_INLINE Floats QuickMax(Floats a, Floats b) { return a > b ? a : b; }
ASCEND_OPS_INLINE Floats QuickMin(Floats a, Floats b) { return a < b ? a : b; }

ASCEND_OPS_INLINE Floats Sqrt(Floats x) {
  for (int i = 0; i < kLanes; ++i) x[i] = __builtin_sqrtf(x[i]);
  return x;
}

// Bit i is set if lane i of a comparison's result is.
ASCEND_OPS_INLINE uint32_t LaneBits(Ints mask) {
  return (mask[0] & 1) | (mask[1] & 2) | (mask[2] & 4) | (mask[3] & 8);
}

// Between 16 bits and the upper half of 32.
ASCEND_OPS_INLINE Uints ToUpperHalves(Shorts x) {
  // By way of a full vector, since GCC widens a half one through memory.
  using Longs = uint64_t __attribute__((vector_size(16)));
  using Wide = uint16_t __attribute__((vector_size(16)));
  const Wide wide = (Wide)Longs{(uint64_t)x, 0};
  return Uints{wide[0], wide[1], wide[2], wide[3]} << 16;
}
ASCEND_OPS_INLINE Shorts UpperHalves(Uints x) {
  x >>= 16;
  return Shorts{uint16_t(x[0]), uint16_t(x[1]), uint16_t(x[2]), uint16_t(x[3])};
}

ASCEND_OPS_INLINE Floats FromFloat16(Shorts x) {
  const Uints bits = ToUpperHalves(x);
  const Ints magnitude = (Ints)((bits & 0x7fffffff) >> 3);
  const Ints rebiased = magnitude + (112 << 23);
  const Ints subnormal = (Ints)((Floats)(rebiased + (1 << 23)) - 0x1p-14f);
  const Ints finite = magnitude < (1 << 23) ? subnormal : rebiased;
  const Ints result = magnitude < (31 << 23) ? finite : magnitude | 0x7f800000;
  return (Floats)((Uints)result | (bits & 0x80000000));
}

// Rounds to nearest, ties to even.
ASCEND_OPS_INLINE Shorts ToFloat16(Floats x) {
  const Uints bits = (Uints)x & 0x7fffffff;
  const Floats magnitude = (Floats)bits;
  const Uints normal = (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  const Uints subnormal = (Uints)(magnitude + 0.5f) - 0x3f000000;  // Floats there are 2^-24 apart.
  const Uints special = magnitude == magnitude ? Uints{} + 0x7c00 : Uints{} + 0x7e00;
  const Uints result = magnitude < 0x1p-14f ? subnormal : magnitude < 0x1p16f ? normal : special;
  return UpperHalves(result << 16 | ((Uints)x & 0x80000000));
}

}  // namespace ascend_ops::ASCEND_OPS_ISA
