// Gives Ascend C's execution spaces the meaning that they have in clang's CUDA mode. There, as in
// bisheng, device code cannot call host code or the reverse, and kernels start with <<<>>>.
#pragma once

// The model's own types use this on both sides.
extern "C" __attribute__((device)) void* memcpy(void*, const void*, __SIZE_TYPE__);

// Ahead of the pragma, so that these stay on the host.
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <initializer_list>
#include <type_traits>

#pragma clang force_cuda_host_device begin
#include_next <kernel_operator.h>
#pragma clang force_cuda_host_device end

#undef ASCEND_OPS_LAUNCH
#undef __host__
#undef __aicore__
#undef __host_aicore__
#undef __global__
#undef __cube__
#undef __mix__
#define __host__ __attribute__((host))
#define __aicore__ __attribute__((device))
#define __host_aicore__ __attribute__((host, device))
#define __global__ __attribute__((global))
#define __cube__
#define __mix__(cubes, vectors)

// What <<<>>> expands to, by clang's version.
extern "C" int cudaConfigureCall(uint32_t blocks, uint32_t dynamic_ub_bytes, void* stream);
extern "C" int __cudaPushCallConfiguration(uint32_t blocks, uint32_t dynamic_ub_bytes,
                                           void* stream);
