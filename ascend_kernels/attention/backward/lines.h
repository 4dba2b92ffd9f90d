// A grid cuts each head's scores into square cells. This goes through its rows and columns.
#pragma once

#include "attention/backward/tiling.h"

namespace ascend_ops::attention::backward {

// Both count from the sequence's first.
struct Area {
  Range queries, keys;
};

// A row or a column of one head's grid.
struct Line {
  Sequence sequence;
  int64_t head, key_head;
  bool is_column;
  bool opens_key_head;
  Area area;  // A cell's side one way, and the other way all that the band shows to it.
};

// Yields the lines that the band of diagonals crosses. A key head's columns come before its rows,
// each column for one query head after another. Rows go from last to first, so that under a causal
// mask they get shorter, as columns do.
class LineWalk {
 public:
  __aicore__ inline explicit LineWalk(const Tiling& tiling)
      : t_(tiling), p_(tiling.problem), sequences_(p_), member_(p_.group) {
    line_.key_head = p_.key_heads;
  }

  __aicore__ inline const Line& line() const { return line_; }

  __aicore__ inline bool Next() {
    line_.opens_key_head = false;
    while (!(line_.is_column ? NextColumn() : NextRow())) {
      if (line_.is_column) {
        Start(false);
      } else if (NextKeyHead()) {
        line_.opens_key_head = true;
        Start(t_.sharing == Sharing::kByLine);
      } else {
        return false;
      }
    }
    line_.head = line_.key_head * p_.group + member_;
    return true;
  }

 private:
  __aicore__ inline bool NextKeyHead() {
    if (++line_.key_head < p_.key_heads) return true;
    Sequence& sequence = line_.sequence;
    while (sequences_.Next(sequence)) {
      if (sequence.queries == 0 || sequence.keys == 0) continue;
      band_ = {SeeingQueries(p_, sequence, {0, sequence.keys}),
               VisibleKeys(p_, sequence, {0, sequence.queries})};
      line_.key_head = 0;
      if (!IsEmpty(band_.keys)) return true;
    }
    return false;
  }

  // Goes to just before the first line.
  __aicore__ inline void Start(bool columns) {
    line_.is_column = columns;
    member_ = columns ? -1 : 0;
    at_ = columns ? OnGrid(band_.keys.begin) : OnGrid(band_.queries.end - 1) + kSide;
  }

  __aicore__ inline bool NextColumn() {
    if (++member_ == p_.group) {
      member_ = 0;
      at_ += kSide;
    }
    if (at_ >= band_.keys.end) return false;
    line_.area.keys = Overlap(band_.keys, {at_, at_ + kSide});
    line_.area.queries = SeeingQueries(p_, line_.sequence, line_.area.keys);
    return true;
  }

  __aicore__ inline bool NextRow() {
    if (at_ <= band_.queries.begin) {
      ++member_;
      at_ = OnGrid(band_.queries.end - 1) + kSide;
    }
    if (member_ >= p_.group) return false;
    at_ -= kSide;
    line_.area.queries = Overlap(band_.queries, {at_, at_ + kSide});
    line_.area.keys = VisibleKeys(p_, line_.sequence, line_.area.queries);
    return true;
  }

  const Tiling& t_;
  const Problem& p_;
  SequenceWalk sequences_;
  Line line_{};
  Area band_{};              // The sequence's queries that see a key, and its keys that are seen.
  int64_t member_, at_ = 0;  // The head within its group, and the line's place on the grid.
};

// Takes a line's next cell from `left`, which starts as its area. A column's cells come in the
// order of the rows, so that each sum gets its terms in one order whichever lines are walked.
__aicore__ inline Area TakeCell(const Line& line, Area& left) {
  Area cell = left;
  if (line.is_column) {
    cell.queries.begin = Greater(OnGrid(left.queries.end - 1), left.queries.begin);
    left.queries.end = cell.queries.begin;
  } else {
    cell.keys.end = Lesser<int64_t>(OnGrid(left.keys.begin) + kSide, left.keys.end);
    left.keys.begin = cell.keys.end;
  }
  return cell;
}

__aicore__ inline bool IsEmpty(const Area& area) {
  return attention::IsEmpty(area.queries) || attention::IsEmpty(area.keys);
}

// The queries and keys that the band lets meet in an area, which is not empty.
__aicore__ inline Area TrimToBand(const Problem& p, const Sequence& sequence, const Area& area) {
  return {Overlap(area.queries, SeeingQueries(p, sequence, area.keys)),
          Overlap(area.keys, VisibleKeys(p, sequence, area.queries))};
}

}  // namespace ascend_ops::attention::backward
