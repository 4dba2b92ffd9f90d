// Host side: the work that attention needs whatever the kernel does, for the host model's roofline.
// If only the device knows the lengths or the pages, it is 0, and the launch has no roofline.
#pragma once

#include "attention/problem.h"

namespace ascend_ops::attention {

inline bool LengthsAreKnown(const Problem& p) {
  return !p.query_bounds && !p.key_bounds && !p.key_begins && !p.key_ends && !p.block_table;
}

// Within the band of diagonals, of all sequences and heads.
inline double VisibleScores(const Problem& p) {
  if (!LengthsAreKnown(p)) return 0;
  const int64_t keys = p.key_tokens, queries = p.query_tokens;
  const int64_t shift = p.align_ends ? keys - queries : 0;
  const auto triangle = [](int64_t side) { return side > 0 ? side * (side + 1) / 2 : 0; };
  const auto up_to = [&](int64_t diagonal) {
    const int64_t side = Greater<int64_t>(Lesser(diagonal + shift, keys) + queries, 0);
    return triangle(side) - triangle(side - queries) - triangle(side - keys) +
           triangle(side - queries - keys);
  };
  const int64_t each = Greater<int64_t>(up_to(p.max_diagonal) - up_to(p.min_diagonal - 1), 0);
  return static_cast<double>(each) * p.sequences * p.heads;
}

// Of one pass over the queries, the output, and the keys and values that some query sees.
inline int64_t OperandBytes(const Problem& p) {
  if (!LengthsAreKnown(p)) return 0;
  const int64_t shift = p.align_ends ? p.key_tokens - p.query_tokens : 0;
  const int64_t keys = Lesser(p.query_tokens + shift + p.max_diagonal, p.key_tokens) -
                       Greater<int64_t>(shift + p.min_diagonal, 0);
  const int64_t rows =
      p.sequences * p.heads * p.query_tokens +
      (p.key.batch_stride ? p.sequences : 1) * p.key_heads * Greater<int64_t>(keys, 0);
  return rows * (p.width + p.value_width) * 2;
}

}  // namespace ascend_ops::attention
