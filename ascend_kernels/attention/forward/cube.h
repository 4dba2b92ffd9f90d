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
        part_keys_(t_.block_keys / kKeyParts),
        panel_elements_(kPanelRows * RoundUp(p_.width, kFractalCols)),
        queries_(Reserve<TPosition::A1, T>(pipe, t_.panels * panel_elements_ * sizeof(T))),
        key_ring_(pipe, part_keys_ * RoundUp(p_.width, kFractalCols)),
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
      if (step.opens_block) LoadKeys(step);
      const Range keys{step.key, step.key + step.keys};
      for (uint32_t i = 0; i < kKeyParts; ++i) {
        if (step.opens_block) key_ring_.BeginUse(part_keys_);
        const Range part = KeyPart(step, i), used = Overlap(part, keys);
        if (!IsEmpty(used)) {
          matmul_.template StoreProduct<Form::kABt>(
              ProductsAt(t_, block_, slot)[used.begin - keys.begin], t_.block_keys,
              Queries(*step.task, step.panel), keys_[i].From(used.begin - part.begin),
              {step.Rows().Rows(), static_cast<uint32_t>(Length(used)), p_.width});
        }
        if (step.closes_block) key_ring_.EndUse();
      }
    }
    ProductsReady(slot).Signal<PIPE_FIX>();
  }

  __aicore__ inline void End(const Step& step, uint32_t slot) {
    // The wait stops all issue, so the values go first.
    if (step.keys > 0 && step.opens_block) {
      values_ = value_ring_.BeginFill(Length(step.block));
      LoadRows(values_, p_.value, p_.value_width, *step.task, step.block);
      value_ring_.EndFill();
      value_ring_.BeginUse(Length(step.block));
    }
    ProbabilitiesReady(slot).Wait();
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
    OutputsReady(slot).Signal<PIPE_FIX>();
  }

 private:
  // A block's keys arrive in parts, so that the first product need not wait for them all.
  static constexpr uint32_t kKeyParts = 4;

  __aicore__ inline L1Matrix<T> Queries(const Task& task, uint32_t panel) const {
    return {queries_[panel * panel_elements_], RoundUp(task.panels[panel].Rows(), kFractalRows)};
  }

  __aicore__ inline Range KeyPart(const Step& step, uint32_t part) const {
    const int64_t begin = step.block.begin + part * part_keys_;
    return Overlap(step.block, {begin, begin + part_keys_});
  }

  // The keys' flags guard the queries too: those that this step needs go with the first part, and
  // the other panel's with the last.
  __aicore__ inline void LoadKeys(const Step& step) {
    for (uint32_t i = 0; i < kKeyParts; ++i) {
      keys_[i] = key_ring_.BeginFill(part_keys_);
    }
    if (step.opens_task) LoadQueries(*step.task, step.panel);
    for (uint32_t i = 0; i < kKeyParts; ++i) {
      LoadRows(keys_[i], p_.key, p_.width, *step.task, KeyPart(step, i));
      if (step.opens_task && step.task->panel_count == 2 && i == kKeyParts - 1) {
        LoadQueries(*step.task, 1 - step.panel);
      }
      key_ring_.EndFill();
    }
  }

  // A copy for each head or for each query, whichever are fewer.
  __aicore__ inline void LoadQueries(const Task& task, uint32_t index) const {
    const Panel& panel = task.panels[index];
    const L1Matrix<T> to = Queries(task, index);
    const GlobalTensor<T> from = RowOf<T>(p_.query, task.sequence.query_batch, panel.head,
                                          task.sequence.first_query + panel.query);
    if (panel.heads <= panel.queries) {
      for (uint32_t head = 0; head < panel.heads; ++head) {
        LoadMatrix(to.From(head * panel.queries), from[head * p_.query.head_stride], panel.queries,
                   p_.width, p_.query.token_stride);
      }
    } else {
      for (uint32_t query = 0; query < panel.queries; ++query) {
        LoadMatrix(to.From(query), from[query * p_.query.token_stride], panel.heads, p_.width,
                   p_.query.head_stride, panel.queries);
      }
    }
  }

  // Of keys or values. A missing page reads as zeros, and the vector cores make its sequence NaN.
  __aicore__ inline void LoadRows(const L1Matrix<T>& to, const Operand& from, uint32_t width,
                                  const Task& task, const Range& keys) const {
    for (int64_t key = keys.begin; key < keys.end;) {
      const KeyRun run = LocateKeys(p_, task.sequence, key, keys.end - key);
      const L1Matrix<T> rows = to.From(key - keys.begin);
      if (run.batch >= 0) {
        LoadMatrix(rows, RowOf<T>(from, run.batch, task.key_head, run.token), run.keys, width,
                   from.token_stride);
      } else {
        const AscendC::InitConstValueParams<int16_t> zeros(DivideUp(width, kFractalCols), run.keys,
                                                           to.height - run.keys, 0);
        AscendC::InitConstValue(rows.data.template ReinterpretCast<int16_t>(), zeros);
      }
      key += run.keys;
    }
  }

  const Tiling& t_;
  const Problem& p_;
  int64_t block_;
  uint32_t part_keys_, panel_elements_;
  LocalTensor<T> queries_;
  L1Ring<T, kKeyParts> key_ring_;
  L1Ring<T, 1> value_ring_, probability_ring_;
  L1Matrix<T> keys_[kKeyParts], values_;
  Matmul<T> matmul_;
};

}  // namespace ascend_ops::attention::forward
