// The cube core's part of the forward: a step begins with q . k, and ends by adding probabilities
// times values to its panel's total. Queries stay in L1 for a task, and keys and values for a slab.
#pragma once

#include "attention/forward/walk.h"
#include "attention/matmul.h"

namespace ascend_ops::attention::forward {

// A step's probabilities come in parts of at most this many.
constexpr uint32_t kPartProbabilities = kPanelRows * 256;

// In elements: a panel's queries, and one slot of each ring.
struct L1Sizes {
  __host_aicore__ inline explicit L1Sizes(const Tiling& t)
      : queries(RoundUp(t.panel_rows, kFractalRows) * RoundUp(t.problem.width, kFractalCols)),
        keys(PartKeys(t) * RoundUp(t.problem.width, kFractalCols)),
        values(t.values_in_keys ? 0 : t.step_keys * t.value_pitch),
        probabilities(
            Lesser(RoundUp(t.panel_rows, kFractalRows) * t.step_keys, kPartProbabilities)) {}

  uint32_t queries, keys, values, probabilities;
};

inline bool FitsL1(const Tiling& t) {
  const L1Sizes sizes(t);
  const uint32_t elements = t.panels * sizes.queries + t.key_slots * sizes.keys + sizes.values +
                            t.probability_slots * sizes.probabilities;
  return elements * sizeof(half) <= kL1Bytes;
}

template <typename T>
class CubeCore {
 public:
  __aicore__ inline CubeCore(const Tiling& tiling, AscendC::TPipe& pipe)
      : t_(tiling),
        p_(tiling.problem),
        core_(AscendC::GetBlockIdx()),
        sizes_(tiling),
        query_ring_(pipe, t_.panels * sizes_.queries),
        key_ring_(pipe, sizes_.keys, t_.key_slots),
        value_ring_(pipe, sizes_.values, !t_.values_in_keys),
        probability_ring_(pipe, sizes_.probabilities, t_.probability_slots),
        matmul_(pipe) {}

  __aicore__ inline void Run(AscendC::TPipe& pipe) {
    RunSteps(*this, t_, core_);
    query_ring_.Close(pipe);
    key_ring_.Close(pipe);
    value_ring_.Close(pipe);
    probability_ring_.Close(pipe);
    matmul_.Close(pipe);
  }

  __aicore__ inline void Begin(const Step& step, uint32_t slot) {
    if (step.keys > 0) {
      const uint32_t rows = step.Rows().Rows();
      const Range keys{step.key, step.key + step.keys};
      LoadQueriesAndKeys(step);
      const L1Matrix<T> queries = OfPanel(query_ring_.BeginUse(rows), step);
      for (uint32_t i = 0; !IsEmpty(KeyPart(step, i)); ++i) {
        const Range part = KeyPart(step, i), used = Overlap(part, keys);
        if (step.opens_slab) key_ring_.BeginUse(0);
        if (!IsEmpty(used)) {
          const EvenRows<float> to{ProductsAt(t_, core_, slot)[used.begin - keys.begin],
                                   t_.step_pitch};
          matmul_.StoreProduct(p_.key_transposed ? Form::kAB : Form::kABt, to, queries,
                               KeysFrom(keys_[i], used.begin - part.begin, p_.key_transposed),
                               {rows, static_cast<uint32_t>(Length(used)), p_.width});
        }
        if (step.closes_slab && !t_.values_in_keys) key_ring_.EndUse();
      }
      query_ring_.EndUse();
      keys_of_step_[slot] = keys_[0];
    }
    ProductsReady(slot).Signal<PIPE_FIX>();
  }

  __aicore__ inline void End(const Step& step, uint32_t slot) {
    // The wait stops all issue, so the values go first.
    if (t_.values_in_keys) {
      values_ = keys_of_step_[slot];
    } else if (step.keys > 0 && step.opens_slab) {
      values_ = value_ring_.BeginFill(p_.value_transposed ? p_.value_width : Length(step.slab));
      LoadPart(values_, p_.value, p_.value_width, p_.value_transposed, step, step.slab);
      value_ring_.EndFill();
      value_ring_.BeginUse(0);
    }
    ProbabilitiesReady(slot).Wait();
    if (step.keys > 0) {
      AddToTotal(step, slot);
      if (t_.values_in_keys) {
        key_ring_.EndUse();
      } else if (step.closes_slab) {
        value_ring_.EndUse();
      }
    }
    TotalsReady().Signal<PIPE_FIX>();
  }

 private:
  // Keys and values lie in L1 as they do in global memory: a row for each key, or if transposed, a
  // column.
  __aicore__ inline static L1Matrix<T> KeysFrom(const L1Matrix<T>& all, uint32_t key,
                                                bool transposed) {
    return transposed ? all.From(0, key) : all.From(key);
  }

  __aicore__ inline L1Matrix<T> OfPanel(const L1Matrix<T>& queries, const Step& step) const {
    return {queries.data[step.panel * sizes_.queries], queries.height};
  }

  __aicore__ inline Range KeyPart(const Step& step, uint32_t part) const {
    const int64_t begin = step.slab.begin + part * PartKeys(t_);
    return Overlap(step.slab, {begin, begin + PartKeys(t_)});
  }

  // Queries wait for the step before this one, so they follow the first part of the keys.
  __aicore__ inline void LoadQueriesAndKeys(const Step& step) {
    for (uint32_t i = 0; !IsEmpty(KeyPart(step, i)); ++i) {
      if (step.opens_slab) {
        const Range part = KeyPart(step, i);
        keys_[i] = key_ring_.BeginFill(p_.key_transposed ? p_.width : Length(part));
        LoadPart(keys_[i], p_.key, p_.width, p_.key_transposed, step, part);
        key_ring_.EndFill();
      }
      if (i > 0) return;
      const L1Matrix<T> queries = OfPanel(query_ring_.BeginFill(step.Rows().Rows()), step);
      if (step.first) LoadQueries(queries, *step.task, step.Rows());
      query_ring_.EndFill();
    }
  }

  __aicore__ inline void AddToTotal(const Step& step, uint32_t slot) {
    const uint32_t rows = step.Rows().Rows();
    const uint32_t most = kPartProbabilities / kPanelRows * (rows <= kCoreRows ? 2 : 1);
    const EvenRows<float> total{TotalsAt(t_, core_, step.task->slot, step.panel), t_.value_pitch};
    if (!step.first) {
      AscendC::PipeBarrier<PIPE_FIX>();  // Even one core's additions may pass each other.
      AscendC::SetAtomicAdd<float>();
    }
    for (uint32_t at = 0; at < step.keys; at += most) {
      const uint32_t keys = Lesser(step.keys - at, most);
      LoadMatrix(probability_ring_.BeginFill(rows), ProbabilitiesAt<T>(t_, core_, slot)[at], rows,
                 keys, 2 * t_.step_pitch);
      probability_ring_.EndFill();
      matmul_.StoreProduct(p_.value_transposed ? Form::kABt : Form::kAB, total,
                           probability_ring_.BeginUse(rows),
                           KeysFrom(values_, step.key - step.slab.begin + at, p_.value_transposed),
                           {rows, p_.value_width, keys}, {at == 0, at + keys == step.keys});
      probability_ring_.EndUse();
    }
    if (!step.first) AscendC::SetAtomicNone();
  }

  // A copy for each head or for each query, whichever are fewer.
  __aicore__ inline void LoadQueries(const L1Matrix<T>& to, const Task& task,
                                     const Panel& panel) const {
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
    const int64_t pitch = transposed ? from.column_stride : from.token_stride;
    for (int64_t at = part.begin; at < part.end;) {
      const Range keys = step.KeysAt({at, part.end});
      KeyRuns runs(p_, step.task->sequence, keys.begin);
      for (const int64_t end = at + Length(keys); at < end;) {
        const KeyRun run = runs.Next(end - at);
        const L1Matrix<T> place = KeysFrom(to, at - part.begin, transposed);
        const uint32_t rows = transposed ? width : run.keys, cols = transposed ? run.keys : width;
        if (run.batch >= 0) {
          LoadMatrix(place, RowOf<T>(from, run.batch, step.task->key_head, run.token), rows, cols,
                     pitch);
        } else {
          const AscendC::InitConstValueParams<int16_t> zeros(DivideUp(cols, kFractalCols), rows,
                                                             to.height - rows, 0);
          AscendC::InitConstValue(place.data.template ReinterpretCast<int16_t>(), zeros);
        }
        at += run.keys;
      }
    }
  }

  const Tiling& t_;
  const Problem& p_;
  int64_t core_;
  L1Sizes sizes_;
  L1Ring<T, 1> query_ring_;  // Every step passes through its flags, whether or not it loads.
  L1Ring<T, kMaxKeySlots> key_ring_;
  L1Ring<T, 1> value_ring_;
  L1Ring<T, 2> probability_ring_;
  L1Matrix<T> keys_[kMaxKeyParts], values_;
  L1Matrix<T> keys_of_step_[kSlots]{};
  Matmul<T> matmul_;
};

}  // namespace ascend_ops::attention::forward
