// The steps of an append. Each token of each sequence has the same list of them: its queries, keys
// and values, some heads at a time, and the sequence's new end. A core takes an even share of all.
#pragma once

#include "attention/operand.h"
#include "common/pipeline.h"
#include "common/tiling.h"

namespace ascend_ops::append {

using attention::ArrayAt;
using attention::DeviceAddress;
using attention::Operand;

enum Kind : uint32_t { kQueries, kKeys, kValues, kEnd, kKinds };

// What there is to write of one kind.
struct Part {
  Operand from, to;
  int64_t tokens;  // 0 if there is nothing.
  uint32_t heads, width;
  uint32_t pitch;       // Of a head in UB.
  uint32_t step_heads;  // The most in one step.
  uint32_t steps;       // For each token.
};

// csrc/api/append.h gives the meaning of most.
struct Tiling {
  Part parts[kKinds];
  int64_t sequences, most_tokens, token_steps;
  int64_t pages, page_size, table_width, length, limit;
  DeviceAddress lengths, begins, block_table;
  DeviceAddress cos, sin;
  int64_t cos_pitch, sin_pitch, places, query_step;
  uint32_t pairs, rotary_dtype, interleaved;
  uint32_t tile_elements;
  uint32_t angle_floats;  // Room for a row of a rotary table.
  BufferSizes buffers;
};

struct Step {
  Kind kind;
  uint32_t heads;
  int64_t from, to;  // In elements.
  int64_t place;     // In the rotary tables.
  int32_t end;
  bool stores;
};

class Walk {
 public:
  __aicore__ inline explicit Walk(const Tiling& tiling) : t_(tiling) {
    const Range share = ShareOfThisCore(t_.sequences * t_.most_tokens * t_.token_steps);
    const int64_t tokens = share.begin / t_.token_steps;
    left_ = share.end - share.begin;
    index_ = share.begin - tokens * t_.token_steps;
    sequence_ = tokens / t_.most_tokens;
    token_ = tokens - sequence_ * t_.most_tokens;
  }

  __aicore__ inline bool Next(Step& step) {
    for (; left_ > 0; --left_) {
      if (sequence_ != read_sequence_) ReadSequence();
      const bool exists = Describe(step);
      if (++index_ == t_.token_steps) {
        index_ = 0;
        if (++token_ == t_.most_tokens) {
          token_ = 0;
          ++sequence_;
        }
      }
      if (exists) {
        --left_;
        return true;
      }
    }
    return false;
  }

 private:
  __aicore__ static inline int64_t Read(DeviceAddress array, int64_t index) {
    return ArrayAt<int32_t>(array).GetValue(index);
  }

  // A good sequence's slots fit 32 bits, in which the scalar unit divides faster.
  __aicore__ inline uint32_t EntryOf(int64_t slot) const {
    return static_cast<uint32_t>(slot) / static_cast<uint32_t>(t_.page_size);
  }

  __aicore__ inline int64_t PageAt(uint32_t entry) const {
    return t_.block_table ? Read(t_.block_table, sequence_ * t_.table_width + entry) : sequence_;
  }

  // Every core that works on a sequence checks all of it, so that they agree.
  __aicore__ inline void ReadSequence() {
    read_sequence_ = sequence_;
    length_ = t_.lengths ? Read(t_.lengths, sequence_) : t_.length;
    end_ = length_ + t_.parts[kKeys].tokens;
    const int64_t begin = t_.begins ? Read(t_.begins, sequence_) : 0;
    good_ = 0 <= begin && begin <= length_ && end_ <= t_.limit;
    if (!good_) return;
    for (uint32_t entry = EntryOf(length_), last = EntryOf(end_ - 1); entry <= last; ++entry) {
      const int64_t page = PageAt(entry);
      if (page < 0 || page >= t_.pages) good_ = false;
    }
  }

  // Whether there is a step at the present position.
  __aicore__ inline bool Describe(Step& step) const {
    uint32_t kind = 0, index = index_;
    for (; index >= t_.parts[kind].steps; ++kind) index -= t_.parts[kind].steps;
    const Part& part = t_.parts[kind];
    const bool is_cached = kind == kKeys || kind == kValues;
    if (token_ >= part.tokens || (is_cached && !good_)) return false;

    const uint32_t head = index * part.step_heads;
    int64_t batch = sequence_, token = token_;
    step.place = length_ + token_ * (is_cached ? 1 : t_.query_step);
    step.place = Greater<int64_t>(0, Lesser(step.place, t_.places - 1));
    if (is_cached) {
      const uint32_t entry = EntryOf(length_ + token_);
      batch = PageAt(entry);
      token = length_ + token_ - entry * t_.page_size;
    }
    step.kind = static_cast<Kind>(kind);
    step.heads = Lesser(part.heads - head, part.step_heads);
    step.from = attention::RowOffset(part.from, sequence_, head, token_);
    step.to = attention::RowOffset(part.to, batch, head, token);
    step.end = good_ ? static_cast<int32_t>(end_) : -1;
    step.stores = true;
    return true;
  }

  const Tiling& t_;
  int64_t left_, sequence_, token_, index_;
  int64_t read_sequence_ = -1, length_ = 0, end_ = 0;
  bool good_ = false;
};

}  // namespace ascend_ops::append
