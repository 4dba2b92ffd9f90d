// With a BlockMap only the device knows where the work lies. The first launch weighs each row of
// the grid. From that, every cube core finds an equal share, and reads the states of its own rows
// alone.
#pragma once

#include "attention/backward/parts.h"
#include "attention/tile.h"

namespace ascend_ops::attention::backward {

// In proportion to the bytes that a part moves: 3 for a quarter of the largest cell, 9 for all of
// it.
__aicore__ inline int32_t WeightOf(const Area& part) {
  constexpr uint32_t kHalf = kSide / 2;
  return 1 + 2 * (Length(part.queries) > kHalf ? 2 : 1) * (Length(part.keys) > kHalf ? 2 : 1);
}

// Writes this vector core's elements of tiling.row_weights. It takes every n-th row.
__aicore__ inline void WeighRows(const Tiling& tiling, AscendC::TPipe& pipe) {
  constexpr uint32_t kBatch = 128;  // Weights that leave together, each from a block of UB.
  const LocalTensor<int32_t> weights =
      Reserve<TPosition::VECCALC, int32_t>(pipe, kBatch * kBlockBytes);
  const int64_t cores = AscendC::GetBlockNum();
  LineWalk lines(tiling);
  PartWalk parts(tiling, lines.line());
  int64_t row = 0;  // The next that `lines` yields.
  for (int64_t first = AscendC::GetBlockIdx(); first < tiling.rows; first += kBatch * cores) {
    const uint32_t count = Lesser<int64_t>(DivideUp(tiling.rows - first, cores), kBatch);
    for (uint32_t i = 0; i < count; ++i) {
      for (; row <= first + i * cores; ++row) lines.Next();
      int32_t weight = 0;
      parts.Start();
      for (Area part; parts.Next(part);) weight += WeightOf(part);
      weights.SetValue(i * kBlockFloats, weight);
    }
    Order<HardEvent::S_MTE3>();
    Store(ArrayAt<int32_t>(tiling.row_weights)[first], weights, {count, 1, cores, kBlockFloats});
    Order<HardEvent::MTE3_S>();
  }
}

// The parts of all rows are laid end to end, and cut into equal shares that go round the cores. A
// part belongs to the share in which it starts.
class Shares {
 public:
  __aicore__ inline Shares(const Tiling& tiling, int64_t core, int64_t cores) : t_(tiling) {
    if (!t_.row_weights) return;
    int64_t total = 1;
    for (int64_t row = 0; row < t_.rows; ++row) total += ReadIndex(t_.row_weights, row);
    share_ = DivideUp(total, cores * t_.rounds);
    round_ = cores * share_;
    to_end_ = (core + 1) * share_;
  }

  // Whether this core may have a part of the next row. If so, each part must go through Take.
  __aicore__ inline bool EnterRow() {
    const int64_t weight = ReadIndex(t_.row_weights, row_++);
    if (weight > Greater<int64_t>(to_end_ - share_, 0)) return true;
    to_end_ -= weight;
    return false;
  }

  __aicore__ inline bool Take(const Area& part) {
    const bool mine = to_end_ <= share_;
    for (to_end_ -= WeightOf(part); to_end_ <= 0;) to_end_ += round_;
    return mine;
  }

 private:
  const Tiling& t_;
  int64_t share_ = 0, round_ = 0, row_ = 0;
  int64_t to_end_ = 0;  // The weight from here to the end of this core's present or next share.
};

}  // namespace ascend_ops::attention::backward
