// A program's kStepSum and kStepSumDiagonal. A vector core reduces its part of a block in UB, along
// each axis that a sum does not depend on, and adds the result to global memory atomically.
#pragma once

#include "attention/backward/select.h"
#include "attention/backward/tiling.h"
#include "attention/tile.h"

namespace ascend_ops::attention::backward {

// Sums over queries are kept in UB until the block ends, in eight lines each. Row r adds to line
// r % 8. A diagonal moves one column with each row, so by a whole block from one such row to the
// next, which a vector instruction can follow. The copies out, which need no alignment in global
// memory, make up for the lines' own offsets.
constexpr uint32_t kSumLines = kBlockFloats;
constexpr uint32_t kSumPitch = kSide + kCoreRows + kBlockFloats;  // Off the banks' cycle.
constexpr uint32_t kKeptSumFloats = kSumLines * kSumPitch;

inline uint32_t ProgramSumsBytes(const Tiling& t) {
  return t.sum_count ? (t.step_floats + t.kept_sums * kKeptSumFloats) * sizeof(float) : 0;
}

class ProgramSums {
 public:
  __aicore__ inline ProgramSums(const Tiling& tiling, AscendC::TPipe& pipe) : t_(tiling) {
    if (!t_.sum_count) return;
    leaving_ = Reserve<TPosition::VECCALC, float>(
        pipe, (t_.step_floats + t_.kept_sums * kKeptSumFloats) * sizeof(float));
  }

  // `whole` is this core's part of a block.
  __aicore__ inline void BeginBlock(const Sequence& sequence, const ScoreTile& whole) {
    sequence_ = &sequence;
    whole_ = whole;
    if (!t_.kept_sums) return;
    Order<HardEvent::MTE3_V>();
    for (uint32_t i = 0; i < t_.kept_sums; ++i) AscendC::Duplicate(Kept(i), 0.0f, kKeptSumFloats);
    VectorBarrier();
  }

  // The next steps are on `rows` rows from `row` of the core's part. `counted` marks the scores
  // whose probability is not 0, and `work` has room for their floats.
  __aicore__ inline void BeginTile(uint32_t row, uint32_t rows, const Bits& counted,
                                   const LocalTensor<float>& work) {
    row_ = row;
    rows_ = rows;
    counted_ = counted;
    work_ = work;
  }

  // For Interpreter::Run.
  __aicore__ inline void operator()(const ProgramStep& step, const LocalTensor<float>& values) {
    const ProgramSum& sum = t_.sums[step.b];
    const bool by_token = sum.to.token_stride != 0, by_key = sum.to.column_stride != 0;
    const Lines<> terms{by_token && by_key ? leaving_ : work_, whole_.pitch};
    if (by_token) Order<HardEvent::MTE3_V>();
    ZeroUnless(terms.data, values, counted_, rows_ * whole_.pitch);
    if (by_token) {
      if (!by_key) SumRows(leaving_, terms, rows_, sum.to.token_stride == 1 ? 1 : kBlockFloats);
      const uint32_t pitch = by_key ? whole_.pitch : sum.to.token_stride == 1 ? 1 : kBlockFloats;
      Add(sum, leaving_, {rows_, by_key ? whole_.keys : 1, sum.to.token_stride, pitch}, row_, 0);
      return;
    }
    for (uint32_t done = 0; done < rows_;) {
      const uint32_t row = row_ + done, line = row % kSumLines;
      const uint32_t lines = Lesser(kSumLines - line, rows_ - done);
      const Lines<> kept{Kept(sum.kept)[line * kSumPitch + (sum.by_diagonal ? Lead(row) : 0)],
                         kSumPitch};
      Apply<Binary::kAdd>(kept, kept, {terms.data[done * terms.pitch], terms.pitch}, lines,
                          whole_.keys);
      done += lines;
    }
  }

  __aicore__ inline void EndBlock() {
    if (!t_.kept_sums || whole_.rows == 0) return;
    for (uint32_t i = 0; i < t_.sum_count; ++i) {
      const ProgramSum& sum = t_.sums[i];
      if (!sum.to.address || sum.to.token_stride != 0) continue;
      const LocalTensor<float> kept = Kept(sum.kept);
      const bool by_key = sum.to.column_stride != 0;
      if (!sum.by_diagonal) ReduceColumns<Binary::kAdd>(kept, kept, kept, kSumLines, kSumPitch);
      if (!by_key) SumRows(kept[kSumPitch], {kept, kSumPitch}, 1, 1);
      for (uint32_t line = 0; line < (sum.by_diagonal ? Lesser(kSumLines, whole_.rows) : 1);
           ++line) {
        // The line's last row starts furthest to the left.
        const uint32_t rise =
            sum.by_diagonal ? (whole_.rows - 1 - line) / kSumLines * kSumLines : 0;
        const uint32_t start = sum.by_diagonal ? line * kSumPitch + Lead(rise)
                               : by_key        ? 0
                                               : kSumPitch;
        const int64_t token = sequence_->first_query + whole_.query + line + rise;
        Add(sum, kept[start], Run(by_key ? whole_.keys + rise : 1), 0,
            sum.by_diagonal ? t_.problem.query_tokens - 1 - token : 0);
      }
    }
  }

 private:
  __aicore__ inline LocalTensor<float> Kept(uint32_t index) const {
    return leaving_[t_.step_floats + index * kKeptSumFloats];
  }

  // Where a row starts in its line of a sum by diagonal.
  __aicore__ inline static uint32_t Lead(uint32_t row) {
    return kCoreRows - kSumLines - row / kSumLines * kSumLines;
  }

  // Leaves the rows' sums `stride` floats apart, and spoils the terms.
  __aicore__ inline void SumRows(const LocalTensor<float>& to, const Lines<>& terms, uint32_t rows,
                                 uint32_t stride) const {
    const uint8_t pitch = terms.pitch / kBlockFloats;
    for (uint32_t col = kRepeatFloats; col < whole_.keys; col += kRepeatFloats) {
      AscendC::Add(terms.data, terms.data[col], terms.data,
                   uint64_t{Lesser(whole_.keys - col, kRepeatFloats)}, static_cast<uint8_t>(rows),
                   AscendC::BinaryRepeatParams(1, 1, 1, pitch, pitch, pitch));
      VectorBarrier();
    }
    AscendC::WholeReduceSum(to, terms.data,
                            static_cast<int32_t>(Lesser(whole_.keys, kRepeatFloats)), rows, stride,
                            1, pitch);
    VectorBarrier();
  }

  // `row` and `column` count from the first score of the core's part.
  __aicore__ inline void Add(const ProgramSum& sum, const LocalTensor<float>& from,
                             const Rectangle& area, uint32_t row, int64_t column) const {
    const GlobalTensor<float> to = RowOf<float>(sum.to, sequence_->index, whole_.head,
                                                sequence_->first_query + whole_.query + row);
    Order<HardEvent::V_MTE3>();
    AscendC::SetAtomicAdd<float>();
    Store(to[(sequence_->first_slot + whole_.key + column) * sum.to.column_stride], from, area);
    AscendC::SetAtomicNone();
  }

  const Tiling& t_;
  LocalTensor<float> leaving_;  // A tile on its way out. The kept sums follow it.
  const Sequence* sequence_ = nullptr;
  ScoreTile whole_{};
  uint32_t row_ = 0, rows_ = 0;
  Bits counted_;
  LocalTensor<float> work_;
};

}  // namespace ascend_ops::attention::backward
