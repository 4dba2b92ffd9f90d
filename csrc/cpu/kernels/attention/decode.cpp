// The forward for few rows. It streams a split's keys, takes the softmax, then streams its values.
//
// A round is one chunk of each of the item's key heads. While it is worked on, a later round is
// prefetched in the order in which it lies in memory.

#include "cpu/kernels/attention/chunk.h"
#include "cpu/kernels/attention/forward.h"
#include "cpu/kernels/attention/tiles.h"

namespace ascend_ops::ASCEND_OPS_ISA {
namespace {

// From the round that is read to the one that is prefetched, unless a round is longer.
constexpr int64_t kBytesAhead = 4096;

// Up to this size, the order of a score's sum changes its weight by about 1e-5 at most.
constexpr float kLargestPlainScore = 128;

// Keys or values whose columns are not adjacent are first copied, a patch at a time.
bool IsStaged(const AttentionTensor& tensor) { return tensor.column_stride != 1; }

// One for each stream.
using Addresses = uintptr_t __attribute__((vector_size(kStreams * sizeof(uintptr_t))));

uintptr_t AsNumber(const void* address) { return reinterpret_cast<uintptr_t>(address); }
uintptr_t* AsNumbers(Addresses* addresses) { return reinterpret_cast<uintptr_t*>(addresses); }

// Walks a round by key and then by head, with the streams side by side.
struct Lookahead {
  // The next chunk's worth.
  ASCEND_OPS_INLINE void List(Addresses (&rows)[kRunKeys]) {
    for (Addresses& row : rows) {
      row = *keys + head * head_step;
      if (++head == heads) head = 0, ++keys;
    }
  }

  const Addresses* keys;
  int64_t heads;
  int64_t head_step;
  int64_t head = 0;
};

class Decoder {
 public:
  Decoder(const AttentionProblem& p, int64_t heads, int64_t rows, Arena& arena)
      : problem_(p),
        heads_(heads),
        rows_(rows),
        rules_(p, rows, {rows, kMaxPatchKeys, /*least_gap=*/32, /*cuts_rows=*/false}, arena),
        queries_(Matrix::Take(arena, heads * rows, p.width)),
        scores_(Matrix::Take(arena, heads * rows, kMaxPatchKeys)),
        weighted_(Matrix::Take(arena, heads * rows, p.value_width)),
        padded_(Matrix::Take(arena, kChunkKeys, Greater(p.width, p.value_width))),
        staged_(Matrix::Take(arena, IsStaged(p.key) || IsStaged(p.value) ? kMaxPatchKeys : 0,
                             Greater(p.width, p.value_width))),
        zeros_(arena.Take<char>(padded_.pitch * sizeof(float))),
        max_(arena.Take<float>(heads * rows)),
        sum_(arena.Take<float>(heads * rows)),
        addresses_(arena.Take<Addresses>(2 * kMaxPatchKeys / kStreams)) {}

  uint64_t Run(const ForwardItem& item) {
    const AttentionProblem& p = problem_;
    rules_.visibility.Start(item.sequence, item.teams.begin, item.rows);
    const Patches patches = rules_.visibility.Look({0, rows_}, item.keys);
    if (!patches.empty()) {
      memset(zeros_, 0, padded_.pitch * sizeof(float));
      for (int64_t head = 0; head < heads_; ++head) {
        ReadRows(item.sequence, p.query, item.teams.begin + head, item.rows,
                 queries_.From(head * rows_), p.width, p.scale);
      }
    }
    std::fill_n(max_, heads_ * rows_, kLowestMax);
    std::fill_n(sum_, heads_ * rows_, 0.0f);
    Clear(weighted_, heads_ * rows_, p.value_width);
    for (const Patch& patch : patches) Attend(item, patch.keys);

    uint64_t undelivered = 0;
    for (int64_t head = 0, i = 0; head < heads_; ++head, i += rows_) {
      if (item.args.max_scores && HasLargeScore({i, i + rows_})) {
        undelivered |= uint64_t{1} << head;
      } else {
        item.Deliver(item.teams.begin + head, item.rows, {max_ + i, sum_ + i, weighted_.From(i)});
      }
    }
    return undelivered;
  }

 private:
  void Attend(const ForwardItem& item, Range keys) {
    const AttentionProblem& p = problem_;
    const Sequence& sequence = item.sequence;
    keys_ = keys.size();
    rounds_ = CeilDiv(keys_, kChunkKeys);
    List(item, p.key, keys, addresses_);
    List(item, p.value, keys, addresses_ + rounds_ * kRunKeys);

    if (IsStaged(p.key)) ReadKeys(sequence, p.key, item.teams.begin, keys, staged_, p.width);
    Stream(/*values=*/false);
    for (int64_t head = 0; head < heads_; ++head) {
      sequence.ForEachQuery(item.teams.begin + head, item.rows, [&](int64_t row, Place query) {
        const Strip strip{sequence, &query, 1, keys, /*keys_across=*/true};
        const Matrix scores{scores_[head * rows_ + row], kLanes};
        rules_.Apply(strip, row, scores);
        Softmax(head * rows_ + row);
        if (p.dropout_seeds) Drop(strip, scores);
      });
    }
    if (IsStaged(p.value)) {
      ReadKeys(sequence, p.value, item.teams.begin, keys, staged_, p.value_width);
    }
    Stream(/*values=*/true);
  }

  bool HasLargeScore(Range rows) const {
    for (int64_t i = rows.begin; i < rows.end; ++i) {
      if (sum_[i] != 0 && __builtin_fabsf(max_[i]) > kLargestPlainScore) return true;
    }
    return false;
  }

  // Writes the addresses of the first head's keys or values, in the order of the chunks. Zeros fill
  // up the last quarters.
  void List(const ForwardItem& item, const AttentionTensor& tensor, Range keys,
            Addresses* list) const {
    const int64_t step = tensor.token_stride * ElementBytes(problem_.dtype);
    const int64_t length = rounds_ * kRunKeys;
    for (int s = 0; s < kStreams; ++s) {
      const Range quarter = keys.Piece(s, length);
      uintptr_t* stream = AsNumbers(list) + s;
      for (int64_t j = quarter.size(); j < length; ++j) stream[j * kStreams] = AsNumber(zeros_);
      if (quarter.empty()) continue;
      if (IsStaged(tensor)) {
        for (int64_t j = 0; j < quarter.size(); ++j) {
          stream[j * kStreams] = AsNumber(staged_[quarter.begin - keys.begin + j]);
        }
        continue;
      }
      item.sequence.ForEachRun(item.teams.begin, quarter, [&](Place at, Range run) {
        const uintptr_t first = AsNumber(Address(tensor, problem_.dtype, at));
        for (int64_t j = 0; j < run.size(); ++j, stream += kStreams) *stream = first + j * step;
      });
    }
  }

  // Multiplies the queries by the keys, or the weights by the values.
  void Stream(bool values) const {
    const AttentionProblem& p = problem_;
    const int64_t columns = values ? p.value_width : p.width, size = ElementBytes(p.dtype);
    const AttentionTensor& tensor = values ? p.value : p.key;
    const int64_t head_step = tensor.head_stride * size;
    // The products load whole vectors, so other widths go by way of a padded copy.
    const bool ragged = columns % kLanes != 0 && !IsStaged(tensor);
    const int64_t dtype = ragged || IsStaged(tensor) ? kFloat32 : p.dtype;
    const int64_t padded = RoundUp(columns, kLanes);
    const auto product = values ? Weighing : Scoring;
    const ChunkProduct whole = product(dtype, kMaxChunkRows);
    const ChunkProduct last = product(dtype, (rows_ - 1) % kMaxChunkRows + 1);
    const int64_t first = values ? rounds_ : 0;
    const int64_t rounds_ahead = CeilDiv(kBytesAhead, heads_ * kChunkKeys * columns * size);

    for (int64_t round = 0; round < rounds_; ++round) {
      Addresses* listed = addresses_ + (first + round) * kRunKeys;
      Addresses* later =
          addresses_ + Lesser(first + round + rounds_ahead, 2 * rounds_ - 1) * kRunKeys;
      Lookahead ahead{later, heads_, head_step};
      for (int64_t head = 0; head < heads_; ++head) {
        Chunk chunk{AsNumbers(listed), padded, rounds_ * kRunKeys, AsNumbers(later)};
        Addresses at[kRunKeys], fetched[kRunKeys];
        if (heads_ > 1 || ragged) {  // Or the lists serve as they are.
          ahead.List(fetched);
          for (int i = 0; i < kRunKeys; ++i) {
            at[i] = listed[i] + ((Addresses)(listed[i] != AsNumber(zeros_)) & (head * head_step));
          }
          if (ragged) Pad(AsNumbers(at), columns);
          chunk.at = AsNumbers(at), chunk.later = AsNumbers(fetched);
        }
        for (int64_t row = 0; row < rows_; row += kMaxChunkRows) {
          const int64_t i = head * rows_ + row;
          const Matrix scores = scores_.From(i, round * kRunKeys);
          const ChunkProduct multiply = row + kMaxChunkRows < rows_ ? whole : last;
          values ? multiply(chunk, scores, weighted_.From(i))
                 : multiply(chunk, queries_.From(i), scores);
        }
      }
    }
  }

  // Widens a chunk, and points `at` to the copy.
  void Pad(uintptr_t* at, int64_t columns) const {
    for (int j = 0; j < kChunkKeys; ++j) {
      Widen(problem_.dtype, reinterpret_cast<const void*>(at[j]), 0, padded_.From(j), 1, columns);
      at[j] = AsNumber(padded_[j]);
    }
  }

  // Turns a row's scores into weights, and shrinks what earlier patches have left to match.
  void Softmax(int64_t row) const {
    for (int64_t j = keys_; j < rounds_ * kChunkKeys; ++j) scores_[row][j] = -kInfinity;
    const Matrix vectors{scores_[row], kLanes};
    const int64_t count = rounds_ * kChunkKeys / kLanes;
    const float max = FoldLanes(Highest(vectors, count, Splat(max_[row])),
                                [](Floats a, Floats b) { return QuickMax(a, b); });
    if (sum_[row] != 0) {
      const float kept = __builtin_expf(max_[row] - max);
      sum_[row] *= kept;
      for (int64_t at = 0; at < problem_.value_width; at += kLanes) {
        VectorAt(weighted_[row] + at) *= kept;
      }
    }
    max_[row] = max;
    sum_[row] += SumLanes(Exponentiate(vectors, count, Splat(max)));
  }

  const AttentionProblem& problem_;
  int64_t heads_;
  int64_t rows_;  // Of each head.
  int64_t keys_ = 0;
  int64_t rounds_ = 0;
  ScoreRules rules_;
  Matrix queries_;  // Times the scale.
  Matrix scores_;
  Matrix weighted_;
  Matrix padded_;
  Matrix staged_;
  char* zeros_;
  float* max_;
  float* sum_;
  Addresses* addresses_;  // The keys' and then the values', so that prefetching runs on.
};

}  // namespace

int64_t DecodeBytes(const AttentionProblem& problem, int64_t teams, int64_t rows) {
  Arena arena;
  Decoder(problem, teams, rows, arena);
  return arena.bytes();
}

uint64_t Decode(const ForwardItem& item, void* scratch) {
  Arena arena(scratch);
  return Decoder(item.args.problem, item.teams.size(), item.rows.size(), arena).Run(item);
}

}  // namespace ascend_ops::ASCEND_OPS_ISA
