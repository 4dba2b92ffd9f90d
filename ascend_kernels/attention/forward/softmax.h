// The online softmax of a vector core's rows, which seldom has to rescale.
//
// A row's weights are exp(score - shift). The shift starts as the maximum of the row's first step,
// and rises to a later step's only if that exceeds it by more than kShiftSlack. While no shift
// rises, the cube core adds to the totals in global memory and the vector cores never touch them.
#pragma once

#include "attention/forward/tiling.h"
#include "attention/tile.h"
#include "torch_ascend_ops/detail/rows.h"

namespace ascend_ops::attention::forward {

// Rounding shift + slack can double it, and float16 still holds a weight of exp(10).
constexpr float kShiftSlack = 5;

// Columns of kCoreRows floats, one after another.
struct RowState {
  static constexpr uint32_t kFloats = 3 * kCoreRows;

  __aicore__ inline explicit RowState(const LocalTensor<float>& data)
      : sum(data), max(data[kCoreRows]), shift(data[2 * kCoreRows]) {}

  // Of rows that have seen nothing.
  __aicore__ inline void Reset() const {
    AscendC::Duplicate(sum, 0.0f, kCoreRows);
    AscendC::Duplicate(max, -kInfinity, kCoreRows);
    AscendC::Duplicate(shift, kLowestFloat, kCoreRows);
    VectorBarrier();
  }

  LocalTensor<float> sum, max;
  LocalTensor<float> shift;  // Never -inf, which would make hidden scores NaN.
};

// A step calls Start, then Weigh on its chunks of rows in order, and then End.
class OnlineSoftmax {
 public:
  // The limits, the bits, a state for the step, and one for each panel of kSlots tasks.
  __host_aicore__ inline static uint32_t Floats(uint32_t panels) {
    return RoundUp((kSlots * panels + 1) * RowState::kFloats + 2 * kCoreRows, kBankCycleFloats);
  }

  __aicore__ inline OnlineSoftmax(const Tiling& tiling, AscendC::TPipe& pipe,
                                  const LocalTensor<float>& scratch)
      : panels_(tiling.panels),
        scratch_(scratch),
        limits_(Reserve<TPosition::VECCALC, float>(pipe, Floats(panels_) * sizeof(float))),
        steady_(limits_[kCoreRows].ReinterpretCast<uint8_t>()),
        later_(limits_[2 * kCoreRows]),
        state_(later_),
        step_(later_),
        compared_(pipe.AllocEventID<HardEvent::V_S>()) {
    AscendC::Duplicate(limits_, 0.0f, Floats(panels_));  // Compare reads past the last row.
    VectorBarrier();
  }

  __aicore__ inline void Close(AscendC::TPipe& pipe) {
    pipe.ReleaseEventID<HardEvent::V_S>(compared_);
  }

  __aicore__ inline RowState State(uint32_t task_slot, uint32_t panel) const {
    return RowState(later_.sum[(1 + task_slot * panels_ + panel) * RowState::kFloats]);
  }

  __aicore__ inline void Start(const RowState& state, uint32_t rows, bool first) {
    state_ = state;
    step_ = first ? state : later_;
    rows_ = rows;
    first_ = first;
    if (!first) AscendC::Adds(limits_, state.shift, kShiftSlack, rows);
  }

  // Turns the scores of the rows from `row` on into weights. The tile's rows are whole repeats,
  // at most kMaxRepeats in all.
  __aicore__ inline void Weigh(const LocalTensor<float>& x, uint32_t row, const TileShape& tile) {
    FillColumns<float>({x, tile.cols}, tile.rows, tile.valid_cols, tile.cols, -kInfinity);
    const LocalTensor<float> max = step_.max[row], shift = step_.shift[row];
    Reduce<Binary::kMax>(max, x, tile);
    if (first_) {
      AscendC::Maxs(shift, max, kLowestFloat, tile.rows);
    } else {
      // Compare leaves both its bits and its lanes in registers, where Select takes them from.
      const AscendC::BinaryRepeatParams dense;
      AscendC::Compare(max, limits_[row], AscendC::CMPMODE::LE, uint64_t{tile.rows}, dense);
      VectorBarrier();
      AscendC::Select<float, AscendC::SELMODE::VSEL_CMPMASK_SPR>(shift, state_.shift[row], max, 1,
                                                                 dense);
    }
    VectorBarrier();
    if (!first_ && row + tile.rows == rows_) {  // Early, so that End need not wait for the weights.
      AscendC::Compare(steady_, step_.shift, state_.shift, AscendC::CMPMODE::EQ, kCoreRows);
      AscendC::SetFlag<HardEvent::V_S>(compared_);
    }
    Subtract(x, shift, tile);
    AscendC::Exp(x, x, tile.rows * tile.cols);
    VectorBarrier();
    Reduce<Binary::kAdd>(step_.sum[row], x, tile);
  }

  // Returns whether a shift has risen. Factors() then says what to multiply each row's total by.
  __aicore__ inline bool End() {
    if (first_) return false;
    AscendC::Max(state_.max, state_.max, step_.max, rows_);
    AscendC::WaitFlag<HardEvent::V_S>(compared_);
    const bool risen = ~steady_.ReinterpretCast<uint64_t>().GetValue(0) << (kCoreRows - rows_) != 0;
    Order<HardEvent::S_V>();
    if (risen) {
      AscendC::Sub(Factors(), state_.shift, step_.shift, rows_);
      VectorBarrier();
      AscendC::Exp(Factors(), Factors(), rows_);
      CopyElements(state_.shift, step_.shift, rows_);
      AscendC::Mul(state_.sum, state_.sum, Factors(), rows_);
      VectorBarrier();
    }
    AscendC::Add(state_.sum, state_.sum, step_.sum, rows_);
    VectorBarrier();
    return risen;
  }

  __aicore__ inline LocalTensor<float> Factors() const { return limits_; }

 private:
  static_assert(kCoreRows == kRepeatFloats, "a column is one repeat, and its bits are one word");

  // ReduceRows and ApplyToRows take any tile. These two are a third of their code, which keeps the
  // loop over the chunks within the instruction cache.
  template <Binary kOp>
  __aicore__ inline void Reduce(const LocalTensor<float>& to, const LocalTensor<float>& x,
                                const TileShape& tile) const {
    const uint32_t blocks = tile.cols / kBlockFloats;
    ascend_ops::detail::IssueBlockReduce<kOp>(scratch_, x, int32_t{kRepeatFloats},
                                              tile.rows * tile.cols / kRepeatFloats, 1, 1,
                                              kRepeatBlocks);
    VectorBarrier();
    ascend_ops::detail::ReduceLines<kOp>(to, {scratch_, blocks}, scratch_[tile.rows * blocks],
                                         tile.rows, blocks);
  }

  // With a block of its row's shift for each repeat, one instruction covers the tile.
  __aicore__ inline void Subtract(const LocalTensor<float>& x, const LocalTensor<float>& shift,
                                  const TileShape& tile) const {
    const uint32_t strips = tile.cols / kRepeatFloats;
    const LocalTensor<float> of_rows = scratch_[tile.rows * strips * kBlockFloats];
    SpreadOverBlocks(of_rows, shift, tile.rows);
    AscendC::Copy(scratch_, of_rows, uint64_t{strips * kBlockFloats},
                  static_cast<uint8_t>(tile.rows), AscendC::CopyRepeatParams(1, 0, strips, 1));
    VectorBarrier();
    AscendC::Sub(x, x, scratch_, uint64_t{kRepeatFloats}, static_cast<uint8_t>(tile.rows * strips),
                 AscendC::BinaryRepeatParams(1, 1, 0, kRepeatBlocks, kRepeatBlocks, 1));
    VectorBarrier();
  }

  uint32_t panels_;
  LocalTensor<float> scratch_;
  LocalTensor<float> limits_;  // How large each row's scores may be for its shift to stay.
  Bits steady_;                // Whether each row's shift has stayed.
  RowState later_;             // Of a step alone, unless it is its panel's first.
  RowState state_, step_;      // The panel's, and where this step writes.
  AscendC::TEventID compared_;
  uint32_t rows_ = 0;
  bool first_ = true;
};

}  // namespace ascend_ops::attention::forward
