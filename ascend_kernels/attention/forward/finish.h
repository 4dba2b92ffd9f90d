// What a vector core makes of its rows' softmax state after a panel's last step.
#pragma once

#include "attention/forward/results.h"
#include "attention/forward/walk.h"
#include "torch_ascend_ops/softmax.h"

namespace ascend_ops::attention::forward {

// A column, and a block for each of its rows.
constexpr uint32_t kSpreadFloats = Statistics<kCoreRows>::kFloats;

// A vector core's part of a panel.
struct Rows {
  uint32_t first, count;
};

// Lets a store read what the vector pipe has written.
template <typename Queue, typename U>
__aicore__ inline LocalTensor<U> Release(Queue& queue, const LocalTensor<U>& tensor) {
  queue.EnQue(tensor);
  return queue.template DeQue<U>();
}

// Of the panel's first row, among the splits' results.
__aicore__ inline int64_t PartialRow(const Tiling& t, const Step& step) {
  const SplitSequence& s = step.task->sequence;
  return s.first_partial + (step.task->split * t.problem.heads + step.Rows().head) * s.queries;
}

class Finisher {
 public:
  __aicore__ inline Finisher(const Tiling& tiling, AscendC::TPipe& pipe)
      : t_(tiling), p_(tiling.problem) {
    pipe.InitBuffer(statistics_, 1, t_.statistic_count * kSpreadFloats * sizeof(float));
  }

  // Stores the statistics. Leaves a block for each row in `inverse`, and in `seen`: 0 if its sum
  // is, else 1.
  __aicore__ inline void Finish(const Step& step, const Rows& mine, const SoftmaxState& state,
                                const LocalTensor<float>& inverse,
                                const LocalTensor<int32_t>& seen) {
    constexpr uint32_t kColumn = kCoreRows * kBlockFloats;  // It lies behind the blocks.
    if (IsBad(*step.task)) {
      AscendC::Duplicate(state.sum, __builtin_nanf(""), mine.count);
      VectorBarrier();
    }
    AscendC::Abs(seen[kColumn].ReinterpretCast<float>(), state.sum, mine.count);
    InvertSums(inverse[kColumn], p_.dropout_scale, state.sum, inverse, mine.count);
    AscendC::Mins(seen[kColumn], seen[kColumn], 1, mine.count);
    SpreadOverBlocks(inverse, inverse[kColumn], mine.count);
    SpreadOverBlocks(seen, seen[kColumn], mine.count);
    Statistics<kCoreRows> statistics{statistics_.template AllocTensor<float>()};
    LocalTensor<float>& data = statistics.data;
    if (step.task->sequence.splits > 1) {
      CopyElements(data, state.sum, 2 * kCoreRows);  // The maxima follow.
      data = Release(statistics_, data);
      Store(ArrayAt<float>(t_.partial_softmax)[PartialRow(t_, step) + mine.first], data,
            {2, mine.count, PartialRows(t_), kCoreRows});
    } else {
      statistics.Compute(t_, state.max, state.sum, mine.count);
      data = Release(statistics_, data);
      statistics.Write(t_, step.task->sequence, {step.Rows(), mine.first, mine.count});
    }
    statistics_.FreeTensor(data);
  }

 private:
  // A split looks at its own pages only. Its NaN reaches the others in the merge.
  __aicore__ inline bool IsBad(const Task& task) {
    const Sequence& sequence = task.sequence;
    if (sequence.standing != Standing::kGood) return sequence.standing == Standing::kBad;
    if (sequence.index != checked_sequence_ || task.split != checked_split_) {
      pages_exist_ = PagesExist(p_, sequence, task.keys);
      checked_sequence_ = sequence.index;
      checked_split_ = task.split;
    }
    return !pages_exist_;
  }

  const Tiling& t_;
  const Problem& p_;
  AscendC::TQue<TPosition::VECOUT, 1> statistics_;
  int64_t checked_sequence_ = -1, checked_split_ = 0;
  bool pages_exist_ = true;
};

}  // namespace ascend_ops::attention::forward
