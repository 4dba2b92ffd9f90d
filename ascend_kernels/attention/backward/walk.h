// Deals the visible blocks out to the cube cores. A core and its vector cores take the same walk.
#pragma once

#include "attention/backward/census.h"
#include "attention/backward/turns.h"

namespace ascend_ops::attention::backward {

// Some queries of one head against some keys. Both count from the sequence's first.
struct Block {
  Sequence sequence;
  int64_t head, key_head, query, key;
  uint32_t rows, keys;
  uint32_t pitch;  // Of its squares in the slot, in floats.
  uint32_t slot;
  // Both count a core's blocks. The second stays the same while the head and the queries do.
  uint64_t number, rows_number;
  bool to_queries, to_keys;  // Whether it adds to grad_query; to grad_key and grad_value.
  bool may_hide;
  StateSet states, mask_states;  // In the problem's two maps.
};

// In the product that makes grad_query, a hidden key would add 0 * NaN.
__aicore__ inline bool NeedsFiniteKeys(const Block& block) {
  return block.to_queries && block.may_hide;
}

// The copy of the block's keys in its slot, which is transposed if they are.
__aicore__ inline Operand FiniteKeysOf(const Tiling& t, int64_t cube_core, const Block& block) {
  const DeviceAddress keys = SlotOf(t, cube_core, block.slot).keys;
  if (t.problem.key_transposed) return {keys, 0, 0, 1, block.pitch};
  return {keys, 0, 0, t.grad_key.pitch, 1};
}

// Yields one core's blocks. A block is a part of a line, or a piece of one where pages demand it.
class BlockWalk {
 public:
  __aicore__ inline BlockWalk(const Tiling& tiling, int64_t cube_core)
      : t_(tiling),
        p_(tiling.problem),
        cores_(AscendC::GetBlockNum()),
        core_(cube_core),
        lines_(tiling),
        line_(lines_.line()),
        parts_(tiling, line_),
        turns_(tiling.turn_length, core_, cores_),
        shares_(tiling, core_, cores_) {}

  __aicore__ inline bool Next(Block& block) {
    Range keys = TakeKeys();
    for (; attention::IsEmpty(keys); keys = TakeKeys()) {
      if (!NextPart()) return false;
    }
    ++block_.number;
    block = block_;
    block.key = keys.begin;
    block.keys = Length(keys);
    block.pitch = RoundUp(block.keys, kRepeatFloats);
    block_.slot = kSlots - 1 - block_.slot;
    return true;
  }

 private:
  __aicore__ inline bool NextPart() {
    for (Area part;;) {
      if (parts_.Next(part)) {
        if (!TakesPart(part)) continue;
        Open(TrimToBand(p_, line_.sequence, part));
        return true;
      }
      do {
        if (!lines_.Next()) return false;
      } while (!TakesLine());
      parts_.Start();
    }
  }

  __aicore__ inline bool TakesLine() {
    if (t_.row_weights) return shares_.EnterRow();
    if (t_.sharing == Sharing::kByBlock) return !turns_.Skip(CellsOf(line_.area.keys));
    // A column's query heads add to the same sums, so they share a turn.
    const bool opens_line = !line_.is_column || line_.head == line_.key_head * p_.group;
    if (t_.sharing == Sharing::kByLine ? opens_line : line_.opens_key_head)
      has_turn_ = turns_.Take();
    return has_turn_ || MayShare();
  }

  __aicore__ inline bool TakesPart(const Area& part) {
    return t_.sharing != Sharing::kByBlock || (t_.row_weights ? shares_.Take(part) : turns_.Take());
  }

  __aicore__ inline bool MayShare() const { return line_.is_column && t_.page_uses; }

  // Fills in what the part's blocks have in common.
  __aicore__ inline void Open(const Area& part) {
    const Range &queries = part.queries, &keys = keys_left_ = part.keys;
    Block& b = block_;
    const bool same_rows = b.sequence.index == line_.sequence.index && b.head == line_.head &&
                           b.query == queries.begin && b.rows == Length(queries);
    if (!same_rows) ++b.rows_number;
    b.sequence = line_.sequence;
    b.head = line_.head;
    b.key_head = line_.key_head;
    b.query = queries.begin;
    b.rows = Length(queries);
    b.to_queries = !line_.is_column;
    b.to_keys = line_.is_column || t_.sharing != Sharing::kByLine;
    for (uint32_t map = 0; map < 2; ++map) {
      const BlockRows rows(map ? p_.mask_blocks : p_.blocks, b.sequence.query_batch,
                           {b.head, b.head + 1}, queries);
      (map ? b.mask_states : b.states) = rows.StatesOf(keys);
    }
    // Score steps may give -inf.
    b.may_hide = HasSteps(p_.program.score) || (p_.mask_bytes && b.mask_states != kAllFull) ||
                 (b.states == kAllPartial ? HasSteps(p_.program.mask) : b.states != kAllFull) ||
                 keys.end - 1 - queries.begin - b.sequence.shift > p_.max_diagonal ||
                 keys.begin - (queries.end - 1) - b.sequence.shift < p_.min_diagonal;
  }

  // The part's next keys that make one block, or none. A missing page is left out: the forward has
  // made lse NaN, which reaches grad_query by itself.
  __aicore__ inline Range TakeKeys() {
    Range keys{keys_left_.begin, keys_left_.begin};
    while (keys.end < keys_left_.end) {
      KeyRun run = LocateKeys(p_, line_.sequence, keys.end, keys_left_.end - keys.end);
      if (run.batch >= 0 && (!MayShare() || Owns(run))) {
        keys.end += run.keys;
        // In L1, a transposed run can start only on a strip.
        if ((p_.key_transposed || p_.value_transposed) && run.keys % kFractalCols != 0) break;
      } else if (attention::IsEmpty(keys)) {
        keys.begin = keys.end += run.keys;
      } else {
        break;
      }
    }
    keys_left_.begin = keys.end;
    return keys;
  }

  // Whether this core adds to the run's sums. A run in a shared page is cut to one region.
  __aicore__ inline bool Owns(KeyRun& run) const {
    if (ReadIndex(t_.page_uses, run.batch) < 2) return has_turn_;
    uint32_t region = 0;
    if (!t_.one_region) {
      const uint64_t token = run.batch * p_.key_tokens + run.token;
      region = token / kSide;
      run.keys = Lesser<uint32_t>(run.keys, kSide - token % kSide);
    }
    return static_cast<uint32_t>(region * p_.key_heads + line_.key_head) % cores_ == core_;
  }

  const Tiling& t_;
  const Problem& p_;
  uint32_t cores_, core_;
  LineWalk lines_;
  const Line& line_;
  PartWalk parts_;
  Turns turns_;
  Shares shares_;
  bool has_turn_ = false;
  Block block_{};
  Range keys_left_{0, 0};
};

}  // namespace ascend_ops::attention::backward
