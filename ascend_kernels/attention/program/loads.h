// The steps that fill a register from global memory or from the scores' positions.
#pragma once

#include "attention/program/diagonals.h"
#include "torch_ascend_ops/detail/rows.h"

namespace ascend_ops::attention {

// The most that one load stages, for tiles of up to `floats`. Of those that are not dense, a row
// operand takes the most, since it also keeps a block for each row there.
__host_aicore__ inline uint32_t StagingBytes(const Program& program, uint32_t floats) {
  return Greater<uint32_t>(kMaxTileRows * (sizeof(float) + kBlockBytes),
                           floats * program.dense_bytes);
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
    LocalTensor<half> halves;  // Truth values pass through these, behind their bytes.
    if (bytes == 1) halves = scratch_.work.ReinterpretCast<half>()[floats_];
    const bool by_diagonal = step.opcode == kStepLoadDiagonal && operand.column_stride != 0;
    LocalTensor<int32_t> staged = scratch_.staging.AllocTensor<int32_t>();
    if (by_diagonal) {
      const int64_t column = sequence_.first_slot - Token() + p_.query_tokens - 1;
      SpreadDiagonals(bytes == 1 ? halves.ReinterpretCast<int32_t>() : raw, staged, scratch_,
                      row + column * bytes, bytes, tile_);
    } else if (operand.column_stride == 0) {
      SpreadRows(raw, staged, row, operand.token_stride, bytes);
    } else if (!SpreadColumns(raw, staged, row, operand.token_stride, bytes)) {
      raw = staged;
    }
    if (step.b == kBool) {
      if (!by_diagonal) BytesToHalves(halves, raw.ReinterpretCast<uint8_t>(), count);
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

  // An operand that varies along the keys. Returns whether it has written `raw`. If not,
  // `staged` is like the tile already, and a conversion is still to come.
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

  const Problem& p_;
  TileScratch& scratch_;
  uint32_t floats_;
  const Sequence& sequence_;
  const ScoreTile& tile_;
};

}  // namespace ascend_ops::attention
