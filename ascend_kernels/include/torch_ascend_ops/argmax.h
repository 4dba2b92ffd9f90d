// The largest element of each row or column of a tile in UB and its index, for fused kernels:
//
//   constexpr TileShape kTile{rows, cols, valid_cols, TileLayout::kNd};
//   pipe.InitBuffer(scratch, ArgmaxScratchFloats(kTile) * sizeof(float));
//   ArgmaxRows(max, index, x, scratch.Get<float>(), kTile);
//
// The tile is ND, of float or int32_t, with room for a multiple of 64 elements. The first index
// wins a tie, NaN is largest, and -0 equals +0. Select is used, so the top 8 KiB of UB must be
// free.
#pragma once

#include "torch_ascend_ops/detail/search.h"

namespace ascend_ops {

// The floats of scratch that suffice for any function below, with either element type.
__host_aicore__ inline constexpr uint32_t ArgmaxScratchFloats(const TileShape& tile) {
  const detail::RowSearch floats = detail::PlanRowSearch(tile, false);
  const detail::RowSearch integers = detail::PlanRowSearch(tile, true);  // Covers columns too.
  return Greater(floats.label_floats + floats.scratch_floats,
                 integers.label_floats + integers.scratch_floats);
}

// One result per row, over its valid_cols >= 1. max has room for a multiple of 8 rows.
template <typename T>
__aicore__ inline void ArgmaxRows(const LocalTensor<T>& max, const LocalTensor<int32_t>& index,
                                  const LocalTensor<T>& src, const LocalTensor<float>& scratch,
                                  const TileShape& tile) {
  const detail::RowSearch plan = detail::PlanRowSearch(tile, kIsInteger<T>);
  detail::LabelRows(scratch, plan, tile);
  detail::SearchRows(max, index, src, scratch, scratch[plan.label_floats], plan, tile);
}

// One result for each of the tile's cols. Those of the padding mean nothing.
template <typename T>
__aicore__ inline void ArgmaxColumns(const LocalTensor<T>& max, const LocalTensor<int32_t>& index,
                                     const LocalTensor<T>& src, const LocalTensor<float>& scratch,
                                     const TileShape& tile) {
  detail::LabelColumns(scratch, tile);
  detail::SearchColumns(max, index, src, scratch, scratch[detail::TileFloats(tile)], tile);
}

// Combines the results of several tiles, which are the rows of `max` and `index`, into their first
// rows. The indices count from a common origin, and are below 2^30.
template <typename T>
__aicore__ inline void MergeArgmax(const LocalTensor<T>& max, const LocalTensor<int32_t>& index,
                                   const LocalTensor<float>& scratch, const TileShape& tile) {
  const uint32_t count = tile.rows * tile.cols;
  detail::SpreadColumnMax(max, scratch, tile);
  const LocalTensor<uint8_t> winners = detail::MarkWinners(max, scratch, tile);
  CopyElements(max, scratch.ReinterpretCast<T>(), tile.cols);
  // Select takes no integers, so the losers get a penalty that puts them behind every winner.
  AscendC::Duplicate(scratch, 0.0f, count);
  VectorBarrier();
  detail::KeepWinners(winners, scratch, 1 << 30, scratch, tile);
  const LocalTensor<int32_t> ranks = scratch.ReinterpretCast<int32_t>();
  detail::ToIntegers(ranks, count);
  AscendC::Add(ranks, ranks, index, count);
  VectorBarrier();
  ReduceColumns<Binary::kMin>(index, ranks, ranks, tile.rows, tile.cols);
}

}  // namespace ascend_ops
