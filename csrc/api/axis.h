// The input of argmax and of the reductions: a tensor seen from the axis that is reduced.
#pragma once

#include "api/entry.h"

// Element (o, l, i) of [outer, length, inner] is at o * outer_pitch + l * length_pitch + i.
// Every size is at least 1. When inner is 1, so is length_pitch: CANN's AR pattern, as against RA.
// Otherwise, and always on cpu, a pitch may be anything from 0 up. An axis of size 1 has the pitch
// of a dense tensor.
typedef struct {
  const void* data;
  int64_t dtype;  // Any of the four.
  int64_t outer;
  int64_t length;
  int64_t inner;
  int64_t outer_pitch;
  int64_t length_pitch;
} AxisView;
