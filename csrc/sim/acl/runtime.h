// How kernels reach the stand-in for the ACL runtime. It knows nothing of how they run.
//
// The stand-in is stricter than a card. Work on a stream runs as late as it may, on the thread that
// waits for it, so that a missing wait shows. Fresh memory holds junk, and the addresses of freed
// memory never come back.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "acl/acl.h"

#pragma GCC visibility push(default)

namespace ascend_ops::acl {

struct Allocation {
  uintptr_t start;
  int64_t bytes;
};

struct Resources {
  int64_t cube_cores;  // The stream's limits when the kernel was launched.
  int64_t vector_cores;
  int64_t l2_bytes;
  std::vector<Allocation> memory;  // The card's, now that the kernel runs.
};

// Returns what went wrong, or "".
using Kernel = std::function<std::string(const Resources&)>;

// Queues a kernel; the null stream is the card's default one. A refusal becomes the thread's error.
// A fault is returned by the card's next synchronisation.
void Launch(aclrtStream stream, const char* name, Kernel kernel);

// For aclrtGetLastError and aclGetRecentErrMsg.
void SetError(aclError error, std::string message);

// Runs all that is still queued. Returns every fault and refused call so far, whether or not the
// program has looked at them.
std::vector<std::string> Finish();

}  // namespace ascend_ops::acl

#pragma GCC visibility pop
