// Working memory for one call. Callers' threads may have stacks of 64 KB, so kernels keep little
// there.
#pragma once

#include <stdint.h>

#include <new>

namespace ascend_ops {

constexpr int64_t kLineBytes = 64;

constexpr int64_t WholeLines(int64_t bytes) { return (bytes + kLineBytes - 1) & -kLineBytes; }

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

// Deals out one stretch of scratch memory as arrays, each aligned to a cache line. Without a start
// it only adds up their sizes, so the code that lays buffers out also measures them.
class Arena {
 public:
  explicit Arena(void* start = nullptr) : start_(reinterpret_cast<uintptr_t>(start)) {}

  template <class T>
  T* Take(int64_t count) {
    const uintptr_t address = start_ + bytes_;
    bytes_ += WholeLines(count * sizeof(T));
    return reinterpret_cast<T*>(address);
  }

  int64_t bytes() const { return bytes_; }

 private:
  uintptr_t start_;
  int64_t bytes_ = 0;
};

}  // namespace ascend_ops
