// The primitives of portable.h on AVX2, with FMA and F16C.
#pragma once

#include <immintrin.h>

#include "cpu/simd/types.h"

namespace ascend_ops::ASCEND_OPS_ISA {

ASCEND_OPS_INLINE Floats MulAdd(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
ASCEND_OPS_INLINE Floats QuickMax(Floats a, Floats b) { return _mm256_max_ps(a, b); }
ASCEND_OPS_INLINE Floats QuickMin(Floats a, Floats b) { return _mm256_min_ps(a, b); }
ASCEND_OPS_INLINE Floats Sqrt(Floats x) { return _mm256_sqrt_ps(x); }
ASCEND_OPS_INLINE uint32_t LaneBits(Ints mask) { return _mm256_movemask_ps((__m256)mask); }

ASCEND_OPS_INLINE Uints ToUpperHalves(Shorts x) {
  // The broadcast is part of the load, so this takes one instruction where widening takes two.
  const Uints sources = Uints{0, 1, 2, 3, 4, 5, 6, 7} * 0x02020000 + 0x01008080;
  return (Uints)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256((__m128i)x), (__m256i)sources);
}
ASCEND_OPS_INLINE Shorts UpperHalves(Uints x) {
  const __m256i low = (__m256i)(x >> 16);
  return (Shorts)_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
}

ASCEND_OPS_INLINE Floats FromFloat16(Shorts x) { return _mm256_cvtph_ps((__m128i)x); }
ASCEND_OPS_INLINE Shorts ToFloat16(Floats x) {
  return (Shorts)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
}

}  // namespace ascend_ops::ASCEND_OPS_ISA
