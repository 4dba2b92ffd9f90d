// Which weights dropout keeps, by the hash of api/attention.h.
#pragma once

#include "attention/tile.h"
#include "torch_ascend_ops/detail/rows.h"

namespace ascend_ops::attention {

// The hashes of this many queries and of a tile's keys are made together, and kept for the tiles
// that continue it downwards.
constexpr uint32_t kHashedRows = 64;
constexpr uint32_t kHashes = kHashedRows + kMaxTilePitch;

__host_aicore__ inline uint32_t DropoutBytes(const Problem& p, uint32_t tile_floats) {
  return p.dropout_seeds ? 4 * kHashes * sizeof(int32_t) + BitsBytes(tile_floats) : 0;
}

class Dropout {
 public:
  __aicore__ inline Dropout(const Problem& problem, AscendC::TPipe& pipe, uint32_t tile_floats)
      : p_(problem) {
    if (!p_.dropout_seeds) return;
    ramp_ = Reserve<TPosition::VECCALC, int32_t>(pipe, DropoutBytes(p_, tile_floats));
    hashes_ = ramp_[kHashes];
    row_blocks_ = hashes_[kHashes];
    spare_ = row_blocks_[kHashes];
    kept_ = spare_[kHashes].ReinterpretCast<uint8_t>();
    Ramp(ramp_, kMaxTilePitch, 1);
  }

  // For a tile of at most kHashedRows rows. `work` has room for its floats.
  __aicore__ inline Bits Kept(const Sequence& sequence, const ScoreTile& tile,
                              const LocalTensor<float>& work) {
    const Place place{sequence.query_batch, tile.head, sequence.first_query + tile.query,
                      sequence.first_slot + tile.key, tile.keys};
    if (!(place == next_) || row_ + tile.rows > kHashedRows) {
      Hash(sequence, tile);
      next_ = place;
      row_ = 0;
    }
    const LocalTensor<int32_t> draws = work.ReinterpretCast<int32_t>();
    Apply<Binary::kMul, int32_t>({draws, tile.pitch}, {hashes_[kHashedRows], 0},
                                 {row_blocks_[row_ * kBlockFloats], kBlockFloats, 0}, tile.rows,
                                 tile.pitch);
    next_.token += tile.rows;
    row_ += tile.rows;
    // An A2 orders only floats. Rounding down keeps each draw on its side of the threshold.
    AscendC::Cast(work, draws, AscendC::RoundMode::CAST_FLOOR, tile.Floats());
    VectorBarrier();
    AscendC::CompareScalar(kept_, work, p_.dropout_threshold, AscendC::CMPMODE::GE, tile.Floats());
    VectorBarrier();
    return kept_;
  }

 private:
  struct Place {
    int64_t batch, head, token, slot;
    uint32_t keys;

    __aicore__ inline bool operator==(const Place& other) const {
      return token == other.token && slot == other.slot && keys == other.keys &&
             head == other.head && batch == other.batch;
    }
  };

  static constexpr uint32_t kFirstFactor = 0x9E3779B9, kSecondFactor = 0xBB67AE85;

  __aicore__ inline static uint32_t Fold(uint32_t x) { return x ^ (x >> 16); }

  __aicore__ inline static uint32_t Mix(uint32_t x) {
    return Fold(Fold(Fold(x) * kFirstFactor) * kSecondFactor);
  }

  __aicore__ inline void Hash(const Sequence& sequence, const ScoreTile& tile) const {
    const uint32_t seed = ArrayAt<uint32_t>(p_.dropout_seeds).GetValue(sequence.query_batch);
    const uint32_t base = Mix(Mix(seed) + static_cast<uint32_t>(tile.head));
    const int32_t count = kHashedRows + tile.pitch;
    AscendC::Adds(hashes_, ramp_, static_cast<int32_t>(base + sequence.first_query + tile.query),
                  kHashedRows);
    for (uint32_t i = 0; i < tile.span_count; ++i) {
      const KeySpan span = tile.Span(i);
      AscendC::Adds(hashes_[kHashedRows + span.column], ramp_,
                    static_cast<int32_t>(Mix(base) + sequence.first_slot + span.key), span.keys);
    }
    VectorBarrier();
    for (uint32_t round = 0; round < 3; ++round) {
      FoldHashes(count);
      if (round == 2) break;
      const int32_t factor = static_cast<int32_t>(round ? kSecondFactor : kFirstFactor);
      AscendC::Muls(hashes_, hashes_, factor, count);
      VectorBarrier();
    }
    AscendC::Duplicate(spare_, 1, count);
    VectorBarrier();
    AscendC::Or(Halves(hashes_), Halves(hashes_), Halves(spare_), 2 * count);
    VectorBarrier();
    SpreadOverBlocks(row_blocks_, hashes_, kHashedRows);
  }

  // x ^ y = (x | y) - (x & y)
  __aicore__ inline void FoldHashes(int32_t count) const {
    const LocalTensor<int32_t>&upper = spare_, &common = row_blocks_;
    AscendC::ShiftRight(upper.ReinterpretCast<uint32_t>(), hashes_.ReinterpretCast<uint32_t>(), 16u,
                        count);
    VectorBarrier();
    AscendC::And(Halves(common), Halves(hashes_), Halves(upper), 2 * count);
    VectorBarrier();
    AscendC::Or(Halves(hashes_), Halves(hashes_), Halves(upper), 2 * count);
    VectorBarrier();
    AscendC::Sub(hashes_, hashes_, common, count);
    VectorBarrier();
  }

  // And and Or take 16-bit lanes only.
  __aicore__ inline static LocalTensor<uint16_t> Halves(const LocalTensor<int32_t>& x) {
    return x.ReinterpretCast<uint16_t>();
  }

  const Problem& p_;
  LocalTensor<int32_t> ramp_, hashes_, row_blocks_, spare_;  // Of kHashes each.
  Bits kept_;
  Place next_{-1, 0, 0, 0, 0};  // Where a tile that continues the last one starts.
  uint32_t row_ = 0;            // Its first row, among the hashed ones.
};

}  // namespace ascend_ops::attention
