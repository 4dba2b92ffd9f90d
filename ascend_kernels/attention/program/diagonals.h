// Lays an operand that goes by diagonal out like a tile, from one load for each span of keys.
//
// Each row starts one element before the row above it, but an instruction's operands start on
// blocks. So a line of width + 1 elements is written over and over, densely, and read back as lines
// of `width`: each is the one before it, moved right by one. After a block's worth of such lines,
// which is the period, the first one serves again.
#pragma once

#include "attention/tile.h"

namespace ascend_ops::attention {

// A line has a span's keys, and a lead of as many as the tile has rows, in whole periods.
constexpr uint32_t kLongestSkewedLine = kMaxTilePitch + kMaxTileFloats / kMaxTilePitch + 16;
// A period of lines, and behind them one line of halves.
constexpr uint32_t kSkewedFloats = kLongestSkewedLine * kBlockFloats;
constexpr uint32_t kDiagonalWorkFloats =
    RoundUp(kSkewedFloats + kLongestSkewedLine / 2, kBankCycleFloats);

template <typename T>
__aicore__ inline void RepeatDensely(const LocalTensor<int32_t>& to,
                                     const LocalTensor<int32_t>& line, uint32_t elements,
                                     uint32_t times) {
  constexpr uint8_t kEveryElement = 7;
  uint64_t written = 0;
  AscendC::GatherMask(to.ReinterpretCast<T>(), line.ReinterpretCast<T>(), kEveryElement, true,
                      elements, AscendC::GatherMaskParams(1, times, 0, 0), written);
  VectorBarrier();
}

// `origin` is the element for the tile's first query and the sequence's key 0. Elements of one byte
// arrive in `to` as halves, and the others as they are. `staged` is a fresh slot of the staging.
__aicore__ inline void SpreadDiagonals(const LocalTensor<int32_t>& to, LocalTensor<int32_t>& staged,
                                       TileScratch& scratch, DeviceAddress origin, uint32_t bytes,
                                       const ScoreTile& tile) {
  const uint32_t halving = bytes < 4;  // Shifts a count of elements in `to` into one of words.
  const uint32_t period = kBlockFloats << halving, below = tile.rows - 1;
  const uint32_t lead = (below + period - 1) & ~(period - 1);
  const uint32_t gap = RoundUp(lead + 1, kBlockBytes);  // Between the spans, in elements.
  for (uint32_t i = 0; i < tile.span_count; ++i) {
    const KeySpan span = tile.Span(i);
    Load(staged.ReinterpretCast<uint8_t>()[(span.column + i * gap) * bytes],
         ArrayAt<uint8_t>(origin + (int64_t{span.key} - below) * bytes),
         Run((span.keys + below) * bytes));
  }
  staged = scratch.Arrive(staged);
  const LocalTensor<int32_t> skewed = scratch.second_work.ReinterpretCast<int32_t>();
  for (uint32_t i = 0; i < tile.span_count; ++i) {
    const KeySpan span = tile.Span(i);
    const uint32_t columns = RoundUp(span.keys, kRepeatFloats), width = lead + columns;
    LocalTensor<int32_t> line = staged[(span.column + i * gap) * bytes / 4];
    if (bytes == 1) {
      BytesToHalves(skewed[kSkewedFloats].ReinterpretCast<half>(), line.ReinterpretCast<uint8_t>(),
                    width);
      line = skewed[kSkewedFloats];
    }
    if (below > 0) {
      if (halving) {
        RepeatDensely<uint16_t>(skewed, line, width + 1, period);
      } else {
        RepeatDensely<uint32_t>(skewed, line, width + 1, period);
      }
      line = skewed;
    }
    // The last row starts with the line's first element, so it is row 0 of a period.
    for (uint32_t row = 0, moved = lead - below, start = lead; row < tile.rows;) {
      const uint32_t rows = Lesser(period - moved, tile.rows - row);
      CopyLines<int32_t>({to[(row * tile.pitch + span.column) >> halving], tile.pitch >> halving},
                         {line[(moved * width + start) >> halving], width >> halving}, rows,
                         columns >> halving);
      row += rows;
      moved = 0;
      start -= period;
    }
  }
}

}  // namespace ascend_ops::attention
