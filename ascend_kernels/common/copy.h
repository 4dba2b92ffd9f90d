// Rectangles between global memory and UB, in as few bursts as their shape allows.
#pragma once

#include "torch_ascend_ops/hardware.h"

namespace ascend_ops {

// In elements. UB rows start on blocks, unless both pitches equal `cols`. A load leaves the rest of
// a row's last block undefined; a store writes the rectangle's bytes and no others.
struct Rectangle {
  uint32_t rows;
  uint32_t cols;
  int64_t gm_pitch;
  uint32_t ub_pitch;
};

__aicore__ inline Rectangle Run(uint32_t count) { return {1, count, count, count}; }

template <typename T>
__aicore__ inline GlobalTensor<T> Global(GM_ADDR address) {
  GlobalTensor<T> tensor;
  tensor.SetGlobalBuffer(reinterpret_cast<__gm__ T*>(address));
  return tensor;
}

namespace detail {

constexpr uint32_t kMaxBursts = 4095;
constexpr int64_t kMaxGapBlocks = 65535;      // Of DataCopy.
constexpr int64_t kMaxGapBytes = 0xFFFFFFFF;  // Of DataCopyPad.

template <bool kLoad, typename T>
__aicore__ inline void CopyBursts(const LocalTensor<T>& ub, const GlobalTensor<T>& gm,
                                  uint16_t bursts, uint32_t bytes, uint32_t gm_gap_bytes,
                                  uint16_t ub_gap_blocks) {
  const bool whole_blocks = bytes % kBlockBytes == 0 && gm_gap_bytes % kBlockBytes == 0;
  if (whole_blocks && gm_gap_bytes / kBlockBytes <= kMaxGapBlocks) {
    const uint16_t blocks = bytes / kBlockBytes, gm_gap = gm_gap_bytes / kBlockBytes;
    if constexpr (kLoad) {
      AscendC::DataCopy(ub, gm, AscendC::DataCopyParams(bursts, blocks, gm_gap, ub_gap_blocks));
    } else {
      AscendC::DataCopy(gm, ub, AscendC::DataCopyParams(bursts, blocks, ub_gap_blocks, gm_gap));
    }
  } else if constexpr (kLoad) {
    AscendC::DataCopyPad(ub, gm,
                         AscendC::DataCopyExtParams(bursts, bytes, gm_gap_bytes, ub_gap_blocks, 0),
                         AscendC::DataCopyPadExtParams<T>());
  } else {
    AscendC::DataCopyPad(gm, ub,
                         AscendC::DataCopyExtParams(bursts, bytes, ub_gap_blocks, gm_gap_bytes, 0));
  }
}

template <bool kLoad, typename T>
__aicore__ inline void CopyRectangle(const LocalTensor<T>& ub, const GlobalTensor<T>& gm,
                                     const Rectangle& area) {
  if (area.rows == 0 || area.cols == 0) return;
  const uint32_t bytes = area.cols * sizeof(T);
  if (area.rows == 1 || (area.gm_pitch == area.cols && area.ub_pitch == area.cols)) {
    CopyBursts<kLoad>(ub, gm, 1, area.rows * bytes, 0, 0);
    return;
  }
  const int64_t gm_gap = (area.gm_pitch - area.cols) * static_cast<int64_t>(sizeof(T));
  const uint16_t ub_gap = area.ub_pitch * sizeof(T) / kBlockBytes - DivideUp(bytes, kBlockBytes);
  // Rows that overlap, or lie 4 GiB apart, have a gap that no instruction can hold.
  const bool gap_fits = gm_gap >= 0 && gm_gap <= kMaxGapBytes;
  const uint32_t most = gap_fits ? kMaxBursts : 1;
  for (uint32_t row = 0; row < area.rows; row += most) {
    CopyBursts<kLoad>(ub[row * area.ub_pitch], gm[row * area.gm_pitch],
                      Lesser(area.rows - row, most), bytes, gap_fits ? gm_gap : 0, ub_gap);
  }
}

}  // namespace detail

template <typename T>
__aicore__ inline void Load(const LocalTensor<T>& ub, const GlobalTensor<T>& gm,
                            const Rectangle& area) {
  detail::CopyRectangle<true>(ub, gm, area);
}

template <typename T>
__aicore__ inline void Store(const GlobalTensor<T>& gm, const LocalTensor<T>& ub,
                             const Rectangle& area) {
  detail::CopyRectangle<false>(ub, gm, area);
}

}  // namespace ascend_ops
