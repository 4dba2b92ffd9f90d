// One token on AVX2, where decoding the weight is all the cost. This way transposes nothing: half a
// vector holds two rows' values for 16 columns, which is what one byte shuffle can pick from.
#pragma once

#include "cpu/kernels/sparse/weight.h"

namespace ascend_ops::ASCEND_OPS_ISA {

// A block's activations: columns 0-15 and 32-47, then 16-31 and 48-63. None may be -128.
struct TokenBlock {
  explicit TokenBlock(const int8_t* x)
      : low(_mm256_loadu2_m128i(Quarter(x, 2), Quarter(x, 0))),
        high(_mm256_loadu2_m128i(Quarter(x, 3), Quarter(x, 1))) {}
  TokenBlock() = default;

  static const __m128i* Quarter(const int8_t* x, int i) {
    return reinterpret_cast<const __m128i*>(x) + i;
  }

  bool IsSupported() const {
    return !_mm256_movemask_epi8(
        _mm256_cmpeq_epi8(_mm256_min_epi8(low, high), _mm256_set1_epi8(-128)));
  }

  __m256i low, high;
};

// The products of one block of two rows, as parts: row 0, 0, 1, 1 in each half.
ASCEND_OPS_INLINE Uints DotTwoRows(const int8_t* values, const uint8_t* index,
                                   const TokenBlock& x) {
  // Each index byte gets a word, in the order of the values, and each of its nibbles a byte.
  constexpr Words kOrder = {0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15};
  const Words bytes = (Words)PickBytes(Repeat16Bytes(index), (Uints)(kOrder | 0x8000));
  const Uints nibbles = (Uints)(bytes | bytes << 4) & 0x0f0f0f0f;
  constexpr Uints kFirstColumn = Uints{} + 0x03020100;
  constexpr Uints kSecondColumn = {0x01010101, 0x02020202, 0x03030303, 0,
                                   0x01010101, 0x02020202, 0x03030303, 0};
  const auto first = (__m256i)(PickBytes(kFirstColumn, nibbles) | 0x0c080400);
  const auto second = (__m256i)(PickBytes(kSecondColumn, nibbles) | 0x0c080400);

  const auto dot = [](__m256i weights, __m256i table, __m256i picks) ASCEND_OPS_INLINE_LAMBDA {
    const __m256i picked = _mm256_sign_epi8(_mm256_shuffle_epi8(table, picks), weights);
    return AddWords(DotBytePairs(Magnitudes((Uints)weights), (Uints)picked));
  };
  const auto row0 = LoadBits<__m256i>(values, AllLanes{});
  const auto row1 = LoadBits<__m256i>(values + kSparseRowValues, AllLanes{});
  return dot(_mm256_unpacklo_epi64(row0, row1), x.low, _mm256_unpacklo_epi8(first, second)) +
         dot(_mm256_unpackhi_epi64(row0, row1), x.high, _mm256_unpackhi_epi8(first, second));
}

// Lane r is row r's product with `blocks` blocks of the token.
ASCEND_OPS_INLINE Uints DotStrip(const SparseWeight& weight, int64_t strip, int64_t first_block,
                                 int blocks, const TokenBlock* x) {
  Uints pairs[kLanes / 2] = {};
  for (int b = 0; b < blocks; ++b) {
    weight.PrefetchBlock(strip + 2, first_block + b);
    const auto [values, index] = weight.Block(strip, first_block + b);
#pragma GCC unroll 4
    for (int p = 0; p < kLanes / 2; ++p) {
      pairs[p] +=
          DotTwoRows(values + 2 * p * kSparseRowValues, index + 2 * p * kSparseRowIndexBytes, x[b]);
    }
  }
  const __m256i top = _mm256_hadd_epi32((__m256i)pairs[0], (__m256i)pairs[1]);
  const __m256i bottom = _mm256_hadd_epi32((__m256i)pairs[2], (__m256i)pairs[3]);
  return (Uints)_mm256_permute2x128_si256(top, bottom, 0x20) +
         (Uints)_mm256_permute2x128_si256(top, bottom, 0x31);
}

}  // namespace ascend_ops::ASCEND_OPS_ISA
