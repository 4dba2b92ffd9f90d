// Where a sequence's queries and keys lie, and which keys a query sees. The lengths and the block
// table are read here, on the scalar unit of either kind of core, and nobody has checked them.
#pragma once

#include "attention/problem.h"
#include "common/tiling.h"

namespace ascend_ops::attention {

__aicore__ inline bool IsEmpty(const Range& range) { return range.begin >= range.end; }
__aicore__ inline int64_t Length(const Range& range) { return range.end - range.begin; }

__aicore__ inline Range Overlap(const Range& a, const Range& b) {
  return {Greater(a.begin, b.begin), Lesser(a.end, b.end)};
}

enum class Bounds : uint32_t {
  kValid,
  kInvalid,  // Its queries get NaN.
  kOutside,  // Packed queries that belong to no sequence.
};

// Its queries always lie within the tensor. It has keys only if its bounds are valid.
struct Sequence {
  Bounds bounds;
  int64_t index;
  int64_t query_batch, first_query, queries;
  int64_t first_slot, keys;
  int64_t shift;  // Query i and key j lie on the diagonal j - i - shift.
};

// The scalar unit's cache holds nothing from an earlier launch or replay: bisheng ends every kernel
// by invalidating it. Kernels fused into a SuperKernel would have to do that themselves.
__aicore__ inline int64_t ReadIndex(DeviceAddress array, int64_t index) {
  return ArrayAt<int32_t>(array).GetValue(index);
}

// Yields sequences that hold every query token exactly once, so that no two cores write one row.
// Packed queries whose bounds are reversed, out of range or inside an earlier sequence are passed
// over, and the tokens that this leaves unclaimed come as a bad sequence.
class SequenceWalk {
 public:
  __aicore__ inline explicit SequenceWalk(const Problem& problem) : p_(problem) {}

  __aicore__ inline bool Next(Sequence& sequence) {
    for (; index_ < p_.sequences; ++index_) {
      if (!p_.query_bounds) {
        sequence = WithKeys(index_, 0, p_.query_tokens);
      } else {
        const int64_t begin = ReadIndex(p_.query_bounds, index_);
        const int64_t end = ReadIndex(p_.query_bounds, index_ + 1);
        if (begin < claimed_ || end < begin || end > p_.query_tokens) {
          unclaimed_ = Bounds::kInvalid;
          continue;
        }
        if (begin > claimed_) return Unclaimed(begin, sequence);
        sequence = WithKeys(0, begin, end - begin);
        claimed_ = end;
        unclaimed_ = Bounds::kOutside;
      }
      ++index_;
      return true;
    }
    return p_.query_bounds && claimed_ < p_.query_tokens && Unclaimed(p_.query_tokens, sequence);
  }

 private:
  __aicore__ inline bool Unclaimed(int64_t end, Sequence& sequence) {
    sequence = {unclaimed_, 0, 0, claimed_, end - claimed_, 0, 0, 0};
    claimed_ = end;
    return true;
  }

  __aicore__ inline Sequence WithKeys(int64_t batch, int64_t first, int64_t queries) const {
    const int64_t slots = p_.table_width * p_.key_tokens;
    int64_t begin = p_.key_begins ? ReadIndex(p_.key_begins, index_) : 0;
    int64_t end = p_.key_ends ? ReadIndex(p_.key_ends, index_) : slots;
    if (p_.key_bounds) {
      begin = ReadIndex(p_.key_bounds, index_);
      end = ReadIndex(p_.key_bounds, index_ + 1);
    }
    if (begin < 0 || end < begin || end > slots) {
      return {Bounds::kInvalid, index_, batch, first, queries, 0, 0, 0};
    }
    const int64_t keys = end - begin, shift = p_.align_ends ? keys - queries : 0;
    return {Bounds::kValid, index_, batch, first, queries, begin, keys, shift};
  }

  const Problem& p_;
  int64_t index_ = 0, claimed_ = 0;
  Bounds unclaimed_ = Bounds::kOutside;
};

// Keys that are consecutive tokens of one batch entry of key and value.
struct KeyRun {
  int64_t batch;  // -1 if the table names a page that does not exist.
  int64_t token;
  uint32_t keys;
};

// A slot's entry in its row of the block table, and its token in that page.
struct PagePlace {
  uint32_t entry, token;
};

// Slots fit 32 bits, and the scalar unit divides those faster.
__aicore__ inline PagePlace PlaceOfSlot(const Problem& p, uint32_t slot) {
  const uint32_t page_tokens = p.key_tokens, entry = slot / page_tokens;
  return {entry, slot - entry * page_tokens};
}

// Yields the runs of a sequence's keys from `key` on.
class KeyRuns {
 public:
  __aicore__ inline KeyRuns(const Problem& p, const Sequence& sequence, int64_t key)
      : p_(p), index_(sequence.index), place_{0, static_cast<uint32_t>(sequence.first_slot + key)} {
    if (p.block_table) place_ = PlaceOfSlot(p, place_.token);
  }

  // Takes `most` keys, or the rest of a page if that is less. Only then may another run follow.
  __aicore__ inline KeyRun Next(uint32_t most) {
    const PagePlace place = place_;
    if (!p_.block_table) return {p_.key_bounds ? 0 : index_, place.token, most};
    place_ = {place.entry + 1, 0};
    const int64_t page = ReadIndex(p_.block_table, index_ * p_.table_width + place.entry);
    return {page >= 0 && page < p_.key_batch ? page : -1, place.token,
            Lesser<uint32_t>(most, p_.key_tokens - place.token)};
  }

 private:
  const Problem& p_;
  int64_t index_;
  PagePlace place_;
};

// The run that starts at `key`, of at most `most` keys.
__aicore__ inline KeyRun LocateKeys(const Problem& p, const Sequence& sequence, int64_t key,
                                    uint32_t most) {
  return KeyRuns(p, sequence, key).Next(most);
}

// The elements of the block table that hold `keys` of the sequence.
__aicore__ inline Range TableEntries(const Problem& p, const Sequence& sequence,
                                     const Range& keys) {
  if (!p.block_table || IsEmpty(keys)) return {0, 0};
  const int64_t row = sequence.index * p.table_width;
  return {row + PlaceOfSlot(p, sequence.first_slot + keys.begin).entry,
          row + PlaceOfSlot(p, sequence.first_slot + keys.end - 1).entry + 1};
}

// A sequence with a missing page is bad too. The walk leaves this to the cores that work on it,
// since it takes a read for every page.
__aicore__ inline bool PagesExist(const Problem& p, const Sequence& sequence, const Range& keys) {
  const Range entries = TableEntries(p, sequence, keys);
  for (int64_t entry = entries.begin; entry < entries.end; ++entry) {
    const int64_t page = ReadIndex(p.block_table, entry);
    if (page < 0 || page >= p.key_batch) return false;
  }
  return true;
}

// The part of [0, count) in [begin, end), or {0, 0}.
__aicore__ inline Range Within(int64_t count, int64_t begin, int64_t end) {
  const Range range = Overlap({0, count}, {begin, end});
  return IsEmpty(range) ? Range{0, 0} : range;
}

// The keys that the band of diagonals shows to any of `queries`, which are not none.
__aicore__ inline Range VisibleKeys(const Problem& p, const Sequence& sequence,
                                    const Range& queries) {
  if (p.min_diagonal > p.max_diagonal) return {0, 0};
  return Within(sequence.keys, queries.begin + sequence.shift + p.min_diagonal,
                queries.end + sequence.shift + p.max_diagonal);
}

// The queries to which it shows any of `keys`, which are not none.
__aicore__ inline Range SeeingQueries(const Problem& p, const Sequence& sequence,
                                      const Range& keys) {
  if (p.min_diagonal > p.max_diagonal) return {0, 0};
  return Within(sequence.queries, keys.begin - sequence.shift - p.max_diagonal,
                keys.end - sequence.shift - p.min_diagonal);
}

// Where a query's lse lies, and anything else that is shaped like it.
__aicore__ inline int64_t StatisticIndex(const Problem& p, const Sequence& sequence, int64_t head,
                                         int64_t query) {
  return (sequence.query_batch * p.heads + head) * p.query_tokens + sequence.first_query + query;
}

}  // namespace ascend_ops::attention
