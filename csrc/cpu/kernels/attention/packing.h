// Packs the factors of bfloat16 products. See products.h.
//
// Packed rows 2 i and 2 i + 1 lie in row 2 i, and packed columns 2 j and 2 j + 1 in column j. Zeros
// fill packed rows up to a whole step, and packed columns up to a whole vector.
#pragma once

#include "cpu/kernels/attention/matrix.h"
#include "cpu/simd/bfloat16.h"

#ifdef ASCEND_OPS_BFLOAT16

namespace ascend_ops::ASCEND_OPS_ISA {

// The depth that one vector instruction sums.
#ifdef ASCEND_OPS_NEON
constexpr int64_t kBfloat16Step = 4;
#else
constexpr int64_t kBfloat16Step = 2;
#endif

inline Matrix RoundRows(Matrix from, Matrix to, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < RoundUp(rows, kBfloat16Step); row += 2) {
    for (int64_t at = 0; at < columns; at += kLanes) {
      const auto of = [&](int64_t i) { return i < rows ? VectorAt(from[i] + at) : Floats{}; };
      VectorAt(to[row] + at) = RoundInterleaved(of(row), of(row + 1));
    }
  }
  return to;
}

inline Matrix RoundColumns(Matrix from, Matrix to, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t at = 0; at < columns; at += 2 * kLanes) {
      const Floats second = at + kLanes < columns ? VectorAt(from[row] + at + kLanes) : Floats{};
      VectorAt(to[row] + at / 2) = RoundInOrder(VectorAt(from[row] + at), second);
    }
  }
  return to;
}

// From a matrix with packed columns, a vector of the pairs of `row` and the next. Those from `rows`
// on count as zeros.
ASCEND_OPS_INLINE Floats PairRows(Matrix from, int64_t rows, int64_t row, int64_t column) {
  const auto of = [&](int64_t i) ASCEND_OPS_INLINE_LAMBDA {
    return i < rows ? ToUpperHalves(LoadBits<Shorts>(from[i] + column / 2, AllLanes{})) : Uints{};
  };
  return (Floats)(of(row) >> 16 | of(row + 1));
}

}  // namespace ascend_ops::ASCEND_OPS_ISA

#endif
