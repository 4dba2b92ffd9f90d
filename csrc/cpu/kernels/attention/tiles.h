// How prefill and the backward cut up their work.
//
// An item's rows meet the keys one tile at a time. The tile is read and packed once, and then
// serves each panel of the rows. A panel's rows lie across the lanes, with one key to a vector, so
// the softmax needs no step across lanes.
#pragma once

#include "cpu/kernels/attention/products.h"
#include "cpu/kernels/attention/visibility.h"

namespace ascend_ops::ASCEND_OPS_ISA {

constexpr int64_t kTileKeys = kMaxStripVectors;

inline Visibility::Limits PanelLimits(int64_t panel_rows) {
  return {panel_rows, kTileKeys, /*least_gap=*/8, /*cuts_rows=*/true};
}

// Calls body(tile, next) for the parts of `wanted` in each tile of `all`, but for tiles that are
// hidden from the whole item. After the last, `next` is empty.
template <class Body>
void ForEachTile(const Visibility& visibility, Range all, Range wanted, const Body& body) {
  const auto tile_from = [&](int64_t key) {
    key = visibility.FirstUnblocked({key, wanted.end});
    const int64_t end = key + kTileKeys - (key - all.begin) % kTileKeys;
    return Range{key, Lesser(end, wanted.end)};
  };
  if (wanted.empty()) return;
  for (Range tile = tile_from(wanted.begin), next; !tile.empty(); tile = next) {
    next = tile_from(tile.end);
    body(tile, next);
  }
}

// Reads some of a sequence's keys or values, whatever their strides.
inline void ReadKeys(const Sequence& sequence, const AttentionTensor& tensor, int64_t team,
                     Range keys, Matrix to, int64_t columns) {
  const int64_t dtype = sequence.problem.dtype;
  sequence.ForEachRun(team, keys, [&](Place at, Range run) {
    const char* from = Address(tensor, dtype, at);
    const Matrix part = to.From(run.begin - keys.begin);
    if (tensor.column_stride == 1) {
      Widen(dtype, from, tensor.token_stride, part, run.size(), columns);
    } else if (tensor.token_stride == 1) {
      WidenTransposed(dtype, from, tensor.column_stride, part, run.size(), columns);
    } else {
      for (int64_t j = 0; j < run.size(); ++j) {
        WidenRow(dtype, from + j * tensor.token_stride * ElementBytes(dtype), tensor.column_stride,
                 part[j], columns);
      }
    }
  });
}

// The same with packed columns. A bfloat16 tensor's adjacent columns are packed as they are.
inline void ReadPackedKeys(const Products& products, const Sequence& sequence,
                           const AttentionTensor& tensor, int64_t team, Range keys, Matrix to,
                           int64_t columns) {
  if (products.rounds && tensor.column_stride == 1) {
    return sequence.ForEachRun(team, keys, [&](Place at, Range run) {
      CopyPairs(Address(tensor, kBfloat16, at), tensor.token_stride,
                to.From(run.begin - keys.begin), run.size(), columns);
    });
  }
  ReadKeys(sequence, tensor, team, keys, to, columns);
  products.pack_columns(to, to, keys.size(), columns);
}

// Keys and their values. A left factor may start at any key, so spare rows follow the last.
struct KeyTile {
  KeyTile(const AttentionProblem& problem, Arena& arena)
      : keys(Matrix::Take(arena, kTileKeys + kLanes, problem.width)),
        values(Matrix::Take(arena, kTileKeys + kLanes, problem.value_width)) {}

  // With packed columns.
  void Read(const Products& products, const Sequence& sequence, int64_t team, Range some) const {
    const AttentionProblem& p = sequence.problem;
    ReadPackedKeys(products, sequence, p.key, team, some, keys, p.width);
    ReadPackedKeys(products, sequence, p.value, team, some, values, p.value_width);
  }

  Matrix keys;
  Matrix values;
};

// The transpose of some of a tile's keys or values. Packing starts at a patch's first key, so that
// its bits do not depend on where the tile starts. The next patch usually has the same keys.
class TransposedKeys {
 public:
  TransposedKeys(int64_t columns, Arena& arena)
      : columns_(columns), room_(Matrix::Take(arena, kTileKeys, columns)) {}

  // `from` starts at the first of the keys.
  Factor Of(const Products& products, Matrix from, Range keys) {
    if (keys.begin != keys_.begin || keys.end != keys_.end) {
      factor_ = products.transposed(from, room_, keys.size(), columns_);
      keys_ = keys;
    }
    return factor_;
  }

 private:
  int64_t columns_;
  Matrix room_;
  Factor factor_{};
  Range keys_{};
};

// An item's rows of `columns` elements, with each panel transposed into a matrix of its own.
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
void ForEachHead(const Sequence& sequence, const AttentionTensor& tensor, int64_t team, Range rows,
                 const Body& body) {
  for (int64_t i = 0; i < Lesser(sequence.team_size, rows.size()); ++i) {
    body(Address(tensor, sequence.problem.dtype, sequence.Query(team, rows.begin + i)), i,
         CeilDiv(rows.size() - i, sequence.team_size));
  }
}

inline void ReadRows(const Sequence& sequence, const AttentionTensor& tensor, int64_t team,
                     Range rows, Matrix to, int64_t columns, float factor = 1) {
  ForEachHead(sequence, tensor, team, rows, [&](const char* at, int64_t i, int64_t count) {
    Widen(sequence.problem.dtype, at, tensor.token_stride, {to[i], to.pitch * sequence.team_size},
          count, columns, factor);
  });
}

// Clears the rows that fill up the last vector, transposes, and packs the panel's rows.
inline void ToPanel(const Products& products, Matrix upright, Matrix panel, int64_t rows,
                    int64_t columns) {
  Clear(upright.From(rows), RoundUp(rows, kLanes) - rows, columns);
  Transpose(upright, panel, rows, columns);
  products.pack_rows(panel, panel, columns, rows);
}

inline void RequestRows(const Sequence& sequence, const AttentionTensor& tensor, int64_t team,
                        Range rows, int64_t columns, Prefetcher& prefetcher) {
  const int64_t size = ElementBytes(sequence.problem.dtype);
  ForEachHead(sequence, tensor, team, rows, [&](const char* at, int64_t, int64_t count) {
    prefetcher.Request(at, tensor.token_stride * size, count, columns * size);
  });
}

inline void RequestTile(const Sequence& sequence, int64_t team, Range tile,
                        Prefetcher& prefetcher) {
  if (tile.empty()) return;
  const AttentionProblem& p = sequence.problem;
  const int64_t size = ElementBytes(p.dtype);
  sequence.ForEachRun(team, tile, [&](Place at, Range run) {
    const auto request = [&](const AttentionTensor& tensor, int64_t columns) {
      const char* first = Address(tensor, p.dtype, at);
      if (tensor.column_stride == 1) {
        prefetcher.Request(first, tensor.token_stride * size, run.size(), columns * size);
      } else if (tensor.token_stride == 1) {
        prefetcher.Request(first, tensor.column_stride * size, columns, run.size() * size);
      }
    };
    request(p.key, p.width);
    request(p.value, p.value_width);
  });
}

}  // namespace ascend_ops::ASCEND_OPS_ISA
