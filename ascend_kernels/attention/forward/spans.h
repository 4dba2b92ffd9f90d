// Chooses the keys of a task's steps, where they are not simply one slab after another.
//
// With a BlockMap, the panel's keys are cut into granules of 64 or 128. Those that a map hides from
// the whole panel are passed over, and the others are packed into full steps.
#pragma once

#include "attention/forward/tasks.h"
#include "attention/tile.h"

namespace ascend_ops::attention::forward {

struct Spans {
  uint32_t count;
  KeySpan list[kMaxTilePitch / kRepeatFloats];
};

class SpanWalk {
 public:
  __aicore__ inline explicit SpanWalk(const Tiling& tiling)
      : t_(tiling),
        p_(tiling.problem),
        granule_(p_.blocks.keys % (2 * kRepeatFloats) ? kRepeatFloats : 2 * kRepeatFloats) {}

  __aicore__ inline void Start(const Task& task) {
    const Panel& panel = task.panels[0];
    const Range heads{panel.head, panel.head + panel.heads};
    const Range queries{panel.query, panel.query + panel.queries};
    blocks_ = BlockRows(p_.blocks, task.sequence.query_batch, heads, queries);
    mask_blocks_ = BlockRows(p_.mask_blocks, task.sequence.query_batch, heads, queries);
    first_slot_ = task.sequence.first_slot;
    left_ = panel.keys;
    if (Done() || p_.block_table) return;
    left_.begin -= (left_.begin - task.keys.begin) & (granule_ - 1);
    PassHidden();
  }

  __aicore__ inline bool Done() const { return IsEmpty(left_); }

  // Returns how many keys it has taken, which is 0 only if it was done.
  __aicore__ inline uint32_t Take(Spans& spans) {
    spans.count = 0;
    if (p_.block_table) return Done() ? 0 : TakePages(spans);
    uint32_t column = 0;
    while (!Done() && column < t_.step_keys) {
      KeySpan* const last = spans.list + spans.count - (spans.count > 0);
      if (spans.count > 0 && last->key + last->keys == next_.key && last->blocks == next_.blocks) {
        last->mask_blocks |= next_.mask_blocks;
        last->keys += next_.keys;
      } else {
        next_.column = column;
        spans.list[spans.count++] = next_;
      }
      column += next_.keys;
      left_.begin += granule_;
      PassHidden();
    }
    return column;
  }

 private:
  // Goes on to the next granule that is not hidden.
  __aicore__ inline void PassHidden() {
    for (;; left_.begin += granule_) {
      left_.begin += blocks_.SurelyHidden(left_) & -int64_t{granule_};
      if (Done()) return;
      const Range keys{left_.begin, Lesser<int64_t>(left_.begin + granule_, left_.end)};
      next_.mask_blocks = mask_blocks_.StatesOf(keys);
      if (next_.mask_blocks == kAllHidden) continue;
      next_.blocks = blocks_.StatesOf(keys);
      if (next_.blocks == kAllHidden) continue;
      next_.key = keys.begin;
      next_.keys = Length(keys);
      return;
    }
  }

  // The pages of a transposed cache become columns in L1, and each must start a multiple of 16 in.
  // Where the next would not, the step ends with this one.
  __aicore__ inline uint32_t TakePages(Spans& spans) {
    const int64_t in_page = p_.key_tokens - PlaceOfSlot(p_, first_slot_ + left_.begin).token;
    const bool aligned = (in_page | p_.key_tokens) % kFractalCols == 0;
    const int64_t most = aligned ? t_.step_keys : Lesser<int64_t>(in_page, t_.step_keys);
    const uint16_t keys = Lesser(most, Length(left_));
    spans.list[spans.count++] = {static_cast<int32_t>(left_.begin), 0, keys, kAllPartial,
                                 kAllPartial};
    left_.begin += keys;
    return keys;
  }

  const Tiling& t_;
  const Problem& p_;
  uint32_t granule_;
  BlockRows blocks_, mask_blocks_;
  int64_t first_slot_ = 0;
  Range left_{0, 0};  // The panel's keys that are still to come.
  KeySpan next_{};    // Their first granule.
};

}  // namespace ascend_ops::attention::forward
