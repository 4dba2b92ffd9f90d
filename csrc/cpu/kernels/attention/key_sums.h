// Where the backward's items add up the gradients of keys and values.
#pragma once

#include "cpu/kernels/attention/sequence.h"

namespace ascend_ops::ASCEND_OPS_ISA {

// The float32 sums for grad_key or grad_value: that tensor itself, or memory of its shape. With
// pages, each sequence has rows of its own for the keys that it sees, which go to the pages at the
// end. So sequences that share a page never wait for each other.
class KeySums {
 public:
  KeySums(const AttentionProblem& problem, const AttentionTensor& gradient, int64_t columns);

  void Start(const AscendOpsDevice& device) const;

  // The sums from this key on. Unlike those of other matrices, their rows have no padding.
  Matrix From(const Sequence& sequence, int64_t team, int64_t key) const;

  void Request(Matrix sums, int64_t keys, Prefetcher& prefetcher) const {
    prefetcher.Request(sums.data, sums.pitch * sizeof(float), keys, columns_ * sizeof(float));
  }

  void Add(Matrix sums, Matrix terms, int64_t keys) const {
    for (int64_t j = 0; j < keys; ++j) AddRow(terms[j], sums[j], columns_);
  }

  void Finish(const AscendOpsDevice& device) const;

 private:
  float* Row(Place at) const { return reinterpret_cast<float*>(Address(sums_, kFloat32, at)); }

  template <class Body>
  void ForEachRow(const AscendOpsDevice& device, const Body& body) const;
  void FinishPages(const AscendOpsDevice& device) const;

  const AttentionProblem& problem_;
  const AttentionTensor& gradient_;
  int64_t columns_;
  ItemIndex paged_keys_;  // With pages, it numbers the keys that the sequences see.
  bool in_place_;
  AttentionTensor sums_;  // With pages, one batch entry that has those keys as its tokens.
  int64_t entries_;
  int64_t tokens_;
  Scratch memory_;
};

}  // namespace ascend_ops::ASCEND_OPS_ISA
