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

// Reads rows of the queries, or of a tensor like them, and clears the rest of their last vector.
inline void ReadRows(const Sequence& sequence, const AttentionTensor& tensor, int64_t key_head,
                     Range rows, Matrix to, int64_t columns, float factor = 1) {
  const int64_t dtype = sequence.problem.dtype, group = sequence.group;
  for (int64_t i = 0; i < Lesser(group, rows.size()); ++i) {
    Widen(dtype, Address(tensor, dtype, sequence.Query(key_head, rows.begin + i)),
          tensor.token_stride, {to[i], to.pitch * group}, CeilDiv(rows.size() - i, group), columns,
          factor);
  }
  Clear(to.From(rows.size()), RoundUp(rows.size(), kLanes) - rows.size(), columns);
}

}  // namespace ascend_ops::ASCEND_OPS_ISA
