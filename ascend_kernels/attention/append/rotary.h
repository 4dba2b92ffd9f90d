// Rotary embedding of the heads of one token, in UB.
//
// Both pairings are one formula: y = x * cos + partner * sin * sign, where the partner is the other
// column of the pair, and the sign is -1 for a pair's first column and 1 for its second.
#pragma once

#include "torch_ascend_ops/detail/columns.h"

namespace ascend_ops::append {

class Rotary {
 public:
  // Of a scratch that serves tiles of `tile_floats`.
  __host_aicore__ static inline uint32_t ScratchFloats(uint32_t pairs, uint32_t tile_floats) {
    return 5 * LineFloats(pairs) + tile_floats;
  }

  __aicore__ inline Rotary(const LocalTensor<float>& scratch, uint32_t pairs)
      : pairs_(pairs),
        line_(LineFloats(pairs)),
        signs_(scratch),
        pair_offsets_(scratch[line_]),
        partner_offsets_(scratch[2 * line_]),
        cos_(scratch[3 * line_]),
        sin_(scratch[4 * line_]),
        partners_(scratch[5 * line_]) {}

  // Fills the scratch with each column's sign, pair and partner. Once is enough.
  __aicore__ inline void Prepare(bool interleaved) const {
    const LocalTensor<float>&columns = cos_, &pairs = sin_, &work = partners_;
    const float distance = interleaved ? 1.0f : ToFloat(pairs_);
    Ramp(columns, line_, 1.0f);
    // First signs_ is 0 for a pair's first column and 1 for its second.
    if (interleaved) {
      Scale(work, columns, 0.5f, 0.0f);
      AscendC::Cast(pairs, work, AscendC::RoundMode::CAST_FLOOR, line_);
      VectorBarrier();
      AddMultiple(signs_, columns, pairs, -2.0f);
    } else {
      Scale(signs_, columns, 1.0f, 1.0f - distance);
      AscendC::Maxs(signs_, signs_, 0.0f, line_);
      VectorBarrier();
      AscendC::Mins(signs_, signs_, 1.0f, line_);
      VectorBarrier();
      AddMultiple(pairs, columns, signs_, -distance);
    }
    ToOffsets(pair_offsets_, pairs);
    Scale(signs_, signs_, 2.0f, -1.0f);
    AddMultiple(work, columns, signs_, -distance);
    ToOffsets(partner_offsets_, work);
  }

  // Takes a row of each table.
  __aicore__ inline void SetAngles(const LocalTensor<float>& cos,
                                   const LocalTensor<float>& sin) const {
    AscendC::Gather(cos_, cos, pair_offsets_.ReinterpretCast<uint32_t>(), 0, 2 * pairs_);
    AscendC::Gather(sin_, sin, pair_offsets_.ReinterpretCast<uint32_t>(), 0, 2 * pairs_);
    VectorBarrier();
    AscendC::Mul(sin_, sin_, signs_, 2 * pairs_);
    VectorBarrier();
  }

  __aicore__ inline void Turn(const Lines<>& x, uint32_t rows) const {
    for (uint32_t row = 0; row < rows; ++row) {
      AscendC::Gather(partners_[row * x.pitch], x.data[row * x.pitch],
                      partner_offsets_.ReinterpretCast<uint32_t>(), 0, 2 * pairs_);
    }
    VectorBarrier();
    const Lines<> partners{partners_, x.pitch};
    Apply<Binary::kMul>(partners, partners, {sin_, 0}, rows, 2 * pairs_);
    Apply<Binary::kMul>(x, x, {cos_, 0}, rows, 2 * pairs_);
    Apply<Binary::kAdd>(x, x, partners, rows, 2 * pairs_);
  }

 private:
  __host_aicore__ static inline uint32_t LineFloats(uint32_t pairs) {
    return RoundUp(2 * pairs, kBlockFloats);
  }

  // to = from * factor + term
  __aicore__ inline void Scale(const LocalTensor<float>& to, const LocalTensor<float>& from,
                               float factor, float term) const {
    AscendC::Muls(to, from, factor, line_);
    VectorBarrier();
    AscendC::Adds(to, to, term, line_);
    VectorBarrier();
  }

  // to = a + b * factor
  __aicore__ inline void AddMultiple(const LocalTensor<float>& to, const LocalTensor<float>& a,
                                     const LocalTensor<float>& b, float factor) const {
    AscendC::Muls(to, b, factor, line_);
    VectorBarrier();
    AscendC::Add(to, to, a, line_);
    VectorBarrier();
  }

  // Gather counts bytes. `columns` is overwritten.
  __aicore__ inline void ToOffsets(const LocalTensor<float>& to,
                                   const LocalTensor<float>& columns) const {
    AscendC::Muls(columns, columns, 4.0f, line_);
    VectorBarrier();
    AscendC::Cast(to.ReinterpretCast<int32_t>(), columns, AscendC::RoundMode::CAST_RINT, line_);
    VectorBarrier();
  }

  uint32_t pairs_, line_;
  LocalTensor<float> signs_, pair_offsets_, partner_offsets_, cos_, sin_, partners_;
};

}  // namespace ascend_ops::append
