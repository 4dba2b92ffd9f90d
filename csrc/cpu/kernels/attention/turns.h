// The order in which the backward's items add to memory that they share: that of their numbers.
//
// Only the additions wait, so even one head keeps many threads busy, and no bit depends on how many
// there are.
#pragma once

#include <sched.h>

#include "cpu/kernels/attention/sequence.h"

namespace ascend_ops::ASCEND_OPS_ISA {

// Which queries an item has. It may lack some heads of its first and last tokens.
struct Share {
  int64_t sequence;
  int64_t team;
  int64_t key_head;
  Range tokens;
};

class Turns {
 public:
  // Beyond the progress through the slots.
  static constexpr int64_t kPastAllSlots = INT64_MAX - 1;
  static constexpr int64_t kFinished = INT64_MAX;

  template <class ShareOf>
  Turns(int64_t items, const ShareOf& share_of) : memory_(items * sizeof(Item)) {
    for (int64_t i = 0; i < items; ++i) new (memory_.Of<Item>() + i) Item{share_of(i), {0}};
  }

  // Says that an item has added all that it has for the slots before this one.
  void Reach(int64_t item, int64_t slot) const {
    memory_.Of<Item>()[item].progress.store(slot, std::memory_order_release);
  }

  // Waits until each earlier item for which collide(its share, this one's) has reached the slot.
  template <class Collide>
  void Await(int64_t item, int64_t slot, const Collide& collide) {
    const Item* items = memory_.Of<Item>();
    const auto progress = [=](int64_t i) {
      return items[i].progress.load(std::memory_order_acquire);
    };
    const int64_t known = finished_.load(std::memory_order_acquire);
    int64_t i = known;
    while (i < item && progress(i) == kFinished) ++i;
    if (i > known) finished_.store(i, std::memory_order_release);
    for (; i < item; ++i) {
      if (!collide(items[i].share, items[item].share)) continue;
      while (progress(i) < slot) sched_yield();
    }
  }

 private:
  struct alignas(kLineBytes) Item {
    Share share;
    std::atomic<int64_t> progress;
  };

  Scratch memory_;
  std::atomic<int64_t> finished_{0};  // Every item before this one is. Later ones may be too.
};

}  // namespace ascend_ops::ASCEND_OPS_ISA
