// Turns products q . k in UB into scores, in place: the scale, the soft cap, the program's score
// steps, the mask, the blocks with the program's mask steps, and the band of diagonals.
#pragma once

#include "attention/band.h"
#include "attention/block_bits.h"
#include "attention/program/interpreter.h"
#include "torch_ascend_ops/convert.h"

namespace ascend_ops::attention {

// Scores takes tiles of up to rows * pitch = `tile_floats`. A program's registers may be smaller,
// of `pass_floats`, and a tile then takes several passes of fewer rows. Both are multiples of 128,
// at least any pitch, and at most kMaxRepeats repeats. A pass has at most kMaxTileFloats.
__host_aicore__ inline ScratchSizes ScoresScratch(const Problem& p, uint32_t tile_floats,
                                                  uint32_t pass_floats) {
  const Program& program = p.program;
  const bool blocks = p.blocks.states.address != 0;
  ScratchSizes sizes{};
  if (blocks || program.work_tiles > 0 || HasSteps(program.mask)) sizes.work = pass_floats;
  sizes.second_work = sizes.work;
  sizes.work += Greater(program.work_tiles > 1 ? pass_floats : 0,
                        program.has_diagonal ? kDiagonalWorkFloats : 0);
  if (p.mask_bytes == 1) sizes.work = Greater(sizes.work, tile_floats / 2);
  if (p.mask_bytes == 2 || p.softcap > kLargestPlainCap)
    sizes.work = Greater(sizes.work, tile_floats);
  if (blocks || program.has_distance) sizes.ramp = kMaxTilePitch;
  if (program.loads) sizes.staging_bytes = StagingBytes(program, pass_floats);
  if (blocks) sizes.staging_bytes = Greater(sizes.staging_bytes, pass_floats);
  // A second slot lets a load start while the one before it is in use.
  if (sizes.staging_bytes) sizes.staging_slots = program.dense_bytes && program.loads == 1 ? 1 : 2;
  return sizes;
}

// The UB that Scores takes from the TPipe. It also uses Select's reserve.
__host_aicore__ inline uint32_t ScoresBytes(const Problem& p, uint32_t tile_floats,
                                            uint32_t pass_floats = kMaxTileFloats) {
  pass_floats = Lesser(pass_floats, tile_floats);
  return kBandBytes + ScoresScratch(p, tile_floats, pass_floats).Bytes() +
         InterpreterBytes(p.program, pass_floats) + BlockBitsBytes(p, pass_floats) + kBlockBytes +
         BitsBytes(tile_floats) + tile_floats * p.mask_bytes;
}

// T is the inputs' type.
template <typename T>
class Scores {
 public:
  __aicore__ inline Scores(const Problem& problem, AscendC::TPipe& pipe, uint32_t tile_floats,
                           uint32_t pass_floats = kMaxTileFloats)
      : p_(problem),
        pass_floats_(Lesser(pass_floats, tile_floats)),
        scratch_(pipe, ScoresScratch(p_, tile_floats, pass_floats_)),
        interpreter_(p_, pipe, scratch_, pass_floats_),
        block_bits_(p_, pipe, scratch_, pass_floats_),
        band_(p_, pipe),
        numerator_(Reserve<TPosition::VECCALC, float>(pipe, kBlockBytes + BitsBytes(tile_floats))),
        choice_(numerator_[kBlockFloats].ReinterpretCast<uint8_t>()) {
    if (p_.mask_bytes) pipe.InitBuffer(masks_, 1, tile_floats * p_.mask_bytes);
    if (p_.softcap > 0) {
      AscendC::Duplicate(numerator_, -2 * p_.softcap, kBlockFloats);
      VectorBarrier();
    }
  }

  // The scale and the soft cap, on `count` products, a multiple of 64.
  __aicore__ inline void Scale(const LocalTensor<float>& x, uint32_t count) const {
    const bool capped = p_.softcap > 0, series = p_.softcap > kLargestPlainCap;
    AscendC::Muls(x, x, capped ? 2 * p_.scale_over_cap : p_.scale, count);
    VectorBarrier();
    if (series) CapBySeries(x, count);
    if (capped) CapByExp(x, count);
    if (series) {
      AscendC::Select(x, choice_, scratch_.work, x, AscendC::SELMODE::VSEL_TENSOR_TENSOR_MODE,
                      count);
      VectorBarrier();
    }
  }

  // Whether Bias may change any score of these queries and keys.
  __aicore__ inline bool Biases(const Sequence& sequence, const Range& queries,
                                const Range& keys) const {
    return p_.program.gradient.end > 0 || p_.blocks.states.address ||
           (p_.mask_bytes && (!p_.mask_keys || keys.end > sequence.keys - p_.mask_keys)) ||
           keys.end - 1 - queries.begin - sequence.shift > p_.max_diagonal ||
           keys.begin - (queries.end - 1) - sequence.shift < p_.min_diagonal;
  }

  // All that comes after Scale. A hidden score becomes -inf, even if it was NaN. This holds a copy
  // of the interpreter, so a kernel should call it in one place.
  __aicore__ inline void Bias(const LocalTensor<float>& x, const Sequence& sequence,
                              const ScoreTile& tile) {
    const Program& program = p_.program;
    const uint32_t spans = p_.blocks.states.address || HasSteps(program.mask) ? tile.span_count : 0;
    // First the score steps on the whole tile, then the mask steps on each span that needs them.
    for (uint32_t turn = 0; turn <= spans; ++turn) {
      const bool hiding = turn > 0;
      ScoreTile part = tile;
      Lines<> lines{x, tile.pitch};
      StateSet states = HasSteps(program.score) ? kAllPartial : kAllFull;
      if (hiding) {
        const KeySpan span = tile.Span(turn - 1);
        part = {tile.head, tile.query, span.key,
                tile.rows, span.keys,  RoundUp<uint32_t>(span.keys, kRepeatFloats)};
        lines.data = x[span.column];
        states = IsMixed(span.blocks) ? StatesOf(p_.blocks, sequence, part) : span.blocks;
        if (states == kAllPartial && !HasSteps(program.mask)) continue;
      }
      if (states == kAllHidden) {
        FillColumns(lines, part.rows, 0, part.pitch, -kInfinity);
      } else if (states != kAllFull) {
        const uint32_t most = pass_floats_ / part.pitch;
        for (uint32_t row = 0; row < part.rows; row += most) {
          const ScoreTile pass = part.Part(row, most);
          const Lines<> rows{lines.data[row * tile.pitch], tile.pitch};
          NoSums no_sums;
          interpreter_.Run(hiding ? program.mask : program.score, rows.data, sequence, pass,
                           no_sums);
          if (hiding) Hide(rows, sequence, pass, states);
        }
      }
      if (!hiding && p_.mask_bytes) ApplyMask(x, sequence, tile);
    }
    band_.Hide(x, sequence, tile);
  }

  // Runs the gradient steps on `grad`, in place. Bias must have done the same tile last, in one
  // pass. For `sums`, see Interpreter::Run.
  template <typename Sums>
  __aicore__ inline void Differentiate(const LocalTensor<float>& grad, const Sequence& sequence,
                                       const ScoreTile& tile, Sums& sums) {
    interpreter_.Run(p_.program.gradient, grad, sequence, tile, sums);
  }

 private:
  // x = cap * tanh(x / 2) = cap - 2 cap / (exp(x) + 1).
  __aicore__ inline void CapByExp(const LocalTensor<float>& x, uint32_t count) const {
    AscendC::Exp(x, x, count);
    VectorBarrier();
    AscendC::Adds(x, x, 1.0f, count);
    VectorBarrier();
    const AscendC::BinaryRepeatParams one_numerator(1, 0, 1, kRepeatBlocks, 0, kRepeatBlocks);
    for (Sweep sweep(1, count, 0); !sweep.Done(); sweep.Next()) {
      const LocalTensor<float> part = sweep.Start(Lines<>{x, 0});
      AscendC::Div(part, numerator_, part, sweep.Mask(), sweep.Repeats(), one_numerator);
    }
    VectorBarrier();
    AscendC::Adds(x, x, p_.softcap, count);
    VectorBarrier();
  }

  // work = cap * (x / 2 - x^3 / 24), chosen where |x| < 1 / 8. Either way is good to 2e-6.
  __aicore__ inline void CapBySeries(const LocalTensor<float>& x, uint32_t count) const {
    AscendC::Mul(scratch_.work, x, x, count);
    VectorBarrier();
    AscendC::CompareScalar(choice_, scratch_.work, 1.0f / 64, AscendC::CMPMODE::LT, count);
    VectorBarrier();
    AscendC::Muls(scratch_.work, scratch_.work, p_.softcap * (-1.0f / 24), count);
    VectorBarrier();
    AscendC::Adds(scratch_.work, scratch_.work, p_.softcap * 0.5f, count);
    VectorBarrier();
    AscendC::Mul(scratch_.work, scratch_.work, x, count);
    VectorBarrier();
  }

  __aicore__ inline static StateSet StatesOf(const BlockMap& map, const Sequence& sequence,
                                             const ScoreTile& tile) {
    const BlockRows rows(map, sequence.query_batch, {tile.head, tile.head + 1},
                         {tile.query, tile.query + tile.rows});
    return rows.StatesOf({tile.key, tile.key + tile.keys});
  }

  // Follows the mask steps. Select takes its bits densely, so a span of a wider tile is copied out.
  __aicore__ inline void Hide(const Lines<>& x, const Sequence& sequence, const ScoreTile& span,
                              StateSet states) {
    const bool has_steps = HasSteps(p_.program.mask);
    Bits visible;
    if (has_steps) visible = interpreter_.Visible();
    if (IsMixed(states)) {
      visible = block_bits_.Visible(sequence.query_batch, span, has_steps ? &visible : nullptr);
    }
    const bool apart = x.pitch != span.pitch;
    const Lines<> dense{apart ? scratch_.work : x.data, span.pitch};
    if (apart) CopyLines(dense, x, span.rows, span.pitch);
    HideUnless(dense.data, visible, span.Floats());
    if (apart) CopyLines(x, dense, span.rows, span.pitch);
  }

  __aicore__ inline static void HideUnless(const LocalTensor<float>& x, const Bits& visible,
                                           uint32_t count) {
    AscendC::Select(x, visible, x, -kInfinity, AscendC::SELMODE::VSEL_TENSOR_SCALAR_MODE, count);
    VectorBarrier();
  }

  __aicore__ inline bool MaskMatters(const Sequence& sequence, const ScoreTile& tile) const {
    if (p_.mask_keys) return tile.key + tile.keys > sequence.keys - p_.mask_keys;
    if (!tile.spans) return StatesOf(p_.mask_blocks, sequence, tile) != kAllFull;
    for (uint32_t i = 0; i < tile.span_count; ++i) {
      if (tile.spans[i].mask_blocks != kAllFull) return true;
    }
    return false;
  }

  // Lays the mask's bytes out like the tile.
  __aicore__ inline void LoadMask(LocalTensor<uint8_t>& mask, int64_t row, const Sequence& sequence,
                                  const ScoreTile& tile) {
    const uint32_t bytes = p_.mask_bytes, line_bytes = tile.pitch * bytes;
    const int64_t first = row + sequence.first_slot;
    const bool one_row = p_.mask.token_stride == 0;  // As in a mask of padded keys.
    for (uint32_t i = 0; i < tile.span_count; ++i) {
      const KeySpan span = tile.Span(i);
      Load(mask[span.column * bytes], ArrayAt<uint8_t>(p_.mask.address)[(first + span.key) * bytes],
           {one_row ? 1 : tile.rows, span.keys * bytes, p_.mask.token_stride * bytes, line_bytes});
    }
    masks_.EnQue(mask);
    mask = masks_.template DeQue<uint8_t>();
    if (one_row && tile.rows > 1) {
      const uint32_t words = line_bytes / sizeof(int32_t);
      const LocalTensor<int32_t> line = mask.ReinterpretCast<int32_t>();
      CopyLines<int32_t>({line[words], words}, {line, 0}, tile.rows - 1, words);
    }
  }

  // The same for a mask of the last keys, with ones before them. A load starts on a block, so it
  // pads its rows on the left.
  __aicore__ inline void LoadMaskOfLastKeys(LocalTensor<uint8_t>& mask, int64_t row,
                                            const Sequence& sequence, const ScoreTile& tile) {
    const int64_t start =
        sequence.keys - p_.mask_keys - tile.key;  // The mask's column in the tile.
    const uint32_t before = Greater<int64_t>(start, 0), cols = tile.keys - before;
    const uint32_t padding = before % kBlockBytes, filled = before - padding;
    const AscendC::DataCopyExtParams copy(
        tile.rows, cols, p_.mask_keys - cols,
        tile.pitch / kBlockBytes - DivideUp(padding + cols, kBlockBytes), 0);
    AscendC::DataCopyPad(mask[filled], ArrayAt<uint8_t>(p_.mask.address)[row + before - start],
                         copy, AscendC::DataCopyPadExtParams<uint8_t>(true, padding, 0, 1));
    masks_.EnQue(mask);
    mask = masks_.template DeQue<uint8_t>();
    constexpr uint32_t kWord = sizeof(int32_t);
    FillColumns<int32_t>({mask.ReinterpretCast<int32_t>(), tile.pitch / kWord}, tile.rows, 0,
                         filled / kWord, 0x01010101);
  }

  __aicore__ inline void ApplyMask(const LocalTensor<float>& x, const Sequence& sequence,
                                   const ScoreTile& tile) {
    if (!MaskMatters(sequence, tile)) return;
    const uint32_t count = tile.Floats(), bytes = p_.mask_bytes;
    const int64_t row =
        RowOffset(p_.mask, sequence.query_batch, tile.head, sequence.first_query + tile.query);
    LocalTensor<uint8_t> mask = masks_.template AllocTensor<uint8_t>();
    if (p_.mask_keys) {
      LoadMaskOfLastKeys(mask, row, sequence, tile);
    } else {
      LoadMask(mask, row, sequence, tile);
    }
    if (bytes == 1) {
      const LocalTensor<half> set = scratch_.work.ReinterpretCast<half>();
      BytesToHalves(set, mask, count);
      CompareHalves(choice_, set, AscendC::CMPMODE::GT, 0.0f, count);
      HideUnless(x, choice_, count);
    } else {
      const LocalTensor<float> bias = bytes == 2
                                          ? Widen(mask.ReinterpretCast<T>(), scratch_.work, count)
                                          : mask.ReinterpretCast<float>();
      AscendC::Add(x, x, bias, count);
      VectorBarrier();
    }
    masks_.FreeTensor(mask);
  }

  const Problem& p_;
  uint32_t pass_floats_;
  TileScratch scratch_;
  Interpreter interpreter_;
  BlockBits block_bits_;
  Band band_;
  LocalTensor<float> numerator_;  // A block of -2 * softcap.
  Bits choice_;
  AscendC::TQue<AscendC::TPosition::VECIN, 1> masks_;
};

}  // namespace ascend_ops::attention
