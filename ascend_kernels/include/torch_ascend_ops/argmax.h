// The largest element of each row or column of a tile in UB and its index, for fused kernels:
//
//   constexpr TileShape kTile{rows, cols, valid_cols, Layout::kNd};
//   pipe.InitBuffer(scratch, ArgmaxScratchFloats(kTile) * sizeof(float));
//   ArgmaxRows(max, index, x, scratch.Get<float>(), kTile);
//
// The tile is ND, of float or int32_t, with room for a multiple of 64 elements. The first index
// wins a tie, NaN is largest, and -0 equals +0. Select is used, so the top 8 KiB of UB must be
// free.
//
// No instruction that returns an index is documented for NaN or signed zeros. So the maximum is
// found first, and then the lowest position that holds it.
#pragma once

#include "torch_ascend_ops/reduce.h"

namespace ascend_ops {

namespace detail {

__host__ __aicore__ inline constexpr uint32_t WholeRepeats(const TileShape& tile) {
  return RoundUp(tile.rows * tile.cols, kRepeatFloats);
}

// Room for one bit per element.
__host__ __aicore__ inline constexpr uint32_t MaskFloats(const TileShape& tile) {
  return RoundUp(WholeRepeats(tile) / 32, kBlockFloats);
}

// The scratch of the searches below. They keep a tile's worth of work, and after it whichever of
// these they need at the time: two masks, or the scratch of ReduceRows.
__host__ __aicore__ inline constexpr uint32_t ColumnSearchFloats(const TileShape& tile) {
  return WholeRepeats(tile) + 2 * MaskFloats(tile);
}

template <typename T>
__host__ __aicore__ inline constexpr uint32_t RowSearchFloats(const TileShape& tile) {
  const uint32_t reduce = kIsInteger<T> ? IntegerRowScratchElements(tile) : 0;
  return WholeRepeats(tile) +
         Greater(Greater(reduce, RowScratchFloats(tile)), 2 * MaskFloats(tile));
}

// The work holds each element's maximum. Returns a bit per element: whether it is that maximum.
template <typename T>
__aicore__ inline LocalTensor<uint8_t> MarkWinners(const LocalTensor<T>& src,
                                                   const LocalTensor<float>& scratch,
                                                   const TileShape& tile) {
  const uint32_t count = WholeRepeats(tile);
  const LocalTensor<uint8_t> winners = scratch[count].ReinterpretCast<uint8_t>();
  AscendC::Compare(winners, src, scratch.ReinterpretCast<T>(), AscendC::CMPMODE::EQ, count);
  if constexpr (!kIsInteger<T>) {  // A NaN equals nothing, but wherever there is one, it wins.
    const LocalTensor<uint16_t> words = winners.ReinterpretCast<uint16_t>();
    const LocalTensor<uint16_t> nan = scratch[count + MaskFloats(tile)].ReinterpretCast<uint16_t>();
    AscendC::CompareScalar(nan.ReinterpretCast<uint8_t>(), src, -kInfinity, AscendC::CMPMODE::GE,
                           count);
    VectorBarrier();
    AscendC::Not(nan, nan, count / 16);
    VectorBarrier();
    AscendC::Or(words, words, nan, count / 16);
  }
  VectorBarrier();
  return winners;
}

// Fills the work with each element's column maximum.
template <typename T>
__aicore__ inline void SpreadColumnMax(const LocalTensor<T>& src, const LocalTensor<float>& scratch,
                                       const TileShape& tile) {
  const LocalTensor<T> work = scratch.ReinterpretCast<T>();
  ReduceColumns<Binary::kMax>(work, src, work, tile.rows, tile.cols);
  ExtendRows(scratch.ReinterpretCast<int32_t>(), tile.rows * tile.cols, tile.cols, 0);
}

// Leaves `labels` in the work where there is a winner, and `otherwise` elsewhere.
__aicore__ inline void KeepWinners(const LocalTensor<uint8_t>& winners,
                                   const LocalTensor<float>& labels, float otherwise,
                                   const LocalTensor<float>& scratch, const TileShape& tile) {
  AscendC::Select(scratch, winners, labels, otherwise, AscendC::SELMODE::VSEL_TENSOR_SCALAR_MODE,
                  tile.rows * tile.cols);
  VectorBarrier();
}

__aicore__ inline void ToIntegers(const LocalTensor<int32_t>& data, uint32_t count) {
  AscendC::Cast(data, data.ReinterpretCast<float>(), AscendC::RoundMode::CAST_RINT, count);
  VectorBarrier();
}

// Positions are floats, which hold every index within a tile. They also serve any tile with the
// same cols and fewer rows, so a kernel that walks many tiles numbers them once.
__aicore__ inline void NumberAlongRows(const LocalTensor<float>& positions, const TileShape& tile) {
  Ramp(positions, tile.cols, 1.0f);
  ExtendRows(positions, tile.rows * tile.cols, tile.cols, 0.0f);
}

__aicore__ inline void NumberAlongColumns(const LocalTensor<float>& positions,
                                          const TileShape& tile) {
  AscendC::Duplicate(positions, 0.0f, tile.cols);
  VectorBarrier();
  ExtendRows(positions, tile.rows * tile.cols, tile.cols, 1.0f);
}

template <typename T>
__aicore__ inline void SearchRows(const LocalTensor<T>& max, const LocalTensor<int32_t>& index,
                                  const LocalTensor<T>& src, const LocalTensor<float>& positions,
                                  const LocalTensor<float>& scratch, const TileShape& tile) {
  const LocalTensor<float> rest = scratch[WholeRepeats(tile)];
  ReduceRows<Binary::kMax>(max, src, rest.ReinterpretCast<T>(), tile);
  const Lines<T> blocks{rest.ReinterpretCast<T>(), kBlockFloats, 0};
  SpreadOverBlocks(blocks.data, max, tile.rows);
  Apply<Binary::kSecond, T>({scratch.ReinterpretCast<T>(), tile.cols}, blocks, blocks, tile.rows,
                            tile.cols);
  KeepWinners(MarkWinners(src, scratch, tile), positions, kInfinity, scratch, tile);
  ReduceRows<Binary::kMin>(index.ReinterpretCast<float>(), scratch, rest, tile);
  ToIntegers(index, tile.rows);
}

template <typename T>
__aicore__ inline void SearchColumns(const LocalTensor<T>& max, const LocalTensor<int32_t>& index,
                                     const LocalTensor<T>& src, const LocalTensor<float>& positions,
                                     const LocalTensor<float>& scratch, const TileShape& tile) {
  SpreadColumnMax(src, scratch, tile);
  CopyElements(max, scratch.ReinterpretCast<T>(), tile.cols);
  KeepWinners(MarkWinners(src, scratch, tile), positions, kInfinity, scratch, tile);
  ReduceColumns<Binary::kMin>(index.ReinterpretCast<float>(), scratch, scratch, tile.rows,
                              tile.cols);
  ToIntegers(index, tile.cols);
}

}  // namespace detail

// The floats of scratch that suffice for any function below, with either element type.
__host__ __aicore__ inline constexpr uint32_t ArgmaxScratchFloats(const TileShape& tile) {
  return detail::WholeRepeats(tile) + detail::RowSearchFloats<int32_t>(tile);
}

// One result per row, over its valid_cols >= 1. max has room for a multiple of 8 rows.
template <typename T>
__aicore__ inline void ArgmaxRows(const LocalTensor<T>& max, const LocalTensor<int32_t>& index,
                                  const LocalTensor<T>& src, const LocalTensor<float>& scratch,
                                  const TileShape& tile) {
  detail::NumberAlongRows(scratch, tile);
  detail::SearchRows(max, index, src, scratch, scratch[detail::WholeRepeats(tile)], tile);
}

// One result for each of the tile's cols. Those of the padding mean nothing.
template <typename T>
__aicore__ inline void ArgmaxColumns(const LocalTensor<T>& max, const LocalTensor<int32_t>& index,
                                     const LocalTensor<T>& src, const LocalTensor<float>& scratch,
                                     const TileShape& tile) {
  detail::NumberAlongColumns(scratch, tile);
  detail::SearchColumns(max, index, src, scratch, scratch[detail::WholeRepeats(tile)], tile);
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
