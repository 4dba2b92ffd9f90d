// The vector cores' part of a block: p and grad_score from the cube's two products. Each core takes
// half of the rows.
#pragma once

#include "attention/backward/select.h"
#include "attention/backward/walk.h"
#include "attention/scores.h"
#include "common/pipeline.h"
#include "torch_ascend_ops/detail/rows.h"

namespace ascend_ops::attention::backward {

constexpr uint32_t kStepFloats = 4096;  // Of each square.
constexpr uint32_t kCoreRows = kLongestSide / 2;

// Offsets in floats. Each square starts half a cycle of the bank groups after the one before it.
struct StepLayout {
  static constexpr uint32_t kSquare = kStepFloats + kBankCycleFloats / 2;
  // The input. A block's first step brings lse and delta for all of the core's rows.
  static constexpr uint32_t kGradWeights = kSquare;
  static constexpr uint32_t kLse = 2 * kSquare;
  static constexpr uint32_t kDelta = kLse + kCoreRows;
  static constexpr uint32_t kIn = kDelta + kCoreRows;
  // The scratch, where they stay with a block for each row.
  static constexpr uint32_t kSlopes = 0;
  static constexpr uint32_t kLseBlocks = kSquare;
  static constexpr uint32_t kDeltaBlocks = kLseBlocks + kCoreRows * kBlockFloats;
  static constexpr uint32_t kChoice = kDeltaBlocks + kCoreRows * kBlockFloats;
  static constexpr uint32_t kScratch = kChoice + kStepFloats / 32;
};

__aicore__ inline BufferSizes StepBuffers() {
  return {StepLayout::kIn * sizeof(float), kStepFloats * sizeof(float),
          StepLayout::kScratch * sizeof(float)};
}

// Cuts this vector core's half of some rows into steps.
class HalfOfRows {
 public:
  struct Step {
    uint32_t row, rows;
    bool stores;
  };

  __aicore__ inline HalfOfRows(uint32_t rows, uint32_t step_rows)
      : begin_(AscendC::GetSubBlockIdx() * UpperHalf(rows)),
        end_(Lesser(begin_ + UpperHalf(rows), rows)),
        row_(begin_),
        step_rows_(step_rows) {}

  __aicore__ inline bool Next(Step& step) {
    step = {row_, Lesser(step_rows_, end_ - row_), true};
    row_ += step.rows;
    return step.rows > 0;
  }

 protected:
  const uint32_t begin_, end_;

 private:
  uint32_t row_, step_rows_;
};

// A kernel for RunPipeline: copies a block's keys into its slot, with zeros for NaN and infinity. A
// query that sees such a key still gets NaN, from its score.
template <typename T>
class FiniteKeys : public HalfOfRows {
 public:
  __aicore__ inline FiniteKeys(const Tiling& tiling, const Block& block, const Slot& slot)
      : HalfOfRows(block.keys, 2 * kStepFloats / tiling.grad_key.pitch),
        p_(tiling.problem),
        block_(block),
        pitch_(tiling.grad_key.pitch),
        to_(ArrayAt<T>(slot.keys)) {}

  __aicore__ inline void CopyIn(const Step& step, const Buffer& in) const {
    for (uint32_t row = 0; row < step.rows;) {
      const KeyRun run =
          LocateKeys(p_, block_.sequence, block_.key + step.row + row, step.rows - row);
      Load(At<T>(in)[row * pitch_], RowOf<T>(p_.key, run.batch, block_.key_head, run.token),
           {run.keys, p_.width, p_.key.token_stride, pitch_});
      row += run.keys;
    }
  }

  // There is no arithmetic on bfloat16, so this works on the bits.
  __aicore__ inline void Compute(const Step& step, const Buffer& in, const Buffer& out,
                                 const Buffer&) const {
    constexpr int16_t kInfinityBits = std::is_same_v<T, half> ? 0x7C00 : 0x7F80;
    const int32_t count = step.rows * pitch_;
    const LocalTensor<uint16_t> keys = At<uint16_t>(in), bits = At<uint16_t>(out);
    const LocalTensor<int16_t> excess = At<int16_t>(out);
    AscendC::ShiftLeft(bits, keys, uint16_t{1}, count);
    VectorBarrier();
    AscendC::ShiftRight(bits, bits, uint16_t{1}, count);
    VectorBarrier();
    AscendC::Adds(excess, excess, int16_t{-kInfinityBits}, count);
    VectorBarrier();
    AscendC::ShiftRight(excess, excess, int16_t{15}, count);  // All ones where finite.
    VectorBarrier();
    AscendC::And(bits, bits, keys, count);
    VectorBarrier();
  }

  __aicore__ inline void CopyOut(const Step& step, const Buffer& out) const {
    Store(to_[step.row * pitch_], At<T>(out), Run(step.rows * pitch_));
  }

 private:
  const Problem& p_;
  const Block& block_;
  uint32_t pitch_;
  GlobalTensor<T> to_;
};

// A kernel for RunPipeline: turns a slot's products into p and grad_score. The scale is left out of
// grad_score, where it could push float16 out of range, and is applied to the sums.
template <typename T>
class Weights : public HalfOfRows {
 public:
  __aicore__ inline Weights(const Tiling& tiling, const Block& block, const Slot& slot,
                            Scores<T>& scores)
      : HalfOfRows(block.rows, kStepFloats / block.pitch),
        t_(tiling),
        p_(tiling.problem),
        block_(block),
        slot_(slot),
        scores_(scores) {}

  __aicore__ inline void CopyIn(const Step& step, const Buffer& buffer) const {
    const LocalTensor<float> in = At<float>(buffer);
    Load(in, ArrayAt<float>(slot_.scores)[step.row * block_.pitch],
         {2, step.rows * block_.pitch, t_.slot_square_floats, StepLayout::kGradWeights});
    if (step.row != begin_) return;
    const int64_t row = StatisticIndex(p_, block_.sequence, block_.head, block_.query + begin_);
    Load(in[StepLayout::kLse], ArrayAt<float>(t_.lse)[row], Run(end_ - begin_));
    Load(in[StepLayout::kDelta], ArrayAt<float>(t_.delta)[row], Run(end_ - begin_));
  }

  __aicore__ inline void Compute(const Step& step, const Buffer& input, const Buffer& out,
                                 const Buffer& buffer) const {
    const LocalTensor<float> in = At<float>(input), scratch = At<float>(buffer);
    const LocalTensor<float> x = in, grad = in[StepLayout::kGradWeights];
    const uint32_t count = step.rows * block_.pitch;
    if (step.row == begin_) SpreadStatistics(in, scratch);

    SubtractFromRows(grad, scratch[StepLayout::kDeltaBlocks], step);
    scores_.Scale(x, count);
    if (p_.softcap > 0) ApplyCapSlope(grad, x, scratch[StepLayout::kSlopes], count);
    scores_.Bias(
        x, block_.sequence,
        {block_.head, block_.query + step.row, block_.key, step.rows, block_.keys, block_.pitch});
    SubtractFromRows(x, scratch[StepLayout::kLseBlocks], step);
    AscendC::Exp(x, x, count);
    VectorBarrier();
    AscendC::Mul(grad, grad, x, count);
    VectorBarrier();
    // A hidden key or value may have brought NaN.
    if (block_.may_hide) ZeroWhereEqual(grad, x, 0.0f, scratch[StepLayout::kChoice], count);

    if (block_.to_keys) Narrow(At<T>(out), x, count);
    Narrow(At<T>(out)[kStepFloats], grad, count);
  }

  __aicore__ inline void CopyOut(const Step& step, const Buffer& out) const {
    const uint32_t first = (begin_ + step.row) * block_.pitch, count = step.rows * block_.pitch;
    if (block_.to_keys) {
      Store(ArrayAt<T>(slot_.scores)[first], At<T>(out),
            {2, count, 2 * t_.slot_square_floats, kStepFloats});
    } else {
      Store(ArrayAt<T>(slot_.grad_weights)[first], At<T>(out)[kStepFloats], Run(count));
    }
  }

 private:
  __aicore__ inline void SpreadStatistics(const LocalTensor<float>& in,
                                          const LocalTensor<float>& scratch) const {
    const LocalTensor<float> lse = in[StepLayout::kLse];
    // Where lse is -inf so is every score, and any finite lse makes p zero.
    AscendC::Maxs(lse, lse, kLowestFloat, end_ - begin_);
    SpreadOverBlocks(scratch[StepLayout::kDeltaBlocks], in[StepLayout::kDelta], end_ - begin_);
    SpreadOverBlocks(scratch[StepLayout::kLseBlocks], lse, end_ - begin_);
  }

  __aicore__ inline void SubtractFromRows(const LocalTensor<float>& x,
                                          const LocalTensor<float>& blocks,
                                          const Step& step) const {
    const Lines<> lines{x, block_.pitch};
    const Lines<> values{blocks[(step.row - begin_) * kBlockFloats], kBlockFloats, 0};
    Apply<Binary::kSub>(lines, lines, values, step.rows, block_.pitch);
  }

  // grad *= 1 - (capped / softcap)^2
  __aicore__ inline void ApplyCapSlope(const LocalTensor<float>& grad,
                                       const LocalTensor<float>& capped,
                                       const LocalTensor<float>& work, uint32_t count) const {
    AscendC::Muls(work, capped, 1.0f / p_.softcap, count);
    VectorBarrier();
    AscendC::Mul(work, work, work, count);
    VectorBarrier();
    AscendC::Mul(work, work, grad, count);
    VectorBarrier();
    AscendC::Sub(grad, grad, work, count);
    VectorBarrier();
  }

  const Tiling& t_;
  const Problem& p_;
  const Block& block_;
  const Slot& slot_;
  Scores<T>& scores_;
};

template <typename T>
class VectorKernel {
 public:
  __aicore__ inline VectorKernel(const Tiling& tiling, AscendC::TPipe& pipe)
      : t_(tiling),
        cube_core_(AscendC::GetBlockIdx() / 2),
        buffers_(pipe, StepBuffers()),
        scores_(tiling.problem, pipe, kStepFloats) {}

  __aicore__ inline void Run() { BlockWalk<VectorKernel>(t_, cube_core_, *this).Run(); }

  // The pipeline drains after each block: waiting for the next would hold this one's last step up.
  __aicore__ inline void Work(const Block& block) {
    const Slot slot = SlotOf(t_, cube_core_, block.slot);
    ProductsStored(block.slot).Wait();
    Weights<T> weights(t_, block, slot, scores_);
    RunPipeline(weights, buffers_);
    if (NeedsFiniteKeys(block)) {
      FiniteKeys<T> keys(t_, block, slot);
      RunPipeline(keys, buffers_);
    }
    WeightsStored(block.slot).template Signal<PIPE_MTE3>();
  }

 private:
  const Tiling& t_;
  int64_t cube_core_;
  PipelineBuffers buffers_;
  Scores<T> scores_;
};

}  // namespace ascend_ops::attention::backward
