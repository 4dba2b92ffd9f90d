// What a vector core makes of its rows' softmax state after a panel's last step.
#pragma once

#include "attention/forward/results.h"
#include "attention/forward/rings.h"
#include "attention/forward/softmax.h"
#include "attention/forward/walk.h"

namespace ascend_ops::attention::forward {

// A column, and a block for each of its rows.
constexpr uint32_t kSpreadFloats = Statistics<kCoreRows>::kFloats;

// A vector core's part of a panel.
struct Rows {
  uint32_t first, count;
};

// Of the panel's first row, among the splits' results.
__aicore__ inline int64_t PartialRow(const Tiling& t, const Step& step) {
  const SplitSequence& s = step.task->sequence;
  const Panel& panel = step.Rows();
  return s.first_partial + (step.task->split * t.problem.heads + panel.head) * s.queries +
         panel.query;
}

class Finisher {
 public:
  __host_aicore__ inline static uint32_t Floats(const Tiling& t) {
    return 2 * t.statistic_count * kSpreadFloats;
  }

  __aicore__ inline Finisher(const Tiling& tiling, AscendC::TPipe& pipe)
      : t_(tiling), p_(tiling.problem), statistics_(pipe, 2, Floats(tiling) / 2) {}

  __aicore__ inline void Close(AscendC::TPipe& pipe) { statistics_.Close(pipe); }

  // Stores the statistics. Leaves a block for each row in `factors`, which turn totals into out,
  // and in `seen`: 0 if its sum is, else 1.
  __aicore__ inline void Finish(const Step& step, const Rows& mine, const RowState& state,
                                const LocalTensor<float>& factors,
                                const LocalTensor<int32_t>& seen) {
    constexpr uint32_t kColumn = kCoreRows * kBlockFloats;  // It lies behind the blocks.
    const Task& task = *step.task;
    const bool sinks = p_.sinks && task.split == 0 && task.sequence.bounds == Bounds::kValid;
    const bool shifted = sinks || !step.first;
    if (shifted) ShiftToMaximum(step, mine, state, sinks, factors);
    if (IsBad(task)) {
      AscendC::Duplicate(state.sum, __builtin_nanf(""), mine.count);
      VectorBarrier();
    }
    AscendC::Abs(seen[kColumn].ReinterpretCast<float>(), state.sum, mine.count);
    InvertSums(factors[kColumn], p_.dropout_scale, state.sum, factors, mine.count);
    if (shifted) AscendC::Mul(factors[kColumn], factors[kColumn], state.shift, mine.count);
    AscendC::Mins(seen[kColumn], seen[kColumn], 1, mine.count);
    VectorBarrier();
    SpreadOverBlocks(factors, factors[kColumn], mine.count);
    SpreadOverBlocks(seen, seen[kColumn], mine.count);
    const Statistics<kCoreRows> statistics{statistics_.BeginFill()};
    if (task.sequence.splits > 1) {
      CopyElements(statistics.data, state.sum, 2 * kCoreRows);  // The maxima follow.
      statistics_.HandOver();
      Store(ArrayAt<float>(t_.partial_softmax)[PartialRow(t_, step) + mine.first], statistics.data,
            {2, mine.count, t_.partial_rows, kCoreRows});
    } else {
      statistics.Compute(t_, state.max, state.sum, mine.count);
      statistics_.HandOver();
      statistics.Write(t_, task.sequence, {step.Rows(), mine.first, mine.count});
    }
    statistics_.EndUse();
  }

 private:
  // Makes the sums relative to the maxima, and leaves the factor that this took in place of the
  // shifts. A sink is a score that has no value.
  __aicore__ inline void ShiftToMaximum(const Step& step, const Rows& mine, const RowState& state,
                                        bool with_sinks, const LocalTensor<float>& work) const {
    const LocalTensor<float> sinks = work[kCoreRows];
    if (with_sinks) {
      for (HeadRuns runs(step.Rows(), mine.first, mine.count); !runs.Done(); runs.Next()) {
        uint64_t lanes[2] = {~uint64_t{0} >> (kRepeatFloats - runs.Rows()) << runs.Row(), 0};
        AscendC::Duplicate(sinks, ArrayAt<float>(p_.sinks).GetValue(runs.Head()), lanes, 1, 1,
                           kRepeatBlocks);
        VectorBarrier();
      }
      AscendC::Max(state.max, state.max, sinks, mine.count);
      VectorBarrier();
    }
    AscendC::Maxs(work, state.max, kLowestFloat, mine.count);
    VectorBarrier();
    WeighAgainst(state.shift, work, mine.count);
    AscendC::Mul(state.sum, state.sum, state.shift, mine.count);
    VectorBarrier();
    if (!with_sinks) return;
    WeighAgainst(sinks, work, mine.count);
    AscendC::Add(state.sum, state.sum, sinks, mine.count);
    VectorBarrier();
  }

  // x = exp(x - max)
  __aicore__ inline static void WeighAgainst(const LocalTensor<float>& x,
                                             const LocalTensor<float>& max, uint32_t rows) {
    AscendC::Sub(x, x, max, rows);
    VectorBarrier();
    AscendC::Exp(x, x, rows);
    VectorBarrier();
  }

  // A split looks at its own pages only. Its NaN reaches the others in the merge.
  __aicore__ inline bool IsBad(const Task& task) {
    const Sequence& sequence = task.sequence;
    if (sequence.bounds != Bounds::kValid) return sequence.bounds == Bounds::kInvalid;
    if (sequence.index != checked_sequence_ || task.split != checked_split_) {
      pages_exist_ = PagesExist(p_, sequence, task.keys);
      checked_sequence_ = sequence.index;
      checked_split_ = task.split;
    }
    return !pages_exist_;
  }

  const Tiling& t_;
  const Problem& p_;
  StoreRing statistics_;
  int64_t checked_sequence_ = -1, checked_split_ = 0;
  bool pages_exist_ = true;
};

}  // namespace ascend_ops::attention::forward
