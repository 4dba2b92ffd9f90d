// Kernel markers, the launch macro, and what a kernel can ask about the core that runs it.
#pragma once

#include "model/tensor.h"

// A marker qualifies the kernel's void result, which is how a launch can read it.
#define __vector__
#define __cube__ const
#define __mix__(cubes, vectors) ASCEND_SIM_MIX_##cubes##_##vectors
#define ASCEND_SIM_MIX_1_2 volatile
#define ASCEND_SIM_MIX_0_1 const volatile

#define ASCEND_IS_AIC (::ascend_ops::sim::ThisCore().cube)
#define ASCEND_IS_AIV (!::ascend_ops::sim::ThisCore().cube)

// Stands for kernel<<<launch.blocks, 0, launch.stream>>>(...), and returns when the kernel has run.
#define ASCEND_OPS_LAUNCH(launch, kernel, ...) \
  ::ascend_ops::sim::LaunchKernel({__FILE__, __LINE__}, launch, kernel, __VA_ARGS__)

namespace ascend_ops::sim {

// In the order of the markers' qualifiers: none, const, volatile, both.
enum class KernelType { kVector, kCube, kMixed, kSynchronisedVector };

struct Grid {
  Call call;
  KernelType type;
  int64_t blocks;
  bool said_mixed;
  int64_t cube_cores;
  int64_t vector_cores;
  int64_t l2_bytes;
  // The operation's own work, which sets the roofline.
  int64_t min_gm_bytes;
  double min_vector_cycles;
  int64_t cube_macs;
};

struct CoreId {
  bool cube;
  int block;       // Among the launch's cores of its kind.
  int sub_blocks;  // 2 for the vector cores of a mixed kernel, else 1.
  int blocks;
};

const CoreId& ThisCore();

// Runs body(closure) on each core. A violation ends the launch and becomes the thread's ACL error.
void RunGrid(const Grid& grid, void (*body)(const void*), const void* closure);

template <typename Launch, typename Marker, typename... Parameters, typename... Arguments>
void LaunchKernel(Site site, const Launch& launch, Marker (*kernel)(Parameters...),
                  const Arguments&... arguments) {
  static_assert(std::is_void_v<Marker>, "a kernel returns void");
  static_assert((std::is_trivially_copyable_v<Parameters> && ...),
                "kernel arguments are copied to the device byte by byte");
  const auto type =
      static_cast<KernelType>(std::is_const_v<Marker> + 2 * std::is_volatile_v<Marker>);
  const auto run = [&] { kernel(arguments...); };
  RunGrid(
      {{launch.name, site},
       type,
       launch.blocks,
       launch.mixed,
       launch.device->cube_cores,
       launch.device->cores,
       launch.device->l2_bytes,
       launch.min_gm_bytes,
       launch.min_vector_cycles,
       launch.cube_macs},
      [](const void* closure) { (*static_cast<decltype(&run)>(closure))(); }, &run);
}

}  // namespace ascend_ops::sim

namespace AscendC {

inline int64_t GetBlockIdx() { return sim::ThisCore().block; }
inline int64_t GetBlockNum() { return sim::ThisCore().blocks; }
inline int64_t GetSubBlockNum() { return sim::ThisCore().sub_blocks; }
inline int64_t GetSubBlockIdx() { return GetBlockIdx() % GetSubBlockNum(); }
inline int64_t GetTaskRatio() { return GetSubBlockNum(); }

}  // namespace AscendC
