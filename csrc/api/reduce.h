// Sum, mean, maximum or minimum along one axis.
#pragma once

#include "api/axis.h"

enum AscendOpsReduction { kReduceSum = 0, kReduceMax = 1, kReduceMin = 2 };

// Floats are reduced in float32, sums pairwise or better, and NaN spreads. An int32 sum wraps.
// Axes that are not adjacent take one call each, with float32 between the calls, which is why the
// output has a dtype and the mean a divisor of their own.
typedef struct {
  AxisView x;
  int64_t reduction;
  int64_t divisor;    // A float sum is divided by this before it is rounded. Otherwise 1.
  void* out;          // Contiguous [outer, inner].
  int64_t out_dtype;  // kInt32 for int32 x; otherwise any of the three float types.
} ReduceArgs;

ASCEND_OPS_ENTRY(reduce, ReduceArgs);
