// The primitives of portable.h on AArch64's NEON.
#pragma once

#include <arm_neon.h>

#include "cpu/simd/types.h"

namespace ascend_ops::ASCEND_OPS_ISA {

ASCEND_OPS_INLINE Floats MulAdd(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
ASCEND_OPS_INLINE Floats QuickMax(Floats a, Floats b) { return vmaxq_f32(a, b); }
ASCEND_OPS_INLINE Floats QuickMin(Floats a, Floats b) { return vminq_f32(a, b); }
ASCEND_OPS_INLINE Floats Sqrt(Floats x) { return vsqrtq_f32(x); }
ASCEND_OPS_INLINE uint32_t LaneBits(Ints mask) { return vaddvq_s32(mask & Ints{1, 2, 4, 8}); }

ASCEND_OPS_INLINE Uints ToUpperHalves(Shorts x) { return vshll_n_u16(x, 16); }
ASCEND_OPS_INLINE Shorts UpperHalves(Uints x) { return vshrn_n_u32(x, 16); }

ASCEND_OPS_INLINE Floats FromFloat16(Shorts x) { return vcvt_f32_f16(vreinterpret_f16_u16(x)); }
ASCEND_OPS_INLINE Shorts ToFloat16(Floats x) { return vreinterpret_u16_f16(vcvt_f16_f32(x)); }

}  // namespace ascend_ops::ASCEND_OPS_ISA
