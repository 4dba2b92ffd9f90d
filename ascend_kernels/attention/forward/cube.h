// The cube core's part of the forward: a step begins with q . k, and ends with probabilities times
// values. Queries stay in L1 for a task, and keys and values for a slab.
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
        core_(AscendC::GetBlockIdx()),
        part_keys_(t_.step_keys / kKeyParts),
        panel_elements_(kPanelRows * RoundUp(p_.width, kFractalCols)),
        queries_(Reserve<TPosition::A1, T>(pipe, t_.panels * panel_elements_ * sizeof(T))),
        key_ring_(pipe, part_keys_ * RoundUp(p_.width, kFractalCols)),
        value_ring_(pipe, t_.step_keys * t_.value_pitch),
        probability_ring_(pipe, kPanelRows * t_.step_keys),
        matmul_(pipe) {}

  __aicore__ inline void Run(AscendC::TPipe& pipe) {
    RunSteps(*this, t_, core_);
    key_ring_.Close(pipe);
    value_ring_.Close(pipe);
    probability_ring_.Close(pipe);
    matmul_.Close(pipe);
  }

  __aicore__ inline void Begin(const Step& step, uint32_t slot) {
    if (step.keys > 0) {
      if (step.opens_slab) LoadKeys(step);
      const Range keys{step.key, step.key + step.keys};
      for (uint32_t i = 0; i < kKeyParts; ++i) {
        if (step.opens_slab) key_ring_.BeginUse(part_keys_);
        const Range part = KeyPart(step, i), used = Overlap(part, keys);
        if (!IsEmpty(used)) {
          Multiply(ProductsAt(t_, core_, slot)[used.begin - keys.begin], t_.step_keys,
                   Queries(*step.task, step.panel),
                   KeysFrom(keys_[i], used.begin - part.begin, p_.key_transposed),
                   !p_.key_transposed,
                   {step.Rows().Rows(), static_cast<uint32_t>(Length(used)), p_.width});
        }
        if (step.closes_slab) key_ring_.EndUse();
      }
    }
    ProductsReady(slot).Signal<PIPE_FIX>();
  }

  __aicore__ inline void End(const Step& step, uint32_t slot) {
    // The wait stops all issue, so the values go first.
    if (step.keys > 0 && step.opens_slab) {
      values_ = value_ring_.BeginFill(p_.value_transposed ? p_.value_width : Length(step.slab));
      LoadPart(values_, p_.value, p_.value_width, p_.value_transposed, step, step.slab);
      value_ring_.EndFill();
      value_ring_.BeginUse(Length(step.slab));
    }
    ProbabilitiesReady(slot).Wait();
    if (step.keys > 0) {
      const uint32_t rows = step.Rows().Rows();
      LoadMatrix(probability_ring_.BeginFill(rows), ProbabilitiesAt<T>(t_, core_, slot), rows,
                 step.keys, 2 * t_.step_keys);
      probability_ring_.EndFill();
      Multiply(OutputsAt(t_, core_, slot), t_.value_pitch, probability_ring_.BeginUse(rows),
               KeysFrom(values_, step.key - step.slab.begin, p_.value_transposed),
               p_.value_transposed, {rows, p_.value_width, step.keys});
      probability_ring_.EndUse();
      if (step.closes_slab) value_ring_.EndUse();
    }
    OutputsReady(slot).Signal<PIPE_FIX>();
  }

 private:
  // A slab's keys arrive in parts, so that the first product need not wait for them all.
  static constexpr uint32_t kKeyParts = 4;

  // Keys and values lie in L1 as they do in global memory: a row for each key, or if transposed, a
  // column.
  __aicore__ inline static L1Matrix<T> KeysFrom(const L1Matrix<T>& all, uint32_t key,
                                                bool transposed) {
    return transposed ? all.From(0, key) : all.From(key);
  }

  __aicore__ inline void Multiply(const GlobalTensor<float>& to, uint32_t pitch,
                                  const L1Matrix<T>& a, const L1Matrix<T>& b, bool b_is_n_by_k,
                                  const Shape& shape) {
    if (b_is_n_by_k) {
      matmul_.template StoreProduct<Form::kABt>(to, pitch, a, b, shape);
    } else {
      matmul_.template StoreProduct<Form::kAB>(to, pitch, a, b, shape);
    }
  }

  __aicore__ inline L1Matrix<T> Queries(const Task& task, uint32_t panel) const {
    return {queries_[panel * panel_elements_], RoundUp(task.panels[panel].Rows(), kFractalRows)};
  }

  __aicore__ inline Range KeyPart(const Step& step, uint32_t part) const {
    const int64_t begin = step.slab.begin + part * part_keys_;
    return Overlap(step.slab, {begin, begin + part_keys_});
  }

  // The keys' flags guard the queries too: those that this step needs go with the first part, and
  // the other panel's with the last.
  __aicore__ inline void LoadKeys(const Step& step) {
    for (uint32_t i = 0; i < kKeyParts; ++i) {
      keys_[i] = key_ring_.BeginFill(p_.key_transposed ? p_.width : part_keys_);
    }
    if (step.opens_task) LoadQueries(*step.task, step.panel);
    for (uint32_t i = 0; i < kKeyParts; ++i) {
      LoadPart(keys_[i], p_.key, p_.width, p_.key_transposed, step, KeyPart(step, i));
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

  // Part of a slab of keys or values. A missing page reads as zeros, and the vector cores make its
  // sequence NaN.
  __aicore__ inline void LoadPart(const L1Matrix<T>& to, const Operand& from, uint32_t width,
                                  bool transposed, const Step& step, const Range& part) const {
    for (int64_t at = part.begin; at < part.end;) {
      const Range keys = step.KeysAt({at, part.end});
      const KeyRun run = LocateKeys(p_, step.task->sequence, keys.begin, Length(keys));
      const L1Matrix<T> place = KeysFrom(to, at - part.begin, transposed);
      const uint32_t rows = transposed ? width : run.keys, cols = transposed ? run.keys : width;
      if (run.batch >= 0) {
        LoadMatrix(place, RowOf<T>(from, run.batch, step.task->key_head, run.token), rows, cols,
                   transposed ? from.column_stride : from.token_stride);
      } else {
        const AscendC::InitConstValueParams<int16_t> zeros(DivideUp(cols, kFractalCols), rows,
                                                           to.height - rows, 0);
        AscendC::InitConstValue(place.data.template ReinterpretCast<int16_t>(), zeros);
      }
      at += run.keys;
    }
  }

  const Tiling& t_;
  const Problem& p_;
  int64_t core_;
  uint32_t part_keys_, panel_elements_;
  LocalTensor<T> queries_;
  L1Ring<T, kKeyParts> key_ring_;
  L1Ring<T, 1> value_ring_, probability_ring_;
  L1Matrix<T> keys_[kKeyParts], values_;
  Matmul<T> matmul_;
};

}  // namespace ascend_ops::attention::forward
