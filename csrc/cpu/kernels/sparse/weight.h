// Reads a packed 2:4 weight as the Steps of dot.h.
#pragma once

#include "api/sparse.h"
#include "cpu/kernels/sparse/dot.h"

namespace ascend_ops::ASCEND_OPS_ISA {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "packed bytes are read as 32-bit words");

constexpr int kStepCols = 8;
constexpr int kBlockSteps = kSparseBlockCols / kStepCols;

// A strip is kLanes rows of the weight, and a block 64 of its columns. In memory, a block's strips
// follow each other, so a strip's blocks lie far apart.
class SparseWeight {
 public:
  explicit SparseWeight(const SparseMatmulArgs& args)
      : packed_(args.packed),
        index_(args.index),
        padded_rows_(CeilDiv(args.n, kSparseBlockRows) * kSparseBlockRows) {}

  // The values and the index of one block of a strip.
  ASCEND_OPS_INLINE std::pair<const int8_t*, const uint8_t*> Block(int64_t strip,
                                                                   int64_t block) const {
    const int64_t row = StoredRow(strip, block);
    return {packed_ + row * kSparseRowValues, index_ + row * kSparseRowIndexBytes};
  }

  // Calls use(s, step) for each step of one block of a strip.
  template <class Use>
  ASCEND_OPS_INLINE void ForEachStep(int64_t strip, int64_t block, const Use& use) const {
    const auto stored = Block(strip, block);
    Uints values[kBlockSteps], index[2];
    LoadTransposed(stored.first, values);
    LoadTransposed(stored.second, index);
    // A group's second field counts from column 1. A corrupt 3 wraps round within the group.
    for (Uints& fields : index) fields ^= 0x44444444 | (fields & 0x44444444) << 1;
#pragma GCC unroll 8
    for (int s = 0; s < kBlockSteps; ++s) use(s, Decode(values[s], index[s / 4], s % 4));
  }

  ASCEND_OPS_INLINE void PrefetchBlock(int64_t strip, int64_t block) const {
    const int64_t row = StoredRow(strip, block);
    for (int at = 0; at < kLanes * kSparseRowValues; at += 64) {
      Prefetch(packed_, row * kSparseRowValues + at);
    }
    for (int at = 0; at < kLanes * kSparseRowIndexBytes; at += 64) {
      Prefetch(index_, row * kSparseRowIndexBytes + at);
    }
  }

 private:
  // A strip past the end reads as the last one, so callers may round their work up.
  ASCEND_OPS_INLINE int64_t StoredRow(int64_t strip, int64_t block) const {
    return block * padded_rows_ + Lesser(strip * kLanes, padded_rows_ - kLanes);
  }

  // From kLanes rows of kWords 32-bit words, lane r of words[w] gets word w of row r.
  template <int kWords>
  static ASCEND_OPS_INLINE void LoadTransposed(const void* rows, Uints (&words)[kWords]) {
#pragma GCC unroll 8
    for (int w = 0; w < kWords; ++w) {
      words[w] = LoadBits<Uints>(static_cast<const char*>(rows) + w * sizeof(Uints), AllLanes{});
    }
#pragma GCC unroll 3
    for (int round = 0; round < __builtin_ctz(kWords); ++round) {
      EvenOdd pairs[kWords / 2];
#pragma GCC unroll 4
      for (int p = 0; p < kWords / 2; ++p) pairs[p] = Unzip(words[2 * p], words[2 * p + 1]);
#pragma GCC unroll 4
      for (int p = 0; p < kWords / 2; ++p) {
        words[p] = pairs[p].even;
        words[kWords / 2 + p] = pairs[p].odd;
      }
    }
  }

  const int8_t* packed_;
  const uint8_t* index_;
  int64_t padded_rows_;
};

}  // namespace ascend_ops::ASCEND_OPS_ISA
