// One token with AVX-512 VNNI. This way transposes nothing: a vector holds two rows' values for a
// whole block, and one byte permutation picks from all 64 of its activations.
#pragma once

#include "cpu/kernels/sparse/weight.h"

namespace ascend_ops::ASCEND_OPS_ISA {

// A block's activations plus 128, which makes them unsigned.
struct TokenBlock {
  explicit TokenBlock(const int8_t* x) : biased(LoadBits<Uints>(x, AllLanes{}) ^ 0x80808080) {}
  TokenBlock() = default;

  bool IsSupported() const { return true; }

  Uints biased;
};

// The column of each value of two rows.
ASCEND_OPS_INLINE __m512i ColumnsOfTwoRows(const uint8_t* index) {
  // Eight values get the 16 bits that hold their fields, and then each its own field.
  const __m512i words = _mm512_cvtepu16_epi64(LoadBits<__m128i>(index, AllLanes{}));
  const __m512i fields = _mm512_multishift_epi64_epi8(_mm512_set1_epi64(0x0e0c0a0806040200), words);
  // A group's second field counts from column 1. A corrupt 3 wraps round within the group.
  const Uints within = (Uints)_mm512_add_epi8(fields, _mm512_set1_epi16(0x0100)) & 0x03030303;
  return (__m512i)(within | (((Uints)LaneNumbers() & 7) * 0x08080808 + 0x04040000));
}

// Lane r is row r's product with `blocks` blocks of the token.
ASCEND_OPS_INLINE Uints DotStrip(const SparseWeight& weight, int64_t strip, int64_t first_block,
                                 int blocks, const TokenBlock* x) {
  constexpr int kPairs = kLanes / 2;
  Uints sums[kPairs] = {}, excess[kPairs] = {};  // Each half has the parts of one row.
  for (int b = 0; b < blocks; ++b) {
    weight.PrefetchBlock(strip + 2, first_block + b);
    const auto [values, index] = weight.Block(strip, first_block + b);
#pragma GCC unroll 8
    for (int p = 0; p < kPairs; ++p) {
      const auto weights = LoadBits<Uints>(values + 2 * p * kSparseRowValues, AllLanes{});
      const __m512i columns = ColumnsOfTwoRows(index + 2 * p * kSparseRowIndexBytes);
      const auto picked = (Uints)_mm512_permutexvar_epi8(columns, (__m512i)x[b].biased);
      sums[p] = DotQuads(sums[p], picked, weights);
      excess[p] = DotQuads(excess[p], Uints{} + 0x80808080, weights);
    }
  }
#pragma GCC unroll 8
  for (int p = 0; p < kPairs; ++p) sums[p] -= excess[p];
#pragma GCC unroll 3
  for (int count = kPairs / 2; count > 0; count /= 2) {  // Each round adds neighbouring lanes.
#pragma GCC unroll 4
    for (int p = 0; p < count; ++p) {
      const EvenOdd parts = Unzip(sums[2 * p], sums[2 * p + 1]);
      sums[p] = parts.even + parts.odd;
    }
  }
  return sums[0];
}

}  // namespace ascend_ops::ASCEND_OPS_ISA
