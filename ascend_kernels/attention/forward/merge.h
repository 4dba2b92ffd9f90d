// Merges the splits of long caches: out is the mean of the splits' outs, weighted by their sums
// under the common maximum. A step takes 8 rows of all of a sequence's splits, with as many columns
// as fit, and adds them in a fixed tree.
#pragma once

#include "attention/forward/results.h"
#include "common/pipeline.h"
#include "torch_ascend_ops/convert.h"
#include "torch_ascend_ops/detail/columns.h"

namespace ascend_ops::attention::forward {

constexpr uint32_t kMergeRows = kBlockFloats;
constexpr uint32_t kMergeCols = kMaxSplits * kRepeatFloats;  // Of all splits together.

// The columns of one split in a step.
__host_aicore__ inline uint32_t MergePitch(const Tiling& t, uint32_t splits) {
  return Lesser(t.value_pitch, kMergeCols / kRepeatFloats / splits * kRepeatFloats);
}

template <typename T>
class MergeKernel {
 public:
  static constexpr uint32_t kWeights = kMaxSplits * kMergeRows;
  static constexpr uint32_t kInBytes = (2 * kWeights + kMergeRows * kMergeCols) * sizeof(float);
  static constexpr uint32_t kStatisticsBytes = kStatistics * Statistics<kMergeRows>::kFloats * 4;
  static constexpr uint32_t kOutBytes =
      kStatisticsBytes + kMergeRows * kMaxAscendValueWidth * sizeof(T);
  static constexpr uint32_t kScratchBytes = (4 * kMergeRows + kWeights * kBlockFloats) * 4;

  struct Step {
    SplitSequence sequence;
    uint32_t row;  // Among the sequence's [heads, queries].
    uint32_t rows, col, cols, pitch;
    bool stores;
  };

  __aicore__ inline explicit MergeKernel(const Tiling& tiling)
      : t_(tiling), p_(tiling.problem), walk_(tiling), number_(AscendC::GetBlockIdx()) {}

  __aicore__ inline bool Next(Step& step) {
    while (number_ >= steps_) {
      number_ -= steps_;
      if (!walk_.Next(sequence_)) return false;
      steps_ = 0;
      if (sequence_.splits == 1) continue;
      pitch_ = MergePitch(t_, sequence_.splits);
      strips_ = DivideUp(t_.value_pitch, pitch_);
      steps_ = DivideUp(Rows(sequence_), kMergeRows) * strips_;
    }
    step.sequence = sequence_;
    step.row = number_ / strips_ * kMergeRows;
    step.rows = Lesser(kMergeRows, Rows(sequence_) - step.row);
    step.col = number_ % strips_ * pitch_;
    step.cols = Lesser(pitch_, p_.value_width - step.col);
    step.pitch = pitch_;
    step.stores = true;
    number_ += AscendC::GetBlockNum();
    return true;
  }

  // As [splits, 8] of sums, the same of maxima, then [splits, 8, pitch] of out.
  __aicore__ inline void CopyIn(const Step& step, const Buffer& in) const {
    const uint32_t splits = step.sequence.splits;
    const int64_t first = step.sequence.first_partial + step.row, pitch = Rows(step.sequence);
    const LocalTensor<float> softmax = At<float>(in), outs = softmax[2 * kWeights];
    for (uint32_t i = 0; i < 2; ++i) {
      Load(softmax[i * kWeights], ArrayAt<float>(t_.partial_softmax)[i * t_.partial_rows + first],
           {splits, step.rows, pitch, kMergeRows});
    }
    const GlobalTensor<float> from = ArrayAt<float>(t_.partial_out)[first * t_.value_pitch];
    const uint32_t floats = kMergeRows * step.pitch;
    if (step.pitch == t_.value_pitch) {
      Load(outs, from, {splits, step.rows * step.pitch, pitch * t_.value_pitch, floats});
      return;
    }
    for (uint32_t row = 0; row < step.rows; ++row) {
      Load(outs[row * step.pitch], from[row * t_.value_pitch + step.col],
           {splits, step.cols, pitch * t_.value_pitch, floats});
    }
  }

  __aicore__ inline void Compute(const Step& step, const Buffer& in, const Buffer& out,
                                 const Buffer& scratch) const {
    const uint32_t splits = step.sequence.splits, count = splits * kMergeRows;
    const LocalTensor<float> sums = At<float>(in), weights = sums[kWeights];
    const LocalTensor<float> outs = weights[kWeights];
    const LocalTensor<float> max = At<float>(scratch), shift = max[kMergeRows];
    const LocalTensor<float> sum = shift[kMergeRows], inverse = sum[kMergeRows];
    const LocalTensor<float> blocks = inverse[kMergeRows];
    const Lines<> by_split{weights, kMergeRows}, by_row{outs, step.pitch};
    ReduceColumns<Binary::kMax>(max, weights, blocks, splits, kMergeRows);
    AscendC::Maxs(shift, max, kLowestFloat, kMergeRows);  // Keeps -inf - -inf out.
    VectorBarrier();
    Apply<Binary::kSub>(by_split, by_split, {shift, 0}, splits, kMergeRows);
    AscendC::Exp(weights, weights, count);
    VectorBarrier();
    AscendC::Mul(weights, weights, sums, count);
    VectorBarrier();
    ReduceColumns<Binary::kAdd>(sum, weights, blocks, splits, kMergeRows);
    if (step.col == 0) Statistics<kMergeRows>{At<float>(out)}.Compute(t_, max, sum, kMergeRows);
    InvertSums(inverse, 1.0f, sum, shift, kMergeRows);
    Apply<Binary::kMul>(by_split, by_split, {inverse, 0}, splits, kMergeRows);
    SpreadOverBlocks(blocks, weights, count);
    Apply<Binary::kMul>(by_row, by_row, {blocks, kBlockFloats, 0}, count, step.pitch);
    ReduceColumns<Binary::kAdd>(outs, outs, outs, splits, kMergeRows * step.pitch);
    Narrow(At<T>(out, kStatisticsBytes), outs, kMergeRows * step.pitch);
  }

  __aicore__ inline void CopyOut(const Step& step, const Buffer& out) const {
    const uint32_t queries = step.sequence.queries;
    const Panel heads{step.row / queries, 0, kMergeRows, queries, {}};
    const HeadRuns runs(heads, step.row % queries, step.rows);
    StoreOut(t_, step.sequence, runs, At<T>(out, kStatisticsBytes), step.pitch, step.col,
             step.cols);
    if (step.col == 0) Statistics<kMergeRows>{At<float>(out)}.Write(t_, step.sequence, runs);
  }

 private:
  __aicore__ inline uint32_t Rows(const Sequence& sequence) const {
    return p_.heads * sequence.queries;
  }

  const Tiling& t_;
  const Problem& p_;
  SplitWalk walk_;
  SplitSequence sequence_{};
  uint32_t number_, steps_ = 0;  // This core's next step, among those of the sequence.
  uint32_t pitch_ = 0, strips_ = 0;
};

}  // namespace ascend_ops::attention::forward
