// Keeps which scores one team found visible, so that the others need not run the mask steps again.
//
// Each vector of rows has a few entries, which are written once, by whichever thread comes first.
// A tile that finds its entry taken is worked out again, with the same result.
#pragma once

#include <optional>

#include "cpu/kernels/attention/interpreter.h"

namespace ascend_ops::ASCEND_OPS_ISA {

inline bool HeadsSeeTheSameKeys(const AttentionProblem& p) {
  const auto varies = [](const AttentionTensor& tensor) {
    return tensor.data && tensor.head_stride;
  };
  return !varies(p.mask) && !varies(p.blocks) && !MaskStepsReadHeads(p.program);
}

class MaskCache {
 public:
  explicit MaskCache(const AttentionProblem& p) {
    if (p.program.mask_steps == 0 || p.key_heads == 1 || p.query_bounds) return;
    const int64_t rows = p.query_tokens * (p.heads / p.key_heads);
    if (rows < 16 || !HeadsSeeTheSameKeys(p)) return;
    vectors_ = CeilDiv(rows, kLanes);
    const int64_t entries = p.sequences * vectors_ * kEntriesPerVector;
    tags_.emplace(entries * sizeof(Tag));
    lanes_.emplace(entries * sizeof(LaneSet[kMaxStripVectors]));
    for (int64_t i = 0; i < entries; ++i) new (tags_->Of<Tag>() + i) Tag(kEmpty);
  }

  // Fills in the visible lanes of some keys of a tile, for the vector that starts at this row of a
  // sequence. Unless they are known, find() does that.
  template <class Find>
  void Fill(int64_t sequence, int64_t row, int64_t tile, Range keys, LaneSet* lanes,
            const Find& find) const {
    if (vectors_ == 0) return find();
    // Neighbouring rows' entries are adjacent, so a narrow mask touches little of the memory.
    const int64_t entry =
        (sequence * kEntriesPerVector + tile % kEntriesPerVector) * vectors_ + row / kLanes;
    Tag& tag = tags_->Of<Tag>()[entry];
    LaneSet* kept = lanes_->Of<LaneSet>() + entry * kMaxStripVectors;
    const int64_t wanted = keys.begin << 32 | keys.end;
    int64_t found = tag.load(std::memory_order_acquire);
    if (found == wanted) {
      std::copy_n(kept, keys.size(), lanes);
      return;
    }
    find();
    if (found != kEmpty || !tag.compare_exchange_strong(found, kTaken)) return;
    std::copy_n(lanes, keys.size(), kept);
    tag.store(wanted, std::memory_order_release);
  }

 private:
  using Tag = std::atomic<int64_t>;  // The keys that an entry holds, or one of these:
  static constexpr int64_t kEmpty = -1;
  static constexpr int64_t kTaken = -2;
  static constexpr int64_t kEntriesPerVector = 16;

  int64_t vectors_ = 0;  // Of one sequence, or 0 if nothing is kept.
  std::optional<Scratch> tags_;
  std::optional<Scratch> lanes_;
};

}  // namespace ascend_ops::ASCEND_OPS_ISA
