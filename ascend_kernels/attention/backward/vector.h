// The vector cores' part of a block: p and grad_score from the cube's two products. Each core takes
// half of the rows.
#pragma once

#include "attention/backward/finite_keys.h"
#include "attention/backward/sums.h"
#include "attention/dropout.h"
#include "attention/scores.h"

namespace ascend_ops::attention::backward {

// The UB that VectorKernel takes from the TPipe.
inline int64_t VectorBytes(const Tiling& t) {
  return UbBytes(StepBuffers(t)) + ScoresBytes(t.problem, t.step_floats) +
         DropoutBytes(t.problem, t.step_floats) + ProgramSumsBytes(t);
}

// What lasts from block to block.
template <typename T>
struct Variant {
  __aicore__ inline Variant(const Tiling& t, AscendC::TPipe& pipe)
      : scores(t.problem, pipe, t.step_floats),
        dropout(t.problem, pipe, t.step_floats),
        sums(t, pipe) {}

  Scores<T> scores;
  Dropout dropout;
  ProgramSums sums;
};

// Turns a slot's products into p and grad_score. The scale is left out of
// grad_score, and dropout's out of p. There they could push float16 out of range, so they are
// applied to the gradients' sums.
template <typename T>
class Weights : public HalfOfRows {
 public:
  __aicore__ inline Weights(const Tiling& tiling, const Block& block, const Slot& slot,
                            Variant<T>& variant)
      : HalfOfRows(block.rows, tiling.step_floats / block.pitch),
        t_(tiling),
        p_(tiling.problem),
        block_(block),
        slot_(slot),
        variant_(variant),
        at_(tiling),
        span_{static_cast<int32_t>(block.key), 0, static_cast<uint16_t>(block.keys), block.states,
              block.mask_states} {}

  // This core's part of the block.
  __aicore__ inline ScoreTile Whole() const {
    return {block_.head, block_.query + begin_, block_.key, end_ - begin_,
            block_.keys, block_.pitch,          &span_};
  }

  // Like RunPipeline, but the next step's load is issued only after this one's scores. Loads run in
  // order, and those of a mask or a program would otherwise wait behind it.
  __aicore__ inline void Compute(PipelineBuffers& buffers) {
    const LocalTensor<float> scratch = buffers.scratch.Get<float>();
    Step step{}, next{};
    for (; Next(next) || step.rows > 0; step = next) {
      LocalTensor<float> in;
      if (step.rows > 0) {
        in = buffers.inputs.DeQue<float>();
        MakeScores(step, in, scratch);
      }
      if (next.rows > 0) {
        const LocalTensor<float> next_in = buffers.inputs.AllocTensor<float>();
        CopyIn(next, next_in);
        buffers.inputs.EnQue(next_in);
      }
      if (step.rows > 0) {
        Buffer out = buffers.outputs.AllocTensor<uint8_t>();
        MakeWeights(step, in, out, scratch);
        buffers.inputs.FreeTensor(in);
        buffers.outputs.EnQue(out);
        out = buffers.outputs.DeQue<uint8_t>();
        CopyOut(step, out);
        buffers.outputs.FreeTensor(out);
      }
    }
  }

 private:
  __aicore__ inline ScoreTile TileOf(const Step& step) const {
    return Whole().Part(step.row - begin_, step.rows);
  }

  __aicore__ inline void CopyIn(const Step& step, const LocalTensor<float>& in) const {
    Load(in, ArrayAt<float>(slot_.scores)[step.row * block_.pitch],
         {2, step.rows * block_.pitch, t_.slot_square_floats, at_.square});
    if (step.row != begin_) return;
    const int64_t row = StatisticIndex(p_, block_.sequence, block_.head, block_.query + begin_);
    Load(in[at_.lse], ArrayAt<float>(t_.lse)[row], Run(end_ - begin_));
    Load(in[at_.delta], ArrayAt<float>(t_.delta)[row], Run(end_ - begin_));
  }

  __aicore__ inline void MakeScores(const Step& step, const LocalTensor<float>& x,
                                    const LocalTensor<float>& tanh_squared) const {
    const ScoreTile tile = TileOf(step);
    variant_.scores.Scale(x, tile.Floats());
    if (p_.softcap > 0) {
      AscendC::Muls(tanh_squared, x, 1.0f / p_.softcap, tile.Floats());
      VectorBarrier();
      AscendC::Mul(tanh_squared, tanh_squared, tanh_squared, tile.Floats());
      VectorBarrier();
    }
    variant_.scores.Bias(x, block_.sequence, tile);
  }

  __aicore__ inline void MakeWeights(const Step& step, const LocalTensor<float>& in,
                                     const Buffer& out, const LocalTensor<float>& scratch) const {
    const LocalTensor<float> x = in, grad = in[at_.square], tanh_squared = scratch;
    const LocalTensor<float> work = At<float>(out);  // Until the results go there.
    const Bits counted = scratch[at_.counted].template ReinterpretCast<uint8_t>();
    const ScoreTile tile = TileOf(step);
    const uint32_t count = tile.Floats();
    if (step.row == begin_) SpreadStatistics(in, scratch);

    Bits kept;
    if (p_.dropout_seeds) {
      kept = variant_.dropout.Kept(block_.sequence, tile, work);
      AscendC::Muls(grad, grad, p_.dropout_scale, count);
      VectorBarrier();
      ZeroUnless(grad, grad, kept, count);
    }
    SubtractFromRows(grad, scratch[at_.delta_blocks], step, work);
    SubtractFromRows(x, scratch[at_.lse_blocks], step, work);
    AscendC::Exp(x, x, count);
    VectorBarrier();
    AscendC::Mul(grad, grad, x, count);
    VectorBarrier();

    // Where p is 0, a hidden key or value or the program may have brought NaN.
    const bool has_steps = HasSteps(p_.program.gradient), zeroes = has_steps || block_.may_hide;
    if (zeroes) MarkUnequal(counted, x, 0.0f, count);
    if (has_steps) {
      variant_.sums.BeginTile(step.row - begin_, step.rows, counted, work);
      variant_.scores.Differentiate(grad, block_.sequence, tile, variant_.sums);
    }
    if (p_.softcap > 0) {
      AscendC::Mul(tanh_squared, tanh_squared, grad, count);
      VectorBarrier();
      AscendC::Sub(grad, grad, tanh_squared, count);
      VectorBarrier();
    }
    if (zeroes) ZeroUnless(grad, grad, counted, count);

    if (block_.to_keys) {
      if (p_.dropout_seeds) ZeroUnless(x, x, kept, count);
      Narrow(At<T>(out), x, count);
    }
    Narrow(At<T>(out)[t_.step_floats], grad, count);
  }

  __aicore__ inline void CopyOut(const Step& step, const Buffer& out) const {
    const uint32_t first = (begin_ + step.row) * block_.pitch, count = step.rows * block_.pitch;
    if (block_.to_keys) {
      Store(ArrayAt<T>(slot_.scores)[first], At<T>(out),
            {2, count, 2 * t_.slot_square_floats, t_.step_floats});
    } else {
      Store(ArrayAt<T>(slot_.grad_weights)[first], At<T>(out)[t_.step_floats], Run(count));
    }
  }

  __aicore__ inline void SpreadStatistics(const LocalTensor<float>& in,
                                          const LocalTensor<float>& scratch) const {
    const LocalTensor<float> lse = in[at_.lse];
    // Where lse is -inf so is every score, and any finite lse makes p zero.
    AscendC::Maxs(lse, lse, kLowestFloat, end_ - begin_);
    SpreadOverBlocks(scratch[at_.delta_blocks], in[at_.delta], end_ - begin_);
    SpreadOverBlocks(scratch[at_.lse_blocks], lse, end_ - begin_);
  }

  // An instruction for each strip of 64 columns would read the banks that it has just written. With
  // a copy of its row's value for each repeat, one instruction runs through the whole step.
  __aicore__ inline void SubtractFromRows(const LocalTensor<float>& x,
                                          const LocalTensor<float>& blocks, const Step& step,
                                          const LocalTensor<float>& work) const {
    const uint32_t strips = block_.pitch / kRepeatFloats;
    LocalTensor<float> values = blocks[(step.row - begin_) * kBlockFloats];
    if (strips > 1) {
      const Lines<> by_row{values, kBlockFloats, 0};
      const uint32_t width = strips * kBlockFloats;
      Apply<Binary::kSecond>({work, width}, by_row, by_row, step.rows, width);
      values = work;
    }
    const Lines<> repeats{x, kRepeatFloats};
    Apply<Binary::kSub>(repeats, repeats, {values, kBlockFloats, 0}, step.rows * strips,
                        kRepeatFloats);
  }

  const Tiling& t_;
  const Problem& p_;
  const Block& block_;
  const Slot& slot_;
  Variant<T>& variant_;
  StepLayout at_;
  KeySpan span_;
};

template <typename T>
class VectorKernel {
 public:
  __aicore__ inline VectorKernel(const Tiling& tiling, AscendC::TPipe& pipe)
      : t_(tiling),
        cube_core_(AscendC::GetBlockIdx() / 2),
        buffers_(pipe, StepBuffers(tiling)),
        variant_(tiling, pipe) {}

  __aicore__ inline void Run() {
    BlockWalk walk(t_, cube_core_);
    for (Block block; walk.Next(block);) Work(block);
  }

 private:
  // The pipeline drains after each block: waiting for the next would hold this one's last step up.
  __aicore__ inline void Work(const Block& block) {
    const Slot slot = SlotOf(t_, cube_core_, block.slot);
    Weights<T> weights(t_, block, slot, variant_);
    variant_.sums.BeginBlock(block.sequence, weights.Whole());
    ProductsStored(block.slot).Wait();
    weights.Compute(buffers_);
    if (NeedsFiniteKeys(block)) {
      FiniteKeys<T> keys(t_, block, FiniteKeysOf(t_, cube_core_, block));
      RunPipeline(keys, buffers_);
    }
    WeightsStored(block.slot).template Signal<PIPE_MTE3>();
    variant_.sums.EndBlock();
  }

  const Tiling& t_;
  int64_t cube_core_;
  PipelineBuffers buffers_;
  Variant<T> variant_;
};

}  // namespace ascend_ops::attention::backward
