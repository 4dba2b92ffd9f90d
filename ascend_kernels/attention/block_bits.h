// Gives each score of a tile the state of its block, for tiles whose blocks differ.
#pragma once

#include "attention/tile.h"

namespace ascend_ops::attention {

// Beside the TileScratch, whose work tile has `floats` and whose staging has as many bytes.
__host_aicore__ inline uint32_t BlockBitsBytes(const Problem& p, uint32_t floats) {
  return p.blocks.states.address ? kMaxTilePitch * sizeof(float) + 2 * BitsBytes(floats) : 0;
}

class BlockBits {
 public:
  __aicore__ inline BlockBits(const Problem& problem, AscendC::TPipe& pipe, TileScratch& scratch,
                              uint32_t floats)
      : map_(problem.blocks), scratch_(scratch), floats_(floats) {
    if (!map_.states.address) return;
    offsets_ = Reserve<TPosition::VECCALC, float>(pipe, BlockBitsBytes(problem, floats));
    shown_ = offsets_[kMaxTilePitch].ReinterpretCast<uint8_t>();
    full_ = shown_[BitsBytes(floats)];
  }

  // Which scores of a tile of consecutive keys are visible. `in_partial` says that for partial
  // blocks, or is null if they hide nothing.
  __aicore__ inline Bits Visible(int64_t batch, const ScoreTile& tile, const Bits* in_partial) {
    const LocalTensor<half> states = scratch_.work.ReinterpretCast<half>()[floats_];
    SpreadStates(states, batch, tile);
    CompareHalves(shown_, states, AscendC::CMPMODE::GT, ToFloat(kHiddenBlock), tile.Floats());
    if (!in_partial) return shown_;
    CompareHalves(full_, states, AscendC::CMPMODE::EQ, ToFloat(kFullBlock), tile.Floats());
    const int32_t words = tile.Floats() / kWordBits;
    AscendC::Or(Words(full_), Words(full_), Words(*in_partial), words);
    VectorBarrier();
    AscendC::And(Words(shown_), Words(shown_), Words(full_), words);
    VectorBarrier();
    return shown_;
  }

 private:
  // One Gather for each row of blocks makes its first row of the tile, which the others copy.
  __aicore__ inline void SpreadStates(const LocalTensor<half>& to, int64_t batch,
                                      const ScoreTile& tile) {
    const uint32_t query = tile.query, key = tile.key;
    const uint32_t first_row = query / map_.queries, first_col = key / map_.keys;
    const uint32_t rows = (query + tile.rows - 1) / map_.queries - first_row + 1;
    const uint32_t cols = (key + tile.keys - 1) / map_.keys - first_col + 1;
    const uint32_t pitch = RoundUp(cols, kBlockBytes);
    LocalTensor<uint8_t> bytes = scratch_.staging.AllocTensor<uint8_t>();
    Load(bytes, RowOf<uint8_t>(map_.states, batch, tile.head, first_row)[first_col],
         {rows, cols, map_.states.token_stride, pitch});
    bytes = scratch_.Arrive(bytes);
    FindOffsets((first_col + 1) * map_.keys - key, tile.keys);
    const LocalTensor<half> blocks = scratch_.work.ReinterpretCast<half>();
    BytesToHalves(blocks, bytes, rows * pitch);
    scratch_.staging.FreeTensor(bytes);
    const uint32_t words = tile.pitch / 2;
    for (uint32_t block = 0, row = 0; block < rows; ++block) {
      const uint32_t end = Lesser((first_row + block + 1) * map_.queries - query, tile.rows);
      const LocalTensor<half> line = to[row * tile.pitch];
      AscendC::Gather(line, blocks[block * pitch], offsets_.ReinterpretCast<uint32_t>(), 0,
                      tile.keys);
      VectorBarrier();
      if (end - row > 1) {
        const LocalTensor<int32_t> first = line.ReinterpretCast<int32_t>();
        CopyLines<int32_t>({first[words], words}, {first, 0}, end - row - 1, words);
      }
      row = end;
    }
  }

  // The byte offset of each column's block among halves. The first block has `first_keys` columns.
  __aicore__ inline void FindOffsets(uint32_t first_keys, uint32_t keys) const {
    // Longer blocks look the same within a tile, and up to here float divides exactly.
    const int32_t block_keys = Lesser(map_.keys, kMaxTilePitch);
    const int32_t passed = block_keys - Lesser<int32_t>(first_keys, block_keys);
    const LocalTensor<int32_t> offsets = offsets_.ReinterpretCast<int32_t>();
    AscendC::Adds(offsets_, scratch_.ramp, ToFloat(passed) + 0.5f, keys);
    VectorBarrier();
    AscendC::Muls(offsets_, offsets_, 1.0f / ToFloat(block_keys), keys);
    VectorBarrier();
    AscendC::Cast(offsets, offsets_, AscendC::RoundMode::CAST_FLOOR, keys);
    VectorBarrier();
    AscendC::Muls(offsets, offsets, int32_t{sizeof(half)}, keys);
    VectorBarrier();
  }

  const BlockMap& map_;
  TileScratch& scratch_;
  uint32_t floats_;
  LocalTensor<float> offsets_;
  Bits shown_, full_;
};

}  // namespace ascend_ops::attention
