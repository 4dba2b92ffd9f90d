// The order of the forward's work. A cube core and its vector cores each derive it for themselves.
//
//   panel  up to 128 rows: consecutive queries, of one or more heads that share their keys
//   block  up to block_keys consecutive keys
//   task   one or two panels against a sequence's keys, or against one split of them
//   step   one panel against its part of one block
//
// Panels, blocks and splits depend on the sequence alone, and so do its bits.
#pragma once

#include "attention/forward/tiling.h"
#include "attention/sequence.h"

namespace ascend_ops::attention::forward {

__aicore__ inline Range Hull(const Range& a, const Range& b) {
  if (IsEmpty(a) || IsEmpty(b)) return IsEmpty(a) ? b : a;
  return {Lesser(a.begin, b.begin), Greater(a.end, b.end)};
}

struct SplitSequence : Sequence {
  Range visible;  // To any of its queries. Blocks and splits count from here.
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
    const int64_t each = RoundUp(DivideUp(keys, kMaxPartials / s.queries), t_.block_keys);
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
  Range keys;  // Within its task. They start a multiple of 16 into a block.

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
  __aicore__ inline TaskWalk(const Tiling& tiling, int64_t block)
      : t_(tiling), walk_(tiling), block_(block) {}

  __aicore__ inline bool Next(Task& task) {
    const Problem& p = t_.problem;
    const int64_t blocks = AscendC::GetBlockNum();
    const int64_t number = round_ * blocks + (round_ % 2 ? blocks - 1 - block_ : block_);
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
  int64_t block_, round_ = 0;
  int64_t begin_ = 0, end_ = 0, each_head_ = 0;  // The sequence's tasks.
};

// A panel that sees nothing has one step, without keys.
struct Step {
  const Task* task;
  uint32_t panel;
  int64_t key;
  uint32_t keys;
  bool first, last;  // Of its panel.
  Range block;       // The keys of this block that either panel needs.
  bool opens_task, opens_block, closes_block;

  __aicore__ inline const Panel& Rows() const { return task->panels[panel]; }
};

// A task's panels take turns, block by block.
class StepWalk {
 public:
  __aicore__ inline StepWalk(const Tiling& tiling, int64_t block)
      : t_(tiling), walk_(tiling, block), task_(tasks_) {}

  __aicore__ inline bool Next(Step& step) {
    for (;;) {
      if (panel_ == task_->panel_count && !NextBlock()) return false;
      const uint32_t panel = panel_++;
      const Range all = task_->panels[panel].keys, keys = Overlap(all, block_);
      if (IsEmpty(all) ? block_.begin > keys_.begin : IsEmpty(keys)) continue;
      step.task = task_;
      step.panel = panel;
      step.key = keys.begin;
      step.keys = IsEmpty(keys) ? 0 : Length(keys);
      step.first = IsEmpty(all) || keys.begin == all.begin;
      step.last = IsEmpty(all) || keys.end == all.end;
      step.block = Overlap(keys_, block_);
      step.opens_task = block_.begin <= keys_.begin;
      step.opens_block = !Needs(0, panel);
      step.closes_block = !Needs(panel + 1, task_->panel_count);
      return true;
    }
  }

 private:
  __aicore__ inline bool NextBlock() {
    int64_t begin = block_.end;
    if (begin >= keys_.end) {
      task_ = task_ + 1 == tasks_ + kSlots ? tasks_ : task_ + 1;
      if (!walk_.Next(*task_)) return false;
      keys_ = Hull(task_->panels[0].keys, task_->panels[task_->panel_count - 1].keys);
      if (IsEmpty(keys_)) keys_ = {task_->keys.begin, task_->keys.begin};
      begin = keys_.begin - (keys_.begin - task_->keys.begin) % t_.block_keys;
    }
    block_ = {begin, begin + t_.block_keys};
    panel_ = 0;
    return true;
  }

  // Whether one of these panels has keys in the block.
  __aicore__ inline bool Needs(uint32_t begin, uint32_t end) const {
    return begin < end && !IsEmpty(Overlap(task_->panels[begin].keys, block_));
  }

  static_assert(kMaxPanels == 2);

  const Tiling& t_;
  TaskWalk walk_;
  Task tasks_[kSlots]{};  // A step's task lasts until the step has ended.
  Task* task_;
  Range keys_{}, block_{};  // keys_ are those of all the task's panels.
  uint32_t panel_ = 0;
};

// Calls core.Begin(step, slot) for each step of a block of cores, and core.End kLag steps later,
// also across tasks.
template <typename Core>
__aicore__ inline void RunSteps(Core& core, const Tiling& tiling, int64_t block) {
  StepWalk walk(tiling, block);
  Step steps[kSlots];
  bool more = true;
  for (int64_t begun = 0, ended = 0; more || ended < begun;) {
    more = more && walk.Next(steps[begun % kSlots]);
    if (more) {
      core.Begin(steps[begun % kSlots], begun % kSlots);
      ++begun;
    }
    if (begun - ended > (more ? kLag : 0)) {
      core.End(steps[ended % kSlots], ended % kSlots);
      ++ended;
    }
  }
}

}  // namespace ascend_ops::attention::forward
