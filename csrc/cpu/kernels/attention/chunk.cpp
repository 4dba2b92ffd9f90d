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

// Prefetches the later chunk a line of each stream at a time, in step with the reading. In bursts,
// prefetches would stall the arithmetic.
template <class T>
class Ahead {
 public:
  explicit Ahead(const Chunk& chunk)
      : rows_(chunk.later), end_(rows_ + kChunkKeys), row_bytes_(chunk.columns * sizeof(T)) {}

  // Follows the reading of so many vectors.
  template <int kVectors>
  ASCEND_OPS_INLINE void KeepUp() {
    constexpr int kBytes = kVectors * kLanes * sizeof(T), kStepBytes = kStreams * kLineBytes;
    if (kBytes < kStepBytes && (owed_ += kBytes) < kStepBytes) return;
    owed_ = 0;
    Step();
  }

  // Rows that end within a line take more steps than their bytes pay for.
  ASCEND_OPS_INLINE void Finish() {
    while (rows_ != end_) Step();
  }

 private:
  ASCEND_OPS_INLINE void Step() {
#pragma GCC unroll 4
    for (int s = 0; s < kStreams; ++s) PrefetchToL2(rows_[s] + byte_);
    if ((byte_ += kLineBytes) >= row_bytes_) byte_ = 0, rows_ += kStreams;
  }

  const uintptr_t* rows_;
  const uintptr_t* end_;
  int64_t row_bytes_;
  int64_t byte_ = 0;
  int64_t owed_ = 0;
};

template <class T, int kRows>
void Score(const Chunk& source, Matrix queries, Matrix scores) {
  const Chunk chunk = source;
  constexpr int kKeys = kBreadth<kRows>;
  Ahead<T> ahead(chunk);
  const auto add = [](Floats a, Floats b) { return a + b; };
  Floats partly_folded[kRows][kChunkKeys / kKeys];  // By run, and then by key.
#pragma GCC unroll 1
  for (uint64_t j = 0; j < kChunkKeys; j += kKeys) {
    Floats sums[kRows][kKeys] = {};
    const uintptr_t* keys = chunk.at + j % kRunKeys * kStreams + j / kRunKeys;
    int64_t at = 0;
    do {
      ahead.template KeepUp<kKeys>();
      Accumulate(
          sums, [&](int r) ASCEND_OPS_INLINE_LAMBDA { return VectorAt(queries[r] + at); },
          [&](int k) ASCEND_OPS_INLINE_LAMBDA {
            return Load(reinterpret_cast<const T*>(keys[k * kStreams]) + at);
          });
    } while ((at += kLanes) < chunk.columns);
#pragma GCC unroll 4
    for (int r = 0; r < kRows; ++r) partly_folded[r][j / kKeys] = FoldEach<kKeys>(sums[r], add);
  }
  ahead.Finish();

#pragma GCC unroll 1
  for (int r = 0; r < kRows; ++r) {
    alignas(Floats) float folded[kChunkKeys];
    for (int j = 0; j < kChunkKeys; j += kLanes) {
      VectorAt(folded + j) = FoldEach<kLanes / kKeys, kKeys>(partly_folded[r] + j / kKeys, add);
    }
    for (int s = 0; s < kStreams; ++s) {
      memcpy(scores[r] + s * chunk.quarter, folded + s * kRunKeys, sizeof(float[kRunKeys]));
    }
  }
}

template <class T, int kRows, int kVectors>
ASCEND_OPS_INLINE void WeighColumns(const Chunk& chunk, const float (&weights)[kRows][kChunkKeys],
                                    Matrix weighted, int64_t at, Ahead<T>& ahead) {
  Floats sums[kRows][kVectors] = {};
#pragma GCC unroll 1
  for (int i = 0; i < kRunKeys; ++i) {
#pragma GCC unroll 4
    for (int s = 0; s < kStreams; ++s) {
      ahead.template KeepUp<kVectors>();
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
  Ahead<T> ahead(chunk);
  int64_t at = 0;
  for (; at + kVectors * kLanes <= chunk.columns; at += kVectors * kLanes) {
    WeighColumns<T, kRows, kVectors>(chunk, weights, weighted, at, ahead);
  }
  for (; at < chunk.columns; at += kLanes) {
    WeighColumns<T, kRows, 1>(chunk, weights, weighted, at, ahead);
  }
  ahead.Finish();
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
