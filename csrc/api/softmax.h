// One step of online softmax over the columns of a matrix, and its gradient.
#pragma once

#include "api/entry.h"

// ND: element (row, col) is at row * pitch + col.
// NZ: contiguous [rows / nz_rows, cols / 16, nz_rows, 16], and pitches are not read.
typedef struct {
  int64_t dtype;       // Of x, y and their gradients: one of the three float types.
  int64_t rows;        // At least 1.
  int64_t cols;        // May be 0.
  int64_t valid_cols;  // Later columns may hold anything; y and grad_x are 0 there.
  int64_t nz_rows;     // Rows per matrix in the NZ layout; 0 for ND.
} SoftmaxShape;

// Statistics are contiguous [rows, state_width] of state_dtype. Only element 0 of an input row is
// read; every element of an output row is written. y may be x, sum in_sum, and max in_max.
typedef struct {
  SoftmaxShape shape;
  const void* x;
  int64_t x_pitch;  // May be less than cols, even 0, unless y is x.
  void* y;
  int64_t y_pitch;
  int64_t state_dtype;  // kFloat32 or shape.dtype.
  int64_t state_width;  // 1, or the elements in 32 bytes.
  const void* in_sum;   // Null together with in_max: the state (0, -inf).
  const void* in_max;
  void* sum;
  void* max;
  void* exp_max;
  void* tile_max;  // May be null.
} SoftmaxArgs;

ASCEND_OPS_ENTRY(softmax, SoftmaxArgs);

// Statistics and their gradients are float32 [rows]. A null incoming gradient is zero.
//
//   max = maximum(tile_max, in_max),  y = exp(x - max),  exp_max = exp(in_max - max)
//   through_y   = (grad_y + grad_sum) * y
//   through_exp = (grad_exp_max + grad_sum * in_sum) * exp_max
//   to_max      = grad_max - rowsum(through_y) - through_exp
//   share       = 1, 1/2 or 0 as tile_max is above, equal to or below in_max
//   grad_x      = through_y + (x == tile_max) * (grad_tile_max + share * to_max) / ties in the row
//   grad_in_max = through_exp + (1 - share) * to_max
//   grad_in_sum = grad_sum * exp_max
//
// A row whose max is -inf gets zeros, whatever its incoming gradients hold.
typedef struct {
  SoftmaxShape shape;
  const void* x;
  int64_t x_pitch;
  const void* grad_y;  // Its columns from valid_cols on may hold anything.
  int64_t grad_y_pitch;
  void* grad_x;  // Contiguous.
  const float* tile_max;
  const float* in_sum;  // Null together with in_max, grad_in_sum and grad_in_max.
  const float* in_max;
  const float* grad_sum;
  const float* grad_max;
  const float* grad_exp_max;
  const float* grad_tile_max;
  float* grad_in_sum;
  float* grad_in_max;
} SoftmaxBackwardArgs;

ASCEND_OPS_ENTRY(softmax_backward, SoftmaxBackwardArgs);
