// Cuts the forward's tasks into steps.
//
//   slab  up to step_keys keys, which lie side by side in L1
//   step  one panel against its part of one slab
//
// A slab's keys are consecutive, unless spans.h chooses them. They depend on the sequence alone.
#pragma once

#include "attention/forward/spans.h"

namespace ascend_ops::attention::forward {

__aicore__ inline Range Hull(const Range& a, const Range& b) {
  if (IsEmpty(a) || IsEmpty(b)) return IsEmpty(a) ? b : a;
  return {Lesser(a.begin, b.begin), Greater(a.end, b.end)};
}

// A panel that sees nothing has one step, without keys.
struct Step {
  const Task* task;
  uint32_t panel;
  int64_t key;  // With spans, this and the slab count columns from 0.
  uint32_t keys;
  bool first, last;  // Of its panel.
  Range slab;        // The keys of this slab that any panel needs.
  bool opens_slab, closes_slab;
  Spans spans;

  __aicore__ inline const Panel& Rows() const { return task->panels[panel]; }

  // The consecutive keys that a part of the slab starts with.
  __aicore__ inline Range KeysAt(const Range& part) const {
    for (uint32_t i = 0; i < spans.count; ++i) {
      const KeySpan& span = spans.list[i];
      const int64_t end = span.column + span.keys, offset = span.key - span.column;
      if (part.begin < end) return {part.begin + offset, Lesser(part.end, end) + offset};
    }
    return part;
  }

  __aicore__ inline ScoreTile Tile(int64_t head, int64_t query, uint32_t rows) const {
    const uint32_t pitch = RoundUp(keys, kRepeatFloats);
    if (spans.count == 0) return {head, query, key, rows, keys, pitch};
    return {head, query, spans.list[0].key, rows, keys, pitch, spans.list, spans.count};
  }
};

// A task's panels take turns, slab by slab.
class StepWalk {
 public:
  __aicore__ inline StepWalk(const Tiling& tiling, int64_t core)
      : t_(tiling), walk_(tiling, core), spans_(tiling), task_(tasks_) {}

  __aicore__ inline bool Next(Step& step) {
    const bool with_spans = UsesSpans(t_.problem);
    for (;;) {
      const bool slab_done = with_spans || panel_ == task_->panel_count;
      const bool task_done = with_spans ? spans_.Done() : slab_done && slab_.end >= keys_.end;
      if (task_done) {
        task_ = task_ + 1 == tasks_ + kSlots ? tasks_ : task_ + 1;
        if (!walk_.Next(*task_)) return false;
      }
      if (with_spans) return NextSpans(step, task_done);
      if (slab_done) NextSlab(task_done);
      const uint32_t panel = panel_++;
      const Range all = task_->panels[panel].keys, keys = Overlap(all, slab_);
      if (IsEmpty(all) ? slab_.begin > keys_.begin : IsEmpty(keys)) continue;
      step.task = task_;
      step.panel = panel;
      step.key = keys.begin;
      step.keys = IsEmpty(keys) ? 0 : Length(keys);
      step.first = IsEmpty(all) || keys.begin == all.begin;
      step.last = IsEmpty(all) || keys.end == all.end;
      step.slab = Overlap(keys_, slab_);
      step.opens_slab = !Needs(0, panel);
      step.closes_slab = !Needs(panel + 1, task_->panel_count);
      step.spans.count = 0;
      return true;
    }
  }

 private:
  __aicore__ inline bool NextSpans(Step& step, bool opens_task) {
    if (opens_task) spans_.Start(*task_);
    step.task = task_;
    step.panel = 0;
    step.key = 0;
    step.keys = spans_.Take(step.spans);
    step.first = opens_task;
    step.last = spans_.Done();
    step.slab = {0, step.keys};
    step.opens_slab = step.closes_slab = true;
    return true;
  }

  __aicore__ inline void NextSlab(bool opens_task) {
    int64_t begin = slab_.end;
    if (opens_task) {
      keys_ = {0, 0};
      for (uint32_t i = 0; i < task_->panel_count; ++i) keys_ = Hull(keys_, task_->panels[i].keys);
      if (IsEmpty(keys_)) keys_ = {task_->keys.begin, task_->keys.begin};
      begin = keys_.begin - static_cast<uint32_t>(keys_.begin - task_->keys.begin) % t_.step_keys;
    }
    slab_ = {begin, begin + t_.step_keys};
    panel_ = 0;
  }

  // Whether one of these panels has keys in the slab.
  __aicore__ inline bool Needs(uint32_t begin, uint32_t end) const {
    while (begin < end && IsEmpty(Overlap(task_->panels[begin].keys, slab_))) ++begin;
    return begin < end;
  }

  const Tiling& t_;
  TaskWalk walk_;
  SpanWalk spans_;
  Task tasks_[kSlots]{};  // A step's task lasts until the step has ended.
  Task* task_;
  Range keys_{}, slab_{};  // keys_ are those of all the task's panels.
  uint32_t panel_ = 0;
};

// Counts steps, and gives each its slot: 1, and then 0, 1, 2 over and over.
struct StepCursor {
  __aicore__ inline void Advance() { slot = count++ == 0 ? 0 : NextSlot(slot); }

  int64_t count = 0;
  uint32_t slot = 1;
};

// Calls core.Begin(step, slot) for each step of a cube core, and core.End `lag` steps later, also
// across tasks. A slot's first use is slow, as its lines have to enter L2. So the first step ends
// early and hands its slot to the third, which gives the vector cores work during that time.
template <typename Core>
__aicore__ inline void RunSteps(Core& core, const Tiling& tiling, int64_t cube_core) {
  StepWalk walk(tiling, cube_core);
  Step steps[kSlots];
  StepCursor begun, ended;
  for (bool more = true; more || ended.count < begun.count;) {
    more = more && walk.Next(steps[begun.slot]);
    if (more) {
      core.Begin(steps[begun.slot], begun.slot);
      begun.Advance();
    }
    const uint32_t lag = !more ? 0 : ended.count == 0 ? 1 : tiling.lag;
    if (begun.count - ended.count > lag) {
      core.End(steps[ended.slot], ended.slot);
      ended.Advance();
    }
  }
}

}  // namespace ascend_ops::attention::forward
