// SIMD written once: loads and stores that convert, lane masks and reductions across lanes.
//
// Only files under kernels/ include this. Each is compiled once per instruction set, with
// ASCEND_OPS_ISA naming the set, and keeps everything in that namespace so that the builds cannot
// be mixed up at link time. None may have a global with a constructor, which would run anywhere.
#pragma once

#include <type_traits>
#include <utility>

#include "api/entry.h"

#if defined(ASCEND_OPS_AVX512)
#include "cpu/simd/avx512.h"
#elif defined(ASCEND_OPS_AVX2)
#include "cpu/simd/avx2.h"
#elif defined(ASCEND_OPS_NEON)
#include "cpu/simd/neon.h"
#else
#include "cpu/simd/portable.h"
#endif

namespace ascend_ops::ASCEND_OPS_ISA {

constexpr float kInfinity = __builtin_inff();
constexpr float kNan = __builtin_nanf("");

template <class T>
constexpr T Lesser(T a, T b) {
  return b < a ? b : a;
}
template <class T>
constexpr T Greater(T a, T b) {
  return a < b ? b : a;
}
constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t RoundUp(int64_t a, int64_t b) { return CeilDiv(a, b) * b; }

// Calls body(T{}) with the element type of a float dtype.
template <class Body>
ASCEND_OPS_INLINE auto WithFloatType(int64_t dtype, const Body& body) {
  if (dtype == kFloat32) return body(float{});
  return dtype == kFloat16 ? body(Float16{}) : body(Bfloat16{});
}

ASCEND_OPS_INLINE Floats Splat(float x) { return x - Floats{}; }  // Adding would lose -0.
ASCEND_OPS_INLINE Ints Splat(int32_t x) { return x + Ints{}; }

// A count of lanes is either an int from 1 to kLanes, or this, which costs nothing at run time.
struct AllLanes {
  constexpr operator int() const { return kLanes; }
};

template <int... kLane>
ASCEND_OPS_INLINE Ints LaneNumbers(std::integer_sequence<int, kLane...>) {
  return Ints{kLane...};
}
ASCEND_OPS_INLINE Ints LaneNumbers() {
  return LaneNumbers(std::make_integer_sequence<int, kLanes>{});
}

// x in the first `lanes` lanes and `rest` in the others.
template <class V>
ASCEND_OPS_INLINE V FirstLanes(V x, AllLanes, V) {
  return x;
}
template <class V>
ASCEND_OPS_INLINE V FirstLanes(V x, int lanes, V rest) {
  return LaneNumbers() < lanes ? x : rest;
}

// a in the lanes whose bit is set, and b in the others. It undoes LaneBits.
ASCEND_OPS_INLINE Floats Choose(uint32_t bits, Floats a, Floats b) {
#ifdef ASCEND_OPS_AVX512
  return _mm512_mask_blend_ps(bits, b, a);
#else
  const Ints own = Splat(1) << LaneNumbers();
  return (Splat(static_cast<int32_t>(bits)) & own) == own ? a : b;
#endif
}

// Unaligned access that touches no byte past `lanes` lanes. The other lanes load as 0.
template <class V>
ASCEND_OPS_INLINE V LoadBits(const void* from, AllLanes) {
  V x;
  memcpy(&x, from, sizeof(V));
  return x;
}
template <class V>
ASCEND_OPS_INLINE void StoreBits(void* to, V x, AllLanes) {
  memcpy(to, &x, sizeof(V));
}
template <class V>
ASCEND_OPS_INLINE V LoadBits(const void* from, int lanes) {
#if defined(ASCEND_OPS_AVX512)
  if constexpr (sizeof(V) == 64) return (V)_mm512_maskz_loadu_epi32((1 << lanes) - 1, from);
  if constexpr (sizeof(V) == 32) return (V)_mm256_maskz_loadu_epi16((1 << lanes) - 1, from);
#else
  if (lanes == kLanes) return LoadBits<V>(from, AllLanes{});
  V x{};
#pragma GCC unroll 8
  for (int i = 0; i < kLanes - 1; ++i) {
    auto lane = x[0];
    memcpy(&lane, static_cast<const char*>(from) + i * sizeof(lane), sizeof(lane));
    x[i] = lane;
    if (i + 1 == lanes) break;
  }
  return x;
#endif
}
template <class V>
ASCEND_OPS_INLINE void StoreBits(void* to, V x, int lanes) {
#ifdef ASCEND_OPS_AVX512
  if constexpr (sizeof(V) == 64) _mm512_mask_storeu_epi32(to, (1 << lanes) - 1, (__m512i)x);
  if constexpr (sizeof(V) == 32) _mm256_mask_storeu_epi16(to, (1 << lanes) - 1, (__m256i)x);
#else
  if (lanes == kLanes) return StoreBits(to, x, AllLanes{});
  memcpy(to, &x, sizeof(V) / kLanes * lanes);
#endif
}

// Rounds to nearest, ties to even. A NaN must have no payload in its low half, which could carry.
ASCEND_OPS_INLINE Shorts ToBfloat16(Floats x) {
  const Uints bits = (Uints)x;
#ifdef ASCEND_OPS_AVX512
  const __mmask16 odd = _mm512_test_epi32_mask((__m512i)bits, _mm512_set1_epi32(0x10000));
  const __m512i down = (__m512i)(bits + 0x7fff);
  return UpperHalves(
      (Uints)_mm512_mask_add_epi32(down, odd, (__m512i)bits, _mm512_set1_epi32(0x8000)));
#else
  return UpperHalves(bits + 0x7fff + (bits >> 16 & 1));
#endif
}

// Every float type loads as Floats, and int32_t as Ints.
template <class T, class Count = AllLanes>
ASCEND_OPS_INLINE auto Load(const T* from, Count lanes = {}) {
  if constexpr (std::is_same_v<T, Float16>) {
    return FromFloat16(LoadBits<Shorts>(from, lanes));
  } else if constexpr (std::is_same_v<T, Bfloat16>) {
    return (Floats)ToUpperHalves(LoadBits<Shorts>(from, lanes));
  } else {
    return LoadBits<decltype(Splat(T{}))>(from, lanes);
  }
}

template <class T, class Count, class Scalar>
ASCEND_OPS_INLINE auto LoadOr(const T* from, Count lanes, Scalar rest) {
  return FirstLanes(Load(from, lanes), lanes, Splat(rest));
}

ASCEND_OPS_INLINE Ints GatherLanes(const int32_t* table, Ints indices) {
#if defined(ASCEND_OPS_AVX512)
  return (Ints)_mm512_mask_i32gather_epi32(__m512i{}, 0xffff, (__m512i)indices, table, 4);
#elif defined(ASCEND_OPS_AVX2)
  return (Ints)_mm256_i32gather_epi32(table, (__m256i)indices, 4);
#else
  return Ints{table[indices[0]], table[indices[1]], table[indices[2]], table[indices[3]]};
#endif
}

ASCEND_OPS_INLINE Floats PlainNan(Floats x) { return x == x ? x : Splat(kNan); }

// For values in which any NaN came from a T, from PlainNan or from an invalid operation.
template <class T, class Count = AllLanes>
ASCEND_OPS_INLINE void QuickStore(T* to, decltype(Load(to)) x, Count lanes = {}) {
  if constexpr (std::is_same_v<T, Float16>) {
    StoreBits(to, ToFloat16(x), lanes);
  } else if constexpr (std::is_same_v<T, Bfloat16>) {
    StoreBits(to, ToBfloat16(x), lanes);
  } else {
    StoreBits(to, x, lanes);
  }
}

template <class T, class Count = AllLanes>
ASCEND_OPS_INLINE void Store(T* to, decltype(Load(to)) x, Count lanes = {}) {
  if constexpr (std::is_same_v<T, Bfloat16>) x = PlainNan(x);
  QuickStore(to, x, lanes);
}

// For a load that several instructions use. GCC would rather repeat it in each of them.
ASCEND_OPS_INLINE Floats InRegister(Floats x) {
#ifdef ASCEND_OPS_AVX2
  asm("" : "+v"(x));
#endif
  return x;
}

// The address may lie outside any buffer.
ASCEND_OPS_INLINE void Prefetch(const void* base, int64_t bytes_ahead) {
  __builtin_prefetch(
      reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + bytes_ahead));
}

ASCEND_OPS_INLINE Ints IsNan(Floats x) { return x != x; }
ASCEND_OPS_INLINE Ints IsNan(Ints) { return Ints{}; }

ASCEND_OPS_INLINE Floats KeepNan([[maybe_unused]] Floats a, Floats quick_result) {
#ifdef ASCEND_OPS_NEON
  return quick_result;  // Its max and min keep NaN by themselves.
#else
  return a != a ? a : quick_result;
#endif
}

// NaN if either is, like torch.maximum and torch.minimum.
ASCEND_OPS_INLINE Floats Maximum(Floats a, Floats b) { return KeepNan(a, QuickMax(a, b)); }
ASCEND_OPS_INLINE Floats Minimum(Floats a, Floats b) { return KeepNan(a, QuickMin(a, b)); }

// Lane i of the result is lane Source(i) of a and b, counted through both.
template <int (*Source)(int), class V, int... kLane>
ASCEND_OPS_INLINE V Shuffle(V a, V b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Source(kLane)...);
#else
  return __builtin_shuffle(a, b, Ints{std::integral_constant<int, Source(kLane)>::value...});
#endif
}
template <int (*Source)(int), class V>
ASCEND_OPS_INLINE V Shuffle(V a, V b) {
  return Shuffle<Source>(a, b, std::make_integer_sequence<int, kLanes>{});
}

template <int kDistance>
constexpr int PartnerLane(int lane) {
  return lane ^ kDistance;
}

// One half of what the vectors kDistance apart exchange in a transposition. The first two steps
// stay within 128 bits and the others move whole blocks, so each is a single instruction.
template <int kDistance, int kHalf>
constexpr int ExchangedLane(int lane) {
  if (kDistance < 4) return (lane & 2 ? kLanes : 0) + (lane & ~3) + lane % 2 * 2 + kHalf;
  return (lane & kDistance ? kLanes - kDistance : 0) + lane + kHalf * kDistance;
}

// Lane j of x[i] trades places with lane i of x[j].
template <int kDistance = 1>
ASCEND_OPS_INLINE void TransposeLanes(Floats (&x)[kLanes]) {
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) {
    if (i & kDistance) continue;
    const Floats a = x[i], b = x[i | kDistance];
    x[i] = Shuffle<ExchangedLane<kDistance, 0>>(a, b);
    x[i | kDistance] = Shuffle<ExchangedLane<kDistance, 1>>(a, b);
  }
  if constexpr (2 * kDistance < kLanes) TransposeLanes<2 * kDistance>(x);
}

// Combines the lanes as a binary tree.
template <int kDistance = kLanes / 2, class V, class Combine>
ASCEND_OPS_INLINE auto FoldLanes(V x, const Combine& combine) {
  x = combine(x, Shuffle<PartnerLane<kDistance>>(x, x));
  if constexpr (kDistance > 1) {
    return FoldLanes<kDistance / 2>(x, combine);
  } else {
    return +x[0];
  }
}

// Lane i of the result combines the lanes of x[i], for a third of what kLanes folds would cost.
// It can go in two stages: the second takes results of FoldEach<kFolded>.
template <int kCount = kLanes, int kFolded = 1, class V, class Combine>
ASCEND_OPS_INLINE V FoldEach(const V* x, const Combine& combine) {
  if constexpr (kCount == 1) {
    return *x;
  } else {
    constexpr int kHalf = kCount / 2;
    const V a = FoldEach<kHalf, kFolded>(x, combine),
            b = FoldEach<kHalf, kFolded>(x + kHalf, combine);
    return combine(Shuffle<ExchangedLane<kHalf * kFolded, 0>>(a, b),
                   Shuffle<ExchangedLane<kHalf * kFolded, 1>>(a, b));
  }
}

template <class V>
ASCEND_OPS_INLINE auto SumLanes(V x) {
  return FoldLanes(x, [](V a, V b) { return a + b; });
}

// Independent accumulators that a loop needs to hide the latency of its arithmetic.
constexpr int kChains = 4;

// Calls body(index, lanes) for each vector of [0, count), in order.
template <class Body>
ASCEND_OPS_INLINE void ForEachVector(int64_t count, const Body& body) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) body(i, AllLanes{});
  if (i < count) body(i, static_cast<int>(count - i));
}

// The same with body(index, chain, lanes). chain < kChains picks the accumulator, and is a constant
// once inlined.
template <class Body>
ASCEND_OPS_INLINE void ForEachVectorInChains(int64_t count, const Body& body) {
  int64_t i = 0;
#pragma GCC unroll 1  // Unrolled loads stride too far for the hardware prefetcher.
  for (; i + kChains * kLanes <= count; i += kChains * kLanes) {
#pragma GCC unroll 4
    for (int chain = 0; chain < kChains; ++chain) body(i + chain * kLanes, chain, AllLanes{});
  }
  for (; i + kLanes <= count; i += kLanes) body(i, 0, AllLanes{});
  if (i < count) body(i, 1, static_cast<int>(count - i));
}

}  // namespace ascend_ops::ASCEND_OPS_ISA
