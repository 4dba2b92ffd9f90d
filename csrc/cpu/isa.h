// Which instruction set the kernels run on.
#pragma once

#include "api/entry.h"

// The name of the set in use: the best that the processor has, up to the cap. Null, with the reason
// in ascend_ops_last_error, if TORCH_ASCEND_OPS_MAX_ISA names no set.
ASCEND_OPS_EXPORT const char* ascend_ops_cpu_isa(void);

// Replaces the cap for the whole process, which lets one test run go through every set. Null or ""
// lifts it. Returns kDone or kFailed.
ASCEND_OPS_EXPORT int64_t ascend_ops_cpu_cap_isa(const char* name);

// Whether the compiler comes with an assembler that takes the bfloat16 instructions. On Arm,
// clang's wants them enabled for the whole function.
#if __GNUC__ >= 10 || (__clang_major__ >= 12 && defined(__x86_64__))
#define ASCEND_OPS_ASSEMBLES_BFLOAT16 1
#else
#define ASCEND_OPS_ASSEMBLES_BFLOAT16 0
#endif

namespace ascend_ops {

// Narrowest first, as in csrc/build.py. Each set includes those before it.
#if defined(__x86_64__)
inline constexpr const char* kIsaNames[] = {"portable",    "avx2",        "avx512",
                                            "avx512_vnni", "avx512_bf16", "amx"};
#elif defined(__aarch64__)
inline constexpr const char* kIsaNames[] = {"portable", "neon", "neon_dotprod", "neon_bf16"};
#else
inline constexpr const char* kIsaNames[] = {"portable"};
#endif

// The index in kIsaNames of the set in use, or kFailed.
int ActiveIsa();

// Whether that set has the instructions of simd/bfloat16.h, and those of simd/amx.h.
bool HasBfloat16Products();
bool HasAmx();

}  // namespace ascend_ops
