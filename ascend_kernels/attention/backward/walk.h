// Deals the visible blocks out to the cube cores. A core and its vector cores take the same walk.
#pragma once

#include "attention/backward/tiling.h"

namespace ascend_ops::attention::backward {

// Some queries of one head against some keys. Both count from the sequence's first.
struct Block {
  Sequence sequence;
  int64_t head, key_head, query, key;
  uint32_t rows, keys;
  uint32_t pitch;  // Of its squares in the slot, in floats.
  uint32_t slot;
  bool to_queries, to_keys;  // Whether it adds to grad_query; to grad_key and grad_value.
  bool may_hide;
};

// In the product that makes grad_query, a hidden key would add 0 * NaN.
__aicore__ inline bool NeedsFiniteKeys(const Block& block) {
  return block.to_queries && block.may_hide;
}

// Calls worker.Work(block) for this core's blocks. They lie on one grid whatever the sharing, and
// the blocks of a row, or of a column, always come in the same order. Queries go from last to
// first, so that under a causal mask rows get shorter, as columns do.
template <typename Worker>
class BlockWalk {
 public:
  __aicore__ inline BlockWalk(const Tiling& tiling, int64_t cube_core, Worker& worker)
      : t_(tiling),
        p_(tiling.problem),
        worker_(worker),
        cores_(AscendC::GetBlockNum()),
        core_(cube_core) {}

  __aicore__ inline void Run() {
    SequenceWalk sequences(p_);
    while (sequences.Next(block_.sequence)) {
      if (block_.sequence.queries == 0 || block_.sequence.keys == 0) continue;
      for (block_.key_head = 0; block_.key_head < p_.key_heads; ++block_.key_head) {
        if (t_.sharing == Sharing::kByKeyHead && !TakeTurn()) continue;
        if (t_.sharing == Sharing::kByLine) WalkColumns();
        WalkRows();
      }
    }
  }

 private:
  __aicore__ inline void WalkRows() {
    block_.to_queries = true;
    block_.to_keys = t_.sharing != Sharing::kByLine;
    const Range queries = SeeingQueries(p_, block_.sequence, {0, block_.sequence.keys});
    for (int64_t member = 0; member < p_.group; ++member) {
      for (int64_t query = Last(queries); query >= OnGrid(queries.begin); query -= t_.side) {
        if (t_.sharing == Sharing::kByLine && !TakeTurn()) continue;
        const Range row = Cell(query, block_.sequence.queries);
        const Range keys = VisibleKeys(p_, block_.sequence, row);
        for (int64_t key = OnGrid(keys.begin); key < keys.end; key += t_.side) {
          if (t_.sharing == Sharing::kByBlock && !TakeTurn()) continue;
          Visit(member, row, Cell(key, block_.sequence.keys));
        }
      }
    }
  }

  __aicore__ inline void WalkColumns() {
    block_.to_queries = false;
    block_.to_keys = true;
    const Range keys = VisibleKeys(p_, block_.sequence, {0, block_.sequence.queries});
    for (int64_t key = OnGrid(keys.begin); key < keys.end; key += t_.side) {
      if (!TakeTurn()) continue;
      const Range column = Cell(key, block_.sequence.keys);
      const Range queries = SeeingQueries(p_, block_.sequence, column);
      for (int64_t member = 0; member < p_.group; ++member) {
        for (int64_t query = Last(queries); query >= OnGrid(queries.begin); query -= t_.side) {
          Visit(member, Cell(query, block_.sequence.queries), column);
        }
      }
    }
  }

  // Trims a cell of the grid to the queries and keys that meet in it.
  __aicore__ inline void Visit(int64_t member, const Range& row, const Range& column) {
    const Sequence& sequence = block_.sequence;
    const Range queries = Overlap(row, SeeingQueries(p_, sequence, column));
    const Range keys = Overlap(column, VisibleKeys(p_, sequence, row));
    // With a missing page the forward has made lse NaN, which reaches grad_query by itself.
    if (!PagesExist(p_, sequence, keys)) return;
    block_.head = block_.key_head * p_.group + member;
    block_.query = queries.begin;
    block_.key = keys.begin;
    block_.rows = Length(queries);
    block_.keys = Length(keys);
    block_.pitch = RoundUp(block_.keys, kRepeatFloats);
    block_.may_hide = p_.mask_bytes ||
                      keys.end - 1 - queries.begin - sequence.shift > p_.max_diagonal ||
                      keys.begin - (queries.end - 1) - sequence.shift < p_.min_diagonal;
    worker_.Work(block_);
    block_.slot = kSlots - 1 - block_.slot;
  }

  // Turns go up the cores and down again, which evens out work that shrinks along a sequence.
  __aicore__ inline bool TakeTurn() {
    const bool mine = turn_ == core_ || turn_ == 2 * cores_ - 1 - core_;
    turn_ = turn_ + 1 == 2 * cores_ ? 0 : turn_ + 1;
    return mine;
  }

  __aicore__ inline int64_t OnGrid(int64_t index) const { return index & -int64_t{t_.side}; }
  __aicore__ inline int64_t Last(const Range& range) const { return OnGrid(range.end - 1); }

  __aicore__ inline Range Cell(int64_t begin, int64_t count) const {
    return {begin, Lesser<int64_t>(begin + t_.side, count)};
  }

  const Tiling& t_;
  const Problem& p_;
  Worker& worker_;
  int64_t cores_, core_, turn_ = 0;
  Block block_{};
};

}  // namespace ascend_ops::attention::backward
