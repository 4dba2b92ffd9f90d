// How the sparse matmul is cut up. The output is a grid of tiles; a cube core computes a tile's
// int32 product over all of K, and its two vector cores turn that into the result.
#pragma once

#include "api/sparse.h"
#include "common/handover.h"
#include "common/pipeline.h"
#include "common/tiling.h"

namespace ascend_ops::sparse {

// A fractal of packed values covers one block of the stored weight.
static_assert(kFractalRows == kSparseBlockRows);
constexpr uint32_t kBlockCols = kSparseBlockCols;
constexpr uint32_t kRowValues = kSparseRowValues;
constexpr uint32_t kRowIndexBytes = kSparseRowIndexBytes;

// Each cube core has this many tiles of workspace, which it fills in turn.
constexpr uint32_t kWorkspaceSlots = 2;

// Offsets in bytes within the vector cores' input and scratch buffers. A matrix is at 0 in both.
struct VectorLayout {
  uint32_t weight_scale, bias, x_scale;
  uint32_t wide_bias, x_scale_blocks;
  BufferSizes sizes;
};

struct Tiling {
  int64_t m, n, x_pitch;
  uint32_t k;
  uint32_t x_scale_step;
  bool has_bias;
  int32_t bias_dtype;

  uint32_t tile_rows, tile_cols;  // Multiples of 16.
  int64_t row_tiles, col_tiles;
  uint32_t cube_cores;
  uint32_t band_tiles;  // The output is walked in bands this many tiles high.

  uint32_t stage_blocks;  // Of K, in one load into L1.
  uint32_t step_blocks;   // Of K, in one multiplication.
  uint32_t vector_rows;   // In one step of a vector core.
  VectorLayout vector;
};

struct Tile {
  int64_t row, col;
  uint32_t rows, cols;
  uint32_t padded_rows, padded_cols;  // To whole fractals.
  uint32_t slot;
  int64_t workspace_offset;  // In elements, of its product: [rows, padded_cols].
};

// One cube core's tiles, in order. The cores take consecutive tiles down a band and then along it,
// so at any time they share a compact window of x and the weight, which L2 holds. Every other band
// runs backwards, starting with the part of the weight that the band before has left there.
class TileWalk {
 public:
  __aicore__ inline TileWalk(const Tiling& tiling, uint32_t cube_core)
      : t_(tiling), cube_core_(cube_core) {}

  __aicore__ inline bool Next(Tile& tile) {
    const int64_t number = count_ * t_.cube_cores + cube_core_;
    if (number >= t_.row_tiles * t_.col_tiles) return false;
    const int64_t band = number / (t_.band_tiles * t_.col_tiles), top = band * t_.band_tiles;
    const int64_t height = Lesser<int64_t>(t_.band_tiles, t_.row_tiles - top);
    const int64_t in_band = number - top * t_.col_tiles, along = in_band / height;
    tile.row = (top + in_band % height) * t_.tile_rows;
    tile.col = (band % 2 == 0 ? along : t_.col_tiles - 1 - along) * t_.tile_cols;
    tile.rows = Lesser<int64_t>(t_.tile_rows, t_.m - tile.row);
    tile.cols = Lesser<int64_t>(t_.tile_cols, t_.n - tile.col);
    tile.padded_rows = RoundUp(tile.rows, kFractalRows);
    tile.padded_cols = RoundUp(tile.cols, kFractalRows);
    tile.slot = count_++ % kWorkspaceSlots;
    tile.workspace_offset =
        (cube_core_ * kWorkspaceSlots + tile.slot) * t_.tile_rows * t_.tile_cols;
    return true;
  }

 private:
  const Tiling& t_;
  uint32_t cube_core_;
  int64_t count_ = 0;
};

__aicore__ inline Handover SlotFilled(uint32_t slot) { return Handover(slot); }
__aicore__ inline Handover SlotRead(uint32_t slot) { return Handover(kWorkspaceSlots + slot); }

}  // namespace ascend_ops::sparse
