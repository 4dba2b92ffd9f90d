// From a row's maximum and sum to its statistics, and from rows in UB to their places.
#pragma once

#include "attention/forward/tasks.h"
#include "torch_ascend_ops/detail/rows.h"

namespace ascend_ops::attention::forward {

// inverse = numerator / sum. A sum is 0, NaN or about 1 at least. The inverse of 0 is merely
// finite.
__aicore__ inline void InvertSums(const LocalTensor<float>& inverse, float numerator,
                                  const LocalTensor<float>& sum, const LocalTensor<float>& work,
                                  uint32_t rows) {
  AscendC::Duplicate(inverse, numerator, rows);
  AscendC::Maxs(work, sum, 0.5f, rows);
  VectorBarrier();
  AscendC::Div(inverse, inverse, work, rows);
  VectorBarrier();
}

// Cuts `rows` rows of a panel, from its row `first`, into runs of one head each.
class HeadRuns {
 public:
  __aicore__ inline HeadRuns(const Panel& panel, uint32_t first, uint32_t rows)
      : head_(panel.head + first / panel.queries),
        first_query_(panel.query),
        queries_(panel.queries),
        along_(first % panel.queries),
        rows_(rows) {}

  __aicore__ inline bool Done() const { return row_ == rows_; }

  __aicore__ inline void Next() {
    row_ += Rows();
    along_ = 0;
    ++head_;
  }

  __aicore__ inline uint32_t Row() const { return row_; }  // Counts from `first`.
  __aicore__ inline uint32_t Rows() const { return Lesser(rows_ - row_, queries_ - along_); }
  __aicore__ inline uint32_t AllRows() const { return rows_; }
  __aicore__ inline uint32_t QueriesOfHead() const { return queries_; }
  __aicore__ inline int64_t Head() const { return head_; }
  __aicore__ inline int64_t Query() const { return first_query_ + along_; }

 private:
  int64_t head_, first_query_;
  uint32_t queries_, along_, rows_, row_ = 0;
};

// Stores `cols` columns of out from `col` on. The rows lie `pitch` apart in UB.
template <typename T>
__aicore__ inline void StoreOut(const Tiling& t, const Sequence& sequence, HeadRuns runs,
                                const LocalTensor<T>& out, uint32_t pitch, uint32_t col,
                                uint32_t cols) {
  const bool by_head = runs.QueriesOfHead() == 1;  // One store then takes a row of every head.
  for (; !runs.Done(); runs.Next()) {
    const int64_t token = sequence.first_query + runs.Query();
    Store(RowOf<T>(t.out, sequence.query_batch, runs.Head(), token)[col], out[runs.Row() * pitch],
          {by_head ? runs.AllRows() : runs.Rows(), cols,
           by_head ? t.out.head_stride : t.out.token_stride, pitch});
    if (by_head) return;
  }
}

// The statistics of up to kRows rows in UB. Each has a column, and then a block for each row.
template <uint32_t kRows>
struct Statistics {
  static constexpr uint32_t kFloats = kRows * (1 + kBlockFloats);  // Of each.

  __aicore__ inline LocalTensor<float> Column(uint32_t which) const {
    return data[which * kFloats];
  }
  __aicore__ inline LocalTensor<float> Blocks(uint32_t which) const { return Column(which)[kRows]; }

  // From the online softmax's state.
  __aicore__ inline void Compute(const Tiling& t, const LocalTensor<float>& max,
                                 const LocalTensor<float>& sum, uint32_t rows) const {
    AscendC::Ln(Column(kLse), sum, rows);
    VectorBarrier();
    AscendC::Add(Column(kLse), Column(kLse), max, rows);
    VectorBarrier();
    if (t.statistic_count > 1) {
      // sum * exp(max - lse), with the bounds making it 1 where lse is -inf.
      const LocalTensor<float> weights = Column(kWeightSum), work = Column(kMaxScore);
      AscendC::Maxs(weights, max, kLowestFloat, rows);
      AscendC::Maxs(work, Column(kLse), kLowestFloat, rows);
      VectorBarrier();
      AscendC::Sub(weights, weights, work, rows);
      VectorBarrier();
      AscendC::Exp(weights, weights, rows);
      AscendC::Maxs(work, sum, 1.0f, rows);
      VectorBarrier();
      AscendC::Mul(weights, weights, work, rows);
      VectorBarrier();
      CopyElements(Column(kMaxScore), max, rows);
    }
    for (uint32_t i = 0; i < t.statistic_count; ++i) SpreadOverBlocks(Blocks(i), Column(i), rows);
  }

  // A store starts on a block of UB, so runs that do not are taken from the blocks. Whole heads are
  // adjacent in global memory too, and go in one store.
  __aicore__ inline void Write(const Tiling& t, const Sequence& sequence, HeadRuns runs) const {
    const bool adjacent = runs.QueriesOfHead() == t.problem.query_tokens;
    for (; !runs.Done(); runs.Next()) {
      const int64_t index = StatisticIndex(t.problem, sequence, runs.Head(), runs.Query());
      for (uint32_t i = 0; i < t.statistic_count; ++i) {
        const GlobalTensor<float> to = ArrayAt<float>(t.statistics[i])[index];
        if (runs.Row() % kBlockFloats == 0) {
          Store(to, Column(i)[runs.Row()], Run(adjacent ? runs.AllRows() : runs.Rows()));
        } else {
          Store(to, Blocks(i)[runs.Row() * kBlockFloats], {runs.Rows(), 1, 1, kBlockFloats});
        }
      }
      if (adjacent) return;
    }
  }

  LocalTensor<float> data;
};

}  // namespace ascend_ops::attention::forward
