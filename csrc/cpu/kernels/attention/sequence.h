// Where one sequence's queries and keys lie, in any of the forms of api/attention.h.
//
// A team is the query heads that are worked on together, usually all that share a key head. Their
// queries are its rows: row r is query r / team_size of the team's head r % team_size. So grouped
// heads read each key once, and neighbouring rows see nearly the same keys.
#pragma once

#include <algorithm>

#include "api/attention.h"
#include "cpu/kernels/attention/matrix.h"
#include "cpu/parallel.h"

namespace ascend_ops::ASCEND_OPS_ISA {

struct Range {
  int64_t begin;
  int64_t end;

  int64_t size() const { return end - begin; }
  bool empty() const { return end <= begin; }
  Range Within(Range other) const {
    const int64_t first = Greater(begin, other.begin);
    return {first, Greater(first, Lesser(end, other.end))};
  }
  bool Meets(Range other) const { return !Within(other).empty(); }
  // One of the pieces of `length` into which this is cut.
  Range Piece(int64_t index, int64_t length) const {
    return Within({begin + index * length, begin + (index + 1) * length});
  }
};

// An index into the first three axes of an AttentionTensor.
struct Place {
  int64_t entry;
  int64_t head;
  int64_t token;
};

inline char* Address(const AttentionTensor& tensor, int64_t dtype, Place at) {
  const int64_t offset = at.entry * tensor.batch_stride + at.head * tensor.head_stride +
                         at.token * tensor.token_stride;
  return static_cast<char*>(tensor.data) + offset * ElementBytes(dtype);
}

// Of a query in lse, and in the tensors like it.
inline int64_t StatisticIndex(const AttentionProblem& problem, Place query) {
  return (query.entry * problem.heads + query.head) * problem.query_tokens + query.token;
}

// Heads with blocks of their own work alone if each can fill vectors, since a team visits every
// block that any of its heads sees.
inline int64_t CountTeams(const AttentionProblem& p) {
  return p.blocks.data && p.blocks.head_stride && p.query_tokens >= 16 ? p.heads : p.key_heads;
}

struct Sequence {
  Sequence(const AttentionProblem& p, int64_t n)
      : problem(p), index(n), team_size(p.heads / CountTeams(p)) {
    const int64_t row_end = p.key_ends ? p.key_ends[n] : p.table_width * p.key_tokens;
    tokens =
        p.query_bounds ? Range{p.query_bounds[n], p.query_bounds[n + 1]} : Range{0, p.query_tokens};
    slots = p.key_bounds ? Range{p.key_bounds[n], p.key_bounds[n + 1]}
                         : Range{p.key_begins ? p.key_begins[n] : 0, row_end};
    shift = p.align_ends ? slots.size() - tokens.size() : 0;
  }

  Range rows() const { return {0, tokens.size() * team_size}; }

  Place Query(int64_t team, int64_t row) const {
    return {problem.query_bounds ? 0 : index, team * team_size + row % team_size,
            tokens.begin + row / team_size};
  }

  // Calls body(i, place) for row i of these. It saves a division for each.
  template <class Body>
  ASCEND_OPS_INLINE void ForEachQuery(int64_t team, Range some, const Body& body) const {
    Place query = Query(team, some.begin);
    for (int64_t i = 0, end = (team + 1) * team_size; i < some.size(); ++i) {
      body(i, query);
      if (++query.head == end) query = {query.entry, end - team_size, query.token + 1};
    }
  }

  // The key on a query's diagonal 0.
  int64_t Position(int64_t query) const { return query + shift; }
  int64_t PositionOf(Place query) const { return Position(query.token - tokens.begin); }

  // From the first key that the diagonals leave to position `left`, to the last for `right`.
  Range Band(int64_t left, int64_t right) const {
    return Range{0, slots.size()}.Within(
        {left + problem.min_diagonal, right + problem.max_diagonal + 1});
  }

  Range SeenByAny(Range some) const {
    if (some.empty() || problem.min_diagonal > problem.max_diagonal) return {};
    return Band(Position(some.begin / team_size), Position((some.end - 1) / team_size));
  }

  int64_t KeyHead(int64_t team) const {
    return problem.blocks.data ? team * team_size * problem.key_heads / problem.heads : team;
  }

  // For keys that are not in pages.
  Place Slot(int64_t team, int64_t key) const {
    return {problem.key_bounds ? 0 : index, KeyHead(team), slots.begin + key};
  }

  // Calls body(place, run) for each run of these keys that lies in one page or batch entry.
  template <class Body>
  void ForEachRun(int64_t team, Range keys, const Body& body) const {
    if (problem.block_table == nullptr) return body(Slot(team, keys.begin), keys);
    const int64_t slot = slots.begin + keys.begin, page_size = problem.key_tokens;
    const int32_t* page = problem.block_table + index * problem.table_width + slot / page_size;
    for (int64_t key = keys.begin, token = slot % page_size; key < keys.end; token = 0) {
      const Range run = keys.Within({key, key + page_size - token});
      body(Place{*page++, KeyHead(team), token}, run);
      key = run.end;
    }
  }

  const AttentionProblem& problem;
  int64_t index;
  int64_t team_size;
  Range tokens;
  Range slots;
  int64_t shift;
};

// Numbers the items of work of all the sequences in one run.
class ItemIndex {
 public:
  struct Found {
    int64_t sequence;
    int64_t item;  // Counted from the sequence's first.
  };

  template <class Count>
  ItemIndex(const AttentionProblem& problem, const Count& count_items)
      : sequences_(problem.sequences), memory_((sequences_ + 1) * sizeof(int64_t)) {
    int64_t* firsts = memory_.Of<int64_t>();
    firsts[0] = 0;
    for (int64_t n = 0; n < sequences_; ++n) {
      firsts[n + 1] = firsts[n] + count_items(Sequence(problem, n));
    }
  }

  int64_t First(int64_t sequence) const { return memory_.Of<int64_t>()[sequence]; }
  int64_t size() const { return First(sequences_); }

  Found Find(int64_t item) const {
    const int64_t* ends = memory_.Of<int64_t>() + 1;
    const auto is_over = [item](int64_t end) { return end <= item; };
    const int64_t sequence = std::partition_point(ends, ends + sequences_, is_over) - ends;
    return {sequence, item - First(sequence)};
  }

 private:
  int64_t sequences_;
  Scratch memory_;
};

// The grain for `items` that take so many multiplications in all.
inline int64_t GrainFor(int64_t items, double products) {
  constexpr double kProductsPerThread = 1 << 17;  // Less is not worth waking a thread.
  return Lesser(1.0, kProductsPerThread / Greater(products, 1.0)) * items + 1;
}

// The grain for a loop over rows of tensors that only copies or fills them.
inline int64_t RowGrain(int64_t columns) { return CeilDiv(1 << 15, columns); }

// Calls body(place) for the packed queries that lie outside every sequence.
template <class Body>
void ForEachUnusedQuery(const AttentionProblem& p, const AscendOpsDevice& device,
                        const Body& body) {
  if (p.query_bounds == nullptr) return;
  const Range used{p.query_bounds[0], p.query_bounds[p.sequences]};
  const auto visit = [&](int64_t begin, int64_t end, int64_t) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t token = i < used.begin ? i : i + used.size();
      for (int64_t head = 0; head < p.heads; ++head) body(Place{0, head, token});
    }
  };
  ParallelFor(device, p.query_tokens - used.size(), RowGrain(p.heads * p.width), visit);
}

}  // namespace ascend_ops::ASCEND_OPS_ISA
