// Reads a BlockMap on the scalar unit of either kind of core.
#pragma once

#include "attention/sequence.h"

namespace ascend_ops::attention {

// The states that occur among some blocks, a bit for each. One with several bits may overstate.
using StateSet = uint8_t;

constexpr StateSet kAllHidden = 1 << kHiddenBlock;
constexpr StateSet kAllPartial = 1 << kPartialBlock;
constexpr StateSet kAllFull = 1 << kFullBlock;
constexpr StateSet kAnyStates = kAllHidden | kAllPartial | kAllFull;

__aicore__ inline bool IsMixed(StateSet states) { return (states & (states - 1)) != 0; }

// The blocks that some queries of some heads lie in. A problem with a BlockMap is dense, so queries
// and keys count from token 0. No range may be empty.
class BlockRows {
 public:
  __aicore__ inline BlockRows() {}

  __aicore__ inline BlockRows(const BlockMap& map, int64_t batch, const Range& heads,
                              const Range& queries)
      : map_(&map) {
    if (!map.states.address) return;
    const uint32_t first = static_cast<uint32_t>(queries.begin) / map.queries;
    const uint32_t last = static_cast<uint32_t>(queries.end - 1) / map.queries;
    start_ = RowOffset(map.states, batch, heads.begin, first);
    heads_ = map.states.head_stride ? Length(heads) : 1;
    rows_ = map.states.token_stride ? last - first + 1 : 1;
  }

  __aicore__ inline StateSet StatesOf(const Range& keys) const {
    const Operand& map = map_->states;
    if (!map.address) return kAllPartial;
    const uint32_t first = static_cast<uint32_t>(keys.begin) / map_->keys;
    const uint32_t last = static_cast<uint32_t>(keys.end - 1) / map_->keys;
    if (heads_ * rows_ * (last - first + 1) > kMostReads) return kAnyStates;
    const GlobalTensor<uint8_t> bytes = ArrayAt<uint8_t>(map.address);
    StateSet states = 0;
    for (uint32_t head = 0; head < heads_; ++head) {
      for (uint32_t row = 0; row < rows_; ++row) {
        const int64_t start = start_ + head * map.head_stride + row * map.token_stride;
        for (uint32_t col = first; col <= last; ++col) {
          const uint8_t state = bytes.GetValue(start + col);
          states |= state <= kFullBlock ? 1 << state : kAllPartial;
          if (IsMixed(states)) return kAnyStates;
        }
      }
    }
    return states;
  }

  // How many keys at the start of a range, which may be empty, are quickly found to be hidden. It
  // reads eight states at a time, where they are aligned and all the queries share them.
  __aicore__ inline int64_t SurelyHidden(const Range& keys) const {
    if (heads_ * rows_ != 1 || IsEmpty(keys)) return 0;
    static_assert(kHiddenBlock == 0);
    const DeviceAddress row = map_->states.address + start_;
    int64_t col = static_cast<uint32_t>(keys.begin) / map_->keys;
    if ((row + col) % 8 != 0) return 0;
    while ((col + 7) * map_->keys < keys.end && ArrayAt<uint64_t>(row + col).GetValue(0) == 0) {
      col += 8;
    }
    return Greater<int64_t>(col * map_->keys - keys.begin, 0);
  }

 private:
  // Reading more bytes one by one takes longer than computing the scores that they might hide.
  static constexpr uint32_t kMostReads = 256;

  const BlockMap* map_ = nullptr;
  int64_t start_ = 0;
  uint32_t heads_ = 0, rows_ = 0;
};

}  // namespace ascend_ops::attention
