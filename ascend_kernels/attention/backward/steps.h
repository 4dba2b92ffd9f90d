// How a vector core goes through its half of a block: in steps of whole rows, with these buffers.
#pragma once

#include "attention/backward/tiling.h"
#include "common/pipeline.h"

namespace ascend_ops::attention::backward {

// Offsets in floats. Each square starts half a cycle of the bank groups after the one before it.
struct StepLayout {
  __host_aicore__ inline explicit StepLayout(const Tiling& t)
      : square(t.step_floats + kBankCycleFloats / 2),
        lse(2 * square),
        delta(lse + kCoreRows),
        lse_blocks(t.problem.softcap > 0 ? square : kBankCycleFloats / 2),
        delta_blocks(lse_blocks + kCoreRows * kBlockFloats),
        counted(delta_blocks + kCoreRows * kBlockFloats) {}

  // The input has the two products. A block's first step brings lse and delta for all of the core's
  // rows too.
  uint32_t square, lse, delta;
  // In the scratch they stay, with a block for each row. A soft cap keeps a square before them.
  uint32_t lse_blocks, delta_blocks, counted;
};

// Of 16 bits: a step of both squares, or at least one of the block's keys.
__host_aicore__ inline uint32_t OutputElements(const Tiling& t) {
  return Greater(2 * t.step_floats, t.grad_key.pitch);
}

__host_aicore__ inline BufferSizes StepBuffers(const Tiling& t) {
  const StepLayout layout(t);
  constexpr uint32_t kBytes = sizeof(float);
  return {(layout.delta + kCoreRows) * kBytes, OutputElements(t) * 2,
          layout.counted * kBytes + t.step_floats / 8};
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

}  // namespace ascend_ops::attention::backward
