// How a sequence's queries are cut into panels, and its keys into splits. Both follow from its own
// lengths and the call's heads and widths, so its bits depend neither on the batch nor on the
// cores.
#pragma once

#include "attention/forward/tiling.h"
#include "attention/sequence.h"

namespace ascend_ops::attention::forward {

// The panels of one key head.
struct PanelGrid {
  __host_aicore__ inline PanelGrid(uint32_t group, uint32_t queries)
      : across(DivideUp(group, Greater(kPanelRows / queries, 1u))),
        down(DivideUp(queries, kPanelRows)),
        heads(DivideUp(group, across)) {}

  __host_aicore__ inline uint32_t Panels() const { return across * down; }

  uint32_t across, down;
  uint32_t heads;  // Of a panel.
};

constexpr uint32_t kMaxSplits = 32;
constexpr uint32_t kShortKeys = 1024;  // No more than these are never split.
constexpr uint32_t kSplitUnit = 128;   // Of keys.
// The cube cores of the largest chip. Splits give a sequence up to two tasks for each.
constexpr uint32_t kRoundTasks = 24;

// The splits that a sequence gets if it has keys enough. Few queries always get some, so that a
// long sequence does not hold up a batch of short ones.
__host_aicore__ inline uint32_t WantedSplits(uint32_t queries, uint32_t tasks) {
  return Lesser(kMaxSplits, Greater(kMaxSplits / queries, 2 * kRoundTasks / tasks));
}

// A sequence gets one split for each this many keys at most, since a split's result has to be
// written and merged.
__host_aicore__ inline uint32_t KeysForASplit(const Tiling& t, const PanelGrid& grid,
                                              uint32_t queries) {
  constexpr uint32_t kResultsPerKey = 32;
  const uint32_t results = grid.heads * Lesser(queries, kPanelRows) * t.value_pitch;
  return Greater(Greater(kShortKeys, 2 * queries), results / kResultsPerKey);
}

// The keys of each split but the last.
__host_aicore__ inline uint32_t SplitKeys(const Tiling& t, uint32_t queries, uint32_t keys) {
  if (keys <= kShortKeys) return keys;
  const Problem& p = t.problem;
  const PanelGrid grid(p.group, queries);
  const uint32_t tasks = p.key_heads * grid.Panels(), wanted = WantedSplits(queries, tasks);
  uint32_t splits = Lesser(wanted, DivideUp(keys, KeysForASplit(t, grid, queries)));
  // A second round that leaves cores idle takes longer than one full round.
  if (splits < 2 * kRoundTasks / tasks) splits = Lesser(splits, kRoundTasks / tasks);
  return splits > 1 ? RoundUp(DivideUp(keys, splits), kSplitUnit) : keys;
}

// Host side: the most rows that the splits of all sequences can leave, whatever their lengths.
inline int64_t MostPartialRows(const Tiling& t) {
  const Problem& p = t.problem;
  const int64_t slots = p.table_width * p.key_tokens, by_keys = DivideUp(slots, kShortKeys);
  if (by_keys == 1) return 0;
  // Every sequence has a task for each key head at least.
  const int64_t by_tasks = 2 * kRoundTasks / p.key_heads;
  int64_t sequences = p.sequences, queries = p.query_tokens;
  int64_t rows = 0;
  if (p.query_bounds) {
    sequences = Lesser(sequences, queries);
    rows = Lesser(p.heads * (sequences * kMaxSplits + queries * by_tasks),
                  p.heads * queries * Lesser<int64_t>(kMaxSplits, by_keys));
  } else {
    const PanelGrid grid(p.group, queries);
    const int64_t splits = Lesser<int64_t>(WantedSplits(queries, p.key_heads * grid.Panels()),
                                           DivideUp(slots, KeysForASplit(t, grid, queries)));
    if (splits < 2) return 0;
    rows = sequences * p.heads * queries * splits;
  }
  const int64_t of_one = Greater<int64_t>(p.heads * kMaxSplits, 2 * kRoundTasks * kPanelRows);
  rows = Lesser(rows, sequences * of_one);
  // Packed keys are shared out among the sequences.
  const int64_t of_split = Lesser(p.heads * queries, of_one / 2);
  return p.key_bounds ? Lesser(rows, 2 * slots / kShortKeys * of_split) : rows;
}

struct SplitSequence : Sequence {
  Range visible;  // To any of its queries. Slabs and splits count from here.
  uint32_t splits, split_keys;
  int64_t first_partial;  // A row of partial_out, if it has several splits.
};

// Yields the sequences that have queries, and gives room for partial results to those it splits.
class SplitWalk {
 public:
  __aicore__ inline explicit SplitWalk(const Tiling& tiling) : t_(tiling), walk_(tiling.problem) {}

  __aicore__ inline bool Next(SplitSequence& s) {
    do {
      if (!walk_.Next(s)) return false;
    } while (s.queries == 0);
    s.visible = VisibleKeys(t_.problem, s, {0, s.queries});
    const uint32_t keys = Length(s.visible), split_keys = SplitKeys(t_, s.queries, keys);
    s.splits = 1;
    s.split_keys = keys;
    s.first_partial = partial_rows_;
    if (split_keys >= keys) return true;
    const uint32_t splits = DivideUp(keys, split_keys);
    const int64_t rows = t_.problem.heads * s.queries * splits;
    // There is always room, unless bad bounds make packed keys overlap.
    if (partial_rows_ + rows > t_.partial_rows) return true;
    partial_rows_ += rows;
    s.splits = splits;
    s.split_keys = split_keys;
    return true;
  }

 private:
  const Tiling& t_;
  SequenceWalk walk_;
  int64_t partial_rows_ = 0;
};

}  // namespace ascend_ops::attention::forward
