// The C interface that the cpu, sim and npu libraries all implement. It knows nothing of torch.
//
// Each op has a header here with one struct of arguments per entry point. These are the structs'
// only definition: csrc/interface.py describes them to Python, which fills them by name. A field is
// an int64_t, a double, a pointer, another such struct or an array, one to a line. Sizes, pitches
// and strides count elements. The caller has checked the arguments, settled the empty cases and
// allocated every buffer.
#pragma once

#include <stdint.h>

#ifdef __cplusplus
#define ASCEND_OPS_EXPORT extern "C" __attribute__((visibility("default")))
#else
#define ASCEND_OPS_EXPORT
#endif

enum AscendOpsDtype { kFloat32 = 0, kFloat16 = 1, kBfloat16 = 2, kInt32 = 3, kBool = 4 };

// Where a call runs.
typedef struct {
  int64_t cores;  // Threads on cpu; vector cores on sim and npu.
  // The cpu library reads none of the rest. Its calls are synchronous, so it uses the heap.
  int64_t cube_cores;
  int64_t ub_bytes;  // Per vector core, including the 8 KiB that Select reserves.
  int64_t l2_bytes;
  int64_t stream;   // An aclrtStream.
  void* workspace;  // Uninitialised device memory, 64-byte aligned.
} AscendOpsDevice;

enum AscendOpsStatus { kDone = 0, kFailed = -1 };

// Returns kDone or kFailed.
#define ASCEND_OPS_ENTRY(name, Args) \
  ASCEND_OPS_EXPORT int64_t ascend_ops_##name(const Args* args, const AscendOpsDevice* device)

// A library defines this beside each entry point that may need a workspace. It returns the bytes
// for these arguments, and reads neither device memory nor the device's stream and workspace.
#define ASCEND_OPS_WORKSPACE(name, Args) ASCEND_OPS_ENTRY(name##_workspace, Args)

// Why this thread's last call returned kFailed.
ASCEND_OPS_EXPORT const char* ascend_ops_last_error(void);

// The structs, entry points and constants that the library was compiled with, as JSON.
ASCEND_OPS_EXPORT const char* ascend_ops_interface(void);
