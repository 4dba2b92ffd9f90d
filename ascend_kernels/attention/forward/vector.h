// A vector core's part of the forward, on half of each panel's rows. A step begins with the online
// softmax of its products, and ends by taking its outputs into the running ones.
#pragma once

#include "attention/dropout.h"
#include "attention/forward/finish.h"
#include "attention/scores.h"
#include "common/slots.h"

namespace ascend_ops::attention::forward {

// Columns of kCoreRows floats. A step's end reads what its beginning wrote, while up to kLag later
// steps, of as many tasks, have begun.
constexpr uint32_t kStateColumns = 2 * kSlots * kMaxPanels + kSlots + 1;

inline int64_t VectorCoreBytes(const Tiling& t) {
  const int64_t floats = 2 * t.tile_floats + t.output_buffers * t.tile_floats / 2 +
                         t.panels * kCoreRows * t.value_pitch + kStateColumns * kCoreRows +
                         t.statistic_count * kSpreadFloats + kRepeatFloats;
  return floats * sizeof(float) + t.scratch_bytes + DropoutBytes(t.problem, t.tile_floats) +
         ScoresBytes(t.problem, t.tile_floats, t.pass_floats);
}

template <typename T>
class VectorCore {
 public:
  __aicore__ inline VectorCore(const Tiling& tiling, AscendC::TPipe& pipe)
      : t_(tiling),
        p_(tiling.problem),
        core_(AscendC::GetBlockIdx() / 2),
        half_(AscendC::GetSubBlockIdx()),
        totals_(ReserveTiles(pipe)),
        state_(Floats(pipe, kStateColumns * kCoreRows)),
        scratch_(Floats(pipe, t_.scratch_bytes / sizeof(float))),
        scores_(p_, pipe, t_.tile_floats, t_.pass_floats),
        dropout_(p_, pipe, t_.tile_floats),
        finisher_(t_, pipe) {}

  __aicore__ inline void Run() { RunSteps(*this, t_, core_); }

  __aicore__ inline void Begin(const Step& step, uint32_t slot) {
    const Rows mine = Mine(step);
    if (step.first && mine.count > 0) StartState(step, mine, State(step, slot, 0));
    ProductsReady(slot).Wait();
    if (step.keys > 0 && mine.count > 0) {
      Softmax(step, slot, mine);
    } else {
      AscendC::PipeBarrier<PIPE_ALL>();  // The signal also says that earlier outputs are read.
    }
    ProbabilitiesReady(slot).Signal<PIPE_MTE3>();
  }

  __aicore__ inline void End(const Step& step, uint32_t slot) {
    const Rows mine = Mine(step);
    OutputsReady(slot).Wait();
    if (mine.count == 0) return;
    const LocalTensor<float> total = totals_[step.panel * kCoreRows * t_.value_pitch];
    if (step.keys > 0) {
      Accumulate(total, step, slot, mine);
    } else {
      AscendC::Duplicate(total, 0.0f, mine.count * t_.value_pitch);
      VectorBarrier();
    }
    if (!step.last) return;
    const LocalTensor<float> inverse = scratch_;
    const LocalTensor<int32_t> seen = scratch_[kSpreadFloats].ReinterpretCast<int32_t>();
    finisher_.Finish(step, mine, State(step, slot, 0), inverse, seen);
    MultiplyRows(total, inverse, mine.count);
    // As integers, so that a row that saw nothing is 0 even if a hidden value was not finite.
    MultiplyRows(total.ReinterpretCast<int32_t>(), seen, mine.count);
    WriteTotal(total, step, mine);
  }

 private:
  __aicore__ inline static LocalTensor<float> Floats(AscendC::TPipe& pipe, uint32_t count) {
    return Reserve<TPosition::VECCALC, float>(pipe, count * sizeof(float));
  }

  // The inputs come first and so have a bank of UB to themselves, and the totals lie half a cycle
  // of bank groups off them. Either saves a cycle on every repeat that touches two of the three.
  __aicore__ inline LocalTensor<float> ReserveTiles(AscendC::TPipe& pipe) {
    pipe.InitBuffer(inputs_, 2, t_.tile_floats * sizeof(float));
    pipe.InitBuffer(outputs_, t_.output_buffers, t_.tile_floats * sizeof(T));
    return Floats(pipe, kRepeatFloats + t_.panels * kCoreRows * t_.value_pitch)[kRepeatFloats];
  }

  __aicore__ inline Rows Mine(const Step& step) const {
    const uint32_t rows = step.Rows().Rows(), upper = DivideUp(rows, 2);
    return half_ == 0 ? Rows{0, upper} : Rows{upper, rows - upper};
  }

  // From this core's row `row` on.
  __aicore__ inline SoftmaxState State(const Step& step, uint32_t slot, uint32_t row) const {
    const uint32_t sum = 2 * (step.task->slot * kMaxPanels + step.panel);
    const uint32_t exp_max = 2 * kSlots * kMaxPanels + slot;
    return {state_[sum * kCoreRows + row], state_[(sum + 1) * kCoreRows + row],
            state_[exp_max * kCoreRows + row], state_[(kStateColumns - 1) * kCoreRows + row]};
  }

  // A sink is a score that comes before all others, and has no value.
  __aicore__ inline void StartState(const Step& step, const Rows& mine, const SoftmaxState& state) {
    if (!p_.sinks || step.task->split > 0 || step.task->sequence.standing != Standing::kGood) {
      ResetSoftmaxState(state, mine.count);
      return;
    }
    AscendC::Duplicate(state.sum, 1.0f, mine.count);
    for (HeadRuns runs(step.Rows(), mine.first, mine.count); !runs.Done(); runs.Next()) {
      uint64_t lanes[2] = {~uint64_t{0} >> (kRepeatFloats - runs.Rows()) << runs.Row(), 0};
      AscendC::Duplicate(state.max, ArrayAt<float>(p_.sinks).GetValue(runs.Head()), lanes, 1, 1,
                         kRepeatBlocks);
      VectorBarrier();
    }
  }

  // Starts to load the chunk of `all` that begins at `row`, if there is one.
  __aicore__ inline void Fetch(const GlobalTensor<float>& from, Rectangle all, uint32_t row,
                               uint32_t most) {
    if (row >= all.rows) return;
    all.rows = Lesser(all.rows - row, most);
    const LocalTensor<float> chunk = inputs_.template AllocTensor<float>();
    Load(chunk, from[row * all.gm_pitch], all);
    inputs_.EnQue(chunk);
  }

  __aicore__ inline void Softmax(const Step& step, uint32_t slot, const Rows& mine) {
    const uint32_t pitch = RoundUp(step.keys, kRepeatFloats);
    const uint32_t most = ChunkRows(t_.tile_floats, pitch);
    const Rectangle all{mine.count, RoundUp(step.keys, kBlockFloats), t_.step_keys, pitch};
    const GlobalTensor<float> from = ProductsAt(t_, core_, slot)[mine.first * t_.step_keys];
    Fetch(from, all, 0, most);
    for (uint32_t row = 0; row < mine.count; row += most) {
      const uint32_t rows = Lesser(mine.count - row, most), first = mine.first + row;
      LocalTensor<float> x = inputs_.template DeQue<float>();
      scores_.Scale(x, rows * pitch);
      for (HeadRuns runs(step.Rows(), first, rows); !runs.Done(); runs.Next()) {
        scores_.Bias(x[runs.Row() * pitch], step.task->sequence,
                     step.Tile(runs.Head(), runs.Query(), runs.Rows()));
      }
      Fetch(from, all, row + most, most);  // Sooner, and this chunk's mask would wait for it.
      SoftmaxFlashV2(x, x, State(step, slot, row), scratch_,
                     MakeSoftmaxTiling({rows, pitch, step.keys, TileLayout::kNd}, sizeof(float)));
      LocalTensor<T> y = outputs_.template AllocTensor<T>();
      Narrow(y, x, rows * pitch);
      if (p_.dropout_seeds) Drop(y, x, step, {step.Rows(), first, rows});
      inputs_.FreeTensor(x);
      y = Release(outputs_, y);
      Store(ProbabilitiesAt<T>(t_, core_, slot)[first * 2 * t_.step_keys], y,
            {rows, RoundUp(step.keys, kFractalCols), 2 * t_.step_keys, pitch});
      outputs_.FreeTensor(y);
    }
  }

  // Zeroes the dropped weights, after the sums have counted them. The scale waits for the totals.
  __aicore__ inline void Drop(const LocalTensor<T>& weights, const LocalTensor<float>& work,
                              const Step& step, HeadRuns runs) {
    for (; !runs.Done(); runs.Next()) {
      const ScoreTile tile = step.Tile(runs.Head(), runs.Query(), runs.Rows());
      const LocalTensor<half> y = weights[runs.Row() * tile.pitch].template ReinterpretCast<half>();
      AscendC::Select(y, dropout_.Kept(step.task->sequence, tile, work), y, static_cast<half>(0.0f),
                      AscendC::SELMODE::VSEL_TENSOR_SCALAR_MODE, tile.Floats());
      VectorBarrier();
    }
  }

  // total = total * exp_max + the step's outputs.
  __aicore__ inline void Accumulate(const LocalTensor<float>& total, const Step& step,
                                    uint32_t slot, const Rows& mine) {
    const uint32_t pitch = t_.value_pitch, most = ChunkRows(t_.tile_floats, pitch);
    const Rectangle all{mine.count, pitch, pitch, pitch};
    const GlobalTensor<float> from = OutputsAt(t_, core_, slot)[mine.first * pitch];
    Fetch(from, all, 0, most);
    if (!step.first) {
      SpreadOverBlocks(scratch_, State(step, slot, 0).exp_max, mine.count);
      MultiplyRows(total, scratch_, mine.count);
    }
    for (uint32_t row = 0; row < mine.count; row += most) {
      Fetch(from, all, row + most, most);
      const uint32_t count = Lesser(mine.count - row, most) * pitch;
      LocalTensor<float> part = inputs_.template DeQue<float>();
      if (step.first) {
        CopyElements(total[row * pitch], part, count);
      } else {
        AscendC::Add(total[row * pitch], total[row * pitch], part, count);
        VectorBarrier();
      }
      inputs_.FreeTensor(part);
    }
  }

  __aicore__ inline void WriteTotal(const LocalTensor<float>& total, const Step& step,
                                    const Rows& mine) {
    const bool partial = step.task->sequence.splits > 1;
    const uint32_t pitch = t_.value_pitch, most = t_.tile_floats / pitch / (partial ? 2 : 1);
    for (uint32_t row = 0; row < mine.count; row += most) {
      const uint32_t rows = Lesser(mine.count - row, most), first = mine.first + row;
      LocalTensor<T> y = outputs_.template AllocTensor<T>();
      if (partial) {
        CopyElements(y.template ReinterpretCast<float>(), total[row * pitch], rows * pitch);
        y = Release(outputs_, y);
        Store(ArrayAt<float>(t_.partial_out)[(PartialRow(t_, step) + first) * pitch],
              y.template ReinterpretCast<float>(), ascend_ops::Run(rows * pitch));
      } else {
        Narrow(y, total[row * pitch], rows * pitch);
        y = Release(outputs_, y);
        StoreOut(t_, step.task->sequence, {step.Rows(), first, rows}, y, pitch, 0, p_.value_width);
      }
      outputs_.FreeTensor(y);
    }
  }

  template <typename U>
  __aicore__ inline void MultiplyRows(const LocalTensor<U>& total, const LocalTensor<U>& blocks,
                                      uint32_t rows) const {
    const Lines<U> lines{total, t_.value_pitch};
    Apply<Binary::kMul, U>(lines, lines, {blocks, kBlockFloats, 0}, rows, t_.value_pitch);
  }

  const Tiling& t_;
  const Problem& p_;
  int64_t core_, half_;
  AscendC::TQue<TPosition::VECIN, 2> inputs_;
  AscendC::TQue<TPosition::VECOUT, 1> outputs_;
  LocalTensor<float> totals_;  // [panels, kCoreRows, value_pitch]
  LocalTensor<float> state_, scratch_;
  Scores<T> scores_;
  Dropout dropout_;
  Finisher finisher_;
};

}  // namespace ascend_ops::attention::forward
