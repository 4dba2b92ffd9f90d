#include "cpu/kernels/attention/chunk.h"

namespace ascend_ops::ASCEND_OPS_ISA {
namespace {

// How many keys or vectors of columns go with kRows rows, so that the sums fit the registers.
template <int kRows>
constexpr int kBreadth = kRegisters == 16 && kRows == 4 ? 2 : 4;

// sums[r][i] += of_row(r) * of_chunk(i). The smaller of the two sets waits in registers.
template <int kRows, int kCount, class OfRow, class OfChunk>
ASCEND_OPS_INLINE void Accumulate(Floats (&sums)[kRows][kCount], const OfRow& of_row,
                                  const OfChunk& of_chunk) {
  constexpr bool kRowsWait = kRows < kCount;
  constexpr int kWaiting = Lesser(kRows, kCount), kPassing = Greater(kRows, kCount);
  Floats waiting[kWaiting];
#pragma GCC unroll 4
  for (int w = 0; w < kWaiting; ++w) waiting[w] = InRegister(kRowsWait ? of_row(w) : of_chunk(w));
#pragma GCC unroll 4
  for (int p = 0; p < kPassing; ++p) {
    const Floats passing = InRegister(kRowsWait ? of_chunk(p) : of_row(p));
#pragma GCC unroll 4
    for (int w = 0; w < kWaiting; ++w) {
      Floats& sum = kRowsWait ? sums[w][p] : sums[p][w];
      sum = MulAdd(passing, waiting[w], sum);
    }
  }
  KeepOrder();
}

// Keeps the prefetches in step with the reading. In bursts they would stall the arithmetic.
template <class T, int kVectors>
ASCEND_OPS_INLINE void KeepAhead(const Chunk& chunk, uint64_t& bytes_read) {
  constexpr int kBytes = kVectors * kLanes * sizeof(T), kLines = CeilDiv(kBytes, kLineBytes);
#pragma GCC unroll 4
  for (int i = 0; i < kLines; ++i) {
    PrefetchToL2(chunk.lines[bytes_read / kLineBytes + i]);
  }
  bytes_read += kBytes;
}

template <class T, int kRows>
void Score(const Chunk& source, Matrix queries, Matrix scores) {
  const Chunk chunk = source;
  Floats unfolded[kRows][kChunkKeys];  // By run, and then by key.
  uint64_t bytes_read = 0;
  constexpr int kKeys = kBreadth<kRows>;
#pragma GCC unroll 1
  for (uint64_t j = 0; j < kChunkKeys; j += kKeys) {
    Floats sums[kRows][kKeys] = {};
    int64_t at = 0;
    do {
      KeepAhead<T, kKeys>(chunk, bytes_read);
      Accumulate(
          sums, [&](int r) ASCEND_OPS_INLINE_LAMBDA { return VectorAt(queries[r] + at); },
          [&](int k) ASCEND_OPS_INLINE_LAMBDA {
            return Load(reinterpret_cast<const T*>(chunk.at[j + k]) + at);
          });
    } while ((at += kLanes) < chunk.columns);
#pragma GCC unroll 4
    for (int k = 0; k < kKeys; ++k) {
      const uint64_t to = (j % kStreams + k) * kRunKeys + j / kStreams;
#pragma GCC unroll 4
      for (int r = 0; r < kRows; ++r) unfolded[r][to] = sums[r][k];
    }
  }

#pragma GCC unroll 1
  for (int r = 0; r < kRows; ++r) {
    alignas(Floats) float folded[kChunkKeys];
    for (int j = 0; j < kChunkKeys; j += kLanes) {
      VectorAt(folded + j) = FoldEach(unfolded[r] + j, [](Floats a, Floats b) { return a + b; });
    }
    for (int s = 0; s < kStreams; ++s) {
      memcpy(scores[r] + s * chunk.quarter, folded + s * kRunKeys, sizeof(float[kRunKeys]));
    }
  }
}

template <class T, int kRows, int kVectors>
ASCEND_OPS_INLINE void WeighColumns(const Chunk& chunk, const float (&weights)[kRows][kChunkKeys],
                                    Matrix weighted, int64_t at, uint64_t& bytes_read) {
  Floats sums[kRows][kVectors] = {};
#pragma GCC unroll 1
  for (int i = 0; i < kRunKeys; ++i) {
#pragma GCC unroll 4
    for (int s = 0; s < kStreams; ++s) {
      KeepAhead<T, kVectors>(chunk, bytes_read);
      const T* row = reinterpret_cast<const T*>(chunk.at[i * kStreams + s]);
      Accumulate(
          sums, [&](int r) ASCEND_OPS_INLINE_LAMBDA { return Splat(weights[r][s * kRunKeys + i]); },
          [&](int v) ASCEND_OPS_INLINE_LAMBDA { return Load(row + at + v * kLanes); });
    }
  }
#pragma GCC unroll 4
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) VectorAt(weighted[r] + at + v * kLanes) += sums[r][v];
  }
}

template <class T, int kRows>
void Weigh(const Chunk& source, Matrix all_weights, Matrix weighted) {
  constexpr int kVectors = kBreadth<kRows>;
  const Chunk chunk = source;
  float weights[kRows][kChunkKeys];  // By run, and then by key.
  for (int r = 0; r < kRows; ++r) {
    for (int s = 0; s < kStreams; ++s) {
      memcpy(weights[r] + s * kRunKeys, all_weights[r] + s * chunk.quarter,
             sizeof(float[kRunKeys]));
    }
  }
  uint64_t bytes_read = 0;
  int64_t at = 0;
  for (; at + kVectors * kLanes <= chunk.columns; at += kVectors * kLanes) {
    WeighColumns<T, kRows, kVectors>(chunk, weights, weighted, at, bytes_read);
  }
  for (; at < chunk.columns; at += kLanes) {
    WeighColumns<T, kRows, 1>(chunk, weights, weighted, at, bytes_read);
  }
}

}  // namespace

ChunkProduct Scoring(int64_t dtype, int64_t rows) {
  return WithFloatType(dtype, [=](auto type) {
    using T = decltype(type);
    constexpr ChunkProduct kProducts[] = {Score<T, 1>, Score<T, 2>, Score<T, 3>, Score<T, 4>};
    return kProducts[rows - 1];
  });
}

ChunkProduct Weighing(int64_t dtype, int64_t rows) {
  return WithFloatType(dtype, [=](auto type) {
    using T = decltype(type);
    constexpr ChunkProduct kProducts[] = {Weigh<T, 1>, Weigh<T, 2>, Weigh<T, 3>, Weigh<T, 4>};
    return kProducts[rows - 1];
  });
}

}  // namespace ascend_ops::ASCEND_OPS_ISA
