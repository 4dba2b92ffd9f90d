// Ascend C's basic API for Atlas A2, on the host. See docs/host-model.md.
//
// The headers in model/ only describe operands; the checks and the arithmetic are compiled once, in
// the files beside include/. Names in namespace AscendC are the vendor's. Counts and strides are 64
// bits wide here, so that the model sees, and refuses, a value that the hardware would truncate.
#pragma once

#include "model/compiler.h"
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
#include "model/traits.h"
#include "model/vector.h"

#ifdef ASCEND_SIM_TRANSLATED
namespace ascend_ops::sim {
#if defined(ASCEND_OPS_STRICT) && ASCEND_OPS_STRICT
constexpr bool kStrict = true;
#else
constexpr bool kStrict = false;
#endif
}  // namespace ascend_ops::sim

// What the package's own kernels do without.
#include "model/addresses.h"
#include "model/composite.h"
#include "model/constants.h"
#include "model/framework.h"
#include "model/intrinsics.h"
#include "model/library.h"
#endif
