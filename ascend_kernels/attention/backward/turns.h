// Deals work out to the cube cores in turns, where it need not be weighed.
#pragma once

#include "torch_ascend_ops/hardware.h"

namespace ascend_ops::attention::backward {

// A turn is `length` consecutive items. Turns go up the cores and down again, which evens out work
// that shrinks along a sequence.
class Turns {
 public:
  __aicore__ inline Turns(uint32_t length, uint32_t core, uint32_t cores)
      : length_(length),
        to_end_((core + 1) * length),
        step_((2 * (cores - core) - 1) * length),
        round_(2 * cores * length) {}

  // Whether the next item is this core's.
  __aicore__ inline bool Take() {
    const bool mine = to_end_ <= length_;
    if (--to_end_ == 0) {
      to_end_ = step_;
      step_ = round_ - step_;
    }
    return mine;
  }

  // Passes over the next items, if none of them is this core's.
  __aicore__ inline bool Skip(int64_t items) {
    if (items + length_ > to_end_) return false;
    to_end_ -= items;
    return true;
  }

 private:
  uint32_t length_;
  uint32_t to_end_;  // The items from here to the end of this core's present or next turn.
  uint32_t step_;    // From there to the end of the one after.
  uint32_t round_;
};

}  // namespace ascend_ops::attention::backward
