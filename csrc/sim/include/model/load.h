// The cube core's loads into L0A and L0B.
#pragma once

#include "model/tensor.h"

namespace AscendC {

constexpr int32_t PAD_SIZE = 4;

// Everything counts fractals of 512 bytes.
struct LoadData2DParams {
  LoadData2DParams() = default;
  LoadData2DParams(sim::Integer start, sim::Integer repeats, sim::Integer src_stride,
                   sim::Integer reserved, sim::Integer dst_gap, bool transpose, sim::Integer mode)
      : startIndex(start),
        repeatTimes(repeats),
        srcStride(src_stride),
        sid(reserved),
        dstGap(dst_gap),
        ifTranspose(transpose),
        addrMode(mode) {}

  int64_t startIndex = 0;
  int64_t repeatTimes = 0;
  int64_t srcStride = 0;
  int64_t sid = 0;
  int64_t dstGap = 0;
  bool ifTranspose = false;
  int64_t addrMode = 0;
};
using LoadData2dParams = LoadData2DParams;

// Lengths and gaps count 32-byte blocks in L1, and fractals in L0.
template <typename T>
struct InitConstValueParams {
  InitConstValueParams() = default;
  InitConstValueParams(sim::Integer repeats, sim::Integer blocks, sim::Integer gap, T value)
      : repeatTimes(repeats), blockNum(blocks), dstGap(gap), initValue(value) {}

  int64_t repeatTimes = 0;
  int64_t blockNum = 0;
  int64_t dstGap = 0;
  T initValue = 0;
};

// The source counts square matrices, and the gaps count fractals.
struct LoadData2dTransposeParams {
  LoadData2dTransposeParams() = default;
  LoadData2dTransposeParams(sim::Integer start_index, sim::Integer repeat_times,
                            sim::Integer src_stride, sim::Integer dst_gap,
                            sim::Integer dst_frac_gap, sim::Integer addr_mode = 0)
      : startIndex(start_index),
        repeatTimes(repeat_times),
        srcStride(src_stride),
        dstGap(dst_gap),
        dstFracGap(dst_frac_gap),
        addrMode(addr_mode) {}

  int64_t startIndex = 0;
  int64_t repeatTimes = 0;
  int64_t srcStride = 0;
  int64_t dstGap = 0;
  int64_t dstFracGap = 0;
  int64_t addrMode = 0;
};

// For later chips. Portable kernels name it in code that an A2 never runs.
struct LoadData2DParamsV2 {
  LoadData2DParamsV2() {}  // So that no list in braces makes one.

  int64_t mStartPosition = 0;
  int64_t kStartPosition = 0;
  int64_t mStep = 0;
  int64_t kStep = 0;
  int64_t srcStride = 0;
  int64_t dstStride = 0;
  bool ifTranspose = false;
  int64_t sid = 0;
};

struct IsResetLoad3dConfig {
  bool isSetFMatrix = true;
  bool isSetPadding = true;
};
inline constexpr IsResetLoad3dConfig IS_RESER_LOAD3D_DEFAULT_CONFIG;

enum class FmatrixMode : uint8_t { FMATRIX_LEFT, FMATRIX_RIGHT };

struct LoadDataRepeatParam {
  LoadDataRepeatParam() = default;
  LoadDataRepeatParam(sim::Integer repeat_stride, sim::Integer repeat_time,
                      sim::Integer repeat_mode)
      : repeatStride(repeat_stride), repeatTime(repeat_time), repeatMode(repeat_mode) {}

  int64_t repeatStride = 0;
  int64_t repeatTime = 1;
  int64_t repeatMode = 0;
};

struct LoadData3DParamsV2Pro {
  LoadData3DParamsV2Pro() = default;
  LoadData3DParamsV2Pro(sim::Integer channel_size, bool en_transpose, bool en_small_k,
                        bool filter_size_w, bool filter_size_h, bool f_matrix_ctrl,
                        uint64_t ext_config, uint64_t filter_config)
      : channelSize(channel_size),
        enTranspose(en_transpose),
        enSmallK(en_small_k),
        filterSizeW(filter_size_w),
        filterSizeH(filter_size_h),
        fMatrixCtrl(f_matrix_ctrl),
        extConfig(ext_config),
        filterConfig(filter_config) {}

  int64_t channelSize = 0;
  bool enTranspose = false;
  bool enSmallK = false;
  bool filterSizeW = false;
  bool filterSizeH = false;
  bool fMatrixCtrl = false;
  uint64_t extConfig = 0;
  uint64_t filterConfig = 0x10101010101;
};

}  // namespace AscendC

namespace ascend_ops::sim {

// LoadData3DParamsV2 but for its one typed field.
struct ImageParams {
  uint8_t padList[AscendC::PAD_SIZE] = {};  // Left, right, top, bottom.
  int64_t l1H = 0;
  int64_t l1W = 0;
  int64_t channelSize = 0;
  int64_t kExtension = 0;
  int64_t mExtension = 0;
  int64_t kStartPt = 0;
  int64_t mStartPt = 0;
  int64_t strideW = 1;
  int64_t strideH = 1;
  int64_t filterW = 1;
  int64_t filterH = 1;
  int64_t dilationFilterW = 1;
  int64_t dilationFilterH = 1;
  bool enTranspose = false;
  bool enSmallK = false;
  bool filterSizeW = false;
  bool filterSizeH = false;
  bool fMatrixCtrl = false;
};

void FillBlocks(const Call&, const Local& dst, const AscendC::InitConstValueParams<uint64_t>&);
void LoadFractals(const Call&, const Local& dst, const Local& src,
                  const AscendC::LoadData2DParams&);
void LoadFractals(const Call&, const Local& dst, const Global& src,
                  const AscendC::LoadData2DParams&);
void LoadSparseFractals(const Call&, const Local& dst, const Local& src, const Local& index,
                        const AscendC::LoadData2DParams&);
void LoadTransposed(const Call&, const Local& dst, const Local& src,
                    const AscendC::LoadData2dTransposeParams&);
// These two take the image's shape and padding from the registers.
void LoadImage(const Call&, const Local& dst, const Local& src, const ImageParams&);
void LoadImage(const Call&, const Local& dst, const Local& src,
               const AscendC::LoadData3DParamsV2Pro&);
void SetImageShape(const Call&, int64_t height, int64_t width, const uint8_t* pads,
                   AscendC::FmatrixMode);
void SetImagePadding(const Call&, uint64_t bits);
void SetImageBoundary(const Call&, int64_t address);
void SetImageRepeats(const Call&, int64_t repeats);

}  // namespace ascend_ops::sim

namespace AscendC {

template <typename T>
struct LoadData3DParamsV2 : sim::ImageParams {
  using I = sim::Integer;

  LoadData3DParamsV2() = default;
  LoadData3DParamsV2(const uint8_t* pads, I height, I width, I channels, I k, I m, I k_start,
                     I m_start, I stride_w, I stride_h, I filter_w, I filter_h, I dilation_w,
                     I dilation_h, bool transpose, bool small_k, T padding, bool wide_w = false,
                     bool wide_h = false, bool right = false)
      : ImageParams{{pads[0], pads[1], pads[2], pads[3]},
                    height,
                    width,
                    channels,
                    k,
                    m,
                    k_start,
                    m_start,
                    stride_w,
                    stride_h,
                    filter_w,
                    filter_h,
                    dilation_w,
                    dilation_h,
                    transpose,
                    small_k,
                    wide_w,
                    wide_h,
                    right},
        padValue(padding) {}

  T padValue = 0;
};

template <typename T>
void InitConstValue(const LocalTensor<T>& dst, const InitConstValueParams<T>& params,
                    sim::Site site = sim::Here()) {
  sim::FillBlocks(
      {"InitConstValue", site}, dst.view(),
      {params.repeatTimes, params.blockNum, params.dstGap, sim::BitsOf(params.initValue)});
}

template <typename T>
void Fill(const LocalTensor<T>& dst, const InitConstValueParams<T>& params,
          sim::Site site = sim::Here()) {
  sim::FillBlocks(
      {"Fill", site}, dst.view(),
      {params.repeatTimes, params.blockNum, params.dstGap, sim::BitsOf(params.initValue)});
}

template <typename T, template <typename> class Src>
void LoadData(const LocalTensor<T>& dst, const Src<T>& src, const LoadData2DParams& params,
              sim::Site site = sim::Here()) {
  sim::LoadFractals({"LoadData", site}, dst.view(), src.view(), params);
}

template <typename T, template <typename> class Src>
void LoadData(const LocalTensor<T>&, const Src<T>&, const LoadData2DParamsV2&) {
  static_assert(!sizeof(T), "an A2 has no LoadData with LoadData2DParamsV2");
}

inline void LoadDataWithSparse(const LocalTensor<int8_t>& dst, const LocalTensor<int8_t>& src,
                               const LocalTensor<uint8_t>& index, const LoadData2DParams& params,
                               sim::Site site = sim::Here()) {
  sim::LoadSparseFractals({"LoadDataWithSparse", site}, dst.view(), src.view(), index.view(),
                          params);
}

template <typename T>
void LoadDataWithTranspose(const LocalTensor<T>& dst, const LocalTensor<T>& src,
                           const LoadData2dTransposeParams& params, sim::Site site = sim::Here()) {
  sim::LoadTransposed({"LoadDataWithTranspose", site}, dst.view(), src.view(), params);
}

template <typename T, const IsResetLoad3dConfig& kConfig = IS_RESER_LOAD3D_DEFAULT_CONFIG>
void LoadData(const LocalTensor<T>& dst, const LocalTensor<T>& src,
              const LoadData3DParamsV2<T>& params, sim::Site site = sim::Here()) {
  const sim::Call call{"LoadData", site};
  if (kConfig.isSetFMatrix)
    sim::SetImageShape(call, params.l1H, params.l1W, params.padList, FmatrixMode::FMATRIX_LEFT);
  if (kConfig.isSetPadding) sim::SetImagePadding(call, sim::BitsOf(params.padValue));
  sim::LoadImage(call, dst.view(), src.view(), params);
}

template <typename T>
void LoadData(const LocalTensor<T>& dst, const LocalTensor<T>& src,
              const LoadData3DParamsV2Pro& params, sim::Site site = sim::Here()) {
  sim::LoadImage({"LoadData", site}, dst.view(), src.view(), params);
}

inline void SetFmatrix(int64_t height, int64_t width, const uint8_t* pads, FmatrixMode mode,
                       sim::Site site = sim::Here()) {
  sim::SetImageShape({"SetFmatrix", site}, height, width, pads, mode);
}

template <typename T>
void SetLoadDataPaddingValue(T value, sim::Site site = sim::Here()) {
  sim::SetImagePadding({"SetLoadDataPaddingValue", site}, sim::BitsOf(value));
}

inline void SetLoadDataBoundary(int64_t address, sim::Site site = sim::Here()) {
  sim::SetImageBoundary({"SetLoadDataBoundary", site}, address);
}

inline void SetLoadDataRepeat(const LoadDataRepeatParam& params, sim::Site site = sim::Here()) {
  sim::SetImageRepeats({"SetLoadDataRepeat", site}, params.repeatTime);
}

}  // namespace AscendC
