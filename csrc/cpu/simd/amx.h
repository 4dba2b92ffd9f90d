// The instructions of Intel's matrix unit, AMX. The sanitized tests replace this file with a model.
//
// They are written as bytes, so that they need no compiler flag and any assembler takes them. Each
// is volatile, which keeps them in order, and says whether it touches memory.
#pragma once

#include <cpuid.h>
#include <stdint.h>

#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace ascend_ops::amx {

// Whether the processor has the unit, and the system lets this process use it. Linux's permission
// covers all threads and survives a fork. It is refused if a signal stack is too small.
inline bool Request() {
#ifdef __linux__
  constexpr unsigned kFeatures = 1 << 22 | 1 << 24 | 1 << 25;  // AMX-BF16, AMX-TILE and AMX-INT8.
  constexpr unsigned kTileConfig = 17, kTileData = 18;         // Parts of a thread's state.
  constexpr int kRequestPermission = 0x1023;                   // ARCH_REQ_XCOMP_PERM
  unsigned eax, ebx, ecx, edx;
  if (!__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) || (~edx & kFeatures)) return false;
  if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx) || !(ecx & bit_OSXSAVE)) return false;
  asm volatile("xgetbv" : "=a"(eax), "=d"(edx) : "c"(0));
  if (~eax & (1 << kTileConfig | 1 << kTileData)) return false;
  return syscall(SYS_arch_prctl, kRequestPermission, long{kTileData}) == 0;
#else
  return false;
#endif
}

// A configuration is 64 bytes.
inline void LoadConfig(const void* from) {  // ldtilecfg
  asm volatile(".byte 0xc4, 0xe2, 0x78, 0x49, 0x00" : : "a"(from) : "memory");
}
inline void StoreConfig(void* to) {  // sttilecfg
  asm volatile(".byte 0xc4, 0xe2, 0x79, 0x49, 0x00" : : "a"(to) : "memory");
}
inline void Release() {  // tilerelease
  asm volatile(".byte 0xc4, 0xe2, 0x78, 0x49, 0xc0" : :);
}

template <int kTile>
inline void Zero() {  // tilezero
  asm volatile(".byte 0xc4, 0xe2, 0x7b, 0x49, %c0" : : "n"(0xc0 | kTile << 3));
}

// The tile's rows are `stride` bytes apart.
template <int kPrefix, int kTile>
inline void Move(const void* rows, int64_t stride) {
  asm volatile(".byte 0xc4, 0xe2, %c0, 0x4b, %c1, 0x10"
               :
               : "n"(kPrefix), "n"(kTile << 3 | 4), "a"(rows), "d"(stride)
               : "memory");
}
template <int kTile>
inline void Load(const void* from, int64_t stride) {  // tileloadd
  Move<0x7b, kTile>(from, stride);
}
// For rows that need not stay in the L1 cache.
template <int kTile>
inline void Stream(const void* from, int64_t stride) {  // tileloaddt1
  Move<0x79, kTile>(from, stride);
}
template <int kTile>
inline void Store(void* to, int64_t stride) {  // tilestored
  Move<0x7a, kTile>(to, stride);
}

// sums += a b. Each 32 bits of a and b hold neighbours along the depth.
template <int kPrefix, int kOpcode, int kSums, int kA, int kB>
inline void AddProduct() {
  asm volatile(".byte 0xc4, 0xe2, %c0, %c1, %c2"
               :
               : "n"((15 - kB) << 3 | kPrefix), "n"(kOpcode), "n"(0xc0 | kSums << 3 | kA));
}
template <int kSums, int kA, int kB>
inline void AddBfloat16Product() {  // tdpbf16ps
  AddProduct<2, 0x5c, kSums, kA, kB>();
}
template <int kSums, int kA, int kB>
inline void AddInt8Product() {  // tdpbssd
  AddProduct<3, 0x5e, kSums, kA, kB>();
}

}  // namespace ascend_ops::amx
