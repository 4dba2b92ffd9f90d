// The sums of a program's gradient steps, for one item of the backward.
//
// The item adds to private parts, and commits these to the caller's sums in its turn. A sum with a
// column for each slot is committed tile by tile, which keeps its part small. The rest wait until
// the item ends.
#pragma once

#include "cpu/kernels/attention/interpreter.h"
#include "cpu/kernels/attention/turns.h"

namespace ascend_ops::ASCEND_OPS_ISA {

class ProgramSums {
 public:
  // For items of up to so many rows, which see up to `most_keys` keys.
  ProgramSums(const AttentionBackwardArgs& args, int64_t rows, int64_t tile_keys, int64_t most_keys,
              Arena& arena);

  void Start(const Sequence& sequence, const Share& share, Range seen);
  void StartTile(Range tile);

  // These leave out the scores whose probability is 0. The strip has rows across its lanes.
  void Add(int number, const Strip& strip, Numbers terms, Matrix probabilities) const;
  void Scatter(int number, const Strip& strip, Numbers terms, Matrix probabilities,
               Numbers indices) const;

  // Whether two items add to the same element when they commit a tile, or else the rest.
  bool Collide(const Share& a, const Share& b, bool in_tiles) const;
  void Commit(bool in_tiles) const;

 private:
  // What a sum has a column for.
  enum Columns { kUnused, kNothing, kSlots, kDiagonals, kTable };

  struct Part {
    Columns columns = kUnused;
    bool by_head = false;
    bool by_token = false;
    int64_t pitch =
        0;  // Of a row, of which there is one for each head and token that it tells apart.
    float* floats = nullptr;    // For slots and diagonals.
    double* doubles = nullptr;  // For the others, in which one element takes very many terms.
  };

  int64_t Heads(const Part& part) const { return part.by_head ? sequence_->team_size : 1; }
  int64_t Tokens(const Part& part) const { return part.by_token ? share_.tokens.size() : 1; }
  int64_t Offset(const Part& part, Place query) const;
  int64_t Width(const Part& part) const;  // Of the part's rows as they are in use.
  void Clear(bool in_tiles) const;

  const AttentionBackwardArgs& args_;
  int64_t count_ = 0;
  Part parts_[kMaxProgramSums];
  Matrix terms_;
  Matrix upright_;
  const Sequence* sequence_ = nullptr;
  Share share_{};
  Range seen_{};
  Range tile_{};
};

}  // namespace ascend_ops::ASCEND_OPS_ISA
