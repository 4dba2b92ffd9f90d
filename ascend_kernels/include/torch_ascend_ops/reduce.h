// Sum, mean, maximum and minimum of a tile in UB, for use inside fused kernels:
//
//   ReduceRows<Binary::kAdd>(sums, x, scratch, {rows, cols, valid_cols, TileLayout::kNd});
//   DivideBy(sums, valid_cols, scratch, rows);
//   ReduceColumns<Binary::kMin>(lowest, x, scratch, rows, cols);
//
// ReduceColumns is in detail/columns.h and the float ReduceRows in detail/rows.h. Widen 16-bit
// data first.
#pragma once

#include "torch_ascend_ops/convert.h"
#include "torch_ascend_ops/detail/columns.h"
#include "torch_ascend_ops/detail/rows.h"

namespace ascend_ops {

template <typename T>
constexpr bool kIsInteger = static_cast<T>(1) / 2 == 0;

namespace detail {

// What is left of `width` columns when the later ones are folded onto the earlier.
__host_aicore__ inline constexpr uint32_t FoldedWidth(uint32_t width) {
  return RoundUp(DivideUp(width, 2), kBlockFloats);
}

// GatherMask reads whole repeats.
__host_aicore__ inline constexpr uint32_t BlockPerRowElements(uint32_t rows) {
  return RoundUp(rows * kBlockFloats, kRepeatFloats);
}

// dst[row] = the reduction of block `row` of `blocks`, by combining neighbours three times.
template <Binary kOp>
__aicore__ inline void ReduceEachBlock(const LocalTensor<int32_t>& dst,
                                       const LocalTensor<int32_t>& blocks,
                                       const LocalTensor<int32_t>& scratch, uint32_t rows) {
  constexpr uint8_t kEvenLanes = 1, kOddLanes = 2;
  const LocalTensor<int32_t> even = scratch, odd = scratch[BlockPerRowElements(rows) / 2];
  for (uint32_t lanes = kBlockFloats; lanes > 1; lanes /= 2) {
    const uint16_t repeats = DivideUp(rows * lanes, kRepeatFloats);
    const AscendC::GatherMaskParams strides(1, repeats, kRepeatBlocks, 0);
    uint64_t gathered = 0;
    AscendC::GatherMask(even, blocks, kEvenLanes, false, 0, strides, gathered);
    AscendC::GatherMask(odd, blocks, kOddLanes, false, 0, strides, gathered);
    VectorBarrier();
    Apply<kOp, int32_t>({lanes == 2 ? dst : blocks, 0}, {even, 0}, {odd, 0}, 1, rows * lanes / 2);
  }
}

}  // namespace detail

// The elements of scratch that ReduceRows needs for int32_t.
__host_aicore__ inline constexpr uint32_t IntegerRowScratchElements(const TileShape& tile) {
  const uint32_t blocks = detail::BlockPerRowElements(tile.rows);
  return blocks + Greater(tile.rows * detail::FoldedWidth(tile.cols), blocks);
}

// ReduceRows for an ND tile of int32_t with valid_cols >= 1. A sum wraps. A2 has no reduction
// instruction for integers, so the rows are folded in halves.
template <Binary kOp>
__aicore__ inline void ReduceRows(const LocalTensor<int32_t>& dst, const LocalTensor<int32_t>& src,
                                  const LocalTensor<int32_t>& scratch, const TileShape& tile) {
  const LocalTensor<int32_t> work = scratch[detail::BlockPerRowElements(tile.rows)];
  const Lines<int32_t> blocks{scratch, kBlockFloats};
  const uint32_t work_pitch = detail::FoldedWidth(tile.valid_cols);
  uint32_t width = tile.valid_cols;
  for (bool first = true; first || width > kBlockFloats; first = false) {
    const uint32_t kept = detail::FoldedWidth(width), pairs = Greater(width, kept) - kept;
    const Lines<int32_t> from{first ? src : work, first ? tile.cols : work_pitch};
    const Lines<int32_t> to{kept == kBlockFloats ? scratch : work,
                            kept == kBlockFloats ? kBlockFloats : work_pitch};
    if (pairs < kept && (first || kept == kBlockFloats)) {  // Columns without a partner move too.
      const uint32_t start = pairs - pairs % kBlockFloats;
      const Lines<int32_t> single{from.data[start], from.pitch};
      Apply<Binary::kSecond, int32_t>({to.data[start], to.pitch}, single, single, tile.rows,
                                      kept - start);
    }
    if (pairs > 0) Apply<kOp, int32_t>(to, from, {from.data[kept], from.pitch}, tile.rows, pairs);
    width = kept;
  }
  constexpr int32_t kNeutral = kOp == Binary::kAdd   ? 0
                               : kOp == Binary::kMax ? INT32_MIN
                                                     : INT32_MAX;
  FillColumns<int32_t>(blocks, tile.rows, tile.valid_cols, kBlockFloats, kNeutral);
  detail::ReduceEachBlock<kOp>(dst, scratch, work, tile.rows);
}

// Turns `count` sums into means. Multiplying by the reciprocal would round twice. The scratch
// holds `count` floats.
__aicore__ inline void DivideBy(const LocalTensor<float>& sums, float divisor,
                                const LocalTensor<float>& scratch, uint32_t count) {
  AscendC::Duplicate(scratch, divisor, count);
  VectorBarrier();
  AscendC::Div(sums, sums, scratch, count);
  VectorBarrier();
}

}  // namespace ascend_ops
