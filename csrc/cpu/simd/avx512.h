// The primitives of portable.h on AVX-512 F, BW, DQ and VL.
#pragma once

// GCC 12 warns about the operands that its own intrinsics leave undefined on purpose.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "cpu/simd/types.h"

namespace ascend_ops::ASCEND_OPS_ISA {

ASCEND_OPS_INLINE Floats MulAdd(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
ASCEND_OPS_INLINE Floats QuickMax(Floats a, Floats b) { return _mm512_max_ps(a, b); }
ASCEND_OPS_INLINE Floats QuickMin(Floats a, Floats b) { return _mm512_min_ps(a, b); }
ASCEND_OPS_INLINE Floats Sqrt(Floats x) { return _mm512_sqrt_ps(x); }
ASCEND_OPS_INLINE uint32_t LaneBits(Ints mask) { return _mm512_movepi32_mask((__m512i)mask); }

ASCEND_OPS_INLINE Uints ToUpperHalves(Shorts x) {
  const Uints sources = Uints{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} << 16;
  return (Uints)_mm512_maskz_permutexvar_epi16(0xaaaaaaaa, (__m512i)sources,
                                               _mm512_castsi256_si512((__m256i)x));
}
ASCEND_OPS_INLINE Shorts UpperHalves(Uints x) {
  const Shorts odd = {1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31};
  const __m512i packed = _mm512_permutexvar_epi16(_mm512_castsi256_si512((__m256i)odd), (__m512i)x);
  return (Shorts)_mm512_castsi512_si256(packed);
}

ASCEND_OPS_INLINE Floats FromFloat16(Shorts x) { return _mm512_cvtph_ps((__m256i)x); }
ASCEND_OPS_INLINE Shorts ToFloat16(Floats x) {
  return (Shorts)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
}

}  // namespace ascend_ops::ASCEND_OPS_ISA
