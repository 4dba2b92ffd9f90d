// Host side: chooses the sparse matmul's Tiling for a problem and a chip.
#pragma once

#include "sparse/tiling.h"

namespace ascend_ops::sparse {

// The sizes that the vendor's own sparse matmul stays within.
constexpr int64_t kMaxTileRows = 512;
constexpr int64_t kMaxTileCols = 512;
constexpr int64_t kMaxBandTiles = 4;  // More cores than this on one address hold each other up.

// The bytes of x and the weight that a tile reads for each block of K.
inline int64_t BlockBytes(int64_t rows, int64_t cols) {
  return rows * kBlockCols + cols * (kRowValues + kRowIndexBytes);
}

// A rough figure from the documented rates, only for ranking tile shapes.
inline int64_t TileCycles(int64_t rows, int64_t cols, int64_t blocks) {
  constexpr int64_t kSetUpCycles = 300;
  const int64_t padded_rows = RoundUp(rows, kFractalRows);
  const int64_t load = blocks * BlockBytes(rows, cols) / kL2ReadRate;
  const int64_t feed =
      blocks * (BlockBytes(padded_rows, 0) / kL0ARate + BlockBytes(0, cols) / kL0BRate);
  const int64_t multiply = blocks * (padded_rows / kFractalRows) * (cols / kFractalRows);
  const int64_t store = rows * cols * int64_t{sizeof(int32_t)} / kL2WriteRate;
  return Greater(load, Greater(feed, multiply)) + store + kSetUpCycles;
}

// Picks the shape that leaves the busiest core with the least to do.
inline void ChooseTile(Tiling& t, int64_t cube_cores, int64_t blocks) {
  const int64_t most_rows = Lesser(RoundUp(t.m, kFractalRows), kMaxTileRows);
  const int64_t most_cols = Lesser(RoundUp(t.n, kFractalRows), kMaxTileCols);
  int64_t best = INT64_MAX;
  for (int64_t rows = kFractalRows; rows <= most_rows; rows += kFractalRows) {
    const int64_t row_tiles = DivideUp(t.m, rows);
    const int64_t widest = Lesser<int64_t>(most_cols, kL0ProductBytes / sizeof(int32_t) / rows);
    for (int64_t cols = kFractalRows; cols <= widest; cols += kFractalRows) {
      const int64_t col_tiles = DivideUp(t.n, cols);
      const int64_t rounds = DivideUp(row_tiles * col_tiles, cube_cores);
      const int64_t cycles = rounds * TileCycles(Lesser(rows, t.m), cols, blocks);
      if (cycles >= best) continue;
      best = cycles;
      t.tile_rows = rows;
      t.tile_cols = cols;
      t.row_tiles = row_tiles;
      t.col_tiles = col_tiles;
    }
  }
  t.cube_cores = Lesser(cube_cores, t.row_tiles * t.col_tiles);
}

// Both are as long as half of a buffer allows. Nothing overlaps the first load and the last
// multiplication, though, so a stage is kept to an eighth of K, or 512 columns.
inline void ChooseStages(Tiling& t, int64_t blocks) {
  const int64_t l0_block_bytes = Greater(t.tile_rows * kBlockCols, t.tile_cols * kRowValues);
  const int64_t fit = kL1Bytes / 2 / BlockBytes(t.tile_rows, t.tile_cols);
  const int64_t stage = Lesser(fit, Greater<int64_t>(blocks / 8, 8));
  t.step_blocks = Lesser(stage, kL0OperandBytes / 2 / l0_block_bytes);
  t.stage_blocks = stage - stage % t.step_blocks;
}

// A taller band makes fewer passes over the weight, if what the cores read at one time fits in L2.
inline void ChooseBand(Tiling& t, int64_t blocks, int64_t l2_bytes) {
  const auto overflow = [&](int64_t band) {
    const int64_t cols = DivideUp<int64_t>(t.cube_cores, band) * t.tile_cols;
    return Greater<int64_t>(blocks * BlockBytes(band * t.tile_rows, cols) - l2_bytes, 0);
  };
  t.band_tiles = 1;
  for (int64_t band = 2; band <= Lesser(t.row_tiles, kMaxBandTiles); ++band) {
    if (overflow(band) <= overflow(t.band_tiles)) t.band_tiles = band;
  }
}

inline VectorLayout LayOutVectorStep(uint32_t rows, uint32_t cols, uint32_t out_element_bytes) {
  const uint32_t line = cols * sizeof(float), matrix = rows * line;
  const uint32_t column = RoundUp(rows, kBlockFloats) * sizeof(float);
  VectorLayout layout;
  layout.weight_scale = matrix;
  layout.bias = layout.weight_scale + line;
  layout.x_scale = layout.bias + line;
  layout.wide_bias = matrix;
  layout.x_scale_blocks = layout.wide_bias + line;
  layout.sizes = {layout.x_scale + column, rows * cols * out_element_bytes,
                  layout.x_scale_blocks + column * kBlockFloats};
  return layout;
}

// False if UB cannot hold one row of a tile.
inline bool Plan(const SparseMatmulArgs& args, const AscendOpsDevice& device, Tiling& t) {
  t.m = args.m;
  t.n = args.n;
  t.k = args.k;
  t.x_pitch = args.x_pitch;
  t.x_scale_step = args.x_scale_step;
  t.has_bias = args.bias != nullptr;
  t.bias_dtype = args.bias_dtype;

  const int64_t blocks = DivideUp(args.k, kBlockCols);
  ChooseTile(t, device.cube_cores, blocks);
  ChooseStages(t, blocks);
  ChooseBand(t, blocks, device.l2_bytes);

  const auto layout = [&](int64_t rows) {
    return LayOutVectorStep(rows, t.tile_cols, ElementBytes(args.out_dtype));
  };
  const int64_t share = t.tile_rows / 2;
  const int64_t most = LargestThatFits(
      share, [&](int64_t rows) { return UbBytes(layout(rows).sizes) <= UsableUbBytes(device); });
  if (most == 0) return false;
  t.vector_rows = DivideUp(share, DivideUp(share, most));
  t.vector = layout(t.vector_rows);
  return true;
}

}  // namespace ascend_ops::sparse
