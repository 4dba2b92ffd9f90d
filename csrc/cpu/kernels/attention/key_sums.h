// Where the backward's blocks add up the gradients of keys and values.
#pragma once

#include "cpu/kernels/attention/sequence.h"

namespace ascend_ops::ASCEND_OPS_ISA {

// The float32 sums for grad_key or grad_value: that tensor itself, or memory of its shape.
class KeySums {
 public:
  KeySums(const AttentionProblem& p, const AttentionTensor& gradient, int64_t columns)
      : problem_(p),
        gradient_(gradient),
        columns_(columns),
        slots_(p.table_width * p.key_tokens),
        rows_((p.block_table ? p.sequences : p.key_batch) * p.key_heads * slots_),
        memory_(p.dtype == kFloat32 ? 0 : rows_ * columns * sizeof(float)),
        sums_(p.dtype == kFloat32
                  ? gradient
                  : AttentionTensor{memory_.Of<void>(), p.key_heads * slots_ * columns,
                                    slots_ * columns, columns, 1}) {}

  void Start(const AscendOpsDevice& device) const {
    ForEachRow(device, [&](Place at) { memset(Row(at), 0, columns_ * sizeof(float)); });
  }

  void Request(Place first, int64_t keys, Prefetcher& prefetcher) const {
    prefetcher.Request(Row(first), sums_.token_stride * sizeof(float), keys,
                       columns_ * sizeof(float));
  }

  void Add(Place first, Matrix terms, int64_t keys) const {
    for (int64_t j = 0; j < keys; ++j) {
      float* sums = Row({first.entry, first.head, first.token + j});
      ForEachVector(columns_, [=](int64_t at, auto lanes) ASCEND_OPS_INLINE_LAMBDA {
        Store(sums + at, Load(sums + at, lanes) + VectorAt(terms[j] + at), lanes);
      });
    }
  }

  void Finish(const AscendOpsDevice& device) const {
    const int64_t dtype = problem_.dtype;
    if (dtype == kFloat32) return;
    ForEachRow(device, [&](Place at) {
      Narrow(dtype, Row(at), Address(gradient_, dtype, at), columns_, [](Floats x) { return x; });
    });
  }

 private:
  float* Row(Place at) const { return reinterpret_cast<float*>(Address(sums_, kFloat32, at)); }

  template <class Body>
  void ForEachRow(const AscendOpsDevice& device, const Body& body) const {
    const int64_t heads = problem_.key_heads;
    ParallelFor(device, rows_, RowGrain(columns_), [&](int64_t begin, int64_t end, int64_t) {
      for (int64_t i = begin; i < end; ++i) {
        body(Place{i / slots_ / heads, i / slots_ % heads, i % slots_});
      }
    });
  }

  const AttentionProblem& problem_;
  const AttentionTensor& gradient_;
  int64_t columns_;
  int64_t slots_;
  int64_t rows_;
  Scratch memory_;
  AttentionTensor sums_;
};

}  // namespace ascend_ops::ASCEND_OPS_ISA
