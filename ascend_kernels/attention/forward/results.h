// From a row's maximum and sum to its lse, and from rows in UB to their places in out and lse.
#pragma once

#include "attention/forward/walk.h"
#include "torch_ascend_ops/detail/rows.h"

namespace ascend_ops::attention::forward {

// lse = max + log(sum), and inverse = 1 / sum. A sum is 0, NaN or about 1 at least. The inverse of
// 0 is merely finite.
__aicore__ inline void FinishStatistics(const LocalTensor<float>& lse,
                                        const LocalTensor<float>& inverse,
                                        const LocalTensor<float>& max,
                                        const LocalTensor<float>& sum, uint32_t rows) {
  AscendC::Duplicate(inverse, 1.0f, rows);
  AscendC::Maxs(lse, sum, 0.5f, rows);
  VectorBarrier();
  AscendC::Div(inverse, inverse, lse, rows);
  VectorBarrier();
  AscendC::Ln(lse, sum, rows);
  VectorBarrier();
  AscendC::Add(lse, lse, max, rows);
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
  for (; !runs.Done(); runs.Next()) {
    const int64_t token = sequence.first_query + runs.Query();
    Store(RowOf<T>(t.out, sequence.query_batch, runs.Head(), token)[col], out[runs.Row() * pitch],
          {runs.Rows(), cols, t.out.token_stride, pitch});
  }
}

// A store starts on a block of UB, so runs that do not are taken from `spread`, which has a block
// for each row.
__aicore__ inline void StoreLse(const Tiling& t, const Sequence& sequence, HeadRuns runs,
                                const LocalTensor<float>& lse, const LocalTensor<float>& spread) {
  for (; !runs.Done(); runs.Next()) {
    const GlobalTensor<float> to =
        ArrayAt<float>(t.lse)[StatisticIndex(t.problem, sequence, runs.Head(), runs.Query())];
    if (runs.Row() % kBlockFloats == 0) {
      Store(to, lse[runs.Row()], Run(runs.Rows()));
    } else {
      Store(to, spread[runs.Row() * kBlockFloats], {runs.Rows(), 1, 1, kBlockFloats});
    }
  }
}

}  // namespace ascend_ops::attention::forward
