// Finds the pages that a table names more than once, for the deterministic mode.
#pragma once

#include "attention/backward/tiling.h"
#include "attention/tile.h"

namespace ascend_ops::attention::backward {

// Writes this vector core's share of tiling.page_uses. It goes through the table itself, which
// spares a launch that would clear the counts for atomic additions.
__aicore__ inline void CountPageUses(const Tiling& tiling, AscendC::TPipe& pipe) {
  constexpr uint32_t kBatch = 1024;  // Pages that one pass over the table counts.
  const LocalTensor<int32_t> uses =
      Reserve<TPosition::VECCALC, int32_t>(pipe, kBatch * sizeof(int32_t));
  const Problem& p = tiling.problem;
  for (Range pages = ShareOfThisCore(p.key_batch); pages.begin < pages.end; pages.begin += kBatch) {
    const uint32_t count = Lesser<int64_t>(Length(pages), kBatch);
    AscendC::Duplicate(uses, 0, count);
    Order<HardEvent::V_S>();
    SequenceWalk sequences(p);
    for (Sequence sequence; sequences.Next(sequence);) {
      if (sequence.queries == 0) continue;
      const Range entries =
          TableEntries(p, sequence, VisibleKeys(p, sequence, {0, sequence.queries}));
      for (int64_t entry = entries.begin; entry < entries.end; ++entry) {
        const int64_t page = ReadIndex(p.block_table, entry) - pages.begin;
        if (page >= 0 && page < count) uses.SetValue(page, uses.GetValue(page) ? 2 : 1);
      }
    }
    Order<HardEvent::S_MTE3>();
    Store(ArrayAt<int32_t>(tiling.page_uses)[pages.begin], uses, Run(count));
    Order<HardEvent::MTE3_V>();
  }
}

}  // namespace ascend_ops::attention::backward
