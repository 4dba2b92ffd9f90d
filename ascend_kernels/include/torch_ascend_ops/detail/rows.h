// Row-wise operations on a float32 tile in UB, in either layout: reduce, broadcast and pad.
//
// A column of statistics has one float per row, densely, and room for a multiple of 8. A row's
// result depends on its own valid columns and the layout alone.
#pragma once

#include "torch_ascend_ops/detail/columns.h"
#include "torch_ascend_ops/detail/short_lines.h"

namespace ascend_ops {

enum class TileLayout : uint32_t { kNd, kNz };

// ND is [rows, cols] with rows of a multiple of 32 bytes. NZ is [cols / 16, rows, 16].
struct TileShape {
  uint32_t rows;
  uint32_t cols;
  uint32_t valid_cols;  // Later columns are padding and may hold anything.
  TileLayout layout;
};

// The floats of scratch that ReduceRows and ApplyToRows need.
__host_aicore__ inline constexpr uint32_t RowScratchFloats(const TileShape& tile) {
  const uint32_t rows = RoundUp(tile.rows, kBlockFloats);
  if (tile.layout == TileLayout::kNz) {
    return Greater(tile.rows * DivideUp(tile.cols / kFractalCols, 2), rows) * kFractalCols;
  }
  return (tile.rows * DivideUp(tile.cols, kRepeatFloats) + rows) * kBlockFloats;
}

namespace detail {

// One value per block of an ND tile. A row of dst has a block for every 64 of its cols.
template <Binary kOp>
__aicore__ inline void ReduceToBlocks(const LocalTensor<float>& dst, const LocalTensor<float>& src,
                                      const TileShape& tile) {
  const uint32_t strips = DivideUp(tile.cols, kRepeatFloats);
  uint32_t col = 0;
  if (tile.cols % kRepeatFloats == 0) {  // The tile is one run of whole repeats.
    ReduceBlocks<kOp>(dst, 1, src, kRepeatBlocks, tile.rows * strips, kRepeatFloats);
    col = tile.valid_cols - tile.valid_cols % kRepeatFloats;  // A ragged strip is done again.
    if (col < tile.valid_cols) VectorBarrier();
  } else if (tile.rows < strips) {  // An instruction per row makes fewer than one per strip.
    col = tile.valid_cols - tile.valid_cols % kRepeatFloats;
    for (uint32_t row = 0; row < tile.rows; ++row) {
      ReduceBlocks<kOp>(dst[row * strips * kBlockFloats], 1, src[row * tile.cols], kRepeatBlocks,
                        col / kRepeatFloats, kRepeatFloats);
    }
  }
  for (; col < tile.valid_cols; col += kRepeatFloats) {
    ReduceBlocks<kOp>(dst[col / kBlockFloats], strips, src[col], tile.cols / kBlockFloats,
                      tile.rows, Lesser(tile.valid_cols - col, kRepeatFloats));
  }
  VectorBarrier();
}

// The same for 65 to 128 valid columns, into rows of two blocks whatever the tile's pitch.
template <Binary kOp>
__aicore__ inline void ReduceTwoStrips(const LocalTensor<float>& dst, const LocalTensor<float>& src,
                                       const TileShape& tile) {
  if (tile.valid_cols == tile.cols) {
    ReduceToBlocks<kOp>(dst, src, tile);
    return;
  }
  const uint32_t pitch = tile.cols / kBlockFloats;
  ReduceBlocks<kOp>(dst, 2, src, pitch, tile.rows, kRepeatFloats);
  ReduceBlocks<kOp>(dst[kBlockFloats], 2, src[kRepeatFloats], pitch, tile.rows,
                    tile.valid_cols - kRepeatFloats);
  VectorBarrier();
}

// Each level of BlockReduce leaves an eighth. The levels follow from valid_cols alone.
template <Binary kOp>
__aicore__ inline void ReduceNd(const LocalTensor<float>& dst, const LocalTensor<float>& src,
                                const LocalTensor<float>& scratch, const TileShape& tile) {
  if (tile.valid_cols <= kRepeatFloats) {
    ReduceLines<kOp>(dst, {src, tile.cols}, scratch, tile.rows, tile.valid_cols);
    return;
  }
  uint32_t width = DivideUp(tile.valid_cols, kBlockFloats);
  if (tile.valid_cols <= 2 * kRepeatFloats) {
    ReduceTwoStrips<kOp>(scratch, src, tile);
    ReduceBlockPairs<kOp>(dst, scratch, tile.rows, width);
    return;
  }
  ReduceToBlocks<kOp>(scratch, src, tile);
  const Lines<> partial{scratch, DivideUp(tile.cols, kRepeatFloats) * kBlockFloats};
  while (width > kRepeatFloats) {
    const uint32_t kept = RoundUp(DivideUp(width, 2), kRepeatFloats);
    Apply<kOp>(partial, partial, {scratch[kept], partial.pitch}, tile.rows, width - kept);
    width = kept;
  }
  ReduceLines<kOp>(dst, partial, scratch[tile.rows * partial.pitch], tile.rows, width);
}

// Folds the fractal columns in halves, down to one.
template <Binary kOp>
__aicore__ inline void ReduceNz(const LocalTensor<float>& dst, const LocalTensor<float>& src,
                                const LocalTensor<float>& scratch, const TileShape& tile) {
  if (tile.valid_cols <= kFractalCols) {
    ReduceLines<kOp>(dst, {src, kFractalCols}, scratch, tile.rows, tile.valid_cols);
    return;
  }
  const uint32_t size = tile.rows * kFractalCols;
  const uint32_t whole = tile.valid_cols / kFractalCols, ragged = tile.valid_cols % kFractalCols;
  ReduceColumns<kOp>(scratch, src, scratch, whole, size);
  const Lines<> rows{scratch, kFractalCols};
  if (ragged > 0) Apply<kOp>(rows, rows, {src[whole * size], kFractalCols}, tile.rows, ragged);
  ReduceBlockPairs<kOp>(dst, scratch, tile.rows, kFractalCols);
}

// A copy of blocks[row] for each repeat of an ND tile whose rows are whole repeats.
__aicore__ inline void SpreadOverRepeats(const LocalTensor<float>& dst,
                                         const LocalTensor<float>& blocks, const TileShape& tile) {
  const Lines<> per_row{blocks, kBlockFloats, 0};
  const uint32_t width = tile.cols / kRepeatBlocks;
  Apply<Binary::kSecond>({dst, width}, per_row, per_row, tile.rows, width);
}

// dst = src op blocks[row], where a row's value fills its block. A block for each repeat of the
// tile is laid out in `scratch`, so that one instruction covers all rows however wide they are.
template <Binary kOp>
__aicore__ inline void ApplyToNd(const LocalTensor<float>& dst, const LocalTensor<float>& src,
                                 const LocalTensor<float>& blocks,
                                 const LocalTensor<float>& scratch, const TileShape& tile) {
  constexpr uint32_t kFewStrips = 4;  // Up to here, an instruction per strip is no dearer.
  const Lines<> per_row{blocks, kBlockFloats, 0};
  if (tile.cols % kRepeatFloats != 0 || tile.valid_cols <= kFewStrips * kRepeatFloats) {
    Apply<kOp>({dst, tile.cols}, {src, tile.cols}, per_row, tile.rows, tile.valid_cols);
    return;
  }
  SpreadOverRepeats(scratch, blocks, tile);
  Apply<kOp>({dst, kRepeatFloats}, {src, kRepeatFloats}, {scratch, kBlockFloats, 0},
             tile.rows * tile.cols / kRepeatFloats, kRepeatFloats);
}

}  // namespace detail

// Repeats each of `rows` values over a block, and puts the blocks `stride` blocks apart. Both
// tensors have room for a multiple of 8 rows.
template <typename T>
__aicore__ inline void SpreadOverBlocks(const LocalTensor<T>& dst, const LocalTensor<T>& values,
                                        uint32_t rows, uint32_t stride = 1) {
  const AscendC::BrcbRepeatParams strides(stride, stride * kRepeatBlocks);
  for (uint32_t row = 0; row < rows; row += kMaxRepeats * kRepeatBlocks) {
    const uint8_t repeats = Lesser(DivideUp(rows - row, kRepeatBlocks), kMaxRepeats);
    AscendC::Brcb(dst[row * stride * (kBlockBytes / sizeof(T))], values[row], repeats, strides);
  }
  VectorBarrier();
}

namespace detail {

__aicore__ inline void SpreadOverBlockPairs(const LocalTensor<float>& dst,
                                            const LocalTensor<float>& values, uint32_t rows) {
  SpreadOverBlocks(dst, values, rows, 2);
  SpreadOverBlocks(dst[kBlockFloats], values, rows, 2);
}

}  // namespace detail

// dst[row] = the pairwise sum (kAdd), maximum (kMax) or minimum (kMin) of the row's valid columns.
template <Binary kOp>
__aicore__ inline void ReduceRows(const LocalTensor<float>& dst, const LocalTensor<float>& src,
                                  const LocalTensor<float>& scratch, const TileShape& tile) {
  static_assert(kOp == Binary::kAdd || kOp == Binary::kMax || kOp == Binary::kMin);
  if (tile.valid_cols == 0) {
    constexpr float kExtreme = kOp == Binary::kMax ? -kInfinity : kInfinity;
    AscendC::Duplicate(dst, kOp == Binary::kAdd ? 0.0f : kExtreme, tile.rows);
    VectorBarrier();
  } else if (tile.layout == TileLayout::kNd) {
    detail::ReduceNd<kOp>(dst, src, scratch, tile);
  } else {
    detail::ReduceNz<kOp>(dst, src, scratch, tile);
  }
}

// dst[row, col] = src[row, col] op values[row]. dst may be src. Its padding is left undefined.
template <Binary kOp>
__aicore__ inline void ApplyToRows(const LocalTensor<float>& dst, const LocalTensor<float>& src,
                                   const LocalTensor<float>& values,
                                   const LocalTensor<float>& scratch, const TileShape& tile) {
  // On rows of two repeats, an instruction per strip would read the banks that it has just written.
  // Two blocks for each row let one instruction run through the tile instead.
  constexpr uint32_t kRowsForOnePass = 16;
  const bool two_strips = tile.cols == 2 * kRepeatFloats && tile.valid_cols > kRepeatFloats;
  if (tile.layout == TileLayout::kNd && two_strips && tile.rows >= kRowsForOnePass) {
    detail::SpreadOverBlockPairs(scratch, values, tile.rows);
    Apply<kOp>({dst, kRepeatFloats}, {src, kRepeatFloats}, {scratch, kBlockFloats, 0},
               2 * tile.rows, kRepeatFloats);
  } else if (tile.layout == TileLayout::kNd) {
    SpreadOverBlocks(scratch, values, tile.rows);
    const uint32_t used = RoundUp(tile.rows, kBlockFloats) * kBlockFloats;
    detail::ApplyToNd<kOp>(dst, src, scratch, scratch[used], tile);
  } else {
    const uint32_t size = tile.rows * kFractalCols;
    detail::SpreadOverBlockPairs(scratch, values, tile.rows);
    Apply<kOp>({dst, size}, {src, size}, {scratch, 0}, DivideUp(tile.valid_cols, kFractalCols),
               size);
  }
}

__aicore__ inline void ZeroPadding(const LocalTensor<float>& data, const TileShape& tile) {
  if (tile.layout == TileLayout::kNd) {
    FillColumns<float>({data, tile.cols}, tile.rows, tile.valid_cols, tile.cols, 0.0f);
    return;
  }
  const uint32_t used = RoundUp(tile.valid_cols, kFractalCols);
  if (used != tile.valid_cols) {
    FillColumns<float>({data[(used - kFractalCols) * tile.rows], kFractalCols}, tile.rows,
                       tile.valid_cols % kFractalCols, kFractalCols, 0.0f);
  }
  FillColumns<float>({data, 0}, 1, used * tile.rows, tile.cols * tile.rows, 0.0f);
}

}  // namespace ascend_ops
