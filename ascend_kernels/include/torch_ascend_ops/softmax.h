// FlashAttention-2's online softmax step on a tile in UB, for use inside fused kernels:
//
//   constexpr SoftmaxTiling kTiling = MakeSoftmaxTiling({rows, cols, cols, TileLayout::kNd}, 2);
//   pipe.InitBuffer(scratch, SoftmaxScratchBytes(kTiling));
//   SoftmaxFlashV2(y, x, {sum, max, exp_max, tile_max}, scratch.Get<float>(), kTiling);
#pragma once

#include "torch_ascend_ops/convert.h"
#include "torch_ascend_ops/detail/rows.h"

namespace ascend_ops {

// A tile, and where its temporaries lie in the scratch, in floats. ReduceRows' comes first.
struct SoftmaxTiling {
  TileShape tile;
  uint32_t shift;
  uint32_t row_sums;
  uint32_t wide;  // The tile as float32, if it is 16-bit.
  uint32_t end;
};

// The scratch of a tiling also holds any tiling with no more rows and columns.
__host_aicore__ inline constexpr SoftmaxTiling MakeSoftmaxTiling(const TileShape& tile,
                                                                 uint32_t element_bytes) {
  const uint32_t column = RoundUp(tile.rows, kBlockFloats);
  const uint32_t shift = RowScratchFloats(tile), wide = shift + 2 * column;
  return {tile, shift, shift + column, wide,
          wide + (element_bytes == 2 ? tile.rows * tile.cols : 0)};
}

__host_aicore__ inline constexpr uint32_t SoftmaxScratchBytes(const SoftmaxTiling& tiling) {
  return tiling.end * sizeof(float);
}

// One float per row each, densely, with room for a multiple of 8 rows.
struct SoftmaxState {
  LocalTensor<float> sum;       // Updated in place.
  LocalTensor<float> max;       // Updated in place.
  LocalTensor<float> exp_max;   // Written: exp(old max - new max).
  LocalTensor<float> tile_max;  // Written.
};

// The state before the first tile: sum = 0, max = -inf.
__aicore__ inline void ResetSoftmaxState(const SoftmaxState& state, uint32_t rows) {
  AscendC::Duplicate(state.sum, 0.0f, rows);
  AscendC::Duplicate(state.max, -kInfinity, rows);
  VectorBarrier();
}

namespace detail {

// Takes tile_max into max and exp_max, and leaves in `shift` what is to be subtracted from the
// rows.
__aicore__ inline void UpdateMax(const SoftmaxState& state, const LocalTensor<float>& shift,
                                 uint32_t rows) {
  AscendC::Maxs(shift, state.tile_max, kLowestFloat,
                rows);  // Keeps -inf - -inf out of masked rows.
  VectorBarrier();
  AscendC::Max(shift, shift, state.max, rows);
  VectorBarrier();
  AscendC::Sub(state.exp_max, state.max, shift, rows);
  VectorBarrier();
  AscendC::Exp(state.exp_max, state.exp_max, rows);
  AscendC::Max(state.max, state.max, state.tile_max, rows);
  VectorBarrier();
}

// The same, and rescales the sum to the new maximum.
__aicore__ inline void RaiseMax(const SoftmaxState& state, const LocalTensor<float>& shift,
                                uint32_t rows) {
  UpdateMax(state, shift, rows);
  AscendC::Mul(state.sum, state.sum, state.exp_max, rows);
  VectorBarrier();
}

// y = exp(x - shift) in the valid columns. y may be x.
__aicore__ inline void ShiftedExp(const LocalTensor<float>& y, const LocalTensor<float>& x,
                                  const LocalTensor<float>& shift,
                                  const LocalTensor<float>& scratch, const TileShape& tile) {
  ApplyToRows<Binary::kSub>(y, x, shift, scratch, tile);
  AscendC::Exp(y, y, tile.rows * tile.cols);
  VectorBarrier();
}

// Writes y, and the sums of its rows before rounding into the scratch.
template <typename T>
__aicore__ inline void WriteExp(const LocalTensor<T>& y, const LocalTensor<float>& x,
                                const LocalTensor<float>& shift, const LocalTensor<float>& scratch,
                                const SoftmaxTiling& tiling) {
  const TileShape& tile = tiling.tile;
  const LocalTensor<float> wide = WideResult(y, scratch[sizeof(T) == 2 ? tiling.wide : 0]);
  ShiftedExp(wide, x, shift, scratch, tile);
  ZeroPadding(wide, tile);
  ReduceRows<Binary::kAdd>(scratch[tiling.row_sums], wide, scratch, tile);
  Narrow(y, wide, tile.rows * tile.cols);
}

template <typename T>
__aicore__ inline LocalTensor<float> WidenTile(const LocalTensor<T>& x,
                                               const LocalTensor<float>& scratch,
                                               const SoftmaxTiling& tiling) {
  return Widen(x, scratch[sizeof(T) == 2 ? tiling.wide : 0], tiling.tile.rows * tiling.tile.cols);
}

}  // namespace detail

// max' = maximum(max, rowmax(x)), y = exp(x - max'), sum' = exp(max - max') * sum + rowsum(y).
//
// T is float, half or bfloat16_t. y may be x, and is 0 in the padding. A row whose max' is -inf
// gives y = 0, sum' = 0 and exp_max = 0. Only the vector pipe is used, and none of Select's UB.
template <typename T>
__aicore__ inline void SoftmaxFlashV2(const LocalTensor<T>& y, const LocalTensor<T>& x,
                                      const SoftmaxState& state, const LocalTensor<float>& scratch,
                                      const SoftmaxTiling& tiling) {
  const LocalTensor<float> wide = detail::WidenTile(x, scratch, tiling);
  ReduceRows<Binary::kMax>(state.tile_max, wide, scratch, tiling.tile);
  detail::UpdateMax(state, scratch[tiling.shift], tiling.tile.rows);
  detail::WriteExp(y, wide, scratch[tiling.shift], scratch, tiling);
  AscendC::FusedMulAdd(state.sum, state.exp_max, scratch[tiling.row_sums], tiling.tile.rows);
  VectorBarrier();
}

}  // namespace ascend_ops
