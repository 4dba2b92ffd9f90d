// The vector unit's calls. Most have a form with a count, and one with a mask and repeats.
#pragma once

#include "model/vector_operands.h"

#define ASCEND_SIM_BINARY(Name)                                                                    \
  template <typename T>                                                                            \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& a, const LocalTensor<T>& b,           \
            int64_t count, sim::Site site = sim::Here()) {                                         \
    sim::Elementwise({#Name, site}, sim::Op::k##Name, dst, a, b, sim::Extent(count));              \
  }                                                                                                \
  template <typename T>                                                                            \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& a, const LocalTensor<T>& b,           \
            sim::Mask mask, int64_t repeats, const BinaryRepeatParams& p,                          \
            sim::Site site = sim::Here()) {                                                        \
    sim::Elementwise({#Name, site}, sim::Op::k##Name, {dst, p.dstBlkStride, p.dstRepStride},       \
                     {a, p.src0BlkStride, p.src0RepStride}, {b, p.src1BlkStride, p.src1RepStride}, \
                     {mask, repeats});                                                             \
  }

#define ASCEND_SIM_WITH_SCALAR(Name, op)                                                       \
  template <typename T>                                                                        \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& a, const T& b, int64_t count,     \
            sim::Site site = sim::Here()) {                                                    \
    sim::Elementwise({#Name, site}, sim::Op::op, dst, a, sim::Operand(b), sim::Extent(count)); \
  }                                                                                            \
  template <typename T>                                                                        \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& a, const T& b, sim::Mask mask,    \
            int64_t repeats, const UnaryRepeatParams& p, sim::Site site = sim::Here()) {       \
    sim::Elementwise({#Name, site}, sim::Op::op, {dst, p.dstBlkStride, p.dstRepStride},        \
                     {a, p.srcBlkStride, p.srcRepStride}, sim::Operand(b), {mask, repeats});   \
  }

#define ASCEND_SIM_UNARY(Name)                                                                   \
  template <typename T>                                                                          \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& a, int64_t count,                   \
            sim::Site site = sim::Here()) {                                                      \
    sim::Elementwise({#Name, site}, sim::Op::k##Name, dst, a, sim::Operand(T{}),                 \
                     sim::Extent(count));                                                        \
  }                                                                                              \
  template <typename T>                                                                          \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& a, sim::Mask mask, int64_t repeats, \
            const UnaryRepeatParams& p, sim::Site site = sim::Here()) {                          \
    sim::Elementwise({#Name, site}, sim::Op::k##Name, {dst, p.dstBlkStride, p.dstRepStride},     \
                     {a, p.srcBlkStride, p.srcRepStride}, sim::Operand(T{}), {mask, repeats});   \
  }

#define ASCEND_SIM_WHOLE_EXTREME(Name, op)                                                         \
  template <typename T>                                                                            \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, sim::Mask mask, int64_t repeats, \
            int64_t dst_repeat, int64_t src_block, int64_t src_repeat,                             \
            ReduceOrder order = ReduceOrder::ORDER_VALUE_INDEX, sim::Site site = sim::Here()) {    \
    sim::ReduceRepeats({#Name, site}, sim::Op::op, {dst, 1, dst_repeat},                           \
                       {src, src_block, src_repeat}, order, {mask, repeats});                      \
  }

// Unlike WholeReduce, these take the repeats before the mask.
#define ASCEND_SIM_BLOCK_REDUCE(Name, op)                                                          \
  template <typename T>                                                                            \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, int64_t repeats, sim::Mask mask, \
            int64_t dst_repeat, int64_t src_block, int64_t src_repeat,                             \
            sim::Site site = sim::Here()) {                                                        \
    sim::ReduceBlocks({#Name, site}, sim::Op::op, {dst, 1, dst_repeat},                            \
                      {src, src_block, src_repeat}, {mask, repeats});                              \
  }

namespace AscendC {

ASCEND_SIM_BINARY(Add)
ASCEND_SIM_BINARY(Sub)
ASCEND_SIM_BINARY(Mul)
ASCEND_SIM_BINARY(Div)
ASCEND_SIM_BINARY(Max)
ASCEND_SIM_BINARY(Min)
ASCEND_SIM_BINARY(And)
ASCEND_SIM_BINARY(Or)
ASCEND_SIM_WITH_SCALAR(Adds, kAdd)
ASCEND_SIM_WITH_SCALAR(Muls, kMul)
ASCEND_SIM_WITH_SCALAR(Maxs, kMax)
ASCEND_SIM_WITH_SCALAR(Mins, kMin)
ASCEND_SIM_WITH_SCALAR(ShiftLeft, kShiftLeft)
ASCEND_SIM_WITH_SCALAR(ShiftRight, kShiftRight)
ASCEND_SIM_UNARY(Exp)
ASCEND_SIM_UNARY(Ln)
ASCEND_SIM_UNARY(Sqrt)
ASCEND_SIM_UNARY(Abs)
ASCEND_SIM_UNARY(Not)
ASCEND_SIM_UNARY(Relu)
ASCEND_SIM_WHOLE_EXTREME(WholeReduceMax, kMax)
ASCEND_SIM_WHOLE_EXTREME(WholeReduceMin, kMin)
ASCEND_SIM_BLOCK_REDUCE(BlockReduceSum, kAdd)
ASCEND_SIM_BLOCK_REDUCE(BlockReduceMax, kMax)
ASCEND_SIM_BLOCK_REDUCE(BlockReduceMin, kMin)

template <typename T>
void WholeReduceSum(const LocalTensor<T>& dst, const LocalTensor<T>& src, sim::Mask mask,
                    int64_t repeats, int64_t dst_repeat, int64_t src_block, int64_t src_repeat,
                    sim::Site site = sim::Here()) {
  sim::ReduceRepeats({"WholeReduceSum", site}, sim::Op::kAdd, {dst, 1, dst_repeat},
                     {src, src_block, src_repeat}, ReduceOrder::ORDER_ONLY_VALUE, {mask, repeats});
}

template <typename T, typename U>
void Cast(const LocalTensor<T>& dst, const LocalTensor<U>& src, RoundMode mode, int64_t count,
          sim::Site site = sim::Here()) {
  sim::Convert({"Cast", site}, dst, src, mode, sim::Extent(count));
}

template <typename T, typename U>
void Cast(const LocalTensor<T>& dst, const LocalTensor<U>& src, RoundMode mode, sim::Mask mask,
          int64_t repeats, const UnaryRepeatParams& p, sim::Site site = sim::Here()) {
  sim::Convert({"Cast", site}, {dst, p.dstBlkStride, p.dstRepStride},
               {src, p.srcBlkStride, p.srcRepStride}, mode, {mask, repeats});
}

template <typename T, typename U>
void Compare(const LocalTensor<U>& dst, const LocalTensor<T>& a, const LocalTensor<T>& b,
             CMPMODE mode, int64_t count, sim::Site site = sim::Here()) {
  sim::CompareLanes({"Compare", site}, dst.view(), a, b, mode, sim::Extent(count));
}

template <typename T, typename U>
void Compare(const LocalTensor<U>& dst, const LocalTensor<T>& a, const LocalTensor<T>& b,
             CMPMODE mode, sim::Mask mask, int64_t repeats, const BinaryRepeatParams& p,
             sim::Site site = sim::Here()) {
  sim::CompareLanes({"Compare", site}, dst.view(), {a, p.src0BlkStride, p.src0RepStride},
                    {b, p.src1BlkStride, p.src1RepStride}, mode, {mask, repeats});
}

template <typename T, typename U>
void CompareScalar(const LocalTensor<U>& dst, const LocalTensor<T>& a, T b, CMPMODE mode,
                   int64_t count, sim::Site site = sim::Here()) {
  sim::CompareLanes({"CompareScalar", site}, dst.view(), a, sim::Operand(b), mode,
                    sim::Extent(count));
}

template <typename T, typename U>
void CompareScalar(const LocalTensor<U>& dst, const LocalTensor<T>& a, T b, CMPMODE mode,
                   sim::Mask mask, int64_t repeats, const UnaryRepeatParams& p,
                   sim::Site site = sim::Here()) {
  sim::CompareLanes({"CompareScalar", site}, dst.view(), {a, p.srcBlkStride, p.srcRepStride},
                    sim::Operand(b), mode, {mask, repeats});
}

template <typename T, typename U>
void Select(const LocalTensor<T>& dst, const LocalTensor<U>& choice, const LocalTensor<T>& a,
            const LocalTensor<T>& b, SELMODE mode, int64_t count, sim::Site site = sim::Here()) {
  sim::SelectLanes({"Select", site}, dst, choice.view(), a, b, mode, sim::Extent(count));
}

template <typename T, typename U>
void Select(const LocalTensor<T>& dst, const LocalTensor<U>& choice, const LocalTensor<T>& a, T b,
            SELMODE mode, int64_t count, sim::Site site = sim::Here()) {
  sim::SelectLanes({"Select", site}, dst, choice.view(), a, sim::Operand(b), mode,
                   sim::Extent(count));
}

template <typename T, typename U>
void Select(const LocalTensor<T>& dst, const LocalTensor<U>& choice, const LocalTensor<T>& a,
            const LocalTensor<T>& b, SELMODE mode, sim::Mask mask, int64_t repeats,
            const BinaryRepeatParams& p, sim::Site site = sim::Here()) {
  sim::SelectLanes({"Select", site}, {dst, p.dstBlkStride, p.dstRepStride}, choice.view(),
                   {a, p.src0BlkStride, p.src0RepStride}, {b, p.src1BlkStride, p.src1RepStride},
                   mode, {mask, repeats});
}

template <typename T, typename U>
void Select(const LocalTensor<T>& dst, const LocalTensor<U>& choice, const LocalTensor<T>& a, T b,
            SELMODE mode, sim::Mask mask, int64_t repeats, const BinaryRepeatParams& p,
            sim::Site site = sim::Here()) {
  sim::SelectLanes({"Select", site}, {dst, p.dstBlkStride, p.dstRepStride}, choice.view(),
                   {a, p.src0BlkStride, p.src0RepStride}, sim::Operand(b), mode, {mask, repeats});
}

template <typename T>
void Duplicate(const LocalTensor<T>& dst, const T& value, int64_t count,
               sim::Site site = sim::Here()) {
  sim::MoveLanes({"Duplicate", site}, dst, sim::Operand(value), sim::Extent(count));
}

template <typename T>
void Duplicate(const LocalTensor<T>& dst, const T& value, sim::Mask mask, int64_t repeats,
               int64_t dst_block, int64_t dst_repeat, sim::Site site = sim::Here()) {
  sim::MoveLanes({"Duplicate", site}, {dst, dst_block, dst_repeat}, sim::Operand(value),
                 {mask, repeats});
}

template <typename T>
void Copy(const LocalTensor<T>& dst, const LocalTensor<T>& src, sim::Mask mask, int64_t repeats,
          const CopyRepeatParams& p, sim::Site site = sim::Here()) {
  sim::MoveLanes({"Copy", site}, {dst, p.dstStride, p.dstRepeatSize},
                 {src, p.srcStride, p.srcRepeatSize}, {mask, repeats});
}

template <typename T>
void Brcb(const LocalTensor<T>& dst, const LocalTensor<T>& src, int64_t repeats,
          const BrcbRepeatParams& p, sim::Site site = sim::Here()) {
  sim::BroadcastToBlocks({"Brcb", site}, {dst, p.dstBlkStride, p.dstRepStride}, src.view(),
                         repeats);
}

template <typename T>
void Gather(const LocalTensor<T>& dst, const LocalTensor<T>& src,
            const LocalTensor<uint32_t>& offsets, int64_t base, int64_t count,
            sim::Site site = sim::Here()) {
  sim::GatherLanes({"Gather", site}, dst, src.view(), offsets, base, sim::Extent(count));
}

template <typename T>
void Gather(const LocalTensor<T>& dst, const LocalTensor<T>& src,
            const LocalTensor<uint32_t>& offsets, int64_t base, sim::Mask mask, int64_t repeats,
            int64_t dst_repeat, sim::Site site = sim::Here()) {
  sim::GatherLanes({"Gather", site}, {dst, 1, dst_repeat}, src.view(), {offsets, 1, 32 / sizeof(T)},
                   base, {mask, repeats});
}

template <typename T, typename U>
void GatherMask(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LocalTensor<U>& pattern,
                bool counted, int64_t count, const GatherMaskParams& p, uint64_t& kept,
                sim::Site site = sim::Here()) {
  kept = sim::CompactLanes({"GatherMask", site}, dst.view(),
                           {src, p.src0BlockStride, p.src0RepeatStride},
                           {pattern, 1, p.src1RepeatStride}, counted, count, p.repeatTimes);
}

template <typename T>
void GatherMask(const LocalTensor<T>& dst, const LocalTensor<T>& src, int64_t pattern, bool counted,
                int64_t count, const GatherMaskParams& p, uint64_t& kept,
                sim::Site site = sim::Here()) {
  kept = sim::CompactLanes({"GatherMask", site}, dst.view(),
                           {src, p.src0BlockStride, p.src0RepeatStride}, sim::Operand(pattern),
                           counted, count, p.repeatTimes);
}

template <typename T>
void CreateVecIndex(const LocalTensor<T>& dst, const T& first, int64_t count,
                    sim::Site site = sim::Here()) {
  sim::CountUp({"CreateVecIndex", site}, dst.view(), first, count);
}

}  // namespace AscendC

#undef ASCEND_SIM_BINARY
#undef ASCEND_SIM_WITH_SCALAR
#undef ASCEND_SIM_UNARY
#undef ASCEND_SIM_WHOLE_EXTREME
#undef ASCEND_SIM_BLOCK_REDUCE
