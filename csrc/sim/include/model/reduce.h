// The vector unit's reductions, under the names of CANN 9.1 and the older ones.
#pragma once

#include "model/vector_operands.h"

#define ASCEND_SIM_WHOLE_EXTREME(Name, op)                                                         \
  template <typename T, bool kSetMask = true>                                                      \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, sim::Mask mask, int64_t repeats, \
            int64_t dst_repeat, int64_t src_block, int64_t src_repeat,                             \
            ReduceOrder order = ReduceOrder::ORDER_VALUE_INDEX, sim::Site site = sim::Here()) {    \
    sim::ReduceRepeats({#Name, site}, sim::Op::op, {dst, 1, dst_repeat},                           \
                       {src, src_block, src_repeat}, order, {mask, repeats, kSetMask});            \
  }

// Unlike all the others, these take the repeats before the mask.
#define ASCEND_SIM_BLOCK_REDUCE(Name, Run, ...)                                                    \
  template <typename T, bool kSetMask = true>                                                      \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, int64_t repeats, sim::Mask mask, \
            int64_t dst_repeat, int64_t src_block, int64_t src_repeat,                             \
            sim::Site site = sim::Here()) {                                                        \
    sim::Run({#Name, site}, __VA_ARGS__, {dst, 1, dst_repeat}, {src, src_block, src_repeat},       \
             {mask, repeats, kSetMask});                                                           \
  }

#define ASCEND_SIM_PART_REDUCE(Name, Run)                                                          \
  template <ReduceType kType, typename T, typename U, bool kSetMask = true>                        \
  void Name(const LocalTensor<T>& dst, const LocalTensor<U>& src, sim::Mask mask, int64_t repeats, \
            int64_t dst_repeat, int64_t src_block, int64_t src_repeat,                             \
            sim::Site site = sim::Here()) {                                                        \
    sim::Run({#Name, site}, sim::OpOf(kType), {dst, 1, dst_repeat}, {src, src_block, src_repeat},  \
             {mask, repeats, kSetMask});                                                           \
  }

#define ASCEND_SIM_EXTREME(Name, op)                                                             \
  template <typename T>                                                                          \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LocalTensor<T>& scratch, \
            int64_t count, bool with_index = false, sim::Site site = sim::Here()) {              \
    sim::ReduceAll({#Name, site}, sim::Op::op, dst.view(), src, scratch.view(), with_index,      \
                   sim::Counted(count));                                                         \
  }                                                                                              \
  template <typename T>                                                                          \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LocalTensor<T>& scratch, \
            sim::Mask mask, int64_t repeats, int64_t src_repeat, bool with_index = false,        \
            sim::Site site = sim::Here()) {                                                      \
    sim::ReduceAll({#Name, site}, sim::Op::op, dst.view(), {src, 1, src_repeat}, scratch.view(), \
                   with_index, {mask, repeats});                                                 \
  }

namespace ascend_ops::sim {

constexpr Op OpOf(AscendC::ReduceType type) {
  return type == AscendC::ReduceType::SUM   ? Op::kAdd
         : type == AscendC::ReduceType::MAX ? Op::kMax
                                            : Op::kMin;
}

}  // namespace ascend_ops::sim

namespace AscendC {

ASCEND_SIM_WHOLE_EXTREME(WholeReduceMax, kMax)
ASCEND_SIM_WHOLE_EXTREME(WholeReduceMin, kMin)
ASCEND_SIM_BLOCK_REDUCE(BlockReduceSum, ReduceBlocks, sim::Op::kAdd)
ASCEND_SIM_BLOCK_REDUCE(BlockReduceMax, ReduceBlocks, sim::Op::kMax)
ASCEND_SIM_BLOCK_REDUCE(BlockReduceMin, ReduceBlocks, sim::Op::kMin)
ASCEND_SIM_BLOCK_REDUCE(PairReduceSum, ReducePairs, sim::Op::kAdd)
ASCEND_SIM_PART_REDUCE(ReduceDataBlock, ReduceBlocks)
ASCEND_SIM_PART_REDUCE(ReducePairElem, ReducePairs)
ASCEND_SIM_EXTREME(ReduceMax, kMax)
ASCEND_SIM_EXTREME(ReduceMin, kMin)

template <typename T, bool kSetMask = true>
void WholeReduceSum(const LocalTensor<T>& dst, const LocalTensor<T>& src, sim::Mask mask,
                    int64_t repeats, int64_t dst_repeat, int64_t src_block, int64_t src_repeat,
                    sim::Site site = sim::Here()) {
  sim::ReduceRepeats({"WholeReduceSum", site}, sim::Op::kAdd, {dst, 1, dst_repeat},
                     {src, src_block, src_repeat}, ReduceOrder::ORDER_ONLY_VALUE,
                     {mask, repeats, kSetMask});
}

// WholeReduceSum, with the repeats first and a block stride for dst that an A2 ignores.
template <typename T, bool kSetMask = true>
void RepeatReduceSum(const LocalTensor<T>& dst, const LocalTensor<T>& src, int64_t repeats,
                     sim::Mask mask, int64_t, int64_t src_block, int64_t dst_repeat,
                     int64_t src_repeat, sim::Site site = sim::Here()) {
  WholeReduceSum<T, kSetMask>(dst, src, mask, repeats, dst_repeat, src_block, src_repeat, site);
}

template <ReduceType kType, typename T, typename U, bool kSetMask = true>
void ReduceRepeat(const LocalTensor<T>& dst, const LocalTensor<U>& src, sim::Mask mask,
                  int64_t repeats, int64_t dst_repeat, int64_t src_block, int64_t src_repeat,
                  ReduceOrder order = ReduceOrder::ORDER_VALUE_INDEX,
                  sim::Site site = sim::Here()) {
  sim::ReduceRepeats(
      {"ReduceRepeat", site}, sim::OpOf(kType), {dst, 1, dst_repeat}, {src, src_block, src_repeat},
      kType == ReduceType::SUM ? ReduceOrder::ORDER_ONLY_VALUE : order, {mask, repeats, kSetMask});
}

template <typename T, bool kSetMask = true>
void ReduceSum(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LocalTensor<T>& scratch,
               int64_t count, sim::Site site = sim::Here()) {
  sim::ReduceAll({"ReduceSum", site}, sim::Op::kAdd, dst.view(), src, scratch.view(), false,
                 sim::Counted(count, kSetMask));
}

template <typename T>
void ReduceSum(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LocalTensor<T>& scratch,
               sim::Mask mask, int64_t repeats, int64_t src_repeat, sim::Site site = sim::Here()) {
  sim::ReduceAll({"ReduceSum", site}, sim::Op::kAdd, dst.view(), {src, 1, src_repeat},
                 scratch.view(), false, {mask, repeats});
}

template <typename T>
T GetReduceRepeatSumSpr(sim::Site site = sim::Here()) {
  return sim::FromBits<T>(sim::LastSum({"GetReduceRepeatSumSpr", site}, sim::TypeOf<T>()));
}

template <typename T>
T GetAccVal(sim::Site site = sim::Here()) {
  return GetReduceRepeatSumSpr<T>(site);
}

}  // namespace AscendC

#undef ASCEND_SIM_WHOLE_EXTREME
#undef ASCEND_SIM_BLOCK_REDUCE
#undef ASCEND_SIM_PART_REDUCE
#undef ASCEND_SIM_EXTREME
