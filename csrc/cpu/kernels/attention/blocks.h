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
        if (rows_[i].states[column * problem_.blocks.column_stride] != kHiddenBlock) {
          return Greater(keys.begin, column * problem_.block_keys);
        }
      }
    }
    return keys.end;
  }

  States Look(Range rows, Range keys) const {
    uint8_t hidden = 0, partial = 0, full = 0;
    const Range columns = Columns(keys);
    for (int64_t i = rows.begin; i < rows.end && !(hidden && partial); i = rows_[i].next) {
      ForEachState(i, columns, [&](int64_t, uint8_t state) ASCEND_OPS_INLINE_LAMBDA {
        hidden |= state == kHiddenBlock;
        full |= state == kFullBlock;
        partial |= (state != kHiddenBlock) & (state != kFullBlock);
      });
    }
    return {hidden != 0, partial != 0, full != 0};
  }

  // For a vector of rows, writes each key's lanes whose blocks are not hidden, and those whose
  // blocks are full. Returns the keys from the first to the last for which the two differ.
  Range Mark(Range rows, Range keys, LaneSet* __restrict open, LaneSet* __restrict full) const {
    const Range columns = Columns(keys);
    std::fill_n(open, columns.size(), 0);
    std::fill_n(full, columns.size(), 0);
    for (int64_t i = rows.begin; i < rows.end; i = rows_[i].next) {
      const LaneSet lanes =
          LowLanes(Lesser(rows_[i].next, rows.end) - rows.begin) - LowLanes(i - rows.begin);
      ForEachState(i, columns, [&](int64_t at, uint8_t state) ASCEND_OPS_INLINE_LAMBDA {
        open[at] |= state != kHiddenBlock ? lanes : 0;
        full[at] |= state == kFullBlock ? lanes : 0;
      });
    }
    Range partial{0, columns.size()};
    while (!partial.empty() && open[partial.begin] == full[partial.begin]) ++partial.begin;
    while (!partial.empty() && open[partial.end - 1] == full[partial.end - 1]) --partial.end;

    // So far there is an entry for each column. They spread to the keys from the last one down.
    const int64_t size = problem_.block_keys;
    const auto keys_of = [&](Range some) {
      return keys.Within({(columns.begin + some.begin) * size, (columns.begin + some.end) * size});
    };
    for (int64_t at = columns.size() - 1; size > 1 && at >= 0; --at) {
      const Range some = keys_of({at, at + 1});
      std::fill_n(open + (some.begin - keys.begin), some.size(), LaneSet{open[at]});
      std::fill_n(full + (some.begin - keys.begin), some.size(), LaneSet{full[at]});
    }
    return keys_of(partial);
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

  // Calls body(i, state) for column i of these.
  template <class Body>
  ASCEND_OPS_INLINE void ForEachState(int64_t row, Range columns, const Body& body) const {
    const int64_t stride = problem_.blocks.column_stride, count = columns.size();
    const char* __restrict states = rows_[row].states + columns.begin * stride;
    if (stride == 1) {
      for (int64_t i = 0; i < count; ++i) body(i, states[i]);
    } else {
      for (int64_t i = 0; i < count; ++i) body(i, states[i * stride]);
    }
  }

  const AttentionProblem& problem_;
  Row* rows_;
};

}  // namespace ascend_ops::ASCEND_OPS_ISA
