// Hides the scores outside the band of diagonals, with a mask that is made on the core.
#pragma once

#include "attention/tile.h"

namespace ascend_ops::attention {

constexpr uint32_t kDiagonalRows = 16;
constexpr uint32_t kDiagonalFloats = kDiagonalRows * kRepeatFloats;
constexpr uint32_t kBandBytes = kDiagonalFloats * sizeof(float) + BitsBytes(kDiagonalFloats);

class Band {
 public:
  __aicore__ inline Band(const Problem& problem, AscendC::TPipe& pipe)
      : p_(problem),
        diagonals_(Reserve<TPosition::VECCALC, float>(pipe, kBandBytes)),
        choice_(diagonals_[kDiagonalFloats].ReinterpretCast<uint8_t>()) {
    Ramp(diagonals_, kRepeatFloats, 1.0f);
    ExtendRows(diagonals_, kDiagonalFloats, kRepeatFloats, -1.0f);
  }

  __aicore__ inline void Hide(const LocalTensor<float>& x, const Sequence& sequence,
                              const ScoreTile& tile) const {
    for (uint32_t i = 0; i < tile.span_count; ++i) {
      const KeySpan span = tile.Span(i);
      const int64_t corner = span.key - tile.query - sequence.shift;  // The first score's diagonal.
      for (uint32_t row = 0; row < tile.rows; row += kDiagonalRows) {
        const Lines<> lines{x[row * tile.pitch + span.column], tile.pitch};
        const uint32_t rows = Lesser(tile.rows - row, kDiagonalRows);
        HideAfter(lines, rows, span.keys, p_.max_diagonal - corner + row);
        HideBefore(lines, rows, span.keys, p_.min_diagonal - corner + row);
      }
    }
  }

 private:
  // Hides the columns after last + row. Only the strips of 64 that the edge crosses need a Select.
  __aicore__ inline void HideAfter(const Lines<>& x, uint32_t rows, uint32_t keys,
                                   int64_t last) const {
    if (last + 1 >= keys) return;
    const uint32_t end = RoundUp(keys, kRepeatFloats);
    uint32_t col = Greater<int64_t>(last + 1, 0) / kRepeatFloats * kRepeatFloats;
    for (; col < end && col < last + rows; col += kRepeatFloats) {
      KeepInStrip(x, rows, col, AscendC::CMPMODE::LE, last);
    }
    FillColumns(x, rows, col, end, -kInfinity);
  }

  // Hides the columns before first + row.
  __aicore__ inline void HideBefore(const Lines<>& x, uint32_t rows, uint32_t keys,
                                    int64_t first) const {
    if (first + rows <= 1) return;
    const uint32_t end = RoundUp(keys, kRepeatFloats);
    uint32_t col = Lesser<int64_t>(Greater<int64_t>(first, 0), end) / kRepeatFloats * kRepeatFloats;
    FillColumns(x, rows, 0, col, -kInfinity);
    for (; col < end && col + 1 < first + rows; col += kRepeatFloats) {
      KeepInStrip(x, rows, col, AscendC::CMPMODE::GE, first);
    }
  }

  // Keeps the scores of a strip whose column - row compares so with `edge`.
  __aicore__ inline void KeepInStrip(const Lines<>& x, uint32_t rows, uint32_t col,
                                     AscendC::CMPMODE mode, int64_t edge) const {
    AscendC::CompareScalar(choice_, diagonals_, ToFloat(static_cast<int32_t>(edge - col)), mode,
                           rows * kRepeatFloats);
    VectorBarrier();
    const uint8_t stride = x.pitch / kBlockFloats;
    AscendC::Select(x.data[col], choice_, x.data[col], -kInfinity,
                    AscendC::SELMODE::VSEL_TENSOR_SCALAR_MODE, uint64_t{kRepeatFloats},
                    static_cast<uint8_t>(rows),
                    AscendC::BinaryRepeatParams(1, 1, 1, stride, stride, stride));
    VectorBarrier();
  }

  const Problem& p_;
  LocalTensor<float> diagonals_;  // [kDiagonalRows, 64] of column - row.
  Bits choice_;
};

}  // namespace ascend_ops::attention
