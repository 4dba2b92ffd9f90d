// What happens to q . k before the softmax: the soft cap, ALiBi, the mask and the diagonals.
#pragma once

#include "cpu/kernels/attention/sequence.h"

namespace ascend_ops::ASCEND_OPS_ISA {

constexpr int64_t kMaxKeysInSight = 512;

// What some rows see of some keys.
struct Sight {
  Range keys;   // Without those at either end that no row sees.
  bool masked;  // Whether the mask changes any score in between.
};

// Within the range in which neither it nor its inverse is subnormal. Scores cannot tell.
inline float Softcap(const AttentionProblem& problem) {
  return Greater(Lesser(problem.softcap, 1e30), 1e-30);
}

// score = softcap * tanh(score / softcap)
void Cap(Matrix scores, int64_t rows, int64_t columns, float softcap);

// The maximum of `least` and the first vector of each row. It may overlook a NaN.
Floats Highest(Matrix scores, int64_t rows, Floats least);

// Replaces the first vector of each row with exp(score - max), and returns their sum.
Floats Exponentiate(Matrix scores, int64_t rows, Floats max);

// The rules for a block of one key head's rows. Rows count from the sequence's first.
class ScoreRules {
 public:
  // For blocks of up to `rows` rows, and panels of up to `panel_keys` keys.
  ScoreRules(const AttentionProblem& problem, int64_t rows, int64_t panel_keys, Arena& arena);

  void Start(const Sequence& sequence, int64_t key_head, Range block);

  // For at most kMaxKeysInSight keys. -inf in a float mask hides a key as a boolean mask does.
  Sight Look(Range rows, Range keys) const;

  // These apply every rule but the cap. In a panel, scores[j][i] is that of the sight's key j and
  // row i of `rows`. In a row, the keys are side by side.
  void ApplyToPanel(Matrix scores, Range rows, const Sight& sight) const;
  void ApplyToRow(float* scores, int64_t row, const Sight& sight) const;

 private:
  // With the first and last of some rows, the keys that any of them sees. Reversed, that all see.
  Range Band(int64_t left_row, int64_t right_row) const {
    return sequence_->Band(positions_[left_row - first_row_], positions_[right_row - first_row_]);
  }

  const AttentionProblem& problem_;
  const Sequence* sequence_;
  int64_t first_row_;
  // For each row of the block.
  int32_t* positions_;
  float* slopes_;
  const char** masks_;  // At the sequence's first key.
  // The mask as numbers to add, for a vector of rows, both ways round.
  Matrix bias_;
  Matrix panel_bias_;
};

}  // namespace ascend_ops::ASCEND_OPS_ISA
