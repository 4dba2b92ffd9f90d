// Every element to one power, computed in float32 and rounded once.
#pragma once

#include "api/entry.h"

// Signs, zeros and infinities are those of C's powf, except for the exponents with a short path:
//   0: 1    1: x    2: x * x    3: x * x * x    -1: 1 / x    -2: 1 / (x * x)
//   0.5: sqrt(x)    -0.5: 1 / sqrt(x)
typedef struct {
  int64_t dtype;  // Of x and y: one of the three float types.
  int64_t rows;   // At least 1. A contiguous tensor is one row.
  int64_t cols;   // At least 1.
  const void* x;
  int64_t x_pitch;                  // May be less than cols, even 0.
  void* y;                          // Contiguous.
  double exponent;                  // Already rounded to float32.
  const float* exponent_on_device;  // If not null, it stands in for exponent.
} PowsArgs;

ASCEND_OPS_ENTRY(pows, PowsArgs);
