// Kernel markers, the two ways to launch, and what a kernel can ask about the core that runs it.
//
// The package's own kernels are compiled as they stand, and start through ASCEND_OPS_LAUNCH. Other
// files go through python/ops/_jit/translate.py, which rewrites their markers and their <<<>>>. A
// user's is compiled once for each kind of core, and for the host, and ASCEND_SIM_CORE says which.
#pragma once

#include "model/tensor.h"

#ifdef ASCEND_SIM_CORE
#include <typeinfo>
#endif

#ifdef ASCEND_SIM_TRANSLATED
#define KERNEL_TASK_TYPE_DEFAULT(type) ::ascend_ops::sim::DeclareKernelType(type)
#define KERNEL_TASK_TYPE(key, type) ::ascend_ops::sim::DeclareKernelType(type, key)
#else
#define __global__
// A marker qualifies the kernel's void result, which is how a launch can read it.
#define __vector__
#define __cube__ const
#define __mix__(cubes, vectors) ASCEND_SIM_MIX_##cubes##_##vectors
#define ASCEND_SIM_MIX_1_2 volatile
#define ASCEND_SIM_MIX_0_1 const volatile

// Stands for kernel<<<launch.blocks, 0, launch.stream>>>(...).
#define ASCEND_OPS_LAUNCH(launch, kernel, ...) \
  ::ascend_ops::sim::LaunchKernel({__FILE__, __LINE__}, launch, kernel, __VA_ARGS__)
#endif

#ifdef ASCEND_SIM_CORE
// Straight after an `if`, the translation makes that an `if constexpr`.
#define ASCEND_IS_AIC (::ascend_ops::sim::kCoreType == ::AscendC::AIC)
#define ASCEND_IS_AIV (::ascend_ops::sim::kCoreType == ::AscendC::AIV)
#define ASCEND_IS_NOT_AIC (::ascend_ops::sim::kCoreType != ::AscendC::AIC)
#define ASCEND_IS_NOT_AIV (::ascend_ops::sim::kCoreType != ::AscendC::AIV)
#else
#define ASCEND_IS_AIC (::ascend_ops::sim::ThisCore().cube)
#define ASCEND_IS_AIV (!::ascend_ops::sim::ThisCore().cube)
#endif

namespace ascend_ops::sim {

// The cores of one block.
struct KernelType {
  int cubes;
  int vectors;
  bool synchronised;  // Marked __mix__, so that it has cross-core flags.

  constexpr bool Mixed() const { return cubes && vectors; }
};

struct Grid {
  Call call;
  KernelType type;
  int64_t blocks;
  // Whether the kernel may rely on the barriers that bisheng inserts, and on blocks that wait for
  // a free core. The package's own kernels do neither.
  bool compiler_sync = false;
  bool said_mixed = type.Mixed();
  // The operation's own work, which sets the roofline.
  int64_t min_gm_bytes = 0;
  double min_vector_cycles = 0;
  double min_cube_cycles = 0;
  // The chip, which is known once the launch runs.
  int64_t cube_cores = 0;
  int64_t vector_cores = 0;
  int64_t l2_bytes = 0;
};

struct CoreId {
  bool cube;
  int block;       // Among the launch's cores of its kind.
  int sub_blocks;  // 2 for the vector cores of a __mix__(1, 2) kernel, else 1.
  int blocks;
};

const CoreId& ThisCore();

// Ascend C's built-in variables.
extern __thread int64_t block_idx;
extern __thread int64_t block_num;
extern __thread int32_t g_coreType;

// A kernel with its arguments. Each core runs a copy of its bytes.
struct Closure {
  template <typename Body>
  static void Run(void* copy) {
    (*static_cast<Body*>(copy))();
  }

  template <typename Body>
  explicit Closure(const Body& body)
      : run(Run<Body>), run_on_cube(run), data(&body), bytes(sizeof(Body)) {
    static_assert(std::is_trivially_destructible_v<Body>,
                  "kernel arguments are copied to the device byte by byte");
  }

  void (*run)(void*);
  void (*run_on_cube)(void*);
  const void* data;
  int64_t bytes;
  // The kernel's __BLOCK_LOCAL__ variables, of which each core has its own.
  char* locals = nullptr;
  int64_t local_bytes = 0;
};

// A kernel as it was compiled for one kind of core. It joins its library's list.
struct KernelCode {
  KernelCode(const char* name, int32_t core, void (*run)(void*), int64_t bytes,
             const KernelCode*& list)
      : name(name), core(core), run(run), bytes(bytes), next(list) {
    list = this;
  }

  const char* name;  // The same for each kind of core.
  int32_t core;
  void (*run)(void*);
  int64_t bytes;
  const KernelCode* next;
};

// Inside a call from Python it runs at once, and a violation becomes the thread's ACL error.
// Otherwise it is queued on the ACL stand-in's stream.
void Submit(const Grid& grid, const Closure& kernel, void* stream, bool translated);

template <typename Launch, typename Marker, typename... Parameters, typename... Arguments>
void LaunchKernel(Site site, const Launch& launch, Marker (*kernel)(Parameters...),
                  const Arguments&... arguments) {
  static_assert(std::is_void_v<Marker>, "a kernel returns void");
  static_assert((std::is_trivially_copyable_v<Parameters> && ...),
                "kernel arguments are copied to the device byte by byte");
  // In the order of the markers' qualifiers: none, const, volatile, both.
  constexpr KernelType kTypes[] = {{0, 1, false}, {1, 0, false}, {1, 2, true}, {0, 1, true}};
  Submit({{launch.name, site},
          kTypes[std::is_const_v<Marker> + 2 * std::is_volatile_v<Marker>],
          launch.blocks,
          false,
          launch.mixed,
          launch.min_gm_bytes,
          launch.min_vector_cycles,
          launch.min_cube_cycles},
         Closure([=] { kernel(arguments...); }), launch.stream, false);
}

// What stands between <<< and >>>. It lives while the kernel's function is called, whose
// translated body hands itself to Start.
class Configuration {
 public:
  Configuration(Site site, uint32_t blocks, int64_t dynamic_ub_bytes = 0, void* stream = nullptr);
  // Older releases of CANN have a null pointer in the second place.
  template <typename Null, typename = std::enable_if_t<!std::is_arithmetic_v<Null>>>
  Configuration(Site site, uint32_t blocks, Null, void* stream = nullptr)
      : Configuration(site, blocks, 0, stream) {}
  Configuration(const Configuration&) = delete;
  ~Configuration();

  // With `own`, the cores run those in the list `all` that have its name, in the place of `body`.
  static void Start(const Call& kernel, KernelType type, bool strict, Closure body,
                    const KernelCode* own = nullptr, const KernelCode* all = nullptr);

 private:
  const Site site_;
  const uint32_t blocks_;
  void* const stream_;
  Configuration* const outer_;
  bool used_ = false;
};

// The translation reads the type from this call's text.
inline void DeclareKernelType(KernelType, uint64_t /* tiling key */ = 0) {}

// The translation makes a kernel's body a function of a local struct, and calls StartKernel
// instead.
template <typename Body, typename... Arguments>
auto Bind(const Arguments&... arguments) {
  return [=]() mutable { Body::ascend_ops_run(arguments...); };
}

#ifdef ASCEND_SIM_CORE
constexpr int32_t kCoreType = ASCEND_SIM_CORE;

// Both are in the few lines that python/ops/_jit/host.py adds when it links.
extern "C" const KernelCode* ascend_sim_kernels;
extern "C" const KernelType ascend_sim_deduced_type;
// The linker's bounds of the section that __BLOCK_LOCAL__ names.
extern "C" __attribute__((weak)) char __start_ascend_sim_locals[], __stop_ascend_sim_locals[];

template <typename Body, typename Bound>
inline const KernelCode kCode{typeid(Body).name(), kCoreType, Closure::Run<Bound>, sizeof(Bound),
                              ascend_sim_kernels};
#endif

template <typename Body, typename... Arguments>
void StartKernel(const Call& kernel, KernelType type, bool strict, const Arguments&... arguments) {
  auto bound = Bind<Body>(arguments...);
#ifdef ASCEND_SIM_CORE
  const KernelCode* own = &kCode<Body, decltype(bound)>;
  Closure closure(bound);
  closure.locals = __start_ascend_sim_locals;
  closure.local_bytes = __stop_ascend_sim_locals - __start_ascend_sim_locals;
  Configuration::Start(kernel, type, strict, closure, own, ascend_sim_kernels);
#else
  Configuration::Start(kernel, type, strict, Closure(bound));
#endif
}

}  // namespace ascend_ops::sim

#ifdef ASCEND_SIM_TRANSLATED
using ascend_ops::sim::block_idx;
using ascend_ops::sim::block_num;
#ifdef ASCEND_SIM_CORE
constexpr int32_t g_coreType = ASCEND_SIM_CORE;
#else
using ascend_ops::sim::g_coreType;
#endif

constexpr ascend_ops::sim::KernelType KERNEL_TYPE_AIV_ONLY{0, 1, false};
constexpr ascend_ops::sim::KernelType KERNEL_TYPE_AIC_ONLY{1, 0, false};
constexpr ascend_ops::sim::KernelType KERNEL_TYPE_MIX_AIV_1_0{0, 1, true};
constexpr ascend_ops::sim::KernelType KERNEL_TYPE_MIX_AIC_1_0{1, 0, true};
constexpr ascend_ops::sim::KernelType KERNEL_TYPE_MIX_AIC_1_1{1, 1, true};
constexpr ascend_ops::sim::KernelType KERNEL_TYPE_MIX_AIC_1_2{1, 2, true};
#endif

namespace AscendC {

constexpr int32_t MIX = 0;
constexpr int32_t AIC = 1;
constexpr int32_t AIV = 2;

inline int64_t GetBlockIdx() { return sim::ThisCore().block; }
inline int64_t GetBlockNum() { return sim::ThisCore().blocks; }
inline int64_t GetSubBlockNum() { return sim::ThisCore().sub_blocks; }
inline int64_t GetSubBlockIdx() { return GetBlockIdx() % GetSubBlockNum(); }
inline int64_t GetTaskRatio() { return GetSubBlockNum(); }
inline int64_t GetTaskRation() { return GetSubBlockNum(); }

}  // namespace AscendC
