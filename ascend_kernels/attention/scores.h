// Turns products q . k in UB into scores, in place: scale, soft cap, ALiBi, mask and the band of
// diagonals. The band's mask is made on the core.
#pragma once

#include "attention/sequence.h"
#include "torch_ascend_ops/convert.h"
#include "torch_ascend_ops/detail/columns.h"

namespace ascend_ops::attention {

// Consecutive queries of one head, against consecutive keys. Both count from the sequence's first.
struct ScoreTile {
  int64_t head, query, key;
  uint32_t rows, keys;
  uint32_t pitch;  // A multiple of 64, below 2048. Columns past `keys` may hold anything.
};

// tanh by way of exp is off by about 2^-23, which the cap multiplies. Past this, a series takes
// over near 0.
constexpr float kLargestPlainCap = 128;

// Whether Scores needs a second tile to work in.
__host__ __aicore__ inline bool NeedsWorkTile(const Problem& p) {
  return p.alibi_slopes || p.mask_bytes == 1 || p.mask_bytes == 2 || p.softcap > kLargestPlainCap;
}

constexpr uint32_t kDiagonalRows = 16;
constexpr uint32_t kDiagonalFloats = kDiagonalRows * kRepeatFloats;

__host__ __aicore__ inline constexpr uint32_t ChoiceBytes(uint32_t tile_floats) {
  return RoundUp(Greater(tile_floats, kDiagonalFloats) / 8, kBlockBytes);
}

// The UB that Scores takes from the TPipe for tiles of up to rows * pitch = `tile_floats`, a
// multiple of 128. It also uses Select's reserve.
__host__ __aicore__ inline uint32_t ScoresBytes(const Problem& p, uint32_t tile_floats) {
  return (kDiagonalFloats + kBlockFloats) * sizeof(float) + ChoiceBytes(tile_floats) +
         tile_floats * (p.mask_bytes + (NeedsWorkTile(p) ? sizeof(float) : 0));
}

// T is the inputs' type.
template <typename T>
class Scores {
 public:
  __aicore__ inline Scores(const Problem& problem, AscendC::TPipe& pipe, uint32_t tile_floats)
      : p_(problem) {
    AscendC::TBuf<AscendC::TPosition::VECCALC> constants, choice, work;
    pipe.InitBuffer(constants, (kDiagonalFloats + kBlockFloats) * sizeof(float));
    pipe.InitBuffer(choice, ChoiceBytes(tile_floats));
    diagonals_ = constants.Get<float>();
    numerator_ = diagonals_[kDiagonalFloats];
    choice_ = choice.Get<uint8_t>();
    if (NeedsWorkTile(p_)) {
      pipe.InitBuffer(work, tile_floats * sizeof(float));
      work_ = work.Get<float>();
    }
    if (p_.mask_bytes) pipe.InitBuffer(masks_, 1, tile_floats * p_.mask_bytes);
    AscendC::Duplicate(numerator_, -2 * p_.softcap, kBlockFloats);
    Ramp(diagonals_, kRepeatFloats, 1.0f);
    ExtendRows(diagonals_, kDiagonalFloats, kRepeatFloats, -1.0f);
  }

  // The scale and the soft cap, on `count` products, a multiple of 64.
  __aicore__ inline void Scale(const LocalTensor<float>& x, uint32_t count) const {
    const bool capped = p_.softcap > 0, series = p_.softcap > kLargestPlainCap;
    AscendC::Muls(x, x, capped ? 2 * p_.scale_over_cap : p_.scale, count);
    VectorBarrier();
    if (series) CapBySeries(x, count);
    if (capped) CapByExp(x, count);
    if (series) {
      AscendC::Select(x, choice_, work_, x, AscendC::SELMODE::VSEL_TENSOR_TENSOR_MODE, count);
      VectorBarrier();
    }
  }

  // All that comes after Scale. A hidden score becomes -inf, even if it was NaN.
  __aicore__ inline void Bias(const LocalTensor<float>& x, const Sequence& sequence,
                              const ScoreTile& tile) {
    const int64_t corner = tile.key - tile.query - sequence.shift;  // The diagonal of x[0].
    if (p_.alibi_slopes) AddAlibi(x, sequence, tile, corner);
    if (p_.mask_bytes == 1) ApplyMask<uint8_t>(x, sequence, tile);
    if (p_.mask_bytes == 2) ApplyMask<T>(x, sequence, tile);
    if (p_.mask_bytes == 4) ApplyMask<float>(x, sequence, tile);
    for (uint32_t row = 0; row < tile.rows; row += kDiagonalRows) {
      const Lines<> lines{x[row * tile.pitch], tile.pitch};
      const uint32_t rows = Lesser(tile.rows - row, kDiagonalRows);
      HideAfter(lines, rows, tile.keys, p_.max_diagonal - corner + row);
      HideBefore(lines, rows, tile.keys, p_.min_diagonal - corner + row);
    }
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
    AscendC::Mul(work_, x, x, count);
    VectorBarrier();
    AscendC::CompareScalar(choice_, work_, 1.0f / 64, AscendC::CMPMODE::LT, count);
    VectorBarrier();
    AscendC::Muls(work_, work_, p_.softcap * (-1.0f / 24), count);
    VectorBarrier();
    AscendC::Adds(work_, work_, p_.softcap * 0.5f, count);
    VectorBarrier();
    AscendC::Mul(work_, work_, x, count);
    VectorBarrier();
  }

  __aicore__ inline void AddAlibi(const LocalTensor<float>& x, const Sequence& sequence,
                                  const ScoreTile& tile, int64_t corner) const {
    constexpr int32_t kSplit = 1 << 20;  // The distance may need more than 32 bits.
    const int64_t first = corner - p_.alibi_diagonal;
    const float distance = ToFloat(static_cast<int32_t>(first / kSplit)) * ToFloat(kSplit) +
                           ToFloat(static_cast<int32_t>(first % kSplit));
    const float slope =
        ArrayAt<float>(p_.alibi_slopes).GetValue(sequence.index * p_.alibi_pitch + tile.head);
    const uint32_t count = tile.rows * tile.pitch;
    AscendC::Adds(work_, diagonals_, distance, kRepeatFloats);
    VectorBarrier();
    ExtendRows(work_, tile.pitch, kRepeatFloats, ToFloat(kRepeatFloats));
    ExtendRows(work_, count, tile.pitch, -1.0f);
    AscendC::Abs(work_, work_, count);
    VectorBarrier();
    AscendC::Muls(work_, work_, slope, count);
    VectorBarrier();
    AscendC::Sub(x, x, work_, count);
    VectorBarrier();
  }

  template <typename M>
  __aicore__ inline void ApplyMask(const LocalTensor<float>& x, const Sequence& sequence,
                                   const ScoreTile& tile) {
    const uint32_t count = tile.rows * tile.pitch;
    const GlobalTensor<M> row =
        RowOf<M>(p_.mask, sequence.query_batch, tile.head, sequence.first_query + tile.query);
    LocalTensor<M> mask = masks_.template AllocTensor<M>();
    const bool one_row = p_.mask.token_stride == 0;  // As in a mask of padded keys.
    Load(mask, row[sequence.first_slot + tile.key],
         {one_row ? 1 : tile.rows, tile.keys, p_.mask.token_stride, tile.pitch});
    masks_.EnQue(mask);
    mask = masks_.template DeQue<M>();
    if (one_row) {
      const uint32_t words = tile.pitch * sizeof(M) / sizeof(int32_t);
      ExtendRows(mask.template ReinterpretCast<int32_t>(), tile.rows * words, words, 0);
    }
    if constexpr (sizeof(M) == 1) {
      const LocalTensor<half> set = work_.ReinterpretCast<half>();
      AscendC::Cast(set, mask, AscendC::RoundMode::CAST_NONE, count);
      VectorBarrier();
      AscendC::CompareScalar(choice_, set, static_cast<half>(0.0f), AscendC::CMPMODE::GT,
                             RoundUp(count, 2 * kRepeatFloats));
      VectorBarrier();
      AscendC::Select(x, choice_, x, -kInfinity, AscendC::SELMODE::VSEL_TENSOR_SCALAR_MODE, count);
    } else {
      AscendC::Add(x, x, Widen(mask, work_, count), count);
    }
    VectorBarrier();
    masks_.FreeTensor(mask);
  }

  // Hides the columns after last + row. Only the strips of 64 that the edge crosses need a Select.
  __aicore__ inline void HideAfter(const Lines<>& x, uint32_t rows, uint32_t keys,
                                   int64_t last) const {
    if (last + 1 >= keys) return;
    const uint32_t end = RoundUp(keys, kRepeatFloats);
    uint32_t col = Greater<int64_t>(last + 1, 0) / kRepeatFloats * kRepeatFloats;
    for (; col < end && col < last + rows; col += kRepeatFloats) {
      KeepInStrip(x, rows, col, AscendC::CMPMODE::LE, last);
    }
    FillColumns(x, rows, col, end, -kInfinity);
  }

  // Hides the columns before first + row.
  __aicore__ inline void HideBefore(const Lines<>& x, uint32_t rows, uint32_t keys,
                                    int64_t first) const {
    if (first + rows <= 1) return;
    const uint32_t end = RoundUp(keys, kRepeatFloats);
    uint32_t col = Lesser<int64_t>(Greater<int64_t>(first, 0), end) / kRepeatFloats * kRepeatFloats;
    FillColumns(x, rows, 0, col, -kInfinity);
    for (; col < end && col + 1 < first + rows; col += kRepeatFloats) {
      KeepInStrip(x, rows, col, AscendC::CMPMODE::GE, first);
    }
  }

  // Keeps the scores of a strip whose column - row compares so with `edge`.
  __aicore__ inline void KeepInStrip(const Lines<>& x, uint32_t rows, uint32_t col,
                                     AscendC::CMPMODE mode, int64_t edge) const {
    AscendC::CompareScalar(choice_, diagonals_, ToFloat(static_cast<int32_t>(edge - col)), mode,
                           rows * kRepeatFloats);
    VectorBarrier();
    const uint8_t stride = x.pitch / kBlockFloats;
    AscendC::Select(x.data[col], choice_, x.data[col], -kInfinity,
                    AscendC::SELMODE::VSEL_TENSOR_SCALAR_MODE, uint64_t{kRepeatFloats},
                    static_cast<uint8_t>(rows),
                    AscendC::BinaryRepeatParams(1, 1, 1, stride, stride, stride));
    VectorBarrier();
  }

  const Problem& p_;
  AscendC::TQue<AscendC::TPosition::VECIN, 1> masks_;
  LocalTensor<float> diagonals_;  // [kDiagonalRows, 64] of column - row.
  LocalTensor<float> numerator_;  // A block of -2 * softcap.
  LocalTensor<float> work_;
  LocalTensor<uint8_t> choice_;  // Select's bits.
};

}  // namespace ascend_ops::attention
