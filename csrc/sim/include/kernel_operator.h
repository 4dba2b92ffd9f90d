// Ascend C's basic API for Atlas A2, on the host. See docs/host-model.md.
//
// The headers in model/ only describe operands; the checks and the arithmetic are compiled once, in
// the files beside include/. Names in namespace AscendC are the vendor's. Counts and strides are 64
// bits wide here, so that the model sees, and refuses, a value that the hardware would truncate.
#pragma once

#include "model/copy.h"
#include "model/cube.h"
#include "model/debug.h"
#include "model/launch.h"
#include "model/load.h"
#include "model/pipe.h"
#include "model/queue.h"
#include "model/rearrange.h"
#include "model/reduce.h"
#include "model/scalar.h"
#include "model/select.h"
#include "model/tensor.h"
#include "model/vector.h"

#define __host__
#define __aicore__
#define __host_aicore__
#define __gm__
#define __ubuf__
#define __cbuf__
#define __ca__
#define __cb__
#define __cc__
#define __schedmode__(mode)
#define GM_ADDR __gm__ uint8_t*
