// Arithmetic that every op's tiling needs.
#pragma once

#include "api/entry.h"
#include "torch_ascend_ops/hardware.h"

namespace ascend_ops {

constexpr int64_t kLineBytes = 512;  // Cores that touch the same line of global memory take turns.
constexpr int64_t kTileBytes = 32768;  // Larger loads gain nothing, and delay the first result.
constexpr int64_t kLeastTileElements = 1024;  // Less is not worth a core of its own.

__host_aicore__ inline constexpr uint32_t ElementBytes(int64_t dtype) {
  return dtype == kFloat16 || dtype == kBfloat16 ? 2 : 4;
}

inline int64_t UsableUbBytes(const AscendOpsDevice& device) {
  return device.ub_bytes - kSelectReserveBytes;
}

// The largest n up to `most` for which fits(n), or 0. Whatever is below a fit must fit too.
template <typename Fits>
int64_t LargestThatFits(int64_t most, Fits fits) {
  int64_t least = 0;
  while (least < most) {
    const int64_t middle = most - (most - least) / 2;
    if (fits(middle)) {
      least = middle;
    } else {
      most = middle - 1;
    }
  }
  return least;
}

// A tile size for `items`, a multiple of `unit`, that gives every core the same number of tiles. It
// is at most `most`, itself such a multiple, and no smaller than `least` for the cores' sake.
inline int64_t EvenTile(int64_t items, int64_t least, int64_t most, int64_t unit, int64_t cores) {
  const int64_t tiles = RoundUp(DivideUp(items, most), cores);
  return RoundUp(Greater(DivideUp(items, tiles), Lesser(least, Lesser(items, most))), unit);
}

struct Range {
  int64_t begin;
  int64_t end;
};

// This core's part of `items`, among the cores of its kind: a mixed kernel has two vector cores for
// each block. The parts differ by at most one item.
__aicore__ inline Range ShareOfThisCore(int64_t items) {
  const int64_t cores = AscendC::GetBlockNum() * AscendC::GetSubBlockNum();
  const int64_t core = AscendC::GetBlockIdx();
  const int64_t each = items / cores, extra = items % cores;
  const int64_t begin = core * each + Lesser(core, extra);
  return {begin, begin + each + (core < extra ? 1 : 0)};
}

}  // namespace ascend_ops
