#include "cpu/kernels/attention/matrix.h"

namespace ascend_ops::ASCEND_OPS_ISA {
namespace {

// kRows x kVectors sums stay in registers. Each step broadcasts a column of a over a row of b.
template <int kRows, int kVectors>
ASCEND_OPS_INLINE void MultiplyInRegisters(Factor a, Matrix b, Matrix c, int64_t depth, bool add,
                                           const float* kept) {
  Floats sums[kRows][kVectors] = {};
#pragma GCC unroll 2
  for (; depth > 0; --depth) {
    Floats right[kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) right[v] = VectorAt(b.data + v * kLanes);
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r) {
      const Floats left = Splat(a.data[r * a.row_stride]);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) sums[r][v] = MulAdd(left, right[v], sums[r][v]);
      if (r == 2) KeepOrder();
    }
    a.data += a.depth_stride;
    b.data += b.pitch;
  }

  if (add) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      const Floats factor = kept ? VectorAt(kept + v * kLanes) : Splat(1.0f);
#pragma GCC unroll 6
      for (int r = 0; r < kRows; ++r) {
        sums[r][v] = MulAdd(VectorAt(c[r] + v * kLanes), factor, sums[r][v]);
      }
    }
  }
#pragma GCC unroll 6
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) VectorAt(c[r] + v * kLanes) = sums[r][v];
  }
}

struct Product {
  Factor a;
  Matrix b;
  Matrix c;
  ProductShape shape;
  Prefetcher& meanwhile;
  bool add;
  const float* kept;
};

// Six rows at a time and then fewer. Eight go as four and four, since two cannot hide the latency.
template <int kVectors, int kRows = 6>
__attribute__((noinline)) void MultiplyStrip(const Product& p, int64_t column, int64_t row = 0) {
  for (int64_t left; left = p.shape.rows - row, left >= kRows && (kRows != 6 || left != 8);
       row += kRows) {
    p.meanwhile.Step();
    MultiplyInRegisters<kRows, kVectors>(
        {p.a.data + row * p.a.row_stride, p.a.row_stride, p.a.depth_stride}, p.b.From(0, column),
        p.c.From(row, column), p.shape.depth, p.add, p.kept ? p.kept + column : nullptr);
  }
  if constexpr (kRows > 1) {
    if (row < p.shape.rows) MultiplyStrip<kVectors, Greater(kRows - 2, 1)>(p, column, row);
  }
}

template <int kVectors = kProductColumns / kLanes>
void MultiplyStrips(const Product& p, int64_t column = 0) {
  for (; column + (kVectors - 1) * kLanes < p.shape.columns; column += kVectors * kLanes) {
    MultiplyStrip<kVectors>(p, column);
  }
  if constexpr (kVectors > 1) MultiplyStrips<kVectors / 2>(p, column);
}

}  // namespace

void Multiply(Factor a, Matrix b, Matrix c, const ProductShape& shape, Prefetcher& meanwhile) {
  MultiplyStrips({a, b, c, shape, meanwhile, false, nullptr});
}

void MultiplyAdd(Factor a, Matrix b, Matrix c, const ProductShape& shape, Prefetcher& meanwhile,
                 const float* kept) {
  MultiplyStrips({a, b, c, shape, meanwhile, true, kept});
}

void Transpose(Matrix from, Matrix to, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; row += kLanes) {
    for (int64_t column = 0; column < columns; column += kLanes) {
      Floats square[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) square[i] = VectorAt(from[row + i] + column);
      TransposeLanes(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) VectorAt(to[column + i] + row) = square[i];
    }
  }
}

void Clear(Matrix matrix, int64_t rows, int64_t columns) {
  if (rows == 0) return;
  if (2 * RoundUp(columns, kLanes) < matrix.pitch) {
    for (int64_t column = 0; column < columns; column += kLanes) {
      for (int64_t row = 0; row < rows; ++row) VectorAt(matrix[row] + column) = Floats{};
    }
    return;
  }
  memset(matrix.data, 0, ((rows - 1) * matrix.pitch + RoundUp(columns, kLanes)) * sizeof(float));
}

void Widen(int64_t dtype, const void* from, int64_t stride, Matrix to, int64_t rows,
           int64_t columns, float factor) {
  WithFloatType(dtype, [=](auto type) {
    for (int64_t row = 0; row < rows; ++row) {
      const auto* source = static_cast<const decltype(type)*>(from) + row * stride;
      ForEachVector(columns, [=](int64_t at, auto lanes) ASCEND_OPS_INLINE_LAMBDA {
        VectorAt(to[row] + at) = Load(source + at, lanes) * factor;
      });
    }
  });
}

void WidenTransposed(int64_t dtype, const void* from, int64_t stride, Matrix to, int64_t rows,
                     int64_t columns) {
  WithFloatType(dtype, [=](auto type) {
    for (int64_t column = 0; column < columns; column += kLanes) {
      const int filled = Lesser<int64_t>(kLanes, columns - column);
      const auto* source = static_cast<const decltype(type)*>(from) + column * stride;
      for (int64_t row = 0; row < rows; row += kLanes) {
        const int lanes = Lesser<int64_t>(kLanes, rows - row);
        Floats square[kLanes];
        if (filled == kLanes && lanes == kLanes) {
#pragma GCC unroll 16
          for (int i = 0; i < kLanes; ++i) {
            Prefetch(source + i * stride + row, 2 * kLineBytes);
            square[i] = Load(source + i * stride + row);
          }
          TransposeLanes(square);
#pragma GCC unroll 16
          for (int i = 0; i < kLanes; ++i) VectorAt(to[row + i] + column) = square[i];
        } else {
          for (int i = 0; i < lanes; ++i) {
            WidenRow(dtype, source + row + i, stride, to[row + i] + column, filled);
          }
        }
      }
    }
  });
}

__attribute__((noinline)) void WidenRow(int64_t dtype, const void* from, int64_t stride, float* to,
                                        int64_t columns) {
  WithFloatType(dtype == kInt32 ? int64_t{kFloat32} : dtype, [=](auto type) {
    using T = decltype(type);
    const T* source = static_cast<const T*>(from);
    if (stride == 1) {
      return ForEachVector(columns, [=](int64_t at, auto lanes) ASCEND_OPS_INLINE_LAMBDA {
        VectorAt(to + at) = Load(source + at, lanes);
      });
    }
    for (int64_t at = 0; at < columns; at += kLanes) {
      T picked[kLanes] = {};
      const int64_t lanes = Lesser<int64_t>(kLanes, columns - at);
#pragma GCC unroll 1
      for (int64_t i = 0; i < lanes; ++i) {
        memcpy(picked + i, source + (at + i) * stride, sizeof(T));
      }
      VectorAt(to + at) = Load(picked);
    }
  });
}

}  // namespace ascend_ops::ASCEND_OPS_ISA
