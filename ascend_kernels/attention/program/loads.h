// The steps that fill a register from global memory or from the scores' positions.
#pragma once

#include "attention/tile.h"
#include "torch_ascend_ops/detail/rows.h"

namespace ascend_ops::attention {

// The most that one load stages, for tiles of up to `floats`.
__host__ __aicore__ inline uint32_t StagingBytes(const Program& program, uint32_t floats) {
  // A row operand also keeps a block for each row there.
  const uint32_t vectors = Greater(kMaxTilePitch, kMaxTileRows + floats / 8 + kRepeatFloats) * 4;
  const uint32_t diagonal = Lesser((kMaxTilePitch + floats / kRepeatFloats) * kBlockBytes,
                                   2 * floats * program.diagonal_bytes);
  return Greater(vectors, Greater(diagonal, floats * program.dense_bytes));
}

// Each is made for one run of a list of steps. `floats` is the size of the scratch's tiles.
class Loads {
 public:
  __aicore__ inline Loads(const Problem& problem, TileScratch& scratch, uint32_t floats,
                          const Sequence& sequence, const ScoreTile& tile)
      : p_(problem), scratch_(scratch), floats_(floats), sequence_(sequence), tile_(tile) {}

  // The 32 bits that an operand has for this head.
  __aicore__ inline int32_t Uniform(uint32_t operand) const {
    return RowOf<int32_t>(p_.program.operands[operand], sequence_.index, tile_.head, 0).GetValue(0);
  }

  // kStepLoad or kStepLoadDiagonal. The operand's bytes are laid out like the tile, whatever their
  // type, and then converted into `numbers` or `truths`.
  __aicore__ inline void Load(const ProgramStep& step, const LocalTensor<float>& numbers,
                              const Bits& truths) {
    const Operand& operand = p_.program.operands[step.a];
    const uint32_t bytes = DtypeBytes(step.b), count = tile_.Floats();
    const DeviceAddress row =
        operand.address + bytes * RowOffset(operand, sequence_.index, tile_.head, Token());
    LocalTensor<int32_t> raw = (bytes == 4 ? numbers : scratch_.work).ReinterpretCast<int32_t>();
    LocalTensor<int32_t> staged = scratch_.staging.AllocTensor<int32_t>();
    if (operand.column_stride == 0) {
      SpreadRows(raw, staged, row, operand.token_stride, bytes);
    } else if (step.opcode == kStepLoadDiagonal) {
      if (!SpreadDiagonals(raw, staged, row, bytes)) raw = staged;
    } else if (!SpreadColumns(raw, staged, row, operand.token_stride, bytes)) {
      raw = staged;
    }
    if (step.b == kBool) {
      const LocalTensor<half> halves = scratch_.work.ReinterpretCast<half>()[floats_];
      BytesToHalves(halves, raw.ReinterpretCast<uint8_t>(), count);
      CompareHalves(truths, halves, AscendC::CMPMODE::GT, 0.0f, count);
    } else if (step.b == kFloat16) {
      AscendC::Cast(numbers, raw.ReinterpretCast<half>(), AscendC::RoundMode::CAST_NONE, count);
    } else if (step.b == kBfloat16) {
      AscendC::Cast(numbers, raw.ReinterpretCast<bfloat16_t>(), AscendC::RoundMode::CAST_NONE,
                    count);
    }
    VectorBarrier();
    scratch_.staging.FreeTensor(staged);
  }

  // kStepDistance. Where all of a tile lies to one side, it needs no Abs.
  __aicore__ inline void Distance(const LocalTensor<float>& to) const {
    constexpr int32_t kSplit = 1 << 20;  // The distance may need more than 32 bits.
    const int64_t origin = tile_.query + sequence_.shift + p_.alibi_diagonal;
    const KeySpan last = tile_.Span(tile_.span_count - 1);
    const bool before = last.key + last.keys <= origin + 1;
    const bool after = tile_.key + 1 >= origin + tile_.rows;
    for (uint32_t i = 0; i < tile_.span_count; ++i) {
      const KeySpan span = tile_.Span(i);
      const int64_t first = span.key - origin;
      const float distance = ToFloat(static_cast<int32_t>(first / kSplit)) * ToFloat(kSplit) +
                             ToFloat(static_cast<int32_t>(first % kSplit));
      AscendC::Adds(to[span.column], scratch_.ramp, distance, RoundUp(span.keys, kRepeatFloats));
    }
    VectorBarrier();
    if (before) {
      AscendC::Abs(to, to, tile_.pitch);
      VectorBarrier();
    }
    ExtendRows(to, tile_.Floats(), tile_.pitch, before ? 1.0f : -1.0f);
    if (!before && !after) AscendC::Abs(to, to, tile_.Floats());
  }

  // kStepGather. A table that is larger than a tile comes in windows, each of which starts at the
  // least index that is still wanted. A later window overwrites all that lies at or past its start.
  __aicore__ inline void Gather(const ProgramStep& step, const LocalTensor<float>& to,
                                const LocalTensor<int32_t>& indices, const Bits& wanted) {
    const int32_t size = step.immediate, count = tile_.Floats();
    const bool whole = size <= static_cast<int32_t>(floats_);
    const LocalTensor<int32_t> offsets = scratch_.work.ReinterpretCast<int32_t>();
    FillColumns<int32_t>({indices, tile_.pitch}, tile_.rows, tile_.keys, tile_.pitch, size - 1);
    for (int32_t end = 0; end < size;) {
      const int32_t begin = whole ? 0 : LeastWanted(indices, end, size, wanted);
      if (begin == size) break;
      end = begin + Lesser<int32_t>(size - begin, floats_);
      LocalTensor<float> window = scratch_.staging.AllocTensor<float>();
      const Operand& table = p_.program.operands[step.b];
      ascend_ops::Load(window, ArrayAt<float>(table.address)[begin], Run(end - begin));
      window = scratch_.Arrive(window);
      Clamp(offsets, indices, begin, end - 1);
      if (begin > 0) {
        AscendC::Adds(offsets, offsets, -begin, count);
        VectorBarrier();
      }
      AscendC::Muls(offsets, offsets, int32_t{sizeof(float)}, count);
      VectorBarrier();
      AscendC::Gather(whole ? to : scratch_.second_work, window,
                      offsets.ReinterpretCast<uint32_t>(), 0, count);
      VectorBarrier();
      scratch_.staging.FreeTensor(window);
      if (whole) break;
      AscendC::Select(to, wanted, scratch_.second_work, to,
                      AscendC::SELMODE::VSEL_TENSOR_TENSOR_MODE, count);
      VectorBarrier();
    }
  }

 private:
  __aicore__ inline int64_t Token() const { return sequence_.first_query + tile_.query; }

  // An operand that is constant along the keys.
  __aicore__ inline void SpreadRows(const LocalTensor<int32_t>& raw, LocalTensor<int32_t>& staged,
                                    DeviceAddress row, int64_t token_stride, uint32_t bytes) {
    const uint32_t words = tile_.pitch * bytes / sizeof(int32_t);
    if (bytes == 4 && token_stride == 1) {
      ascend_ops::Load(staged, ArrayAt<int32_t>(row), Run(tile_.rows));
      staged = scratch_.Arrive(staged);
      SpreadOverBlocks(staged[kMaxTileRows], staged, tile_.rows);
      CopyLines<int32_t>({raw, words}, {staged[kMaxTileRows], kBlockFloats, 0}, tile_.rows, words);
      return;
    }
    const uint32_t alike = token_stride ? 1 : tile_.rows;
    for (uint32_t i = 0; i < tile_.rows; i += alike, row += token_stride * bytes) {
      const int32_t word = static_cast<int32_t>(RepeatedElement(row, bytes));
      AscendC::Duplicate(raw[i * words], word, alike * words);
    }
    VectorBarrier();
  }

  // An operand that varies along the keys. This and the next return whether they have written
  // `raw`. If not, `staged` is like the tile already, and a conversion is still to come.
  __aicore__ inline bool SpreadColumns(const LocalTensor<int32_t>& raw,
                                       LocalTensor<int32_t>& staged, DeviceAddress row,
                                       int64_t token_stride, uint32_t bytes) {
    const uint32_t lines = token_stride ? tile_.rows : 1, line_bytes = tile_.pitch * bytes;
    for (uint32_t i = 0; i < tile_.span_count; ++i) {
      const KeySpan span = tile_.Span(i);
      ascend_ops::Load(staged.ReinterpretCast<uint8_t>()[span.column * bytes],
                       ArrayAt<uint8_t>(row + (sequence_.first_slot + span.key) * bytes),
                       {lines, span.keys * bytes, token_stride * bytes, line_bytes});
    }
    staged = scratch_.Arrive(staged);
    if (lines == tile_.rows && bytes < 4) return false;
    const uint32_t words = line_bytes / sizeof(int32_t);
    CopyLines<int32_t>({raw, words}, {staged, token_stride ? words : 0}, tile_.rows, words);
    return true;
  }

  // Each row starts one element before the row above it, so rows `period` apart differ by a block.
  // Only the first period's rows are loaded, each span with the `lead` that later rows need.
  __aicore__ inline bool SpreadDiagonals(const LocalTensor<int32_t>& raw,
                                         LocalTensor<int32_t>& staged, DeviceAddress row,
                                         uint32_t bytes) {
    const uint32_t period = kBlockBytes / bytes, whole_periods = ~(period - 1);
    const uint32_t lead = (tile_.rows - 1) & whole_periods;
    const uint32_t line_bytes = (tile_.pitch + tile_.span_count * lead) * bytes;
    const int64_t corner = sequence_.first_slot - Token() + p_.query_tokens - 1;
    for (uint32_t i = 0; i < tile_.span_count; ++i) {
      const KeySpan span = tile_.Span(i);
      for (uint32_t line = 0; line < Lesser(period, tile_.rows); ++line) {
        const uint32_t extra = (tile_.rows - 1 - line) & whole_periods;
        const uint32_t at = line * line_bytes + (span.column + (i + 1) * lead - extra) * bytes;
        ascend_ops::Load(staged.ReinterpretCast<uint8_t>()[at],
                         ArrayAt<uint8_t>(row + (corner + span.key - line - extra) * bytes),
                         Run((span.keys + extra) * bytes));
      }
    }
    staged = scratch_.Arrive(staged);
    if (lead == 0 && bytes < 4) return false;
    const uint32_t words = tile_.pitch * bytes / 4;
    for (uint32_t i = 0; i < tile_.span_count; ++i) {
      const KeySpan span = tile_.Span(i);
      for (uint32_t first = 0; first < tile_.rows; first += period) {
        const uint32_t from = (span.column + (i + 1) * lead - first) * bytes / 4;
        CopyLines<int32_t>({raw[first * words + span.column * bytes / 4], words},
                           {staged[from], line_bytes / 4}, Lesser(period, tile_.rows - first),
                           RoundUp(span.keys, kRepeatFloats) * bytes / 4);
      }
    }
    return true;
  }

  __aicore__ inline void Clamp(const LocalTensor<int32_t>& to, const LocalTensor<int32_t>& from,
                               int32_t least, int32_t most) const {
    AscendC::Maxs(to, from, least, tile_.Floats());
    VectorBarrier();
    AscendC::Mins(to, to, most, tile_.Floats());
    VectorBarrier();
  }

  // Marks the clamped indices from `least` up, and returns the least of them, or else `size`.
  __aicore__ inline int32_t LeastWanted(const LocalTensor<int32_t>& indices, int32_t least,
                                        int32_t size, const Bits& wanted) const {
    const int32_t count = tile_.Floats();
    const LocalTensor<int32_t> clamped = scratch_.work.ReinterpretCast<int32_t>();
    const LocalTensor<int32_t> other = scratch_.second_work.ReinterpretCast<int32_t>();
    Clamp(clamped, indices, 0, size - 1);
    AscendC::Mins(other, clamped, least, count);
    VectorBarrier();
    AscendC::CompareScalar(wanted, other, least, AscendC::CMPMODE::EQ, count);
    VectorBarrier();
    AscendC::Duplicate(other, size, count);
    VectorBarrier();
    AscendC::Select(scratch_.work, wanted, scratch_.work, scratch_.second_work,
                    AscendC::SELMODE::VSEL_TENSOR_TENSOR_MODE, count);
    VectorBarrier();
    ReduceColumns<Binary::kMin>(clamped, clamped, clamped, count / kBlockFloats, kBlockFloats);
    Order<HardEvent::V_S>();
    int32_t result = size;
    for (uint32_t i = 0; i < kBlockFloats; ++i) result = Lesser(result, clamped.GetValue(i));
    Order<HardEvent::S_V>();
    return result;
  }

  const Problem& p_;
  TileScratch& scratch_;
  uint32_t floats_;
  const Sequence& sequence_;
  const ScoreTile& tile_;
};

}  // namespace ascend_ops::attention
