// The instructions that multiply bfloat16 numbers, two to a lane, into float32 sums.
//
// They are written in assembly, so they need no build of their own and the compiler cannot spread
// them. Call them only if HasBfloat16Products().
#pragma once

#include "cpu/isa.h"
#include "cpu/simd/vector.h"

#if ASCEND_OPS_ASSEMBLES_BFLOAT16 && (defined(ASCEND_OPS_AVX512) || defined(ASCEND_OPS_NEON))
#define ASCEND_OPS_BFLOAT16

namespace ascend_ops::ASCEND_OPS_ISA {

#ifdef ASCEND_OPS_AVX512

// The lanes of a and then those of b, rounded to nearest.
ASCEND_OPS_INLINE Floats RoundInOrder(Floats a, Floats b) {
  Floats pairs;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(pairs) : "v"(a), "v"(b));
  return pairs;
}

// Lane i has lane i of a and of b, rounded to nearest.
ASCEND_OPS_INLINE Floats RoundInterleaved(Floats a, Floats b) {
  const Ints sources = LaneNumbers() * 0x10001 + (kLanes << 16);
  return (Floats)_mm512_permutexvar_epi16((__m512i)sources, (__m512i)RoundInOrder(a, b));
}

// Each lane of the sums gains the dot product of that lane's pairs.
ASCEND_OPS_INLINE void AddPairProducts(Floats& sums, Floats a, Floats b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
}

#else

ASCEND_OPS_INLINE Floats RoundInOrder(Floats a, Floats b) {
  Floats pairs;
  asm(".arch_extension bf16\n bfcvtn %0.4h, %1.4s\n bfcvtn2 %0.8h, %2.4s"
      : "=&w"(pairs)
      : "w"(a), "w"(b));
  return pairs;
}

ASCEND_OPS_INLINE Floats RoundInterleaved(Floats a, Floats b) {
  const Ints sources = LaneNumbers() * 0x02020202 + 0x09080100;
  return (Floats)vqtbl1q_u8((uint8x16_t)RoundInOrder(a, b), (uint8x16_t)sources);
}

// Each half of a and of b has four numbers. Lane 2 i + j of the sums gains the dot product of half
// i of a and half j of b.
ASCEND_OPS_INLINE void AddSquareProducts(Floats& sums, Floats a, Floats b) {
  asm(".arch_extension bf16\n bfmmla %0.4s, %1.8h, %2.8h" : "+w"(sums) : "w"(a), "w"(b));
}

#endif

}  // namespace ascend_ops::ASCEND_OPS_ISA

#endif
