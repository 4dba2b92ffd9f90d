// The product of int8 activations and a 2:4 sparse int8 weight, scaled to floating point.
#pragma once

#include "api/entry.h"

// The weight [n, k] is stored in blocks of 16 rows by 64 columns, zero padded:
//
//   packed: int8  [ceil(k / 64), ceil(n / 16), 16, 32]  two values for each group of four columns
//   index:  uint8 [ceil(k / 64), ceil(n / 16), 16, 8]   two bits for each value, lowest first
//
// A group's first value belongs to column `bits` of the group and its second to `bits + 1`.
enum SparseFormat {
  kSparseBlockRows = 16,
  kSparseBlockCols = 64,
  kSparseRowValues = 32,
  kSparseRowIndexBytes = 8,
};

// out = float(x @ weight.T) * weight_scale * x_scale + bias, in that order and unfused.
typedef struct {
  int64_t m;  // At least 1, like n and k.
  int64_t n;
  int64_t k;  // At most 65535.
  const int8_t* x;
  int64_t x_pitch;  // May be less than k, even 0.
  const int8_t* packed;
  const uint8_t* index;
  const float* x_scale;
  int64_t x_scale_step;  // 1, or 0 if every row has the same scale.
  const float* weight_scale;
  const void* bias;  // May be null.
  int64_t bias_dtype;
  void* out;  // Contiguous.
  int64_t out_dtype;
} SparseMatmulArgs;

ASCEND_OPS_ENTRY(sparse_matmul, SparseMatmulArgs);

// The same on a float input, of which each row is first rounded to int8:
//
//   x_scale = max(largest magnitude / 127, 2^-126),  x = round(input / x_scale), ties to even
//
// Only the cpu library has it. Elsewhere the caller rounds.
typedef struct {
  const void* input;
  int64_t input_dtype;
  SparseMatmulArgs matmul;  // x_pitch is the input's; x, x_scale and x_scale_step are not read.
} SparseLinearArgs;

ASCEND_OPS_ENTRY(sparse_linear, SparseLinearArgs);
