// The cube core: loads from L1 into L0, matrix products, and Fixpipe.
#pragma once

#include "model/tensor.h"

enum QuantMode_t { NoQuant, F322F16, F322BF16 };

namespace AscendC {

constexpr int32_t BLOCK_CUBE = 16;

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

// Lengths and gaps count 32-byte blocks.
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

struct MmadParams {
  MmadParams() = default;
  MmadParams(sim::Integer rows, sim::Integer columns, sim::Integer depth, sim::Integer unit_flag,
             bool from_bias_table, bool from_zero)
      : m(rows),
        n(columns),
        k(depth),
        unitFlag(unit_flag),
        cmatrixSource(from_bias_table),
        cmatrixInitVal(from_zero) {}

  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  int64_t unitFlag = 0;
  bool cmatrixSource = false;
  bool cmatrixInitVal = true;
};

enum class CO2Layout { NZ, ROW_MAJOR };

struct FixpipeConfig {
  CO2Layout format;
};

inline constexpr FixpipeConfig CFG_NZ{CO2Layout::NZ};
inline constexpr FixpipeConfig CFG_ROW_MAJOR{CO2Layout::ROW_MAJOR};

struct FixpipeParamsV220 {
  FixpipeParamsV220() = default;
  FixpipeParamsV220(sim::Integer columns, sim::Integer rows, sim::Integer src_stride,
                    sim::Integer dst_stride, bool relu)
      : nSize(columns), mSize(rows), srcStride(src_stride), dstStride(dst_stride), reluEn(relu) {}

  int64_t nSize = 0;
  int64_t mSize = 0;
  int64_t srcStride = 0;  // Rows between strips of 16 columns.
  int64_t dstStride = 0;  // Elements between rows; for NZ, 32-byte blocks between strips.
  bool reluEn = false;
  QuantMode_t quantPre = NoQuant;
  int64_t ndNum = 1;
  int64_t srcNdStride = 0;
  int64_t dstNdStride = 0;
  int64_t unitFlag = 0;
};

}  // namespace AscendC

namespace ascend_ops::sim {

void FillL1(const Call&, const Local& dst, const AscendC::InitConstValueParams<uint64_t>&);
void LoadFractals(const Call&, const Local& dst, const Local& src,
                  const AscendC::LoadData2DParams&);
void LoadSparseFractals(const Call&, const Local& dst, const Local& src, const Local& index,
                        const AscendC::LoadData2DParams&);
void Multiply(const Call&, const Local& c, const Local& a, const Local& b,
              const AscendC::MmadParams&, bool sparse);
void StoreProduct(const Call&, const Global& dst, const Local& src,
                  const AscendC::FixpipeParamsV220&, AscendC::CO2Layout layout);

}  // namespace ascend_ops::sim

namespace AscendC {

template <typename T>
void InitConstValue(const LocalTensor<T>& dst, const InitConstValueParams<T>& params,
                    sim::Site site = sim::Here()) {
  sim::FillL1({"InitConstValue", site}, dst.view(),
              {params.repeatTimes, params.blockNum, params.dstGap, sim::BitsOf(params.initValue)});
}

template <typename T>
void LoadData(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LoadData2DParams& params,
              sim::Site site = sim::Here()) {
  sim::LoadFractals({"LoadData", site}, dst.view(), src.view(), params);
}

inline void LoadDataWithSparse(const LocalTensor<int8_t>& dst, const LocalTensor<int8_t>& src,
                               const LocalTensor<uint8_t>& index, const LoadData2DParams& params,
                               sim::Site site = sim::Here()) {
  sim::LoadSparseFractals({"LoadDataWithSparse", site}, dst.view(), src.view(), index.view(),
                          params);
}

template <typename T, typename U>
void Mmad(const LocalTensor<T>& c, const LocalTensor<U>& a, const LocalTensor<U>& b,
          const MmadParams& params, sim::Site site = sim::Here()) {
  sim::Multiply({"Mmad", site}, c.view(), a.view(), b.view(), params, false);
}

inline void MmadWithSparse(const LocalTensor<int32_t>& c, const LocalTensor<int8_t>& a,
                           const LocalTensor<int8_t>& b, const MmadParams& params,
                           sim::Site site = sim::Here()) {
  sim::Multiply({"MmadWithSparse", site}, c.view(), a.view(), b.view(), params, true);
}

template <typename T, typename U, const FixpipeConfig& kConfig = CFG_ROW_MAJOR>
void Fixpipe(const GlobalTensor<T>& dst, const LocalTensor<U>& src, const FixpipeParamsV220& params,
             sim::Site site = sim::Here()) {
  sim::StoreProduct({"Fixpipe", site}, dst.view(), src.view(), params, kConfig.format);
}

}  // namespace AscendC
