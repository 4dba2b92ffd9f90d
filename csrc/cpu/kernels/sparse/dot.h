// The sparse product's arithmetic, for each instruction set.
//
// A vector lane stands for one row of the weight. One step covers eight columns, where each row
// stores four values. The step's eight activations go to every lane, a byte shuffle picks the four
// that the lane's values belong to, and a dot product follows: half the multiplications of a dense
// kernel. Each section defines
//
//   Activation, Encode(to, x)       the form in which Dot wants the activations x[0..7]
//   kTileStrips, kTileTokens        a tile of sums that fits in registers beside its Steps
//   Unzip(a, b)                     the even and the odd lanes of a followed by b
//   Decode(values, columns, byte)   a Step, from four int8 values in each lane and, in that byte of
//                                   the lane of `columns`, their two-bit columns within a group
//   Dot(sums, step, x)              sums plus the step's products with x[0..7], modulo 2^32
//   AddExcess(sums, step)           sums plus what that form adds to those products
//   TotalExcess(sums)               the result of up to 128 such calls, in each row's lane
#pragma once

#include "cpu/simd/vector.h"

namespace ascend_ops::ASCEND_OPS_ISA {

struct EvenOdd {
  Uints even, odd;
};

#if defined(ASCEND_OPS_AVX512)

ASCEND_OPS_INLINE EvenOdd Unzip(Uints a, Uints b) {
  const Ints even = LaneNumbers() * 2;
  return {(Uints)_mm512_permutex2var_epi32((__m512i)a, (__m512i)even, (__m512i)b),
          (Uints)_mm512_permutex2var_epi32((__m512i)a, (__m512i)(even + 1), (__m512i)b)};
}
ASCEND_OPS_INLINE Uints PickBytes(Uints table, Uints picks) {
  return (Uints)_mm512_shuffle_epi8((__m512i)table, (__m512i)picks);
}
ASCEND_OPS_INLINE Uints DotPairs(Uints a, Uints b) {
  return (Uints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
}
ASCEND_OPS_INLINE Uints DotBytePairs(Uints unsigned_bytes, Uints signed_bytes) {
  return (Uints)_mm512_maddubs_epi16((__m512i)unsigned_bytes, (__m512i)signed_bytes);
}
ASCEND_OPS_INLINE Uints HighProducts(Uints a, Uints b) {
  return (Uints)_mm512_mulhi_epu16((__m512i)a, (__m512i)b);
}
ASCEND_OPS_INLINE Uints Magnitudes(Uints bytes) { return (Uints)_mm512_abs_epi8((__m512i)bytes); }
ASCEND_OPS_INLINE Uints Repeat16Bytes(const void* from) {
  return (Uints)_mm512_broadcast_i32x4(LoadBits<__m128i>(from, AllLanes{}));
}

#elif defined(ASCEND_OPS_AVX2)

ASCEND_OPS_INLINE EvenOdd Unzip(Uints a, Uints b) {
  const __m256 low = _mm256_permute2f128_ps((__m256)a, (__m256)b, 0x20);
  const __m256 high = _mm256_permute2f128_ps((__m256)a, (__m256)b, 0x31);
  return {(Uints)_mm256_shuffle_ps(low, high, 0x88), (Uints)_mm256_shuffle_ps(low, high, 0xdd)};
}
ASCEND_OPS_INLINE Uints PickBytes(Uints table, Uints picks) {
  return (Uints)_mm256_shuffle_epi8((__m256i)table, (__m256i)picks);
}
ASCEND_OPS_INLINE Uints DotPairs(Uints a, Uints b) {
  return (Uints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
}
ASCEND_OPS_INLINE Uints DotBytePairs(Uints unsigned_bytes, Uints signed_bytes) {
  return (Uints)_mm256_maddubs_epi16((__m256i)unsigned_bytes, (__m256i)signed_bytes);
}
ASCEND_OPS_INLINE Uints HighProducts(Uints a, Uints b) {
  return (Uints)_mm256_mulhi_epu16((__m256i)a, (__m256i)b);
}
ASCEND_OPS_INLINE Uints Magnitudes(Uints bytes) { return (Uints)_mm256_abs_epi8((__m256i)bytes); }
ASCEND_OPS_INLINE Uints Repeat16Bytes(const void* from) {
  return (Uints)_mm256_broadcastsi128_si256(LoadBits<__m128i>(from, AllLanes{}));
}

#else

ASCEND_OPS_INLINE EvenOdd Unzip(Uints a, Uints b) {
  return {Uints{a[0], a[2], b[0], b[2]}, Uints{a[1], a[3], b[1], b[3]}};
}

#endif

#if defined(ASCEND_OPS_VNNI)

// VPDPBUSD wants one unsigned operand.
using Activation = uint8_t;
constexpr int kTileStrips = 2;
constexpr int kTileTokens = 8;

struct Step {
  Uints values, picks;
};

ASCEND_OPS_INLINE Step Decode(Uints values, Uints columns, int byte) {
  const __m512i first_bits = _mm512_set1_epi64(0x2624222006040200 + byte * 0x0808080808080808);
  const Uints fields = (Uints)_mm512_multishift_epi64_epi8(first_bits, (__m512i)columns);
  return {values, (fields & 0x03030303) | 0x04040000};
}

ASCEND_OPS_INLINE void Encode(Activation* to, const int8_t* x) {
  for (int i = 0; i < 8; ++i) to[i] = x[i] + 128;
}

// Through the intrinsic, GCC copies every sum to another register and back.
ASCEND_OPS_INLINE Uints DotQuads(Uints sums, Uints unsigned_bytes, Uints signed_bytes) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(unsigned_bytes), "v"(signed_bytes));
  return sums;
}

ASCEND_OPS_INLINE Uints Dot(Uints sums, const Step& step, const Activation* x) {
  const Uints eight = (Uints)_mm512_set1_epi64(LoadBits<int64_t>(x, AllLanes{}));
  return DotQuads(sums, PickBytes(eight, step.picks), step.values);
}

ASCEND_OPS_INLINE Uints AddExcess(Uints sums, const Step& step) {
  return DotQuads(sums, Uints{} + 0x80808080, step.values);
}

ASCEND_OPS_INLINE Uints TotalExcess(Uints sums) { return sums; }

#elif defined(ASCEND_OPS_AVX512) || defined(ASCEND_OPS_AVX2)

// VPMADDUBSW wants one unsigned operand, and saturates unless that is at most 128. So it gets the
// value's magnitude, and a negative value picks ~x, which is -x - 1 and never overflows.
using Activation = int16_t;  // Room for x and ~x.
constexpr int kTileStrips = kLanes / 8;
constexpr int kTileTokens = 8;
using Words = uint16_t __attribute__((vector_size(4 * kLanes)));
using SignedBytes = int8_t __attribute__((vector_size(4 * kLanes)));

struct Step {
  Uints magnitudes, picks;
};

ASCEND_OPS_INLINE void Encode(Activation* to, const int8_t* x) {
  const uint64_t bits = LoadBits<uint64_t>(x, AllLanes{}), both[2] = {bits, ~bits};
  memcpy(to, both, sizeof(both));
}

ASCEND_OPS_INLINE Step Decode(Uints values, Uints columns, int byte) {
  const Uints lane_starts = ((Uints)LaneNumbers() & 3) * 0x04000400;
  const Uints nibbles =
      PickBytes(columns, lane_starts + (0x00800080 + byte * 0x01000100)) & 0xf0000f00;
  const Uints fields = HighProducts(nibbles, Uints{} + 0x04104100) & 0x03030303;  // nibble * 0x41
  const Uints negative = (Uints)((SignedBytes)values < 0);
  return {Magnitudes(values), fields | 0x04040000 | (negative & 0x08080808)};
}

ASCEND_OPS_INLINE Uints AddWords(Uints words) { return DotPairs(words, Uints{} + 0x00010001); }

ASCEND_OPS_INLINE Uints Dot(Uints sums, const Step& step, const Activation* x) {
  sums += AddWords(DotBytePairs(step.magnitudes, PickBytes(Repeat16Bytes(x), step.picks)));
  asm("" : "+v"(sums));  // Keeps GCC from regrouping the sums into a tree, which spills.
  return sums;
}

// In 16 bits: minus the magnitudes of the negative values.
ASCEND_OPS_INLINE Uints AddExcess(Uints sums, const Step& step) {
  const Uints negative = (Uints)((SignedBytes)step.picks > 7);
  sums = (Uints)((Words)sums + (Words)DotBytePairs(step.magnitudes, negative));
  asm("" : "+v"(sums));
  return sums;
}

ASCEND_OPS_INLINE Uints TotalExcess(Uints sums) { return AddWords(sums); }

#else

using Activation = int8_t;

ASCEND_OPS_INLINE void Encode(Activation* to, const int8_t* x) { memcpy(to, x, 8); }

#ifdef ASCEND_OPS_NEON

constexpr int kTileStrips = 2;
constexpr int kTileTokens = 8;

struct Step {
  int8x16_t values;
  uint8x16_t picks;
};

ASCEND_OPS_INLINE Step Decode(Uints values, Uints columns, int byte) {
  const Ints spread = LaneNumbers() * 0x04040404 + byte * 0x01010101;
  const uint8x16_t bytes = vqtbl1q_u8((uint8x16_t)columns, (uint8x16_t)spread);
  const Uints fields = (Uints)vshlq_u8(bytes, (int8x16_t)(Uints{} + 0xfafcfe00));  // 0, -2, -4, -6
  return {(int8x16_t)values, (uint8x16_t)((fields & 0x03030303) | 0x04040000)};
}

ASCEND_OPS_INLINE Uints Dot(Uints sums, const Step& step, const Activation* x) {
  const int8x16_t picked = vqtbl1q_s8(vcombine_s8(vld1_s8(x), vdup_n_s8(0)), step.picks);
#ifdef ASCEND_OPS_DOTPROD
  return (Uints)vdotq_s32((int32x4_t)sums, picked, step.values);
#else
  // Two products of -128 would overflow 16 bits, so each is widened before it is added.
  const int32x4_t low = vpaddlq_s16(vmull_s8(vget_low_s8(picked), vget_low_s8(step.values)));
  const int32x4_t high = vpaddlq_s16(vmull_high_s8(picked, step.values));
  return sums + (Uints)vpaddq_s32(low, high);
#endif
}

#else

constexpr int kTileStrips = 1;
constexpr int kTileTokens = 4;

struct Step {
  int8_t values[kLanes][4];
  uint8_t picks[kLanes][4];
};

ASCEND_OPS_INLINE Step Decode(Uints values, Uints columns, int byte) {
  const Uints bits = columns >> 8 * byte & 0xff;
  const Uints nibbles = bits | bits << 12;
  const Uints picks = ((nibbles & 0x000f000f) * 0x41 & 0x03030303) | 0x04040000;
  Step step;
  memcpy(step.values, &values, sizeof(values));
  memcpy(step.picks, &picks, sizeof(picks));
  return step;
}

ASCEND_OPS_INLINE Uints Dot(Uints sums, const Step& step, const Activation* x) {
  const auto row = [&](int lane) {
    int32_t sum = 0;
    for (int i = 0; i < 4; ++i) sum += step.values[lane][i] * x[step.picks[lane][i]];
    return sum;
  };
  return sums + (Uints)Ints{row(0), row(1), row(2), row(3)};
}

#endif

ASCEND_OPS_INLINE Uints AddExcess(Uints sums, const Step&) { return sums; }
ASCEND_OPS_INLINE Uints TotalExcess(Uints sums) { return sums; }

#endif

}  // namespace ascend_ops::ASCEND_OPS_ISA
