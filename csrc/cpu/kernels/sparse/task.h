// One thread's piece of the sparse matmul: some tokens by some strips of the weight.
#pragma once

#include "cpu/kernels/sparse/weight.h"

namespace ascend_ops::ASCEND_OPS_ISA {

struct Task {
  // Between two tokens' sums. Being odd, it spreads a strip's over all the cache's sets.
  int64_t pitch() const { return strips | 1; }

  int64_t first_token, tokens;
  int64_t first_strip, strips;
  Uints* sums;    // [tokens, pitch]
  Activation* x;  // [blocks of a chunk, tokens, 64]
};

// Columns past k count as zero, whatever the weight holds there.
ASCEND_OPS_INLINE void ReadBlock(const SparseMatmulArgs& args, int64_t token, int64_t block,
                                 int8_t* to) {
  const int64_t col = block * kSparseBlockCols;
  const int8_t* from = args.x + token * args.x_pitch + col;
  if (col + kSparseBlockCols <= args.k) {
    memcpy(to, from, kSparseBlockCols);
  } else {
    memcpy(memset(to, 0, kSparseBlockCols), from, args.k - col);
  }
}

}  // namespace ascend_ops::ASCEND_OPS_ISA
