// The compiler's built-in vector instructions and copies, which take pointers. The vector ones read
// the mask register. The order of their parameters is the one that shipped kernels use.
#pragma once

#include "model/copy.h"
#include "model/debug.h"
#include "model/reduce.h"

namespace ascend_ops::sim {

template <typename T>
AscendC::LocalTensor<T> InUb(const T* pointer) {
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  return AscendC::LocalTensor<T>(
      TensorAt({"a pointer", Here()}, Memory::kUb, TypeOf<T>(), address));
}

template <typename T = uint8_t>
Local LocalAt(const void* pointer) {
  return InUb(static_cast<const T*>(pointer)).view();
}

template <typename T = uint8_t>
Global GlobalAt(const void* pointer) {
  return {TypeOf<T>(), false, reinterpret_cast<uintptr_t>(pointer)};
}

inline Extent UnderMask(int64_t repeats) { return {0, repeats, false}; }

template <typename T>
using Scalar = std::common_type_t<T>;  // So that a scalar takes its tensor's type.

}  // namespace ascend_ops::sim

#define ASCEND_SIM_BEGIN(name)     \
  namespace sim = ascend_ops::sim; \
  const sim::Call call { #name, sim::Here() }

#define ASCEND_SIM_BINARY(name, op)                                                        \
  template <typename T>                                                                    \
  void name(T* dst, T* a, T* b, int64_t repeats, int64_t dst_block, int64_t a_block,       \
            int64_t b_block, int64_t dst_repeat, int64_t a_repeat, int64_t b_repeat) {     \
    ASCEND_SIM_BEGIN(name);                                                                \
    sim::Elementwise(call, sim::Op::op, {sim::InUb(dst), dst_block, dst_repeat},           \
                     {sim::InUb(a), a_block, a_repeat}, {sim::InUb(b), b_block, b_repeat}, \
                     sim::UnderMask(repeats));                                             \
  }
#define ASCEND_SIM_STRIDES \
  int64_t repeats, int64_t dst_block, int64_t src_block, int64_t dst_repeat, int64_t src_repeat
#define ASCEND_SIM_OPERANDS \
  {sim::InUb(dst), dst_block, dst_repeat}, { sim::InUb(src), src_block, src_repeat }
#define ASCEND_SIM_WITH_SCALAR(name, op)                                            \
  template <typename T>                                                             \
  void name(T* dst, T* src, ascend_ops::sim::Scalar<T> value, ASCEND_SIM_STRIDES) { \
    ASCEND_SIM_BEGIN(name);                                                         \
    sim::Elementwise(call, sim::Op::op, ASCEND_SIM_OPERANDS, sim::Operand(value),   \
                     sim::UnderMask(repeats));                                      \
  }
#define ASCEND_SIM_UNARY(name, op)                                              \
  template <typename T>                                                         \
  void name(T* dst, T* src, ASCEND_SIM_STRIDES) {                               \
    ASCEND_SIM_BEGIN(name);                                                     \
    sim::Elementwise(call, sim::Op::op, ASCEND_SIM_OPERANDS, sim::Operand(T{}), \
                     sim::UnderMask(repeats));                                  \
  }
#define ASCEND_SIM_CONVERT(name, To, From, mode)                                                \
  inline void name(To* dst, From* src, ASCEND_SIM_STRIDES) {                                    \
    ASCEND_SIM_BEGIN(name);                                                                     \
    sim::Convert(call, ASCEND_SIM_OPERANDS, AscendC::RoundMode::mode, sim::UnderMask(repeats)); \
  }
#define ASCEND_SIM_REDUCTION \
  int64_t repeats, int64_t dst_repeat, int64_t src_block, int64_t src_repeat
#define ASCEND_SIM_REDUCED \
  {sim::InUb(dst), 1, dst_repeat}, { sim::InUb(src), src_block, src_repeat }
#define ASCEND_SIM_BY_BLOCKS(name, op)                                                 \
  template <typename T>                                                                \
  void name(T* dst, T* src, ASCEND_SIM_REDUCTION) {                                    \
    ASCEND_SIM_BEGIN(name);                                                            \
    sim::ReduceBlocks(call, sim::Op::op, ASCEND_SIM_REDUCED, sim::UnderMask(repeats)); \
  }
#define ASCEND_SIM_EXTREME(name, op)                                                       \
  template <typename T>                                                                    \
  void name(T* dst, T* src, ASCEND_SIM_REDUCTION, Order_t order) {                         \
    ASCEND_SIM_BEGIN(name);                                                                \
    sim::ReduceRepeats(call, sim::Op::op, ASCEND_SIM_REDUCED, AscendC::ReduceOrder(order), \
                       sim::UnderMask(repeats));                                           \
  }
// The length and the gap in global memory count bytes.
#define ASCEND_SIM_UNALIGNED(bits)                                                              \
  inline void copy_gm_to_ubuf_align_b##bits(void* dst, const void* src, int, int64_t bursts,    \
                                            int64_t bytes, int64_t left, int64_t right,         \
                                            int64_t src_gap, int64_t dst_gap) {                 \
    ASCEND_SIM_BEGIN(copy_gm_to_ubuf_align_b##bits);                                            \
    sim::CopyBytes(call, sim::LocalAt<uint##bits##_t>(dst), sim::GlobalAt<uint##bits##_t>(src), \
                   {bursts, bytes, src_gap, dst_gap, 0}, {false, left, right, 0});              \
  }                                                                                             \
  inline void copy_ubuf_to_gm_align_b##bits(void* dst, const void* src, int, int64_t bursts,    \
                                            int64_t bytes, int64_t, int64_t, int64_t src_gap,   \
                                            int64_t dst_gap) {                                  \
    ASCEND_SIM_BEGIN(copy_ubuf_to_gm_align_b##bits);                                            \
    sim::CopyBytes(call, sim::GlobalAt<uint##bits##_t>(dst), sim::LocalAt<uint##bits##_t>(src), \
                   {bursts, bytes, src_gap, dst_gap, 0});                                       \
  }
#define ASCEND_SIM_COPY(name, To, From)                                                      \
  inline void name(void* dst, const void* src, int, int64_t bursts, int64_t blocks,          \
                   int64_t src_gap, int64_t dst_gap) {                                       \
    ASCEND_SIM_BEGIN(name);                                                                  \
    sim::CopyBlocks(call, sim::To(dst), sim::From(src), {bursts, blocks, src_gap, dst_gap}); \
  }

enum Order_t { VALUE_INDEX, INDEX_VALUE, ONLY_VALUE, ONLY_INDEX };

ASCEND_SIM_BINARY(vadd, kAdd)
ASCEND_SIM_BINARY(vsub, kSub)
ASCEND_SIM_BINARY(vmul, kMul)
ASCEND_SIM_BINARY(vdiv, kDiv)
ASCEND_SIM_BINARY(vmax, kMax)
ASCEND_SIM_BINARY(vmin, kMin)
ASCEND_SIM_BINARY(vand, kAnd)
ASCEND_SIM_BINARY(vor, kOr)
ASCEND_SIM_WITH_SCALAR(vadds, kAdd)
ASCEND_SIM_WITH_SCALAR(vmuls, kMul)
ASCEND_SIM_WITH_SCALAR(vmaxs, kMax)
ASCEND_SIM_WITH_SCALAR(vmins, kMin)
ASCEND_SIM_UNARY(vexp, kExp)
ASCEND_SIM_UNARY(vln, kLn)
ASCEND_SIM_UNARY(vsqrt, kSqrt)
ASCEND_SIM_UNARY(vabs, kAbs)
ASCEND_SIM_UNARY(vrelu, kRelu)
ASCEND_SIM_CONVERT(vconv_f162f32, float, half, CAST_NONE)
ASCEND_SIM_CONVERT(vconv_bf162f32, float, bfloat16_t, CAST_NONE)
ASCEND_SIM_CONVERT(vconv_f322f16, half, float, CAST_NONE)
ASCEND_SIM_CONVERT(vconv_f322f16r, half, float, CAST_RINT)
ASCEND_SIM_CONVERT(vconv_f322bf16r, bfloat16_t, float, CAST_RINT)
ASCEND_SIM_BY_BLOCKS(vcgadd, kAdd)
ASCEND_SIM_BY_BLOCKS(vcgmax, kMax)
ASCEND_SIM_BY_BLOCKS(vcgmin, kMin)
ASCEND_SIM_EXTREME(vcmax, kMax)
ASCEND_SIM_EXTREME(vcmin, kMin)
ASCEND_SIM_COPY(copy_gm_to_ubuf, LocalAt, GlobalAt)
ASCEND_SIM_COPY(copy_ubuf_to_gm, GlobalAt, LocalAt)
ASCEND_SIM_COPY(copy_ubuf_to_ubuf, LocalAt, LocalAt)
ASCEND_SIM_UNALIGNED(8)
ASCEND_SIM_UNALIGNED(16)
ASCEND_SIM_UNALIGNED(32)

template <typename T>
void vcadd(T* dst, T* src, ASCEND_SIM_REDUCTION, bool accumulate) {
  ASCEND_SIM_BEGIN(vcadd);
  if (accumulate) sim::Lacks(call, "the mode that sums into a register");
  sim::ReduceRepeats(call, sim::Op::kAdd, ASCEND_SIM_REDUCED,
                     AscendC::ReduceOrder::ORDER_ONLY_VALUE, sim::UnderMask(repeats));
}

template <typename T>
void vector_dup(T* dst, ascend_ops::sim::Scalar<T> value, int64_t repeats, int64_t dst_block,
                int64_t, int64_t dst_repeat, int64_t) {
  ASCEND_SIM_BEGIN(vector_dup);
  sim::MoveLanes(call, {sim::InUb(dst), dst_block, dst_repeat}, sim::Operand(value),
                 sim::UnderMask(repeats));
}

#undef ASCEND_SIM_BEGIN
#undef ASCEND_SIM_BINARY
#undef ASCEND_SIM_STRIDES
#undef ASCEND_SIM_OPERANDS
#undef ASCEND_SIM_WITH_SCALAR
#undef ASCEND_SIM_UNARY
#undef ASCEND_SIM_CONVERT
#undef ASCEND_SIM_REDUCTION
#undef ASCEND_SIM_REDUCED
#undef ASCEND_SIM_BY_BLOCKS
#undef ASCEND_SIM_EXTREME
#undef ASCEND_SIM_UNALIGNED
#undef ASCEND_SIM_COPY
