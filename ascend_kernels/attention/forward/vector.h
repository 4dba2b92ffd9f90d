// A vector core's part of the forward, on half of each panel's rows. A step begins with the online
// softmax of its products. A panel's last step ends by turning its total into out.
#pragma once

#include "attention/dropout.h"
#include "attention/forward/finish.h"
#include "attention/scores.h"

namespace ascend_ops::attention::forward {

inline int64_t VectorCoreBytes(const Tiling& t) {
  const int64_t floats = 2 * t.tile_floats + t.result_slots * t.tile_floats / 2 + kRepeatFloats +
                         OnlineSoftmax::Floats(t.panels) + Finisher::Floats(t);
  return floats * sizeof(float) + t.scratch_bytes + DropoutBytes(t.problem, t.tile_floats) +
         ScoresBytes(t.problem, t.tile_floats, t.pass_floats);
}

template <typename T>
class VectorCore {
 public:
  // The inputs come first and so have a bank of UB to themselves, and the scratch lies half a cycle
  // of bank groups off them. Either saves a cycle on every repeat that touches both.
  __aicore__ inline VectorCore(const Tiling& tiling, AscendC::TPipe& pipe)
      : t_(tiling),
        p_(tiling.problem),
        core_(AscendC::GetBlockIdx() / 2),
        half_(AscendC::GetSubBlockIdx()),
        inputs_(pipe, 2, t_.tile_floats),
        results_(pipe, t_.result_slots, t_.tile_floats / 2),
        scratch_(Reserve<TPosition::VECCALC, float>(
            pipe, kRepeatFloats * sizeof(float) + t_.scratch_bytes)[kRepeatFloats]),
        softmax_(t_, pipe, scratch_),
        scores_(p_, pipe, t_.tile_floats, t_.pass_floats),
        dropout_(p_, pipe, t_.tile_floats),
        finisher_(t_, pipe) {}

  __aicore__ inline void Run(AscendC::TPipe& pipe) {
    RunSteps(*this, t_, core_);
    inputs_.Close(pipe);
    results_.Close(pipe);
    softmax_.Close(pipe);
    finisher_.Close(pipe);
  }

  __aicore__ inline void Begin(const Step& step, uint32_t slot) {
    const Rows mine = Mine(step);
    ProductsReady(slot).Wait();
    if (step.keys == 0 || mine.count == 0) {
      if (mine.count > 0) State(step).Reset();
      // The signal also says that earlier totals have been read, so it waits for the vector pipe.
      results_.BeginFill();
      results_.HandOver();
      results_.EndUse();
    } else if (Softmax(step, slot, mine)) {
      AwaitTotals(begun_by_panel_[step.panel]);
      MultiplyTotal(step, mine, Destination::kTotal);
    }
    ProbabilitiesReady(slot).Signal<PIPE_MTE3>();
    begun_by_panel_[step.panel] = ++begun_;
  }

  __aicore__ inline void End(const Step& step, uint32_t) {
    AwaitTotals(step.last ? ended_ + 1 : ended_);  // The steps before this one have long ended.
    ++ended_;
    const Rows mine = Mine(step);
    if (!step.last || mine.count == 0) return;
    MultiplyTotal(step, mine,
                  step.task->sequence.splits > 1 ? Destination::kPartial : Destination::kOut);
  }

 private:
  enum class Destination { kTotal, kPartial, kOut };

  // A small task takes as long on half of its rows, so the two cores take such tasks in turns.
  __aicore__ inline Rows Mine(const Step& step) const {
    const uint32_t rows = step.Rows().Rows(), upper = DivideUp(rows, 2);
    if (rows <= kFractalRows && step.first && step.last) {
      return {0, step.task->round % 2 == half_ ? rows : 0};
    }
    return half_ == 0 ? Rows{0, upper} : Rows{upper, rows - upper};
  }

  __aicore__ inline RowState State(const Step& step) const {
    return softmax_.State(step.task->slot, step.panel);
  }

  __aicore__ inline LocalTensor<int32_t> Seen() const {
    return scratch_[kSpreadFloats].ReinterpretCast<int32_t>();
  }

  // Waits until the cube core has ended this many steps.
  __aicore__ inline void AwaitTotals(int64_t steps) {
    for (; awaited_ < steps; ++awaited_) TotalsReady().Wait();
  }

  // For a rectangle of the workspace, whose rows are whole blocks. Load and Store take any, and are
  // several times the code.
  template <typename U>
  __aicore__ inline static AscendC::DataCopyParams Bursts(uint32_t rows, uint32_t cols,
                                                          uint32_t from_pitch, uint32_t to_pitch) {
    constexpr uint32_t kBlock = kBlockBytes / sizeof(U);
    const bool adjacent = from_pitch == cols && to_pitch == cols;
    return AscendC::DataCopyParams(adjacent ? 1 : rows, (adjacent ? rows : 1) * cols / kBlock,
                                   (from_pitch - cols) / kBlock, (to_pitch - cols) / kBlock);
  }

  // Starts to load the chunk of `all` that begins at `row`, if there is one.
  __aicore__ inline void Fetch(const GlobalTensor<float>& from, const Rectangle& all, uint32_t row,
                               uint32_t most) {
    if (row >= all.rows) return;
    const LocalTensor<float> to = inputs_.BeginFill();
    if (all.cols > 0) {
      AscendC::DataCopy(
          to, from[row * all.gm_pitch],
          Bursts<float>(Lesser(all.rows - row, most), all.cols, all.gm_pitch, all.ub_pitch));
    }
    inputs_.EndFill();
  }

  // Returns whether the total has to be rescaled.
  __aicore__ inline bool Softmax(const Step& step, uint32_t slot, const Rows& mine) {
    const Panel& panel = step.Rows();
    const Sequence& sequence = step.task->sequence;
    const uint32_t pitch = RoundUp(step.keys, kRepeatFloats);
    const uint32_t most = ChunkRows(t_.tile_floats, pitch);
    const Rectangle all{mine.count, RoundUp(step.keys, kBlockFloats), t_.step_pitch, pitch};
    const GlobalTensor<float> from = ProductsAt(t_, core_, slot)[mine.first * t_.step_pitch];
    const bool biased =
        step.spans.count > 0 || scores_.Biases(sequence, {panel.query, panel.query + panel.queries},
                                               {step.key, step.key + step.keys});
    // The short chunk comes first. It arrives soonest, and the last one hides the next step's load.
    uint32_t rows = RoundUp((mine.count - 1) % most + 1, kBlockFloats);
    Fetch(from, all, 0, rows);
    softmax_.Start(State(step), mine.count, step.first);
    for (uint32_t row = 0; row < mine.count; row += rows, rows = most) {
      rows = Lesser(mine.count - row, rows);
      const uint32_t first = mine.first + row;
      const LocalTensor<float> x = inputs_.BeginUse();
      scores_.Scale(x, rows * pitch);
      for (HeadRuns runs(panel, first, rows); biased && !runs.Done(); runs.Next()) {
        scores_.Bias(x[runs.Row() * pitch], sequence,
                     step.Tile(runs.Head(), runs.Query(), runs.Rows()));
      }
      Fetch(from, all, row + rows, most);  // Sooner, and this chunk's mask would wait for it.
      softmax_.Weigh(x, row, {rows, pitch, step.keys, TileLayout::kNd});
      const LocalTensor<T> y = results_.BeginFill().template ReinterpretCast<T>();
      Narrow(y, x, rows * pitch);
      if (p_.dropout_seeds) Drop(y, x, step, {panel, first, rows});
      inputs_.EndUse();
      results_.HandOver();
      AscendC::DataCopy(
          ProbabilitiesAt<T>(t_, core_, slot)[first * 2 * t_.step_pitch], y,
          Bursts<T>(rows, RoundUp(step.keys, kFractalCols), pitch, 2 * t_.step_pitch));
      results_.EndUse();
    }
    return softmax_.End();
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

  // Rescales the total in place, or finishes the panel. A row's factor is a block of the scratch.
  __aicore__ inline void MultiplyTotal(const Step& step, const Rows& mine, Destination to) {
    const uint32_t pitch = t_.value_pitch;
    const uint32_t most = t_.tile_floats / pitch / (to == Destination::kOut ? 1 : 2);
    const Rectangle all{mine.count, step.keys > 0 ? pitch : 0, pitch, pitch};
    const GlobalTensor<float> total =
        TotalsAt(t_, core_, step.task->slot, step.panel)[mine.first * pitch];
    const GlobalTensor<float> floats =
        to == Destination::kTotal
            ? total
            : ArrayAt<float>(t_.partial_out)[(PartialRow(t_, step) + mine.first) * pitch];
    Fetch(total, all, 0, most);
    if (to == Destination::kTotal) {
      SpreadOverBlocks(scratch_, softmax_.Factors(), mine.count);
    } else {
      finisher_.Finish(step, mine, State(step), scratch_, Seen());
    }
    for (uint32_t row = 0; row < mine.count; row += most) {
      const uint32_t rows = Lesser(mine.count - row, most);
      Fetch(total, all, row + most, most);
      const LocalTensor<float> x = inputs_.BeginUse(), y = results_.BeginFill();
      if (step.keys == 0) {  // The cube core has written nothing.
        AscendC::Duplicate(x, 0.0f, rows * pitch);
        VectorBarrier();
      }
      // As integers, so that a row that saw nothing is 0 even if a hidden value was not finite.
      const LocalTensor<int32_t> bits = x.ReinterpretCast<int32_t>();
      if (to != Destination::kTotal) MultiplyRows(bits, bits, Seen()[row * kBlockFloats], rows);
      MultiplyRows(to == Destination::kOut ? x : y, x, scratch_[row * kBlockFloats], rows);
      if (to == Destination::kOut) Narrow(y.ReinterpretCast<T>(), x, rows * pitch);
      inputs_.EndUse();
      results_.HandOver();
      if (to == Destination::kOut) {
        StoreOut(t_, step.task->sequence, {step.Rows(), mine.first + row, rows},
                 y.ReinterpretCast<T>(), pitch, 0, p_.value_width);
      } else {
        AscendC::DataCopy(floats[row * pitch], y, rows * pitch);
      }
      results_.EndUse();
    }
  }

  template <typename U>
  __aicore__ inline void MultiplyRows(const LocalTensor<U>& to, const LocalTensor<U>& from,
                                      const LocalTensor<U>& blocks, uint32_t rows) const {
    const uint32_t pitch = t_.value_pitch;
    Apply<Binary::kMul, U>({to, pitch}, {from, pitch}, {blocks, kBlockFloats, 0}, rows, pitch);
  }

  const Tiling& t_;
  const Problem& p_;
  int64_t core_;
  uint32_t half_;
  LoadRing inputs_;
  StoreRing results_;
  LocalTensor<float> scratch_;
  OnlineSoftmax softmax_;
  Scores<T> scores_;
  Dropout dropout_;
  Finisher finisher_;
  // Counts of this core's steps.
  int64_t begun_ = 0, ended_ = 0, awaited_ = 0;
  int64_t begun_by_panel_[kMaxPanels] = {};  // Up to each panel's latest.
};

}  // namespace ascend_ops::attention::forward
