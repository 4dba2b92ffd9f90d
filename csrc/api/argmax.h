// The index of the first largest element along one axis. NaN is largest, and -0 equals +0.
#pragma once

#include "api/axis.h"

// The Ascend vector unit has no 64-bit arithmetic, so the caller takes a longer axis in parts.
enum { kMaxArgmaxLength = 1 << 30 };

typedef struct {
  AxisView x;
  int64_t* out;  // Contiguous [outer, inner].
} ArgmaxArgs;

ASCEND_OPS_ENTRY(argmax, ArgmaxArgs);
