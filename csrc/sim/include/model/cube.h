// The cube core's matrix products, and Fixpipe, which carries them off.
#pragma once

#include "model/tensor.h"

// Those that start with V take a scale for each column.
enum QuantMode_t {
  NoQuant,
  F322F16,
  F322BF16,
  DEQF16,
  VDEQF16,
  QF322B8_PRE,
  VQF322B8_PRE,
  REQ8,
  VREQ8
};

namespace AscendC {

constexpr int32_t BLOCK_CUBE = 16;

struct MmadParams {
  MmadParams() = default;
  MmadParams(sim::Integer m, sim::Integer n, sim::Integer k, sim::Integer unit_flag,
             bool cmatrix_source, bool cmatrix_init_val)
      : m(m),
        n(n),
        k(k),
        unitFlag(unit_flag),
        cmatrixSource(cmatrix_source),
        cmatrixInitVal(cmatrix_init_val) {}
  // The older form, whose last four arguments an A2 ignores.
  MmadParams(sim::Integer m, sim::Integer n, sim::Integer k, bool is_bias, int32_t, bool, bool,
             bool)
      : m(m), n(n), k(k), isBias(is_bias) {}

  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  int64_t unitFlag = 0;
  bool cmatrixSource = false;
  bool cmatrixInitVal = true;
  bool isBias = false;  // The old way to ask for C += A * B.
  bool kDirectionAlign = false;
};

enum class CO2Layout { NZ, ROW_MAJOR };

struct FixpipeConfig {
  CO2Layout format;
  bool isToUB = false;
};

inline constexpr FixpipeConfig CFG_NZ{CO2Layout::NZ};
inline constexpr FixpipeConfig CFG_ROW_MAJOR{CO2Layout::ROW_MAJOR};

struct FixpipeParamsV220 {
  FixpipeParamsV220() = default;
  FixpipeParamsV220(sim::Integer n_size, sim::Integer m_size, sim::Integer src_stride,
                    sim::Integer dst_stride, bool relu_en)
      : nSize(n_size),
        mSize(m_size),
        srcStride(src_stride),
        dstStride(dst_stride),
        reluEn(relu_en) {}
  FixpipeParamsV220(sim::Integer n_size, sim::Integer m_size, sim::Integer src_stride,
                    sim::Integer dst_stride, bool relu_en, QuantMode_t quant_pre,
                    sim::Integer deq_scalar, sim::Integer nd_num, sim::Integer src_nd_stride,
                    sim::Integer dst_nd_stride, sim::Integer unit_flag)
      : nSize(n_size),
        mSize(m_size),
        srcStride(src_stride),
        dstStride(dst_stride),
        reluEn(relu_en),
        quantPre(quant_pre),
        deqScalar(deq_scalar),
        ndNum(nd_num),
        srcNdStride(src_nd_stride),
        dstNdStride(dst_nd_stride),
        unitFlag(unit_flag) {}

  int64_t nSize = 0;
  int64_t mSize = 0;
  int64_t srcStride = 0;  // Rows between strips of 16 columns.
  int64_t dstStride = 0;  // Elements between rows; for NZ, 32-byte blocks between strips.
  bool reluEn = false;
  QuantMode_t quantPre = NoQuant;
  int64_t deqScalar = 0;
  int64_t ndNum = 1;
  int64_t srcNdStride = 0;  // In fractals of 1024 bytes.
  int64_t dstNdStride = 0;
  int64_t unitFlag = 0;
  bool isChannelSplit = false;
};

struct DataCopyCO12DstParams {
  DataCopyCO12DstParams() = default;
  DataCopyCO12DstParams(sim::Integer n_size, sim::Integer m_size, sim::Integer dst_stride,
                        sim::Integer src_stride, QuantMode_t quant_pre, sim::Integer relu_pre,
                        bool channel_split, bool nz2nd_en)
      : nSize(n_size),
        mSize(m_size),
        dstStride(dst_stride),
        srcStride(src_stride),
        quantPre(quant_pre),
        reluPre(relu_pre),
        channelSplit(channel_split),
        nz2ndEn(nz2nd_en) {}

  int64_t sid = 0;
  int64_t nSize = 0;
  int64_t mSize = 0;
  int64_t dstStride = 0;
  int64_t srcStride = 0;
  int64_t unitFlag = 0;
  QuantMode_t quantPre = NoQuant;
  int64_t reluPre = 0;
  bool channelSplit = false;
  bool nz2ndEn = false;
};

}  // namespace AscendC

namespace ascend_ops::sim {

// `bias` may be null.
void Multiply(const Call&, const Local& c, const Local& a, const Local& b, const Local* bias,
              const AscendC::MmadParams&, bool sparse);
// `scales`, in L1, may be null.
void StoreProduct(const Call&, const Global& dst, const Local& src, const Local* scales,
                  const AscendC::FixpipeParamsV220&, AscendC::CO2Layout layout);
void StoreProduct(const Call&, const Local& dst, const Local& src, const Local* scales,
                  const AscendC::FixpipeParamsV220&, AscendC::CO2Layout layout);
// These take their scales and ndNum from the registers.
void CopyProduct(const Call&, const Global& dst, const Local& src,
                 const AscendC::DataCopyCO12DstParams&);
void CopyProduct(const Call&, const Local& dst, const Local& src,
                 const AscendC::DataCopyCO12DstParams&);
void SetScale(const Call&, uint64_t scale);
void SetScales(const Call&, const Local& scales, bool clear_unit_flags);
void SetMatrices(const Call&, int64_t count, int64_t src_stride, int64_t dst_stride);

}  // namespace ascend_ops::sim

namespace AscendC {

template <typename T, typename U, typename S = U>
void Mmad(const LocalTensor<T>& c, const LocalTensor<U>& a, const LocalTensor<S>& b,
          const MmadParams& params, sim::Site site = sim::Here()) {
  sim::Multiply({"Mmad", site}, c.view(), a.view(), b.view(), nullptr, params, false);
}

template <typename T, typename U, typename S, typename V>
void Mmad(const LocalTensor<T>& c, const LocalTensor<U>& a, const LocalTensor<S>& b,
          const LocalTensor<V>& bias, const MmadParams& params, sim::Site site = sim::Here()) {
  const sim::Local table = bias.view();
  sim::Multiply({"Mmad", site}, c.view(), a.view(), b.view(), &table, params, false);
}

inline void MmadWithSparse(const LocalTensor<int32_t>& c, const LocalTensor<int8_t>& a,
                           const LocalTensor<int8_t>& b, const MmadParams& params,
                           sim::Site site = sim::Here()) {
  sim::Multiply({"MmadWithSparse", site}, c.view(), a.view(), b.view(), nullptr, params, true);
}

// The order in which the fractals are made changes no result.
inline void SetMMRowMajor() {}
inline void SetMMColumnMajor() {}

template <typename T, typename U, const FixpipeConfig& kConfig = CFG_ROW_MAJOR,
          template <typename> class Dst>
void Fixpipe(const Dst<T>& dst, const LocalTensor<U>& src, const FixpipeParamsV220& params,
             sim::Site site = sim::Here()) {
  sim::StoreProduct({"Fixpipe", site}, dst.view(), src.view(), nullptr, params, kConfig.format);
}

template <typename T, typename U, const FixpipeConfig& kConfig = CFG_ROW_MAJOR,
          template <typename> class Dst>
void Fixpipe(const Dst<T>& dst, const LocalTensor<U>& src, const LocalTensor<uint64_t>& scales,
             const FixpipeParamsV220& params, sim::Site site = sim::Here()) {
  const sim::Local table = scales.view();
  sim::StoreProduct({"Fixpipe", site}, dst.view(), src.view(), &table, params, kConfig.format);
}

template <typename T, typename U, template <typename> class Dst, typename Params,
          typename = std::enable_if_t<std::is_same_v<Params, DataCopyCO12DstParams>>>
void DataCopy(const Dst<T>& dst, const LocalTensor<U>& src, const Params& params,
              sim::Site site = sim::Here()) {
  sim::CopyProduct({"DataCopy", site}, dst.view(), src.view(), params);
}

inline void SetFixpipePreQuantFlag(uint64_t scale, sim::Site site = sim::Here()) {
  sim::SetScale({"SetFixpipePreQuantFlag", site}, scale);
}

template <typename T, bool = false>
void SetFixPipeConfig(const LocalTensor<T>& scales, bool clear_unit_flags = false,
                      sim::Site site = sim::Here()) {
  sim::SetScales({"SetFixPipeConfig", site}, scales.view(), clear_unit_flags);
}

template <typename T, bool = false>
void SetFixPipeConfig(const LocalTensor<T>& /* reserved */, const LocalTensor<T>& scales,
                      bool clear_unit_flags = false, sim::Site site = sim::Here()) {
  SetFixPipeConfig(scales, clear_unit_flags, site);
}

inline void SetFixpipeNz2ndFlag(int64_t count, int64_t src_stride, int64_t dst_stride,
                                sim::Site site = sim::Here()) {
  sim::SetMatrices({"SetFixpipeNz2ndFlag", site}, count, src_stride, dst_stride);
}

}  // namespace AscendC
