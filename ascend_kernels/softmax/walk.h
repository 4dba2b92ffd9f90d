// How the forward and backward kernels cut a matrix into tiles, and the order of a core's tiles.
//
// Cores share out the rows. Rows that fit UB take one step per tile. Longer rows are cut into
// chunks and visited twice: a scan gathers what the whole row needs, and a second pass writes.
#pragma once

#include "api/softmax.h"
#include "common/copy.h"
#include "common/pipeline.h"
#include "common/tiling.h"
#include "torch_ascend_ops/detail/rows.h"

namespace ascend_ops {

struct SoftmaxGrid {
  SoftmaxShape shape;
  int64_t chunks;  // Per row.
  uint32_t cores;
  TileShape tile;  // The largest, as it lies in UB.
};

// `buffers(tile)` gives a tile's BufferSizes. The chunks depend on the row length and the layout
// alone, so a row's bits do not depend on how many rows there are.
template <typename Buffers>
SoftmaxGrid MakeSoftmaxGrid(const SoftmaxShape& shape, const AscendOpsDevice& device,
                            Buffers buffers) {
  constexpr int64_t kBurstRows = 8;        // An NZ burst is 16 columns wide, so it needs height.
  constexpr int64_t kFlatCols = 256;       // Wider rows are padded to whole repeats.
  constexpr int64_t kChunkUnit = 128;      // Chunks start on 256 bytes or more.
  constexpr int64_t kMinTileBytes = 8192;  // Smaller tiles cost more in overhead than they hide.
  constexpr int64_t kMinSteps = 8;         // The first load and the last store overlap nothing.

  const bool nz = shape.nz_rows > 0;
  const int64_t element_bytes = ElementBytes(shape.dtype), ub = UsableUbBytes(device);
  const auto tile = [&](int64_t rows, int64_t cols) {
    const uint32_t width = static_cast<uint32_t>(cols);
    return TileShape{static_cast<uint32_t>(rows), width, width,
                     nz ? TileLayout::kNz : TileLayout::kNd};
  };
  const auto fits = [&](int64_t rows, int64_t cols) {
    return UbBytes(buffers(tile(rows, cols))) <= ub;
  };

  const int64_t widest = kChunkUnit * LargestThatFits(ub / kChunkUnit, [&](int64_t units) {
                           return fits(nz ? kBurstRows : 1, units * kChunkUnit);
                         });
  const int64_t all_cols = Greater<int64_t>(shape.cols, 1), chunks = DivideUp(all_cols, widest);
  int64_t unit = nz ? kFractalCols : kBlockBytes / element_bytes;
  if (!nz && all_cols > kFlatCols) unit = kRepeatFloats;
  const int64_t cols = RoundUp(DivideUp(all_cols, chunks), chunks > 1 ? kChunkUnit : unit);

  const int64_t min_rows =
      Greater(DivideUp(kMinTileBytes, cols * element_bytes), nz ? kBurstRows : 1);
  const int64_t cores = Lesser(device.cores, DivideUp(shape.rows, min_rows));
  const int64_t core_rows = DivideUp(shape.rows, cores);
  const int64_t wanted = Lesser(Greater(DivideUp(core_rows, kMinSteps), min_rows), core_rows);
  const int64_t rows =
      LargestThatFits(Lesser(wanted, ub / cols), [&](int64_t n) { return fits(n, cols); });
  return {shape, DivideUp(all_cols, cols), static_cast<uint32_t>(cores), tile(rows, cols)};
}

struct SoftmaxStep {
  int64_t row, col;  // Of the tile's first element.
  uint32_t cols;     // In global memory.
  TileShape tile;    // In UB.
  bool scans, stores;
  bool first, last;  // Among the row's chunks.
};

class SoftmaxWalk {
 public:
  using Step = SoftmaxStep;

  __aicore__ inline explicit SoftmaxWalk(const SoftmaxGrid& grid)
      : grid_(grid), rows_(ShareOfThisCore(grid.shape.rows)) {}

  __aicore__ inline bool Next(Step& step) {
    if (rows_.begin == rows_.end) return false;
    const SoftmaxShape& shape = grid_.shape;
    int64_t rows = Lesser<int64_t>(grid_.tile.rows, rows_.end - rows_.begin);
    if (shape.nz_rows > 0) rows = Lesser(rows, shape.nz_rows - rows_.begin % shape.nz_rows);
    step.row = rows_.begin;
    step.col = chunk_ * grid_.tile.cols;
    step.cols = Lesser<int64_t>(grid_.tile.cols, shape.cols - step.col);
    step.tile = grid_.tile;
    step.tile.rows = rows;
    step.tile.valid_cols =
        Lesser<int64_t>(step.cols, Greater<int64_t>(shape.valid_cols - step.col, 0));
    step.scans = !second_pass_;
    step.stores = second_pass_ || grid_.chunks == 1;
    step.first = chunk_ == 0;
    step.last = ++chunk_ == grid_.chunks;
    if (step.last) {
      chunk_ = 0;
      second_pass_ = !step.stores;
      if (step.stores) rows_.begin += rows;
    }
    return true;
  }

 protected:
  __aicore__ inline int64_t EndRow() const { return rows_.end; }

  // Padding is not read, beyond the fractal that holds the last valid column.
  template <typename T>
  __aicore__ inline void LoadTile(const LocalTensor<T>& ub, GM_ADDR matrix, int64_t pitch,
                                  const Step& step) const {
    if (step.tile.valid_cols == 0) return;
    Load(ub, Global<T>(matrix)[Offset(step, pitch)], Area(step, pitch, step.tile.valid_cols));
  }

  template <typename T>
  __aicore__ inline void StoreTile(GM_ADDR matrix, int64_t pitch, const LocalTensor<T>& ub,
                                   const Step& step) const {
    if (step.cols == 0) return;
    Store(Global<T>(matrix)[Offset(step, pitch)], ub, Area(step, pitch, step.cols));
  }

 private:
  __aicore__ inline int64_t Offset(const Step& step, int64_t pitch) const {
    const int64_t height = grid_.shape.nz_rows;
    if (height == 0) return step.row * pitch + step.col;
    const int64_t row = step.row % height;
    return (step.row - row) * grid_.shape.cols + step.col * height + row * kFractalCols;
  }

  __aicore__ inline Rectangle Area(const Step& step, int64_t pitch, uint32_t cols) const {
    if (grid_.shape.nz_rows == 0) return {step.tile.rows, cols, pitch, step.tile.cols};
    const uint32_t size = step.tile.rows * kFractalCols;
    return {DivideUp(cols, kFractalCols), size, grid_.shape.nz_rows * kFractalCols, size};
  }

  const SoftmaxGrid& grid_;
  Range rows_;  // Those not yet finished.
  int64_t chunk_ = 0;
  bool second_pass_ = false;
};

// total += part, with Kahan's compensation: a row may have any number of chunks. Overwrites part.
__aicore__ inline void AddCompensated(const LocalTensor<float>& total,
                                      const LocalTensor<float>& error,
                                      const LocalTensor<float>& part, uint32_t rows) {
  AscendC::Add(part, part, error, rows);
  VectorBarrier();
  AscendC::Adds(error, total, 0.0f, rows);
  VectorBarrier();
  AscendC::Add(total, total, part, rows);
  VectorBarrier();
  AscendC::Sub(error, error, total, rows);
  VectorBarrier();
  AscendC::Add(error, error, part, rows);
  VectorBarrier();
}

}  // namespace ascend_ops
