// Calls an entry point from torch_npu's task queue, in its turn among torch's own ops.

// The layout of std::string that is part of the name by which npu.py finds RunOpApi.
#undef _GLIBCXX_USE_CXX11_ABI
#define _GLIBCXX_USE_CXX11_ABI 1

#include <cstdio>
#include <cstring>
#include <exception>
#include <functional>
#include <string>
#include <vector>

#include "api/entry.h"
#include "api/error.h"

// at_npu::native::OpCommand::RunOpApi, a static member.
using RunOpApi = void(const std::string& name, std::function<int()> task, bool synchronise);
using Entry = int64_t(const void* args, const AscendOpsDevice* device);
using LastError = const char*();

// `entry` and `last_error` may be another library's. The task owns copies of both structs. Returns
// kFailed if torch_npu refuses it, which is also how an earlier task's failure comes to light.
ASCEND_OPS_EXPORT int64_t ascend_ops_enqueue(RunOpApi* run_op_api, const char* name, Entry* entry,
                                             LastError* last_error, const void* args,
                                             int64_t args_bytes, const AscendOpsDevice* device) {
  constexpr int kAclErrorFailure = 500001;
  try {
    std::vector<int64_t> words((args_bytes + 7) / 8);
    std::memcpy(words.data(), args, args_bytes);
    run_op_api(
        name,
        [entry, last_error, words = std::move(words), device = *device] {
          if (entry(words.data(), &device) == kDone) return 0;
          // torch_npu raises with the task's name, and refers to the log for the reason.
          std::fprintf(stderr, "torch_ascend_ops: %s\n", last_error());
          return kAclErrorFailure;
        },
        false);
    return kDone;
  } catch (const std::exception& error) {
    return ascend_ops::Fail("%s", error.what());
  }
}
