// Cuts a line of the grid into the parts that the problem's two BlockMaps leave visible.
#pragma once

#include "attention/backward/lines.h"
#include "attention/blocks.h"

namespace ascend_ops::attention::backward {

__host_aicore__ inline bool HasBlockMap(const Problem& p) {
  return p.blocks.states.address || p.mask_blocks.states.address;
}

// Without a map, the parts are the cells. With one, a cell is seen as 4 x 4 patches. A part is then
// the whole cell, a half or a quarter, trimmed to its visible patches, and has no hidden quarter.
class PartWalk {
 public:
  __aicore__ inline PartWalk(const Tiling& tiling, const Line& line)
      : p_(tiling.problem), line_(line) {
    const BlockMap& map = p_.blocks;
    const bool fine = (map.queries % (2 * kPatch) != 0 || map.keys % (2 * kPatch) != 0) &&
                      int64_t{map.queries} * map.keys >= kLeastFineBlock;
    stride_ = fine ? 1 : 2;
  }

  // Call this when the line has changed, and Next has returned false for the last one.
  __aicore__ inline void Start() {
    left_ = line_.area;
    for (int64_t& key : hidden_until_) key = 0;
  }

  __aicore__ inline bool Next(Area& part) {
    while (!visible_) {
      if (IsEmpty(left_)) return false;
      part = TakeCell(line_, left_);
      if (!HasBlockMap(p_)) return true;
      cell_ = part;
      Survey();
    }
    part = TakePart();
    return true;
  }

 private:
  static constexpr uint32_t kPatch = kSide / 4;
  static constexpr uint32_t kFirstQuarter = 0x33;  // Patch (row, col) has bit 4 * row + col.
  // In scores. The states of smaller blocks take longer to read than their scores to compute.
  static constexpr int64_t kLeastFineBlock = 64;

  __aicore__ inline Range Patches(const Range& side, uint32_t begin, uint32_t end) const {
    const int64_t origin = OnGrid(side.begin);
    return Overlap(side, {origin + begin * kPatch, origin + end * kPatch});
  }

  // Finds the cell's visible patches. A row of the grid then leaps over what all its queries hide.
  __aicore__ inline void Survey() {
    int64_t leap = left_.keys.end;
    for (uint32_t row = 0; row < 4; row += stride_) {
      const Range queries = Patches(cell_.queries, row, row + stride_);
      if (attention::IsEmpty(queries)) continue;
      int64_t& hidden_until = hidden_until_[row];
      if (line_.is_column) hidden_until = 0;
      const Range in_band = VisibleKeys(p_, line_.sequence, queries);
      for (uint32_t col = 0; col < 4; col += stride_) {
        const Range keys = Overlap(Patches(cell_.keys, col, col + stride_), in_band);
        if (attention::IsEmpty(keys)) continue;
        for (uint32_t map = 0; map < 2 && hidden_until < keys.end; ++map) {
          const BlockRows rows(map ? p_.mask_blocks : p_.blocks, line_.sequence.query_batch,
                               {line_.head, line_.head + 1}, queries);
          if (rows.StatesOf(keys) != kAllHidden) continue;
          hidden_until = keys.end + rows.SurelyHidden({keys.end, left_.keys.end});
        }
        if (hidden_until < keys.end)
          visible_ |= (stride_ == 1 ? 1 : kFirstQuarter) << 4 * row << col;
      }
      leap = Lesser(leap, hidden_until);
    }
    // On the grid, so that a row's parts are those that the columns find.
    if (!line_.is_column) left_.keys.begin = Greater(left_.keys.begin, OnGrid(leap));
  }

  // Two quarters, if each has a visible patch.
  __aicore__ inline uint32_t Joined(uint32_t first, uint32_t second) const {
    return (visible_ & first) && (visible_ & second) ? first | second : 0;
  }

  __aicore__ inline Area TakePart() {
    constexpr uint32_t kA = kFirstQuarter, kB = kA << 2, kC = kA << 8, kD = kA << 10;
    uint32_t taken = Joined(kA, kB) | Joined(kC, kD);
    if (!taken) taken = Joined(kA, kC) | Joined(kB, kD);
    if (!taken) taken = visible_ & kA ? kA : visible_ & kB ? kB : visible_ & kC ? kC : kD;
    taken &= visible_;
    visible_ &= ~taken;
    Range rows{4, 0}, cols{4, 0};
    for (int64_t i = 0; i < 4; ++i) {
      if (taken & (0xF << 4 * i)) rows = {Lesser(rows.begin, i), i + 1};
      if (taken & (0x1111 << i)) cols = {Lesser(cols.begin, i), i + 1};
    }
    return {Patches(cell_.queries, rows.begin, rows.end),
            Patches(cell_.keys, cols.begin, cols.end)};
  }

  const Problem& p_;
  const Line& line_;
  uint32_t stride_;  // Patches are looked at one by one only if a block may end between them.
  Area left_{}, cell_{};
  uint32_t visible_ = 0;     // The cell's patches that are in no part yet.
  int64_t hidden_until_[4];  // For each row of patches, the key up to which none is left to see.
};

}  // namespace ascend_ops::attention::backward
