// Fetches memory a little at a time while products run, so that neither waits for the other.
#pragma once

#include "cpu/scratch.h"
#include "cpu/simd/vector.h"

namespace ascend_ops::ASCEND_OPS_ISA {

// The address may lie outside any buffer.
ASCEND_OPS_INLINE void PrefetchToL2(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), /*write=*/0, /*locality=*/2);
}

class Prefetcher {
 public:
  // Queues rows of `bytes` that lie `stride` bytes apart. It is a hint, which a full queue drops.
  void Request(const void* first, int64_t stride, int64_t rows, int64_t bytes) {
    if (tail_ - head_ == kCapacity || rows <= 0) return;
    queue_[tail_++ % kCapacity] = {reinterpret_cast<uintptr_t>(first), stride, rows, bytes};
  }

  // Fewer lines at a time would not arrive in time for a short sequence, and more stall the core.
  ASCEND_OPS_INLINE void Step() {
    for (int64_t asked = 0; asked < 16 * kLineBytes && head_ != tail_;) {
      Rows& next = queue_[head_ % kCapacity];
      const uintptr_t end = next.at + next.bytes;
      for (uintptr_t line = next.at & -kLineBytes; line < end; line += kLineBytes)
        PrefetchToL2(line);
      asked += next.bytes;
      next.at += next.stride;
      head_ += --next.count == 0;
    }
  }

 private:
  struct Rows {
    uintptr_t at;
    int64_t stride;
    int64_t count;
    int64_t bytes;
  };
  static constexpr uint64_t kCapacity = 64;

  Rows queue_[kCapacity];
  uint64_t head_ = 0;
  uint64_t tail_ = 0;
};

}  // namespace ascend_ops::ASCEND_OPS_ISA
