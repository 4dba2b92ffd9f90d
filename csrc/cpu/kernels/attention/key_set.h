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

  // Calls body(run) in order. Keys fall into groups of `group`, a power of 2 below 64, and a run
  // goes on until a whole group is missing.
  template <class Body>
  void ForEachRun(int64_t group, const Body& body) const {
    const auto members = [&](uint64_t at) {
      return words_[at / 64] >> at % 64 & ((uint64_t{1} << group) - 1);
    };
    for (int64_t at = 0; at < count_; at += group) {
      if (members(at) == 0) continue;
      const int64_t begin = at + __builtin_ctzll(members(at));
      while (at + group < count_ && members(at + group) != 0) at += group;
      body(Range{begin, at + 64 - __builtin_clzll(members(at))});
    }
  }

 private:
  int64_t count_;
  uint64_t words_[kMaxPatchKeys / 64] = {};
};

}  // namespace ascend_ops::ASCEND_OPS_ISA
