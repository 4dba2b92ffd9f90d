// Small float32 matrices in scratch memory: filling them from tensors, and moving them about.
//
// Every row is aligned and padded to whole vectors, and these functions read and write the padding.
#pragma once

#include "cpu/kernels/attention/prefetcher.h"

namespace ascend_ops::ASCEND_OPS_ISA {

constexpr int64_t ElementBytes(int64_t dtype) {
  return dtype == kBool ? 1 : dtype == kFloat32 || dtype == kInt32 ? 4 : 2;
}

ASCEND_OPS_INLINE Floats& VectorAt(float* at) { return *reinterpret_cast<Floats*>(at); }
ASCEND_OPS_INLINE Floats VectorAt(const float* at) { return *reinterpret_cast<const Floats*>(at); }

// Stops GCC from moving later loads up to here, which on Arm it does until it has to spill.
ASCEND_OPS_INLINE void KeepOrder() {
#ifdef ASCEND_OPS_NEON
  asm volatile("");
#endif
}

struct Matrix {
  float* data;
  int64_t pitch;

  // An odd number of cache lines, which spreads a column over all the cache's sets.
  static constexpr int64_t Pitch(int64_t columns) { return RoundUp(columns, 16) | 16; }

  static Matrix Take(Arena& arena, int64_t rows, int64_t columns) {
    const int64_t pitch = Pitch(columns);
    return {arena.Take<float>(RoundUp(rows, kLanes) * pitch), pitch};
  }

  float* operator[](int64_t row) const { return data + row * pitch; }
  Matrix From(int64_t row, int64_t column = 0) const { return {(*this)[row] + column, pitch}; }
};

// `rows` and `columns` are those of `from`. Both are rounded up to whole vectors.
void Transpose(Matrix from, Matrix to, int64_t rows, int64_t columns);

void Clear(Matrix matrix, int64_t rows, int64_t columns);

// Reads rows of a tensor, `stride` elements apart, and multiplies them by `factor`.
void Widen(int64_t dtype, const void* from, int64_t stride, Matrix to, int64_t rows,
           int64_t columns, float factor = 1);

// The same for a tensor whose rows are adjacent, and whose columns are `stride` elements apart.
void WidenTransposed(int64_t dtype, const void* from, int64_t stride, Matrix to, int64_t rows,
                     int64_t columns);

// Reads rows of a 16-bit tensor as they are, two elements in the place of each float.
void CopyPairs(const void* from, int64_t stride, Matrix to, int64_t rows, int64_t columns);

// Reads one row with any stride between its columns. Elements of 32 bits keep those bits.
void WidenRow(int64_t dtype, const void* from, int64_t stride, float* to, int64_t columns);

// to += from, where neither need be aligned or padded.
ASCEND_OPS_INLINE void AddRow(const float* from, float* to, int64_t columns) {
  ForEachVector(columns, [=](int64_t at, auto lanes) ASCEND_OPS_INLINE_LAMBDA {
    Store(to + at, Load(to + at, lanes) + Load(from + at, lanes), lanes);
  });
}

// Writes finish(x) for each vector x of a row to a tensor. `from` need not be aligned or padded.
template <class Finish>
ASCEND_OPS_INLINE void Narrow(int64_t dtype, const float* from, void* to, int64_t columns,
                              const Finish& finish) {
  WithFloatType(dtype, [=](auto type) ASCEND_OPS_INLINE_LAMBDA {
    ForEachVector(columns, [=](int64_t at, auto lanes) ASCEND_OPS_INLINE_LAMBDA {
      Store(static_cast<decltype(type)*>(to) + at, finish(Load(from + at, lanes)), lanes);
    });
  });
}

}  // namespace ascend_ops::ASCEND_OPS_ISA
