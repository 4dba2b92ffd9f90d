// What the entry points that python/ops/_jit writes around a user's kernel need, for the host model
// and for bisheng alike. They have the form of csrc/api/entry.h.
#pragma once

#include <stdint.h>

#include "acl/acl.h"

#define ASCEND_OPS_JIT_EXPORT extern "C" __attribute__((visibility("default")))

namespace ascend_ops::jit {

struct Device {  // AscendOpsDevice.
  int64_t chip[4];
  void* stream;
};

// The arguments start with the number of blocks. Each of the kernel's follows at a multiple of 8.
inline uint32_t Blocks(const char* arguments) {
  int64_t blocks;
  __builtin_memcpy(&blocks, arguments, sizeof(blocks));
  return blocks;
}

// Becomes the type of the parameter that it is passed to.
struct Argument {
  template <typename T>
  operator T() const {
    alignas(T) char value[sizeof(T)];
    __builtin_memcpy(value, bytes, sizeof(T));
    return *reinterpret_cast<T*>(value);
  }

  const char* bytes;
};

// Called before a launch as well, to drop any error that somebody else has left on this thread.
inline int64_t Status() { return aclrtGetLastError(ACL_RT_THREAD_LEVEL) == ACL_SUCCESS ? 0 : -1; }

}  // namespace ascend_ops::jit

ASCEND_OPS_JIT_EXPORT const char* ascend_ops_last_error() {
  const char* reason = aclGetRecentErrMsg();
  return reason ? reason : "the runtime gave no message";
}
