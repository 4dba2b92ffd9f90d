// Host side: the work that attention needs whatever the kernel does, for the host model's roofline.
// Keys and scores whose number only the device knows count as none.
#pragma once

#include "attention/problem.h"

namespace ascend_ops::attention {

inline bool LengthsAreKnown(const Problem& p) {
  return !p.query_bounds && !p.key_bounds && !p.key_begins && !p.key_ends;
}

// Within the band of diagonals, of all sequences and heads.
inline double VisibleScores(const Problem& p) {
  if (!LengthsAreKnown(p)) return 0;
  const int64_t keys = p.table_width * p.key_tokens, queries = p.query_tokens;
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
  int64_t rows = (p.query_bounds ? 1 : p.sequences) * p.heads * p.query_tokens;
  if (LengthsAreKnown(p) && !p.block_table) {
    const int64_t shift = p.align_ends ? p.key_tokens - p.query_tokens : 0;
    const int64_t keys = Lesser(p.query_tokens + shift + p.max_diagonal, p.key_tokens) -
                         Greater<int64_t>(shift + p.min_diagonal, 0);
    rows += (p.key.batch_stride ? p.sequences : 1) * p.key_heads * Greater<int64_t>(keys, 0);
  }
  return rows * (p.width + p.value_width) * 2;
}

}  // namespace ascend_ops::attention
