#include "cpu/scratch.h"

namespace ascend_ops {

// Aligned by hand, because glibc's aligned allocation bypasses its quick per-thread cache.
Scratch::Scratch(int64_t bytes_each, int64_t workers)
    : pitch_(WholeLines(bytes_each)),
      allocation_(::operator new(pitch_* workers + kLineBytes - 1)),
      start_(static_cast<char*>(allocation_) +
             (-reinterpret_cast<uintptr_t>(allocation_) & (kLineBytes - 1))) {}

Scratch::~Scratch() { ::operator delete(allocation_); }

}  // namespace ascend_ops
