// Keeps a hidden key that is not finite out of grad_query.
#pragma once

#include <type_traits>

#include "attention/backward/steps.h"
#include "attention/backward/walk.h"

namespace ascend_ops::attention::backward {

// A kernel for RunPipeline: copies a block's keys into its slot, with zeros for NaN and infinity. A
// query that sees such a key still gets NaN, from its score.
template <typename T>
class FiniteKeys : public HalfOfRows {
 public:
  __aicore__ inline FiniteKeys(const Tiling& tiling, const Block& block, const Operand& to)
      : HalfOfRows(tiling.problem.key_transposed ? tiling.problem.width : block.keys,
                   OutputElements(tiling) / PitchOf(to)),
        p_(tiling.problem),
        block_(block),
        pitch_(PitchOf(to)),
        to_(ArrayAt<T>(to.address)) {}

  // The rows of transposed keys are the columns, and every step has all the keys.
  __aicore__ inline void CopyIn(const Step& step, const Buffer& in) const {
    const bool transposed = p_.key_transposed;
    const uint32_t first = transposed ? 0 : step.row, count = transposed ? block_.keys : step.rows;
    for (uint32_t done = 0; done < count;) {
      const KeyRun run = LocateKeys(p_, block_.sequence, block_.key + first + done, count - done);
      const GlobalTensor<T> from = RowOf<T>(p_.key, run.batch, block_.key_head, run.token);
      Load(At<T>(in)[transposed ? done : done * pitch_],
           from[transposed ? step.row * p_.key.column_stride : 0],
           transposed ? Rectangle{step.rows, run.keys, p_.key.column_stride, pitch_}
                      : Rectangle{run.keys, p_.width, p_.key.token_stride, pitch_});
      done += run.keys;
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
  __aicore__ inline static uint32_t PitchOf(const Operand& copy) {
    return Greater(copy.token_stride, copy.column_stride);
  }

  const Problem& p_;
  const Block& block_;
  uint32_t pitch_;
  GlobalTensor<T> to_;
};

}  // namespace ascend_ops::attention::backward
