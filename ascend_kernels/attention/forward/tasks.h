// The forward's tasks. A cube core and its vector cores each derive them for themselves.
//
//   panel  up to 128 rows: consecutive queries, of one or more heads that share their keys
//   task   up to four panels against a sequence's keys, or against one split of them
#pragma once

#include "attention/forward/splits.h"

namespace ascend_ops::attention::forward {

// Row h * queries + i is query `query + i` of head `head + h`.
struct Panel {
  int64_t head, query;
  uint32_t heads, queries;
  Range keys;  // Within its task. They start a multiple of 16 into a slab.

  __aicore__ inline uint32_t Rows() const { return heads * queries; }
};

struct Task {
  SplitSequence sequence;
  uint32_t round;  // How many tasks its core has had before it.
  uint32_t slot;   // Differs among any kSlots tasks in a row.
  uint32_t key_head, split;
  Range keys;  // Those of its split that any query of the sequence sees.
  uint32_t panel_count;
  Panel panels[kMaxPanels];
};

// Deals the tasks of all sequences to the cube cores, back and forth. Later queries come first, as
// under a causal mask they see more. One sequence's tasks are numbered in 32 bits.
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
      if (sequence_.queries != grid_queries_) {
        grid_queries_ = sequence_.queries;
        grid_ = PanelGrid(p.group, grid_queries_);
        each_split_ = DivideUp(grid_.Panels(), t_.panels);
      }
      begin_ = end_;
      end_ += each_split_ * sequence_.splits * p.key_heads;
    }
    const uint32_t in_sequence = number - begin_, each_head = each_split_ * sequence_.splits;
    const uint32_t band = in_sequence / (each_head * t_.band_heads) * t_.band_heads;
    const uint32_t heads = Lesser<uint32_t>(t_.band_heads, p.key_heads - band);
    const uint32_t in_band = in_sequence - band * each_head, in_head = in_band / heads;
    task.sequence = sequence_;
    task.round = round_++;
    task.slot = slot_ = NextSlot(slot_);
    task.key_head = band + in_band % heads;
    task.split = in_head % sequence_.splits;
    const int64_t first_key = sequence_.visible.begin + task.split * sequence_.split_keys;
    task.keys = Overlap(sequence_.visible, {first_key, first_key + sequence_.split_keys});
    FindPanels(task, in_head / sequence_.splits * t_.panels);
    return true;
  }

 private:
  __aicore__ inline void FindPanels(Task& task, uint32_t first) const {
    const Problem& p = t_.problem;
    task.panel_count = Lesser(t_.panels, grid_.Panels() - first);
    for (uint32_t i = 0; i < task.panel_count; ++i) {
      Panel& panel = task.panels[i];
      const uint32_t head = (first + i) % grid_.across * grid_.heads;
      panel.head = task.key_head * p.group + head;
      panel.heads = Lesser<uint32_t>(grid_.heads, p.group - head);
      panel.query = (grid_.down - 1 - (first + i) / grid_.across) * kPanelRows;
      panel.queries = Lesser<int64_t>(kPanelRows, sequence_.queries - panel.query);
      const Range queries{panel.query, panel.query + panel.queries};
      panel.keys = Overlap(VisibleKeys(p, sequence_, queries), task.keys);
      if (IsEmpty(panel.keys)) continue;
      panel.keys.begin -= (panel.keys.begin - task.keys.begin) & (kFractalRows - 1);
    }
  }

  const Tiling& t_;
  SplitWalk walk_;
  SplitSequence sequence_{};
  PanelGrid grid_{1, 1};
  uint32_t grid_queries_ = 0, each_split_ = 0, slot_ = 0;
  int64_t core_, round_ = 0;
  int64_t begin_ = 0, end_ = 0;  // The sequence's tasks.
};

}  // namespace ascend_ops::attention::forward
