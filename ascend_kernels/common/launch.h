// Host side: starts a kernel and turns the runtime's verdict into the C interface's status.
#pragma once

#include <type_traits>

#include "acl/acl.h"
#include "api/entry.h"
#include "api/error.h"
#include "torch_ascend_ops/hardware.h"

// The host model defines this macro, the only difference between its build and the device's.
#ifndef ASCEND_OPS_LAUNCH
// clang-format off
#define ASCEND_OPS_LAUNCH(launch, kernel, ...) \
  kernel<<<(launch).blocks, 0, (launch).stream>>>(__VA_ARGS__)
// clang-format on
#endif

// Launches, and returns kFailed from the calling function if the runtime refuses. The first call
// drops any error that somebody else has left on this thread.
#define ASCEND_OPS_RUN(launch, kernel, ...)                                 \
  do {                                                                      \
    aclrtGetLastError(ACL_RT_THREAD_LEVEL);                                 \
    ASCEND_OPS_LAUNCH(launch, kernel, __VA_ARGS__);                         \
    if (::ascend_ops::LaunchStatus((launch).name) != kDone) return kFailed; \
  } while (false)

// The same for kernel<dtype>, where dtype is a float type's AscendOpsDtype. A kernel is templated
// on the code, since CANN 8.5 may silently skip the launch of one that is templated on bfloat16_t.
#define ASCEND_OPS_RUN_FLOAT(dtype, launch, kernel, ...)      \
  do {                                                        \
    if ((dtype) == kFloat32) {                                \
      ASCEND_OPS_RUN(launch, kernel<kFloat32>, __VA_ARGS__);  \
    } else if ((dtype) == kFloat16) {                         \
      ASCEND_OPS_RUN(launch, kernel<kFloat16>, __VA_ARGS__);  \
    } else {                                                  \
      ASCEND_OPS_RUN(launch, kernel<kBfloat16>, __VA_ARGS__); \
    }                                                         \
  } while (false)

namespace ascend_ops {

// For a kernel's body: the type that an AscendOpsDtype names.
template <int32_t kDtype>
using FloatType = std::conditional_t<kDtype == kFloat32, float,
                                     std::conditional_t<kDtype == kFloat16, half, bfloat16_t>>;

struct Launch {
  Launch(const char* name, int64_t blocks, const AscendOpsDevice* device)
      : name(name),
        blocks(static_cast<uint32_t>(blocks)),
        stream(reinterpret_cast<void*>(device->stream)),
        device(device) {}

  const char* name;
  uint32_t blocks;
  void* stream;
  const AscendOpsDevice* device;
  bool mixed = false;  // A block is one cube core with its two vector cores.

  // What the operation itself needs, whatever the kernel does: the host model's roofline.
  int64_t min_gm_bytes = 0;
  double min_vector_cycles = 0;  // Summed over the cores, at the documented rates.
  double min_cube_cycles = 0;    // Likewise.
};

inline int64_t LaunchStatus(const char* name) {
  const aclError error = aclrtGetLastError(ACL_RT_THREAD_LEVEL);
  if (error == ACL_SUCCESS) return kDone;
  const char* reason = aclGetRecentErrMsg();
  return Fail("kernel %s gave error %d: %s", name, error, reason ? reason : "no message");
}

inline uint8_t* Address(const void* pointer) {
  return static_cast<uint8_t*>(const_cast<void*>(pointer));
}

}  // namespace ascend_ops
