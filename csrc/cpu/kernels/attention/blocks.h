// Reads the problem's blocks for the rows of one item. Rows count from the item's first.
#pragma once

#include "cpu/kernels/attention/strip.h"

namespace ascend_ops::ASCEND_OPS_ISA {

class Blocks {
 public:
  // Which states occur.
  struct States {
    bool hidden;
    bool partial;
    bool full;
  };

  Blocks(const AttentionProblem& p, int64_t rows, Arena& arena)
      : problem_(p), rows_(arena.Take<Row>(p.blocks.data ? rows : 0)) {}

  void Start(const Place* queries, int64_t count) {
    for (int64_t i = count - 1; i >= 0; --i) {
      const Place at{queries[i].entry, queries[i].head, queries[i].token / problem_.block_queries};
      const char* states = Address(problem_.blocks, kBool, at);
      const bool as_next = i + 1 < count && rows_[i + 1].states == states;
      rows_[i] = {states, as_next ? rows_[i + 1].next : i + 1};
    }
  }

  // The first of these keys that is not hidden from every row, or their end.
  int64_t FirstUnblocked(Range rows, Range keys) const {
    const Range columns = Columns(keys);
    for (int64_t column = columns.begin; column < columns.end; ++column) {
      for (int64_t i = rows.begin; i < rows.end; i = rows_[i].next) {
        if (State(i, column) != kHiddenBlock) {
          return Greater(keys.begin, column * problem_.block_keys);
        }
      }
    }
    return keys.end;
  }

  States Look(Range rows, Range keys) const {
    States found{};
    const Range columns = Columns(keys);
    for (int64_t i = rows.begin; i < rows.end; i = rows_[i].next) {
      for (int64_t column = columns.begin; column < columns.end; ++column) {
        const char state = State(i, column);
        found.hidden |= state == kHiddenBlock;
        found.full |= state == kFullBlock;
        found.partial |= state != kHiddenBlock && state != kFullBlock;
      }
      if (found.hidden && found.partial) break;
    }
    return found;
  }

  // For a vector of rows, writes each key's lanes whose blocks are not hidden, and those whose
  // blocks are full. Returns the keys from the first to the last for which the two differ.
  Range Mark(Range rows, Range keys, LaneSet* open, LaneSet* full) const {
    Range partial{keys.end, keys.begin};
    const Range columns = Columns(keys);
    for (int64_t column = columns.begin; column < columns.end; ++column) {
      LaneSet open_lanes = 0, full_lanes = 0;
      for (int64_t i = rows.begin; i < rows.end; i = rows_[i].next) {
        const LaneSet lanes =
            LowLanes(Lesser(rows_[i].next, rows.end) - rows.begin) - LowLanes(i - rows.begin);
        open_lanes |= lanes & -(State(i, column) != kHiddenBlock);
        full_lanes |= lanes & -(State(i, column) == kFullBlock);
      }
      const Range some = Range{0, keys.end}.Piece(column, problem_.block_keys).Within(keys);
      std::fill_n(open + (some.begin - keys.begin), some.size(), open_lanes);
      std::fill_n(full + (some.begin - keys.begin), some.size(), full_lanes);
      if (open_lanes != full_lanes) partial = {Lesser(partial.begin, some.begin), some.end};
    }
    return partial;
  }

 private:
  struct Row {
    const char* states;
    int64_t next;  // The next row that lies in other blocks.
  };

  Range Columns(Range keys) const {
    if (keys.empty()) return {};
    return {keys.begin / problem_.block_keys, CeilDiv(keys.end, problem_.block_keys)};
  }

  char State(int64_t row, int64_t column) const {
    return rows_[row].states[column * problem_.blocks.column_stride];
  }

  const AttentionProblem& problem_;
  Row* rows_;
};

}  // namespace ascend_ops::ASCEND_OPS_ISA
