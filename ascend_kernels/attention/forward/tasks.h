// The forward's tasks. A cube core and its vector cores each derive them for themselves.
//
//   panel  up to 128 rows: consecutive queries, of one or more heads that share their keys
//   task   one or two panels against a sequence's keys, or against one split of them
//
// Panels and splits depend on the sequence alone, and so do its bits.
#pragma once

#include "attention/forward/tiling.h"
#include "attention/sequence.h"

namespace ascend_ops::attention::forward {

struct SplitSequence : Sequence {
  Range visible;  // To any of its queries. Slabs and splits count from here.
  int64_t splits, split_keys;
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
    const int64_t keys = Length(s.visible);
    s.splits = 1;
    s.split_keys = keys;
    s.first_partial = partials_ * t_.problem.heads;
    if (2 * s.queries > kMaxPartials || keys <= kLeastSplitKeys) return true;
    const int64_t each = RoundUp(DivideUp(keys, kMaxPartials / s.queries), t_.step_keys);
    const int64_t split_keys = Greater(each, kLeastSplitKeys), splits = DivideUp(keys, split_keys);
    // There is always room, unless bad bounds make packed keys overlap.
    if (partials_ + splits * s.queries > t_.partials) return true;
    partials_ += splits * s.queries;
    s.splits = splits;
    s.split_keys = split_keys;
    return true;
  }

 private:
  const Tiling& t_;
  SequenceWalk walk_;
  int64_t partials_ = 0;
};

// Row h * queries + i is query `query + i` of head `head + h`.
struct Panel {
  int64_t head, query;
  uint32_t heads, queries;
  Range keys;  // Within its task. They start a multiple of 16 into a slab.

  __aicore__ inline uint32_t Rows() const { return heads * queries; }
};

// How the queries of one key head are cut into panels.
struct PanelGrid {
  __host__ __aicore__ inline PanelGrid(int64_t group, int64_t queries)
      : heads(Lesser(group, Greater<int64_t>(kPanelRows / queries, 1))),
        across(DivideUp(group, heads)),
        down(DivideUp(queries, kPanelRows)) {}

  int64_t heads;  // Of a panel.
  int64_t across, down;
};

struct Task {
  SplitSequence sequence;
  uint32_t slot;  // Differs among any kSlots tasks in a row.
  int64_t key_head, split;
  Range keys;  // Those of its split that any query of the sequence sees.
  uint32_t panel_count;
  Panel panels[kMaxPanels];
};

// Deals the tasks of all sequences to the cube cores, back and forth. Later queries come first, as
// under a causal mask they see more.
class TaskWalk {
 public:
  __aicore__ inline TaskWalk(const Tiling& tiling, int64_t core)
      : t_(tiling), walk_(tiling), core_(core) {}

  __aicore__ inline bool Next(Task& task) {
    const Problem& p = t_.problem;
    const int64_t cores = AscendC::GetBlockNum();
    const int64_t number = round_ * cores + (round_ % 2 ? cores - 1 - core_ : core_);
    while (number >= end_) {
      if (!walk_.Next(sequence_)) return false;
      const PanelGrid grid(p.group, sequence_.queries);
      each_head_ = DivideUp(grid.across * grid.down, t_.panels) * sequence_.splits;
      begin_ = end_;
      end_ += each_head_ * p.key_heads;
    }
    const int64_t band = (number - begin_) / (each_head_ * t_.band_heads) * t_.band_heads;
    const int64_t heads = Lesser(t_.band_heads, p.key_heads - band);
    const int64_t in_band = number - begin_ - band * each_head_, in_head = in_band / heads;
    task.sequence = sequence_;
    task.slot = round_++ % kSlots;
    task.key_head = band + in_band % heads;
    task.split = in_head % sequence_.splits;
    const int64_t first_key = sequence_.visible.begin + task.split * sequence_.split_keys;
    task.keys = Overlap(sequence_.visible, {first_key, first_key + sequence_.split_keys});
    FindPanels(task, in_head / sequence_.splits * t_.panels);
    return true;
  }

 private:
  __aicore__ inline void FindPanels(Task& task, int64_t first) const {
    const Problem& p = t_.problem;
    const PanelGrid grid(p.group, sequence_.queries);
    task.panel_count = Lesser<int64_t>(t_.panels, grid.across * grid.down - first);
    for (uint32_t i = 0; i < task.panel_count; ++i) {
      Panel& panel = task.panels[i];
      const int64_t head = (first + i) % grid.across * grid.heads;
      panel.head = task.key_head * p.group + head;
      panel.heads = Lesser(grid.heads, p.group - head);
      panel.query = (grid.down - 1 - (first + i) / grid.across) * kPanelRows;
      panel.queries = Lesser<int64_t>(kPanelRows, sequence_.queries - panel.query);
      const Range queries{panel.query, panel.query + panel.queries};
      panel.keys = Overlap(VisibleKeys(p, sequence_, queries), task.keys);
      if (IsEmpty(panel.keys)) continue;
      panel.keys.begin -= (panel.keys.begin - task.keys.begin) % kFractalRows;
    }
  }

  const Tiling& t_;
  SplitWalk walk_;
  SplitSequence sequence_{};
  int64_t core_, round_ = 0;
  int64_t begin_ = 0, end_ = 0, each_head_ = 0;  // The sequence's tasks.
};

}  // namespace ascend_ops::attention::forward
