// How prefill and the backward cut up their work.
//
// A block of rows meets the keys one tile at a time. The tile is widened to float32 once, and then
// serves each panel of the block. A panel's rows lie across the lanes, with one key to a vector, so
// the softmax needs no step across lanes and a row's bits do not depend on its neighbours.
#pragma once

#include "cpu/kernels/attention/sequence.h"

namespace ascend_ops::ASCEND_OPS_ISA {

constexpr int64_t kTileKeys = 96;  // A multiple of the 6 rows of a product, and of any vector.

// Calls body(tile) for the tiles of `all` that hold any of `wanted`.
template <class Body>
void ForEachTile(Range all, Range wanted, const Body& body) {
  wanted = wanted.Within(all);
  if (wanted.empty()) return;
  const int64_t end = CeilDiv(wanted.end - all.begin, kTileKeys);
  for (int64_t i = (wanted.begin - all.begin) / kTileKeys; i < end; ++i) {
    body(all.Piece(i, kTileKeys));
  }
}

// Keys and their values, as float32.
struct KeyTile {
  KeyTile(const AttentionProblem& problem, Arena& arena)
      : keys(Matrix::Take(arena, kTileKeys, problem.width)),
        values(Matrix::Take(arena, kTileKeys, problem.value_width)) {}

  void Read(const Sequence& sequence, int64_t key_head, Range some) const {
    const AttentionProblem& p = sequence.problem;
    sequence.ForEachRun(key_head, some, [&](Place at, Range run) {
      Widen(p.dtype, Address(p.key, p.dtype, at), p.key.token_stride,
            keys.From(run.begin - some.begin), run.size(), p.width);
      Widen(p.dtype, Address(p.value, p.dtype, at), p.value.token_stride,
            values.From(run.begin - some.begin), run.size(), p.value_width);
    });
  }

  Matrix keys;
  Matrix values;
};

// A block's rows of `columns` elements, with each panel transposed into a matrix of its own.
class Panels {
 public:
  Panels(int64_t rows, int64_t panel_rows, int64_t columns, Arena& arena)
      : height_(RoundUp(columns, kLanes)),
        all_(Matrix::Take(arena, CeilDiv(rows, panel_rows) * height_, panel_rows)) {}

  Matrix operator[](int64_t panel) const { return all_.From(panel * height_); }

 private:
  int64_t height_;
  Matrix all_;
};

// Calls body(address, i, count) for each query head among some rows of the queries, or of a tensor
// like them: rows i, i + group and so on are `count` tokens from that address.
template <class Body>
void ForEachHead(const Sequence& sequence, const AttentionTensor& tensor, int64_t key_head,
                 Range rows, const Body& body) {
  for (int64_t i = 0; i < Lesser(sequence.group, rows.size()); ++i) {
    body(Address(tensor, sequence.problem.dtype, sequence.Query(key_head, rows.begin + i)), i,
         CeilDiv(rows.size() - i, sequence.group));
  }
}

// Also clears the rows that fill up their last vector.
inline void ReadRows(const Sequence& sequence, const AttentionTensor& tensor, int64_t key_head,
                     Range rows, Matrix to, int64_t columns, float factor = 1) {
  ForEachHead(sequence, tensor, key_head, rows, [&](const char* at, int64_t i, int64_t count) {
    Widen(sequence.problem.dtype, at, tensor.token_stride, {to[i], to.pitch * sequence.group},
          count, columns, factor);
  });
  Clear(to.From(rows.size()), RoundUp(rows.size(), kLanes) - rows.size(), columns);
}

inline void RequestRows(const Sequence& sequence, const AttentionTensor& tensor, int64_t key_head,
                        Range rows, int64_t columns, Prefetcher& prefetcher) {
  const int64_t size = ElementBytes(sequence.problem.dtype);
  ForEachHead(sequence, tensor, key_head, rows, [&](const char* at, int64_t, int64_t count) {
    prefetcher.Request(at, tensor.token_stride * size, count, columns * size);
  });
}

// Asks for the tile's worth of `keys` that follows `tile`.
inline void RequestNextTile(const Sequence& sequence, int64_t key_head, Range keys, Range tile,
                            Prefetcher& prefetcher) {
  const AttentionProblem& p = sequence.problem;
  const Range next = keys.Within({tile.end, tile.end + kTileKeys});
  if (next.empty()) return;
  const int64_t size = ElementBytes(p.dtype);
  sequence.ForEachRun(key_head, next, [&](Place at, Range run) {
    prefetcher.Request(Address(p.key, p.dtype, at), p.key.token_stride * size, run.size(),
                       p.width * size);
    prefetcher.Request(Address(p.value, p.dtype, at), p.value.token_stride * size, run.size(),
                       p.value_width * size);
  });
}

}  // namespace ascend_ops::ASCEND_OPS_ISA
