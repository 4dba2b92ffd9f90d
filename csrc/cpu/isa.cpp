#include "cpu/isa.h"

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <iterator>

#include "api/error.h"

#if defined(__x86_64__)
#include <cpuid.h>

#include "cpu/simd/amx.h"
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace ascend_ops {
namespace {

std::atomic<int> active_isa{kFailed};

constexpr int kIsaCount = std::size(kIsaNames);

#if defined(__x86_64__)
constexpr int kBfloat16Isa = 4;
#else
constexpr int kBfloat16Isa = 3;
#endif
constexpr int kAmxIsa = 5;

// It may be above the cap, but then AMX is not asked for: the permission changes the whole process.
int BestIsa([[maybe_unused]] int cap) {
#if defined(__x86_64__)
  unsigned eax, ebx, ecx, edx;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  if (!(f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))) return 0;
  if (!(__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))) {
    return 1;
  }
  if (!(__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512vbmi"))) return 2;
  constexpr unsigned kBf16 = 1 << 5;
  const bool bf16 = __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & kBf16);
  if (!(ASCEND_OPS_ASSEMBLES_BFLOAT16 && bf16)) return 3;
  if (cap == kAmxIsa && amx::Request()) return kAmxIsa;
  // On Intel's cores these products have half the throughput of float32's, and on AMD's twice. So
  // there they run only if the cap names them.
  return cap == kBfloat16Isa || __builtin_cpu_is("amd") ? kBfloat16Isa : 3;
#elif defined(__aarch64__) && defined(__linux__)
  if (!(getauxval(AT_HWCAP) & HWCAP_ASIMDDP)) return 1;
  constexpr unsigned long kBf16 = 1 << 14;  // HWCAP2_BF16, which older headers lack.
  return ASCEND_OPS_ASSEMBLES_BFLOAT16 && (getauxval(AT_HWCAP2) & kBf16) ? kBfloat16Isa : 2;
#elif defined(__aarch64__)
  return 1;
#else
  return 0;
#endif
}

int Activate(const char* cap) {
  if (cap == nullptr || *cap == '\0') return active_isa = BestIsa(kIsaCount - 1);
  char names[128];
  int length = 0;
  for (int isa = 0; isa < kIsaCount; ++isa) {
    if (std::strcmp(cap, kIsaNames[isa]) == 0) return active_isa = std::min(isa, BestIsa(isa));
    length += std::snprintf(names + length, sizeof(names) - length, "%s%s", isa ? ", " : "",
                            kIsaNames[isa]);
  }
  return Fail("TORCH_ASCEND_OPS_MAX_ISA must be one of %s; got '%s'", names, cap);
}

}  // namespace

int ActiveIsa() {
  const int isa = active_isa.load(std::memory_order_relaxed);
  return isa != kFailed ? isa : Activate(std::getenv("TORCH_ASCEND_OPS_MAX_ISA"));
}

bool HasBfloat16Products() { return ActiveIsa() >= kBfloat16Isa; }
bool HasAmx() { return ActiveIsa() == kAmxIsa; }

}  // namespace ascend_ops

const char* ascend_ops_cpu_isa(void) {
  const int isa = ascend_ops::ActiveIsa();
  return isa == kFailed ? nullptr : ascend_ops::kIsaNames[isa];
}

int64_t ascend_ops_cpu_cap_isa(const char* name) {
  return ascend_ops::Activate(name) == kFailed ? kFailed : kDone;
}
