// The entry points of the cpu library. Each runs its kernel's build for the active instruction set.
//
// A kernel is `int64_t Kernel(const Args&, const AscendOpsDevice&)`, defined under kernels/ in the
// namespace ascend_ops::ASCEND_OPS_ISA. It throws nothing but the std::bad_alloc of a Scratch.

#include <iterator>
#include <new>

#include "api/append.h"
#include "api/argmax.h"
#include "api/attention.h"
#include "api/error.h"
#include "api/pows.h"
#include "api/reduce.h"
#include "api/softmax.h"
#include "api/sparse.h"
#include "cpu/isa.h"

// The builds to run, in the order of kIsaNames. The last sets share one build, from which only int8
// kernels gain.
#if defined(__x86_64__)
#define FLOAT_BUILDS(each, ...) BUILDS(each, avx512, __VA_ARGS__)
#define INT8_BUILDS(each, ...) BUILDS(each, avx512_vnni, __VA_ARGS__)
#define BUILDS(each, last, ...)                                                 \
  each(portable, __VA_ARGS__) each(avx2, __VA_ARGS__) each(avx512, __VA_ARGS__) \
      each(last, __VA_ARGS__) each(last, __VA_ARGS__) each(last, __VA_ARGS__)
#elif defined(__aarch64__)
#define FLOAT_BUILDS(each, ...) BUILDS(each, neon, __VA_ARGS__)
#define INT8_BUILDS(each, ...) BUILDS(each, neon_dotprod, __VA_ARGS__)
#define BUILDS(each, last, ...)                                               \
  each(portable, __VA_ARGS__) each(neon, __VA_ARGS__) each(last, __VA_ARGS__) \
      each(last, __VA_ARGS__)
#else
#define FLOAT_BUILDS(each, ...) each(portable, __VA_ARGS__)
#define INT8_BUILDS FLOAT_BUILDS
#endif

#define DECLARE(isa, Kernel, Args)                     \
  namespace ascend_ops::isa {                          \
  int64_t Kernel(const Args&, const AscendOpsDevice&); \
  }
#define ADDRESS(isa, Kernel) ascend_ops::isa::Kernel,

#define ENTRY(name, Kernel, Args, builds)                                  \
  builds(DECLARE, Kernel, Args) ASCEND_OPS_ENTRY(name, Args) {             \
    static constexpr decltype(&ascend_ops::portable::Kernel) kBuilds[] = { \
        builds(ADDRESS, Kernel)};                                          \
    static_assert(std::size(kBuilds) == std::size(ascend_ops::kIsaNames)); \
    const int isa = ascend_ops::ActiveIsa();                               \
    try {                                                                  \
      return isa == kFailed ? kFailed : kBuilds[isa](*args, *device);      \
    } catch (const std::bad_alloc&) {                                      \
      return ascend_ops::Fail("there is not enough memory");               \
    }                                                                      \
  }

ENTRY(append, Append, AppendArgs, FLOAT_BUILDS)
ENTRY(argmax, Argmax, ArgmaxArgs, FLOAT_BUILDS)
ENTRY(attention, Attention, AttentionArgs, FLOAT_BUILDS)
ENTRY(attention_backward, AttentionBackward, AttentionBackwardArgs, FLOAT_BUILDS)
ENTRY(pows, Pows, PowsArgs, FLOAT_BUILDS)
ENTRY(reduce, Reduce, ReduceArgs, FLOAT_BUILDS)
ENTRY(softmax, Softmax, SoftmaxArgs, FLOAT_BUILDS)
ENTRY(softmax_backward, SoftmaxBackward, SoftmaxBackwardArgs, FLOAT_BUILDS)
ENTRY(sparse_linear, SparseLinear, SparseLinearArgs, INT8_BUILDS)
ENTRY(sparse_matmul, SparseMatmul, SparseMatmulArgs, INT8_BUILDS)
