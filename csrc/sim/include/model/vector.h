// The vector unit's mask and arithmetic. Most calls have a form with a count, and one with a mask
// and repeats.
#pragma once

#include "model/vector_operands.h"

// `Run` is one of the model's functions. `U`, the sources' type, is T unless the head declares it.
#define ASCEND_SIM_TWO_TENSORS(Name, Run, op, U, ...)                                      \
  template <__VA_ARGS__>                                                                   \
  void Name(const LocalTensor<T>& dst, const LocalTensor<U>& a, const LocalTensor<U>& b,   \
            int64_t count, sim::Site site = sim::Here()) {                                 \
    sim::Run({#Name, site}, sim::op, dst, a, b, sim::Counted(count));                      \
  }                                                                                        \
  template <__VA_ARGS__, bool kSetMask = true>                                             \
  void Name(const LocalTensor<T>& dst, const LocalTensor<U>& a, const LocalTensor<U>& b,   \
            sim::Mask mask, int64_t repeats, const BinaryRepeatParams& p,                  \
            sim::Site site = sim::Here()) {                                                \
    sim::Run({#Name, site}, sim::op, {dst, p.dstBlkStride, p.dstRepStride},                \
             {a, p.src0BlkStride, p.src0RepStride}, {b, p.src1BlkStride, p.src1RepStride}, \
             {mask, repeats, kSetMask});                                                   \
  }

#define ASCEND_SIM_TENSOR_AND_SCALAR(Name, Run, op, U, ...)                                    \
  template <__VA_ARGS__, bool kSetMask = true>                                                 \
  void Name(const LocalTensor<T>& dst, const LocalTensor<U>& a, const U& b, int64_t count,     \
            sim::Site site = sim::Here()) {                                                    \
    sim::Run({#Name, site}, sim::op, dst, a, sim::Operand(b), sim::Counted(count, kSetMask));  \
  }                                                                                            \
  template <__VA_ARGS__, bool kSetMask = true>                                                 \
  void Name(const LocalTensor<T>& dst, const LocalTensor<U>& a, const U& b, sim::Mask mask,    \
            int64_t repeats, const UnaryRepeatParams& p, sim::Site site = sim::Here()) {       \
    sim::Run({#Name, site}, sim::op, {dst, p.dstBlkStride, p.dstRepStride},                    \
             {a, p.srcBlkStride, p.srcRepStride}, sim::Operand(b), {mask, repeats, kSetMask}); \
  }

#define ASCEND_SIM_BINARY(Name) \
  ASCEND_SIM_TWO_TENSORS(Name, Elementwise, Op::k##Name, T, typename T)
#define ASCEND_SIM_WITH_SCALAR(Name, op) \
  ASCEND_SIM_TENSOR_AND_SCALAR(Name, Elementwise, Op::op, T, typename T)

#define ASCEND_SIM_UNARY(Name)                                                                   \
  template <typename T>                                                                          \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& a, int64_t count,                   \
            sim::Site site = sim::Here()) {                                                      \
    sim::Elementwise({#Name, site}, sim::Op::k##Name, dst, a, sim::Operand(T{}),                 \
                     sim::Counted(count));                                                       \
  }                                                                                              \
  template <typename T, bool kSetMask = true>                                                    \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& a, sim::Mask mask, int64_t repeats, \
            const UnaryRepeatParams& p, sim::Site site = sim::Here()) {                          \
    sim::Elementwise({#Name, site}, sim::Op::k##Name, {dst, p.dstBlkStride, p.dstRepStride},     \
                     {a, p.srcBlkStride, p.srcRepStride}, sim::Operand(T{}),                     \
                     {mask, repeats, kSetMask});                                                 \
  }

namespace AscendC {

inline void SetMaskCount(sim::Site site = sim::Here()) {
  sim::SetMaskMode({"SetMaskCount", site}, MaskMode::COUNTER);
}

inline void SetMaskNorm(sim::Site site = sim::Here()) {
  sim::SetMaskMode({"SetMaskNorm", site}, MaskMode::NORMAL);
}

template <typename T, MaskMode kMode = MaskMode::NORMAL>
void SetVectorMask(uint64_t high, uint64_t low, sim::Site site = sim::Here()) {
  sim::SetMaskBits({"SetVectorMask", site}, kMode, sizeof(T), high, low);
}

template <typename T, MaskMode kMode = MaskMode::NORMAL>
void SetVectorMask(int64_t length, sim::Site site = sim::Here()) {
  sim::SetMaskLength({"SetVectorMask", site}, kMode, sizeof(T), length);
}

inline void ResetMask(sim::Site site = sim::Here()) { sim::ResetMaskBits({"ResetMask", site}); }

ASCEND_SIM_BINARY(Add)
ASCEND_SIM_BINARY(Sub)
ASCEND_SIM_BINARY(Mul)
ASCEND_SIM_BINARY(Div)
ASCEND_SIM_BINARY(Max)
ASCEND_SIM_BINARY(Min)
ASCEND_SIM_BINARY(And)
ASCEND_SIM_BINARY(Or)
ASCEND_SIM_BINARY(AddRelu)
ASCEND_SIM_BINARY(SubRelu)
ASCEND_SIM_WITH_SCALAR(Adds, kAdd)
ASCEND_SIM_WITH_SCALAR(Muls, kMul)
ASCEND_SIM_WITH_SCALAR(Maxs, kMax)
ASCEND_SIM_WITH_SCALAR(Mins, kMin)
ASCEND_SIM_WITH_SCALAR(ShiftLeft, kShiftLeft)
ASCEND_SIM_WITH_SCALAR(ShiftRight, kShiftRight)
ASCEND_SIM_WITH_SCALAR(LeakyRelu, kLeakyRelu)
ASCEND_SIM_UNARY(Exp)
ASCEND_SIM_UNARY(Ln)
ASCEND_SIM_UNARY(Sqrt)
ASCEND_SIM_UNARY(Rsqrt)
ASCEND_SIM_UNARY(Reciprocal)
ASCEND_SIM_UNARY(Abs)
ASCEND_SIM_UNARY(Not)
ASCEND_SIM_UNARY(Relu)
ASCEND_SIM_TENSOR_AND_SCALAR(Axpy, MultiplyAdd, Fusion::kIntoDst, U, typename T, typename U)
ASCEND_SIM_TWO_TENSORS(MulAddDst, MultiplyAdd, Fusion::kIntoDst, U, typename T, typename U)
ASCEND_SIM_TWO_TENSORS(MulCast, ComputeAndConvert, Op::kMul, U, typename T, typename U)
ASCEND_SIM_TWO_TENSORS(AddReluCast, ComputeAndConvert, Op::kAddRelu, U, typename T, typename U)
ASCEND_SIM_TWO_TENSORS(SubReluCast, ComputeAndConvert, Op::kSubRelu, U, typename T, typename U)
ASCEND_SIM_TWO_TENSORS(FusedMulAdd, MultiplyAdd, Fusion::kTimesDst, T, typename T)
ASCEND_SIM_TWO_TENSORS(MulAddRelu, MultiplyAdd, Fusion::kTimesDstRelu, T, typename T)
ASCEND_SIM_TWO_TENSORS(FusedMulAddRelu, MultiplyAdd, Fusion::kTimesDstRelu, T, typename T)

template <typename T, typename U>
void Cast(const LocalTensor<T>& dst, const LocalTensor<U>& src, RoundMode mode, int64_t count,
          sim::Site site = sim::Here()) {
  sim::Convert({"Cast", site}, dst, src, mode, sim::Counted(count));
}

template <typename T, typename U, bool kSetMask = true>
void Cast(const LocalTensor<T>& dst, const LocalTensor<U>& src, RoundMode mode, sim::Mask mask,
          int64_t repeats, const UnaryRepeatParams& p, sim::Site site = sim::Here()) {
  sim::Convert({"Cast", site}, {dst, p.dstBlkStride, p.dstRepStride},
               {src, p.srcBlkStride, p.srcRepStride}, mode, {mask, repeats, kSetMask});
}

// The factor of a Cast from int32_t to half.
inline void SetDeqScale(half scale, sim::Site site = sim::Here()) {
  sim::SetDequantScale({"SetDeqScale", site}, scale);
}

}  // namespace AscendC

#undef ASCEND_SIM_TWO_TENSORS
#undef ASCEND_SIM_TENSOR_AND_SCALAR
#undef ASCEND_SIM_BINARY
#undef ASCEND_SIM_WITH_SCALAR
#undef ASCEND_SIM_UNARY
