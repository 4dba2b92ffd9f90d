// Operations down the columns of a dense [rows, cols] tile of float or int32_t in UB. cols is a
// multiple of 8. Each halves or doubles the rows, so it issues log2(rows) contiguous instructions.
#pragma once

#include "torch_ascend_ops/detail/strided.h"

namespace ascend_ops {

template <typename T>
__aicore__ inline void CopyElements(const LocalTensor<T>& dst, const LocalTensor<T>& src,
                                    uint32_t count) {
  Apply<Binary::kSecond, T>({dst, 0}, {src, 0}, {src, 0}, 1, count);
}

// The elements of scratch that ReduceColumns needs.
__host_aicore__ inline constexpr uint32_t ColumnScratchElements(uint32_t rows, uint32_t cols) {
  return DivideUp(rows, 2) * cols;
}

// dst[col] = the pairwise sum (kAdd), maximum (kMax) or minimum (kMin) of a column of rows >= 1.
// dst and the scratch may each be src, which is otherwise left as it was.
template <Binary kOp, typename T>
__aicore__ inline void ReduceColumns(const LocalTensor<T>& dst, const LocalTensor<T>& src,
                                     const LocalTensor<T>& scratch, uint32_t rows, uint32_t cols) {
  if (rows == 1) CopyElements(dst, src, cols);
  for (bool first = true; rows > 1; first = false) {
    const uint32_t pairs = rows / 2;
    rows -= pairs;
    const LocalTensor<T>& from = first ? src : scratch;
    Apply<kOp, T>({rows == 1 ? dst : scratch, 0}, {from, 0}, {from[rows * cols], 0}, 1,
                  pairs * cols);
    if (first && rows > pairs) CopyElements(scratch[pairs * cols], src[pairs * cols], cols);
  }
}

// Makes every row after the first: data[row, col] = data[0, col] + row * step. It stops after
// `count` elements.
template <typename T>
__aicore__ inline void ExtendRows(const LocalTensor<T>& data, uint32_t count, uint32_t cols,
                                  T step) {
  for (uint32_t done = cols; done < count; done *= 2) {
    AscendC::Adds(data[done], data, step, Lesser(done, count - done));
    VectorBarrier();
    if (done < count - done) step += step;
  }
}

// data[i] = i * step, for at least 8 elements. CreateVecIndex would stall on the scalar unit and
// then issue an instruction per repeat.
template <typename T>
__aicore__ inline void Ramp(const LocalTensor<T>& data, uint32_t count, T step) {
  AscendC::Duplicate(data, static_cast<T>(0), kBlockFloats);
  VectorBarrier();
  constexpr uint32_t kLanesWithBit = 0xF0CCAA;  // A byte each for bits 0, 1 and 2 of the lane.
  for (uint32_t bit = 0; bit < 3; ++bit, step += step) {
    uint64_t lanes[2] = {(kLanesWithBit >> 8 * bit) & 0xFFu, 0};
    AscendC::Adds(data, data, step, lanes, 1, AscendC::UnaryRepeatParams());
    VectorBarrier();
  }
  ExtendRows(data, count, kBlockFloats, step);
}

}  // namespace ascend_ops
