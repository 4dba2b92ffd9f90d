// What the softmax kernels share: how rows are addressed, and how they are dealt out to threads.
#pragma once

#include "api/softmax.h"
#include "cpu/parallel.h"
#include "cpu/simd/math.h"

namespace ascend_ops::ASCEND_OPS_ISA {

// Columns summed in float32 before the total moves to a double: 16 terms for each accumulator, so
// the error does not grow with the row.
constexpr int64_t kSumSpan = 16 * kChains * kLanes;

// Both layouts store a row as runs of 16 columns, so a vector never straddles two runs.
class RowLayout {
 public:
  explicit RowLayout(const SoftmaxShape& shape)
      : cols_(shape.cols), nz_rows_(shape.nz_rows), run_pitch_(nz_rows_ ? nz_rows_ * 16 : 16) {}

  int64_t RowStart(int64_t row, int64_t pitch) const {
    return nz_rows_ ? row / nz_rows_ * nz_rows_ * cols_ + row % nz_rows_ * 16 : row * pitch;
  }

  // From the start of the row.
  int64_t Offset(int64_t col) const { return (col >> 4) * run_pitch_ + (col & 15); }

  // Calls use(read(offset, lanes), offset, chain, lanes) for each vector of the columns [begin,
  // end). begin is a multiple of 16. Reads run ahead of uses, which lets their arithmetic overlap.
  template <class Read, class Use>
  ASCEND_OPS_INLINE void ForEachVector(int64_t begin, int64_t end, const Read& read,
                                       const Use& use) const {
    constexpr int kStep = kChains * kLanes;
    int64_t col = begin;
    for (int64_t at = Offset(begin); col + kStep <= end; col += kStep, at += Offset(kStep)) {
      decltype(read(at, AllLanes{})) values[kChains];
#pragma GCC unroll 4
      for (int i = 0; i < kChains; ++i) values[i] = read(at + Offset(i * kLanes), AllLanes{});
#pragma GCC unroll 4
      for (int i = 0; i < kChains; ++i) use(values[i], at + Offset(i * kLanes), i, AllLanes{});
    }
    for (; col + kLanes <= end; col += kLanes)
      use(read(Offset(col), AllLanes{}), Offset(col), 0, AllLanes{});
    if (const int lanes = end - col; lanes > 0)
      use(read(Offset(col), lanes), Offset(col), 1, lanes);
  }

  // The same for body(offset, chain, lanes).
  template <class Body>
  ASCEND_OPS_INLINE void ForEachVector(int64_t begin, int64_t end, const Body& body) const {
    ForEachVector(
        begin, end, [](int64_t, auto) { return 0; },
        [&](int, int64_t at, int chain, auto lanes)
            ASCEND_OPS_INLINE_LAMBDA { body(at, chain, lanes); });
  }

  template <class T>
  void Fill(T* row, int64_t begin, int64_t end, float value) const {
    for (int64_t col = begin; col < end;) {
      const int lanes = Lesser(kLanes - col % kLanes, end - col);
      Store(row + Offset(col), Splat(value), lanes);
      col += lanes;
    }
  }

 private:
  int64_t cols_;
  int64_t nz_rows_;
  int64_t run_pitch_;
};

// Calls body(first_row, rows) for blocks of up to kLanes rows, whose statistics fill one vector.
template <class Body>
void ForEachRowBlock(const SoftmaxShape& shape, const AscendOpsDevice& device, const Body& body) {
  constexpr int64_t kElementsPerThread = 8192;  // Less is not worth waking a thread.
  constexpr int64_t kRowOverhead = 32;          // In the time of so many elements.
  const int64_t grain = CeilDiv(kElementsPerThread, shape.cols + kRowOverhead);
  ParallelFor(device, shape.rows, grain, [&](int64_t begin, int64_t end, int64_t) {
    for (int64_t row = begin; row < end; row += kLanes)
      body(row, Lesser<int64_t>(kLanes, end - row));
  });
}

}  // namespace ascend_ops::ASCEND_OPS_ISA
