// The C interface that the cpu, sim and npu libraries all implement. It knows nothing of torch.
//
// Each op has a header here with one struct of arguments per entry point. Every field is 8 bytes
// wide, so Python lays a struct out with one call. Sizes and pitches count elements. The caller
// has checked the arguments, settled the empty cases and allocated every buffer.
#pragma once

#include <stdint.h>

#ifdef __cplusplus
#define ASCEND_OPS_EXPORT extern "C" __attribute__((visibility("default")))
#else
#define ASCEND_OPS_EXPORT
#endif

enum AscendOpsDtype { kFloat32 = 0, kFloat16 = 1, kBfloat16 = 2, kInt32 = 3 };

// Where a call runs.
typedef struct {
  void* workspace;  // Uninitialised device memory, 64-byte aligned.
  int64_t workspace_bytes;
  int64_t cores;  // Threads on cpu; vector cores on sim and npu.
  // The cpu library reads none of the rest.
  int64_t cube_cores;
  int64_t ub_bytes;  // Per vector core, including the 8 KiB that Select reserves.
  int64_t l2_bytes;
  void* stream;
} AscendOpsDevice;

// An entry point returns kDone, kFailed, or a positive number: the bytes of workspace that it
// needs and was not given. In that case it has touched nothing and is to be called again.
enum AscendOpsStatus { kDone = 0, kFailed = -1 };

#define ASCEND_OPS_ENTRY(name, Args) \
  ASCEND_OPS_EXPORT int64_t ascend_ops_##name(const Args* args, const AscendOpsDevice* device)

// Why this thread's last call returned kFailed.
ASCEND_OPS_EXPORT const char* ascend_ops_last_error(void);
