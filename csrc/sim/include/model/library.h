// The glue under the vendor's high-level API, whose headers a user may pass. See
// python/ops/_jit/library.py, which sets ASCEND_SIM_LIBRARY and then includes them.
#pragma once

#include "model/debug.h"

#ifdef __DAV_CUBE__
#define SPLIT_CORE_CUBE
#endif
#ifdef __DAV_VEC__
#define SPLIT_CORE_VEC
#endif

// The vendor's checks of arguments, which only its debug builds have.
#define ASCENDC_ASSERT(...)
#define ASCENDC_DEBUG_ASSERT(...)
#define ASCENDC_REPORT_NOT_SUPPORT(...)
#define KERNEL_LOG(...)
#define TRACE_START(...)
#define TRACE_STOP(...)
#define ASCENDC_HOST
#define ASCENDC_AICORE
#define ASCENDC_HOST_AICORE
#define __ASC_USE_RESERVED_UBUF__(...)

// Types of later chips, which portable code names.
using fp8_e5m2_t = uint8_t;
using fp8_e4m3fn_t = uint8_t;
using fp8_e8m0_t = uint8_t;
using fp4x2_e2m1_t = uint8_t;
using fp4x2_e1m2_t = uint8_t;

#ifdef ASCEND_SIM_LIBRARY
template <int kBits, bool kSigned>
using integer_sub_type = int4b_t;
#endif
