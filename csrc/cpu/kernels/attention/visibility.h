// Finds what the diagonals, the blocks, the mask and the mask steps leave of some rows and keys.
//
// This comes before the products, so that they can leave out what is hidden. The result depends on
// those rows and keys alone, and so do the bits that follow from it.
#pragma once

#include "cpu/kernels/attention/blocks.h"
#include "cpu/kernels/attention/interpreter.h"
#include "cpu/kernels/attention/key_set.h"
#include "cpu/kernels/attention/mask_cache.h"

namespace ascend_ops::ASCEND_OPS_ISA {

// Scores that are worth a product of their own. Its rows start at a whole vector.
struct Patch {
  Range rows;
  Range keys;
};

struct Patches {
  const Patch* begin() const { return first; }
  const Patch* end() const { return first + count; }
  bool empty() const { return count == 0; }

  const Patch* first;
  int64_t count;
};

// For the rows of one item, which count from its first.
class Visibility {
 public:
  // How much is looked at in one go, and how finely it may be cut.
  struct Limits {
    int64_t rows;
    int64_t keys;       // At most kMaxPatchKeys.
    int64_t least_gap;  // A power of 2. Fewer hidden keys cost less than another patch.
    bool cuts_rows;
  };

  Visibility(const AttentionProblem& problem, int64_t item_rows, const Limits& limits,
             Interpreter& interpreter, Arena& arena)
      : problem_(problem),
        limits_(limits),
        interpreter_(interpreter),
        blocks_(problem, item_rows, arena),
        queries_(arena.Take<Place>(item_rows)),
        visible_(arena.Take<LaneSet>(CeilDiv(limits.rows, kLanes) * limits.keys)),
        spare_(arena.Take<LaneSet>(limits.keys)),
        seen_(arena.Take<KeySet>(CeilDiv(limits.rows, kLanes))),
        patches_(arena.Take<Patch>(CeilDiv(limits.rows, kLanes) *
                                   CeilDiv(limits.keys, limits.least_gap))) {}

  // A cache is only for looks at panels and tiles.
  void Start(const Sequence& sequence, int64_t team, Range item_rows,
             const MaskCache* cache = nullptr);

  // For a vector of rows, or what is left of `rows` from `first` on.
  Strip StripOf(Range rows, int64_t first, Range keys) const {
    return {*sequence_, queries_ + first,
            static_cast<int>(Lesser<int64_t>(kLanes, rows.end - first)), keys};
  }

  // The first of these keys that blocks do not hide from the whole item, or their end.
  int64_t FirstUnblocked(Range keys) const {
    return problem_.blocks.data ? blocks_.FirstUnblocked({0, item_rows_.size()}, keys) : keys.begin;
  }

  // Patches that cover every visible score. They, and the rest below, hold until the next look.
  // Here -inf in a float mask may hide a key as a boolean mask does.
  Patches Look(Range rows, Range keys);

  // Whether a float mask changes any score.
  bool biased() const { return biased_; }

  // Whether any score of a patch may be hidden, other than by a float mask.
  bool hides() const { return hides_; }

  // Sets the hidden scores of a strip to -inf. `row` is its first.
  void Hide(const Strip& strip, int64_t row, Matrix scores) const;

 private:
  // With the first and last of some rows, the keys that any of them sees. Reversed, that all see.
  Range Band(int64_t left_row, int64_t right_row) const {
    return sequence_->Band(sequence_->PositionOf(queries_[left_row]),
                           sequence_->PositionOf(queries_[right_row]));
  }

  LaneSet* VisibleLanes(int64_t row, int64_t key) const {
    return visible_ + (row - rows_.begin) / kLanes * limits_.keys + (key - keys_.begin);
  }

  void Mark(int64_t first_row, bool by_blocks, bool by_steps, bool by_mask);
  int64_t Cut(Range vectors);

  const AttentionProblem& problem_;
  const Limits limits_;
  Interpreter& interpreter_;
  Blocks blocks_;
  Place* queries_;
  LaneSet* visible_;  // For each vector of rows, and each key.
  LaneSet* spare_;
  KeySet* seen_;  // For each vector of rows.
  Patch* patches_;
  const Sequence* sequence_ = nullptr;
  const MaskCache* cache_ = nullptr;
  Range item_rows_{};
  // Of the last look.
  Range rows_{};
  Range keys_{};
  int64_t count_ = 0;
  bool biased_ = false;
  bool hides_ = false;
};

}  // namespace ascend_ops::ASCEND_OPS_ISA
