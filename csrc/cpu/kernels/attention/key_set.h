// Which of a few hundred neighbouring keys are seen, and the runs that they form.
#pragma once

#include "cpu/kernels/attention/strip.h"

namespace ascend_ops::ASCEND_OPS_ISA {

constexpr int64_t kMaxPatchKeys = 512;

class KeySet {
 public:
  // The keys that have any lane.
  KeySet(const LaneSet* lanes, int64_t count) : count_(count) {
    ForEachVector(count, [&](int64_t at, auto keys) ASCEND_OPS_INLINE_LAMBDA {
      const Ints any = ToUpperHalves(LoadBits<Shorts>(lanes + at, keys)) != 0;
      words_[at / 64] |= uint64_t{LaneBits(any)} << at % 64;
    });
  }

  void Include(const KeySet& other) {
    for (int64_t i = 0; i < kMaxPatchKeys / 64; ++i) words_[i] |= other.words_[i];
  }

  // Calls body(run) in order. A run goes on over gaps of fewer than `least_gap` keys.
  template <class Body>
  void ForEachRun(int64_t least_gap, const Body& body) const {
    for (int64_t begin = Next(0, true), end, next; begin < count_; begin = next) {
      next = begin;
      do {
        end = Next(next, false);
        next = Next(end, true);
      } while (next < count_ && next - end < least_gap);
      body(Range{begin, end});
    }
  }

 private:
  // The first key from this one on that is in the set, or that is not.
  int64_t Next(uint64_t key, bool included) const {
    for (; key < static_cast<uint64_t>(count_); key = (key | 63) + 1) {
      const uint64_t rest = (included ? words_[key / 64] : ~words_[key / 64]) >> key % 64;
      if (rest) return key + __builtin_ctzll(rest);
    }
    return count_;
  }

  int64_t count_;
  uint64_t words_[kMaxPatchKeys / 64] = {};
};

}  // namespace ascend_ops::ASCEND_OPS_ISA
