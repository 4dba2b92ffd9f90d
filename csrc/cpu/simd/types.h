// The vector types of the instruction set being compiled. They are the compiler's own, so they take
// C++'s operators, scalars as operands, `mask ? a : b`, subscripts and casts that keep the bits.
#pragma once

#include <stdint.h>
#include <string.h>

#define ASCEND_OPS_INLINE inline __attribute__((always_inline))
#define ASCEND_OPS_INLINE_LAMBDA __attribute__((always_inline))

namespace ascend_ops::ASCEND_OPS_ISA {

#if defined(ASCEND_OPS_AVX512)
constexpr int kLanes = 16;
#elif defined(ASCEND_OPS_AVX2)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

#if defined(ASCEND_OPS_AVX512) || defined(ASCEND_OPS_NEON)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));  // Also what comparisons give.
using Uints = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));

// Elements in memory, beside float and int32_t.
struct Float16 {
  uint16_t bits;
};
struct Bfloat16 {
  uint16_t bits;
};

}  // namespace ascend_ops::ASCEND_OPS_ISA
