// The steps behind argmax.h.
//
// No instruction that returns an index is documented for NaN or signed zeros. So the maximum is
// found first, and then the lowest label among the elements that equal it. Labels are positions,
// as floats. They depend on the tile's shape alone, so a kernel that walks many tiles makes them
// once, and they also serve a tile with fewer rows or valid columns.
#pragma once

#include "torch_ascend_ops/reduce.h"

namespace ascend_ops::detail {

// Room for a tile that Compare reads in whole repeats. Twice that keeps neighbouring tiles in step
// over the UB's banks.
__host_aicore__ inline constexpr uint32_t TileFloats(const TileShape& tile) {
  return RoundUp(tile.rows * tile.cols, kBankCycleFloats);
}

// Room for one bit per element.
__host_aicore__ inline constexpr uint32_t MaskFloats(const TileShape& tile) {
  return RoundUp(TileFloats(tile) / 32, kBlockFloats);
}

// A search's scratch is a tile of work, and then two masks or the scratch of ReduceRows.
__host_aicore__ inline constexpr uint32_t ColumnSearchFloats(const TileShape& tile) {
  return TileFloats(tile) + 2 * MaskFloats(tile);
}

// The work holds each element's maximum. Returns a bit per element: whether it is that maximum.
template <typename T>
__aicore__ inline LocalTensor<uint8_t> MarkWinners(const LocalTensor<T>& src,
                                                   const LocalTensor<float>& scratch,
                                                   const TileShape& tile) {
  const uint32_t count = RoundUp(tile.rows * tile.cols, kRepeatFloats);
  const LocalTensor<float> masks = scratch[TileFloats(tile)];
  const LocalTensor<uint8_t> winners = masks.ReinterpretCast<uint8_t>();
  AscendC::Compare(winners, src, scratch.ReinterpretCast<T>(), AscendC::CMPMODE::EQ, count);
  if constexpr (!kIsInteger<T>) {  // A NaN equals nothing, but wherever there is one, it wins.
    const LocalTensor<uint16_t> words = masks.ReinterpretCast<uint16_t>();
    const LocalTensor<uint16_t> nan = masks[MaskFloats(tile)].ReinterpretCast<uint16_t>();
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

// Fills the work with each element's column maximum.
template <typename T>
__aicore__ inline void SpreadColumnMax(const LocalTensor<T>& src, const LocalTensor<float>& scratch,
                                       const TileShape& tile) {
  const LocalTensor<T> work = scratch.ReinterpretCast<T>();
  ReduceColumns<Binary::kMax>(work, src, work, tile.rows, tile.cols);
  ExtendRows(scratch.ReinterpretCast<int32_t>(), tile.rows * tile.cols, tile.cols, 0);
}

// Makes TileFloats(tile) labels.
__aicore__ inline void LabelColumns(const LocalTensor<float>& labels, const TileShape& tile) {
  AscendC::Duplicate(labels, 0.0f, tile.cols);
  VectorBarrier();
  ExtendRows(labels, tile.rows * tile.cols, tile.cols, 1.0f);
}

template <typename T>
__aicore__ inline void SearchColumns(const LocalTensor<T>& max, const LocalTensor<int32_t>& index,
                                     const LocalTensor<T>& src, const LocalTensor<float>& labels,
                                     const LocalTensor<float>& scratch, const TileShape& tile) {
  SpreadColumnMax(src, scratch, tile);
  CopyElements(max, scratch.ReinterpretCast<T>(), tile.cols);
  KeepWinners(MarkWinners(src, scratch, tile), labels, kInfinity, scratch, tile);
  ReduceColumns<Binary::kMin>(index.ReinterpretCast<float>(), scratch, scratch, tile.rows,
                              tile.cols);
  ToIntegers(index, tile.cols);
}

// first[row] = the lowest label among the row's elements that are max[row].
template <typename T>
__aicore__ inline void FindInRows(const LocalTensor<float>& first, const LocalTensor<T>& max,
                                  const LocalTensor<T>& src, const LocalTensor<float>& labels,
                                  const LocalTensor<float>& scratch, const TileShape& tile) {
  const LocalTensor<float> rest = scratch[TileFloats(tile)];
  const Lines<T> blocks{rest.ReinterpretCast<T>(), kBlockFloats, 0};
  SpreadOverBlocks(blocks.data, max, tile.rows);
  Apply<Binary::kSecond, T>({scratch.ReinterpretCast<T>(), tile.cols}, blocks, blocks, tile.rows,
                            tile.cols);
  KeepWinners(MarkWinners(src, scratch, tile), labels, kInfinity, scratch, tile);
  ReduceRows<Binary::kMin>(first, scratch, rest, tile);
}

// Finding the winner takes five passes over the data where the maximum takes one. So long rows of
// floats are searched in two levels: among their blocks' maxima, and then in the winning block.
struct RowSearch {
  bool by_blocks;
  TileShape searched;  // The tile, or its blocks' maxima.
  // Two more tables of a block per row follow the labels: its lanes, and its row's first element.
  uint32_t lanes, row_starts, label_floats;
  uint32_t scratch_floats;
};

__host_aicore__ inline constexpr TileShape BlocksOf(const TileShape& tile) {
  return {tile.rows, DivideUp(tile.cols, kRepeatFloats) * kBlockFloats,
          DivideUp(tile.valid_cols, kBlockFloats), TileLayout::kNd};
}

__host_aicore__ inline constexpr TileShape BlockPerRow(const TileShape& tile) {
  return {tile.rows, kBlockFloats, kBlockFloats, TileLayout::kNd};
}

__host_aicore__ inline constexpr RowSearch PlanRowSearch(const TileShape& tile, bool integers) {
  const bool by_blocks = !integers && tile.cols >= 4 * kRepeatFloats;
  const TileShape searched = by_blocks ? BlocksOf(tile) : tile;
  const uint32_t size = TileFloats(searched), table = by_blocks ? TileFloats(BlockPerRow(tile)) : 0;
  const uint32_t reduce =
      Greater(RowScratchFloats(searched), integers ? IntegerRowScratchElements(tile) : 0);
  const uint32_t find = size + Greater(reduce, 2 * MaskFloats(searched));
  return {by_blocks,    searched,         size,
          size + table, size + 2 * table, find + (by_blocks ? size + table : 0)};
}

__aicore__ inline void LabelRows(const LocalTensor<float>& labels, const RowSearch& plan,
                                 const TileShape& tile) {
  const uint32_t cols = plan.searched.cols, table = tile.rows * kBlockFloats;
  Ramp(labels, cols, plan.by_blocks ? 8.0f : 1.0f);
  ExtendRows(labels, tile.rows * cols, cols, 0.0f);
  if (!plan.by_blocks) return;
  Ramp(labels[plan.lanes], kBlockFloats, 1.0f);
  ExtendRows(labels[plan.lanes], table, kBlockFloats, 0.0f);
  AscendC::Duplicate(labels[plan.row_starts], 0.0f, kBlockFloats);
  VectorBarrier();
  ExtendRows(labels[plan.row_starts], table, kBlockFloats, ToFloat(tile.cols));
}

__aicore__ inline void SearchByBlocks(const LocalTensor<float>& max,
                                      const LocalTensor<float>& first,
                                      const LocalTensor<float>& src,
                                      const LocalTensor<float>& labels,
                                      const LocalTensor<float>& scratch, const RowSearch& plan,
                                      const TileShape& tile) {
  const LocalTensor<float> values = scratch, columns = scratch[plan.lanes];
  const LocalTensor<float> work = scratch[plan.row_starts];
  ReduceToBlocks<Binary::kMax>(values, src, tile);
  ReduceRows<Binary::kMax>(max, values, work, BlocksOf(tile));
  FindInRows(first, max, values, labels, work, BlocksOf(tile));

  const uint32_t count = tile.rows * kBlockFloats;
  SpreadOverBlocks(columns, first, tile.rows);
  AscendC::Add(columns, columns, labels[plan.lanes], count);
  VectorBarrier();
  AscendC::Mins(columns, columns, ToFloat(tile.valid_cols - 1), count);  // Keeps off the padding.
  VectorBarrier();
  AscendC::Add(work, columns, labels[plan.row_starts], count);
  VectorBarrier();
  AscendC::Muls(work, work, ToFloat(sizeof(float)), count);
  VectorBarrier();
  ToIntegers(work.ReinterpretCast<int32_t>(), count);
  AscendC::Gather(values, src, work.ReinterpretCast<uint32_t>(), 0, count);
  VectorBarrier();
  FindInRows(first, max, values, columns, work, BlockPerRow(tile));
}

template <typename T>
__aicore__ inline void SearchRows(const LocalTensor<T>& max, const LocalTensor<int32_t>& index,
                                  const LocalTensor<T>& src, const LocalTensor<float>& labels,
                                  const LocalTensor<float>& scratch, const RowSearch& plan,
                                  const TileShape& tile) {
  const LocalTensor<float> first = index.ReinterpretCast<float>();
  if (!plan.by_blocks) {
    ReduceRows<Binary::kMax>(max, src, scratch[TileFloats(tile)].ReinterpretCast<T>(), tile);
    FindInRows(first, max, src, labels, scratch, tile);
  } else if constexpr (!kIsInteger<T>) {
    SearchByBlocks(max, first, src, labels, scratch, plan, tile);
  }
  ToIntegers(index, tile.rows);
}

}  // namespace ascend_ops::detail
