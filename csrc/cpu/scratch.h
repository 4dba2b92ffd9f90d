// Working memory for one call. Callers' threads may have stacks of 64 KB, so kernels keep little
// there.
#pragma once

#include <stdint.h>

#include <new>

namespace ascend_ops {

// Uninitialised, and aligned to a cache line. Make it outside any parallel loop: it may throw
// std::bad_alloc, which the entry point reports.
class Scratch {
 public:
  explicit Scratch(int64_t bytes_each, int64_t workers = 1);
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  template <class T>
  T* Of(int64_t worker = 0) const {
    return reinterpret_cast<T*>(start_ + worker * pitch_);
  }

 private:
  int64_t pitch_;
  void* allocation_;
  char* start_;
};

}  // namespace ascend_ops
