// A strip is the unit of all elementwise work on scores: a run of vectors that stays in the L1
// cache.
#pragma once

#include "cpu/kernels/attention/sequence.h"

namespace ascend_ops::ASCEND_OPS_ISA {

constexpr int64_t kMaxStripVectors = 128;

// A bit for each lane of a vector.
using LaneSet = uint16_t;

constexpr LaneSet LowLanes(int64_t count) { return (1 << count) - 1; }

// Which scores a strip holds. Lanes beyond its rows or keys are spare, and may hold anything.
struct Strip {
  // From one vector's first key to the next's.
  int32_t key_step() const { return keys_across ? kLanes : 1; }
  int64_t vectors() const { return keys_across ? CeilDiv(keys.size(), kLanes) : keys.size(); }

  // The key of each lane of the first vector.
  Ints FirstKeys() const {
    return static_cast<int32_t>(keys.begin) + (keys_across ? LaneNumbers() : Ints{});
  }

  // of(query) for the row of each lane.
  template <class Of>
  ASCEND_OPS_INLINE Ints ForLanes(const Of& of) const {
    Ints found = Splat(static_cast<int32_t>(of(queries[0])));
#pragma GCC unroll 1
    for (int i = 1; i < rows; ++i) {
      found = LaneNumbers() == i ? Splat(static_cast<int32_t>(of(queries[i]))) : found;
    }
    return found;
  }

  // The key on each lane's diagonal 0.
  Ints Positions() const {
    return ForLanes([&](Place at) { return sequence.PositionOf(at); });
  }

  const Sequence& sequence;
  const Place* queries;
  int rows;
  Range keys;
  // Whether one row's keys lie across the lanes. Otherwise the rows do, and each key has a vector.
  bool keys_across = false;
};

// No diagonal of a sequence lies this far from 0, and the difference of two such fits 32 bits.
inline int32_t NearDiagonal(int64_t diagonal) {
  return Greater<int64_t>(Lesser<int64_t>(diagonal, kMaxAttentionTokens), -kMaxAttentionTokens);
}

}  // namespace ascend_ops::ASCEND_OPS_ISA
