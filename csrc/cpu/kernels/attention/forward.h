// The forward's two kernels, and what they are given.
#pragma once

#include "cpu/kernels/attention/products.h"
#include "cpu/kernels/attention/scores.h"

namespace ascend_ops::ASCEND_OPS_ISA {

// Where a running maximum starts. Being finite, it can be taken from a hidden score.
constexpr float kLowestMax = -__FLT_MAX__;

// The softmax of some rows over some keys.
struct RowStates {
  float* max;
  float* sum;       // Of exp(score - max).
  Matrix weighted;  // The values, summed with those weights.
};

// One thread's work: some rows of some teams, against one split of the keys.
struct ForwardItem {
  // Hands over the results for some rows.
  void Deliver(int64_t team, Range some, const RowStates& states) const;

  const AttentionArgs& args;
  const MaskCache& mask_cache;
  const Sequence& sequence;
  Range teams;
  Range rows;
  Range keys;
  // If the keys have several splits: which this is, and where the sequence's states wait.
  int64_t splits;
  int64_t split;
  Matrix waiting;
};

// For many rows, where arithmetic is the limit. An item has one team, and its rows start at a
// multiple of kProductColumns.
int64_t PrefillBytes(const AttentionProblem& problem, int64_t rows);
void Prefill(const ForwardItem& item, void* scratch);

// For few rows, where memory is the limit. An item has at most kMaxPatchKeys keys and 64 teams.
// Several teams must see the same keys, and have adjacent columns.
//
// It sums a score in another order than Prefill and the backward. So if max_scores is wanted, it
// delivers no team whose scores are so large that this matters, and returns a bit for each of
// those.
int64_t DecodeBytes(const AttentionProblem& problem, int64_t teams, int64_t rows);
uint64_t Decode(const ForwardItem& item, void* scratch);

}  // namespace ascend_ops::ASCEND_OPS_ISA
