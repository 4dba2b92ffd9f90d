// The forward for few rows. It streams a split's keys, takes the softmax, then streams its values.
//
// Both are read where they lie, with their columns across the lanes, and each vector that is loaded
// serves several rows.

#include "cpu/kernels/attention/forward.h"
#include "cpu/kernels/attention/tiles.h"

namespace ascend_ops::ASCEND_OPS_ISA {
namespace {

constexpr int64_t kChunkKeys = 16;  // Of one head, before the next head takes its turn.
constexpr int kRowsAtOnce = 4;
constexpr int64_t kBytesAhead = 4096;
constexpr int64_t kMaxKeysAhead = 64;

// The keys or values of a chunk, and the memory to ask for while they are worked on.
struct Chunk {
  const char* const* at;  // kChunkKeys addresses. Those past `keys` repeat the last.
  int64_t keys;
  int64_t columns;  // A multiple of kLanes.
  const char* const* ahead;
  int64_t bytes_ahead;  // At each of those addresses, or 0.

  ASCEND_OPS_INLINE void PrefetchKeys(int64_t begin, int64_t end) const {
    for (int64_t j = begin; j < end; ++j) {
      for (int64_t byte = 0; byte < bytes_ahead; byte += kLineBytes) Prefetch(ahead[j], byte);
    }
  }
};

// How many keys or vectors of columns go with kRows rows, so that the sums fit the registers.
template <int kRows>
constexpr int kBreadth = kRegisters == 16 && kRows == 4 ? 2 : 4;

// scores[r][j] = queries[r] . key j
template <class T, int kRows>
void ScoreChunk(const Chunk& source, Matrix queries, Matrix scores) {
  constexpr int kKeys = kBreadth<kRows>;
  const Chunk chunk = source;
  Floats unfolded[kRows][kChunkKeys];
  const int64_t keys = RoundUp(chunk.keys, kLanes);
  for (int64_t j = 0; j < keys; j += kKeys) {
    chunk.PrefetchKeys(j, j + kKeys);
    Floats sums[kRows][kKeys] = {};
    int64_t at = 0;
    do {
#pragma GCC unroll 4
      for (int k = 0; k < kKeys; ++k) {
        const Floats key = Load(reinterpret_cast<const T*>(chunk.at[j + k]) + at);
#pragma GCC unroll 4
        for (int r = 0; r < kRows; ++r) {
          sums[r][k] = MulAdd(VectorAt(queries[r] + at), key, sums[r][k]);
        }
      }
    } while ((at += kLanes) < chunk.columns);
#pragma GCC unroll 4
    for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
      for (int k = 0; k < kKeys; ++k) unfolded[r][j + k] = sums[r][k];
    }
  }
#pragma GCC unroll 1
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 1
    for (int64_t j = 0; j < keys; j += kLanes) {
      VectorAt(scores[r] + j) = FoldEach(unfolded[r] + j, [](Floats a, Floats b) { return a + b; });
    }
  }
}

template <class T, int kRows, int kVectors>
ASCEND_OPS_INLINE void WeighColumns(const Chunk& chunk, Matrix weights, Matrix weighted,
                                    int64_t at) {
  Floats sums[kRows][kVectors] = {};
#pragma GCC unroll 1
  for (int64_t j = 0; j < chunk.keys; ++j) {
    const T* values = reinterpret_cast<const T*>(chunk.at[j]) + at;
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      const Floats value = Load(values + v * kLanes);
#pragma GCC unroll 4
      for (int r = 0; r < kRows; ++r) sums[r][v] = MulAdd(Splat(weights[r][j]), value, sums[r][v]);
    }
  }
#pragma GCC unroll 4
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) VectorAt(weighted[r] + at + v * kLanes) += sums[r][v];
  }
}

// weighted[r] += weights[r][j] * value j
template <class T, int kRows>
void WeighChunk(const Chunk& source, Matrix weights, Matrix weighted) {
  constexpr int kStep = kBreadth<kRows> * kLanes;
  const Chunk chunk = source;
  const int64_t share = CeilDiv(kChunkKeys * kStep, chunk.columns);
  int64_t at = 0, fetched = 0;
  for (; at + kStep <= chunk.columns; at += kStep) {
    const int64_t begin = std::exchange(fetched, Lesser(fetched + share, kChunkKeys));
    chunk.PrefetchKeys(begin, fetched);
    WeighColumns<T, kRows, kBreadth<kRows>>(chunk, weights, weighted, at);
  }
  chunk.PrefetchKeys(fetched, kChunkKeys);
  for (; at < chunk.columns; at += kLanes) WeighColumns<T, kRows, 1>(chunk, weights, weighted, at);
}

// By the number of rows, less one.
using ChunkKernel = void (*)(const Chunk&, Matrix, Matrix);
template <class T>
constexpr ChunkKernel kScoring[] = {ScoreChunk<T, 1>, ScoreChunk<T, 2>, ScoreChunk<T, 3>,
                                    ScoreChunk<T, 4>};
template <class T>
constexpr ChunkKernel kWeighing[] = {WeighChunk<T, 1>, WeighChunk<T, 2>, WeighChunk<T, 3>,
                                     WeighChunk<T, 4>};

class Decoder {
 public:
  Decoder(const AttentionProblem& p, int64_t heads, int64_t rows, Arena& arena)
      : problem_(p),
        heads_(heads),
        rows_(rows),
        rules_(p, rows, 0, arena),
        queries_(Matrix::Take(arena, heads * rows + kLanes, p.width)),
        scores_(Matrix::Take(arena, heads * rows, kMaxKeysInSight)),
        weighted_(Matrix::Take(arena, heads * rows, p.value_width)),
        padded_(Matrix::Take(arena, kChunkKeys, Greater(p.width, p.value_width))),
        max_(arena.Take<float>(heads * rows)),
        sum_(arena.Take<float>(heads * rows)),
        stream_(arena.Take<const char*>(2 * heads * kMaxKeysInSight + kMaxKeysAhead)) {}

  void Run(const ForwardItem& item) {
    const AttentionProblem& p = problem_;
    rules_.Start(item.sequence, item.key_heads.begin, item.rows);
    const Sight sight = rules_.Look(item.rows, item.keys);
    const int64_t keys = sight.keys.size(), listed = heads_ * RoundUp(keys, kChunkKeys);
    if (keys > 0) {
      List(item, p.key, sight.keys, stream_);
      List(item, p.value, sight.keys, stream_ + listed);
      for (int64_t j = 0; j < kMaxKeysAhead; ++j) stream_[2 * listed + j] = stream_[2 * listed - 1];
    }

    for (int64_t head = 0; head < heads_; ++head) {
      ReadRows(item.sequence, p.query, item.key_heads.begin + head, item.rows,
               queries_.From(head * rows_), p.width, p.scale);
    }
    Stream(stream_, keys, p.width, /*scoring=*/true);
    if (p.softcap > 0) Cap(scores_, heads_ * rows_, keys, p.softcap);

    for (int64_t head = 0, i = 0; head < heads_; ++head) {
      if (head > 0) rules_.Start(item.sequence, item.key_heads.begin + head, item.rows);
      for (int64_t row = 0; row < rows_; ++row, ++i) {
        rules_.ApplyToRow(scores_[i], row, sight);
        Softmax(i, keys);
      }
    }

    Clear(weighted_, heads_ * rows_, p.value_width);
    Stream(stream_ + listed, keys, p.value_width, /*scoring=*/false);
    for (int64_t head = item.key_heads.begin, i = 0; head < item.key_heads.end;
         ++head, i += rows_) {
      item.Deliver(head, item.rows, {max_ + i, sum_ + i, weighted_.From(i)});
    }
  }

 private:
  // Writes the addresses of the keys or values in the order of their use: by chunk, head and key.
  void List(const ForwardItem& item, const AttentionTensor& tensor, Range keys,
            const char** list) const {
    const int64_t dtype = problem_.dtype, step = tensor.token_stride * ElementBytes(dtype);
    const int64_t heads = heads_, head_step = tensor.head_stride * ElementBytes(dtype);
    const auto slot = [=](uint64_t j) {
      return list + j / kChunkKeys * kChunkKeys * heads + j % kChunkKeys;
    };
    item.sequence.ForEachRun(item.key_heads.begin, keys, [&](Place at, Range run) {
      const char* first = Address(tensor, dtype, at);
      for (int64_t j = 0; j < run.size(); ++j) *slot(run.begin - keys.begin + j) = first + j * step;
    });
    for (int64_t j = keys.size(); j % kChunkKeys; ++j) *slot(j) = *slot(j - 1);
    for (int64_t j = 0; j < keys.size() && heads > 1; j += kChunkKeys) {
      const char** chunk = slot(j);
      for (int64_t i = kChunkKeys; i < heads * kChunkKeys; ++i) {
        chunk[i] = chunk[i - kChunkKeys] + head_step;
      }
    }
  }

  void Stream(const char* const* list, int64_t keys, int64_t columns, bool scoring) const {
    const int64_t dtype = problem_.dtype, bytes = columns * ElementBytes(dtype);
    const int64_t ahead =
        Lesser(kMaxKeysAhead, CeilDiv(kBytesAhead, bytes) + (scoring ? 0 : kChunkKeys));
    // The kernels load whole vectors, so other widths go by way of a padded copy.
    const bool ragged = columns % kLanes != 0;
    const char* copies[kChunkKeys];
    for (int64_t j = 0; j < kChunkKeys; ++j) copies[j] = reinterpret_cast<char*>(padded_[j]);
    const ChunkKernel* kernels = WithFloatType(ragged ? kFloat32 : dtype, [&](auto type) {
      return scoring ? kScoring<decltype(type)> : kWeighing<decltype(type)>;
    });

    for (int64_t key = 0; key < keys; key += kChunkKeys) {
      for (int64_t head = 0; head < heads_; ++head, list += kChunkKeys) {
        Chunk chunk{ragged ? copies : list, Lesser(kChunkKeys, keys - key),
                    RoundUp(columns, kLanes), list + ahead, bytes};
        for (int64_t j = 0; ragged && j < kChunkKeys; ++j) {
          Widen(dtype, list[j], 0, padded_.From(j), 1, columns);
        }
        for (int64_t row = 0; row < rows_; row += kRowsAtOnce, chunk.bytes_ahead = 0) {
          const int64_t i = head * rows_ + row;
          const ChunkKernel kernel = kernels[Lesser<int64_t>(kRowsAtOnce, rows_ - row) - 1];
          if (scoring) {
            kernel(chunk, queries_.From(i), scores_.From(i, key));
          } else {
            kernel(chunk, scores_.From(i, key), weighted_.From(i));
          }
        }
      }
    }
  }

  // Turns a row's scores into weights.
  void Softmax(int64_t row, int64_t keys) const {
    const Matrix vectors{scores_[row], kLanes};
    const int64_t count = CeilDiv(keys, kLanes);
    if (const int lanes = keys % kLanes) {
      Floats& last = VectorAt(vectors[count - 1]);
      last = FirstLanes(last, lanes, Splat(-kInfinity));
    }
    max_[row] = FoldLanes(Highest(vectors, count, Splat(kLowestMax)),
                          [](Floats a, Floats b) { return QuickMax(a, b); });
    sum_[row] = SumLanes(Exponentiate(vectors, count, Splat(max_[row])));
  }

  const AttentionProblem& problem_;
  int64_t heads_;
  int64_t rows_;  // Of each head.
  ScoreRules rules_;
  Matrix queries_;  // Times the scale.
  Matrix scores_;
  Matrix weighted_;
  Matrix padded_;
  float* max_;
  float* sum_;
  const char** stream_;  // The keys' addresses and then the values', so prefetching runs on.
};

}  // namespace

int64_t DecodeBytes(const AttentionProblem& problem, int64_t key_heads, int64_t rows) {
  Arena arena;
  Decoder(problem, key_heads, rows, arena);
  return arena.bytes();
}

void Decode(const ForwardItem& item, void* scratch) {
  Arena arena(scratch);
  Decoder(item.args.problem, item.key_heads.size(), item.rows.size(), arena).Run(item);
}

}  // namespace ascend_ops::ASCEND_OPS_ISA
