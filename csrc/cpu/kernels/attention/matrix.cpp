#include "cpu/kernels/attention/matrix.h"

namespace ascend_ops::ASCEND_OPS_ISA {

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

void CopyPairs(const void* from, int64_t stride, Matrix to, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; ++row) {
    const uint16_t* source = static_cast<const uint16_t*>(from) + row * stride;
    int64_t at = 0;
    for (; at + 2 * kLanes <= columns; at += 2 * kLanes) {
      VectorAt(to[row] + at / 2) = LoadBits<Floats>(source + at, AllLanes{});
    }
    if (at == columns) continue;
    float* last = to[row] + at / 2;
    VectorAt(last) = Floats{};
    ForEachVector(columns - at, [=](int64_t i, auto lanes) ASCEND_OPS_INLINE_LAMBDA {
      StoreBits(last + i / 2, LoadBits<Shorts>(source + at + i, lanes), AllLanes{});
    });
  }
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
