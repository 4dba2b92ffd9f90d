// The cube core's part of the forward: a step begins with q . k, and ends with probabilities times
// values. Queries stay in L1 for a task, and keys and values for a block.
#pragma once

#include "attention/forward/walk.h"
#include "attention/matmul.h"

namespace ascend_ops::attention::forward {

template <typename T>
class CubeCore {
 public:
  __aicore__ inline CubeCore(const Tiling& tiling, AscendC::TPipe& pipe)
      : t_(tiling),
        p_(tiling.problem),
        block_(AscendC::GetBlockIdx()),
        panel_elements_(kPanelRows * RoundUp(p_.width, kFractalCols)),
        queries_(Reserve<TPosition::A1, T>(pipe, t_.panels * panel_elements_ * sizeof(T))),
        key_ring_(pipe, t_.block_keys * RoundUp(p_.width, kFractalCols)),
        value_ring_(pipe, t_.block_keys * t_.value_pitch),
        probability_ring_(pipe, kPanelRows * t_.block_keys),
        matmul_(pipe) {}

  __aicore__ inline void Run(AscendC::TPipe& pipe) {
    RunSteps(*this, t_, block_);
    key_ring_.Close(pipe);
    value_ring_.Close(pipe);
    probability_ring_.Close(pipe);
    matmul_.Close(pipe);
  }

  __aicore__ inline void Begin(const Step& step, uint32_t slot) {
    if (step.keys > 0) {
      if (step.opens_block) {
        keys_ = key_ring_.BeginFill(Length(step.block));
        if (step.opens_task) LoadQueries(step.task);  // The keys' flags guard them too.
        LoadBlock(keys_, p_.key, p_.width, step);
        key_ring_.EndFill();
        key_ring_.BeginUse(Length(step.block));
      }
      matmul_.template StoreProduct<Form::kABt>(
          ProductsAt(t_, block_, slot), t_.block_keys, Queries(step.task, step.panel),
          keys_.From(step.key - step.block.begin), {step.Rows().Rows(), step.keys, p_.width});
      if (step.closes_block) key_ring_.EndUse();
    }
    ProductsReady().Signal<PIPE_FIX>();
  }

  __aicore__ inline void End(const Step& step, uint32_t slot) {
    // The wait stops all issue, so the values go first.
    if (step.keys > 0 && step.opens_block) {
      values_ = value_ring_.BeginFill(Length(step.block));
      LoadBlock(values_, p_.value, p_.value_width, step);
      value_ring_.EndFill();
      value_ring_.BeginUse(Length(step.block));
    }
    ProbabilitiesReady().Wait();
    if (step.keys > 0) {
      const uint32_t rows = step.Rows().Rows();
      LoadMatrix(probability_ring_.BeginFill(rows), ProbabilitiesAt<T>(t_, block_, slot), rows,
                 step.keys, 2 * t_.block_keys);
      probability_ring_.EndFill();
      matmul_.template StoreProduct<Form::kAB>(
          OutputsAt(t_, block_, slot), t_.value_pitch, probability_ring_.BeginUse(rows),
          values_.From(step.key - step.block.begin), {rows, p_.value_width, step.keys});
      probability_ring_.EndUse();
      if (step.closes_block) value_ring_.EndUse();
    }
    OutputsReady().Signal<PIPE_FIX>();
  }

 private:
  __aicore__ inline L1Matrix<T> Queries(const Task& task, uint32_t panel) const {
    return {queries_[panel * panel_elements_], RoundUp(task.panels[panel].Rows(), kFractalRows)};
  }

  __aicore__ inline void LoadQueries(const Task& task) const {
    const Sequence& sequence = task.sequence;
    for (uint32_t i = 0; i < task.panel_count; ++i) {
      const Panel& panel = task.panels[i];
      const L1Matrix<T> to = Queries(task, i);
      const GlobalTensor<T> from =
          RowOf<T>(p_.query, sequence.query_batch, panel.head, sequence.first_query + panel.query);
      if (panel.heads <= panel.queries) {
        for (uint32_t head = 0; head < panel.heads; ++head) {
          LoadMatrix(to.From(head * panel.queries), from[head * p_.query.head_stride],
                     panel.queries, p_.width, p_.query.token_stride);
        }
      } else {
        for (uint32_t query = 0; query < panel.queries; ++query) {
          LoadMatrix(to.From(query), from[query * p_.query.token_stride], panel.heads, p_.width,
                     p_.query.head_stride, panel.queries);
        }
      }
    }
  }

  // A missing page reads as zeros. The vector cores make its sequence NaN.
  __aicore__ inline void LoadBlock(const L1Matrix<T>& to, const Operand& from, uint32_t width,
                                   const Step& step) const {
    const uint32_t keys = Length(step.block);
    for (uint32_t row = 0; row < keys;) {
      const KeyRun run = LocateKeys(p_, step.task.sequence, step.block.begin + row, keys - row);
      if (run.batch >= 0) {
        LoadMatrix(to.From(row), RowOf<T>(from, run.batch, step.task.key_head, run.token), run.keys,
                   width, from.token_stride);
      } else {
        const AscendC::InitConstValueParams<int16_t> zeros(DivideUp(width, kFractalCols), run.keys,
                                                           to.height - run.keys, 0);
        AscendC::InitConstValue(to.From(row).data.template ReinterpretCast<int16_t>(), zeros);
      }
      row += run.keys;
    }
  }

  const Tiling& t_;
  const Problem& p_;
  int64_t block_;
  uint32_t panel_elements_;
  LocalTensor<T> queries_;
  L1Ring<T, 1> key_ring_, value_ring_, probability_ring_;
  L1Matrix<T> keys_, values_;
  Matmul<T> matmul_;
};

}  // namespace ascend_ops::attention::forward
