// Copies between global memory and a core's buffers.
#pragma once

#include "model/tensor.h"

namespace AscendC {

// Lengths and gaps count 32-byte blocks.
struct DataCopyParams {
  DataCopyParams() {}
  DataCopyParams(sim::Integer count, sim::Integer length, sim::Integer src, sim::Integer dst)
      : blockCount(count), blockLen(length), srcGap(src), dstGap(dst) {}

  int64_t blockCount = 1;
  int64_t blockLen = 0;
  union {
    int64_t srcGap = 0;
    int64_t srcStride;
  };
  union {
    int64_t dstGap = 0;
    int64_t dstStride;
  };
};

// The length counts bytes. The strides are gaps: bytes in global memory, 32-byte blocks in UB.
struct DataCopyExtParams {
  DataCopyExtParams() = default;
  DataCopyExtParams(sim::Integer count, sim::Integer length, sim::Integer src, sim::Integer dst,
                    sim::Integer reserved)
      : blockCount(count), blockLen(length), srcStride(src), dstStride(dst), rsv(reserved) {}

  int64_t blockCount = 1;
  int64_t blockLen = 0;
  int64_t srcStride = 0;
  int64_t dstStride = 0;
  int64_t rsv = 0;
};

template <typename T>
struct DataCopyPadExtParams {
  DataCopyPadExtParams() = default;
  DataCopyPadExtParams(bool pad, sim::Integer left, sim::Integer right, T value)
      : isPad(pad), leftPadding(left), rightPadding(right), paddingValue(value) {}

  bool isPad = false;
  int64_t leftPadding = 0;  // Elements.
  int64_t rightPadding = 0;
  T paddingValue = 0;
};

struct DataCopyPadParams {
  DataCopyPadParams() = default;
  DataCopyPadParams(bool is_pad, sim::Integer left_padding, sim::Integer right_padding,
                    sim::Integer padding_value)
      : isPad(is_pad),
        leftPadding(left_padding),
        rightPadding(right_padding),
        paddingValue(padding_value) {}

  bool isPad = false;
  int64_t leftPadding = 0;
  int64_t rightPadding = 0;
  uint64_t paddingValue = 0;  // Its bits.
};

// The two strides within a matrix in NZ order count 32-byte blocks; the others count elements.
struct Nd2NzParams {
  Nd2NzParams() = default;
  Nd2NzParams(sim::Integer matrices, sim::Integer rows, sim::Integer columns,
              sim::Integer src_matrix, sim::Integer src_row, sim::Integer dst_column,
              sim::Integer dst_row, sim::Integer dst_matrix)
      : ndNum(matrices),
        nValue(rows),
        dValue(columns),
        srcNdMatrixStride(src_matrix),
        srcDValue(src_row),
        dstNzC0Stride(dst_column),
        dstNzNStride(dst_row),
        dstNzMatrixStride(dst_matrix) {}

  int64_t ndNum = 0;
  int64_t nValue = 0;
  int64_t dValue = 0;
  int64_t srcNdMatrixStride = 0;
  int64_t srcDValue = 0;
  int64_t dstNzC0Stride = 0;
  int64_t dstNzNStride = 0;
  int64_t dstNzMatrixStride = 0;
};

struct Nz2NdParamsFull {
  Nz2NdParamsFull() = default;
  Nz2NdParamsFull(sim::Integer nd_num, sim::Integer n_value, sim::Integer d_value,
                  sim::Integer src_nd_matrix_stride, sim::Integer src_nstride,
                  sim::Integer dst_dstride, sim::Integer dst_nd_matrix_stride)
      : ndNum(nd_num),
        nValue(n_value),
        dValue(d_value),
        srcNdMatrixStride(src_nd_matrix_stride),
        srcNStride(src_nstride),
        dstDStride(dst_dstride),
        dstNdMatrixStride(dst_nd_matrix_stride) {}

  int64_t ndNum = 1;
  int64_t nValue = 0;
  int64_t dValue = 0;
  int64_t srcNdMatrixStride = 1;  // In 256 elements.
  int64_t srcNStride = 0;         // In 16 elements.
  int64_t dstDStride = 0;
  int64_t dstNdMatrixStride = 1;
};

// One axis of a slice. On the first, a piece is burstLen blocks long; on the others, one index.
struct SliceInfo {
  SliceInfo() = default;
  SliceInfo(sim::Integer start_index, sim::Integer end_index, sim::Integer stride,
            sim::Integer burst_len, sim::Integer shape_value = 0)
      : startIndex(start_index),
        endIndex(end_index),
        stride(stride),
        burstLen(burst_len),
        shapeValue(shape_value) {}

  int64_t startIndex = 0;
  int64_t endIndex = 0;  // Inclusive.
  int64_t stride = 0;    // The gap between pieces.
  int64_t burstLen = 0;
  int64_t shapeValue = 0;
};

}  // namespace AscendC

namespace ascend_ops::sim {

enum class Atomic { kAdd, kMax, kMin };

using Padding = AscendC::DataCopyPadExtParams<uint64_t>;

AscendC::DataCopyParams WholeBlocks(const Call& call, Memory dst, int64_t bytes);
AscendC::DataCopyExtParams InBytes(const Call& call, const AscendC::DataCopyParams&);
inline Memory MemoryOf(const Local& tensor) { return tensor.memory; }
inline Memory MemoryOf(const Global&) { return Memory::kNone; }
void CopyBlocks(const Call&, const Local& dst, const Global& src, const AscendC::DataCopyParams&);
void CopyBlocks(const Call&, const Global& dst, const Local& src, const AscendC::DataCopyParams&);
void CopyBlocks(const Call&, const Local& dst, const Local& src, const AscendC::DataCopyParams&);
void CopyBytes(const Call&, const Local& dst, const Global& src, const AscendC::DataCopyExtParams&,
               const Padding&);
void CopyBytes(const Call&, const Global& dst, const Local& src, const AscendC::DataCopyExtParams&);
void CopyToNz(const Call&, const Local& dst, const Global& src, const AscendC::Nd2NzParams&);
void CopyFromNz(const Call&, const Global& dst, const Local& src, const AscendC::Nz2NdParamsFull&);
void CopySlices(const Call&, const Local& dst, const Global& src, const AscendC::SliceInfo* to,
                const AscendC::SliceInfo* from, int64_t axes);
void CopySlices(const Call&, const Global& dst, const Local& src, const AscendC::SliceInfo* to,
                const AscendC::SliceInfo* from, int64_t axes);
void SetPadding(const Call& call, uint64_t bits, int size);
void StoreAtomically(const Call& call, Atomic operation, Type type);
void SetAtomicElement(const Call& call, Type type);
void StoreNormally(const Call& call);

}  // namespace ascend_ops::sim

namespace AscendC {

template <typename T, template <typename> class Dst, template <typename> class Src>
void DataCopy(const Dst<T>& dst, const Src<T>& src, const DataCopyParams& params,
              sim::Site site = sim::Here()) {
  sim::CopyBlocks({"DataCopy", site}, dst.view(), src.view(), params);
}

template <typename T, template <typename> class Dst, template <typename> class Src>
void DataCopy(const Dst<T>& dst, const Src<T>& src, int64_t count, sim::Site site = sim::Here()) {
  DataCopy(dst, src,
           sim::WholeBlocks({"DataCopy", site}, sim::MemoryOf(dst.view()), sim::BytesOf<T>(count)),
           site);
}

// Into the bias table, which widens half.
template <typename T, typename U, typename = std::enable_if_t<!std::is_same_v<T, U>>>
void DataCopy(const LocalTensor<T>& dst, const LocalTensor<U>& src, const DataCopyParams& params,
              sim::Site site = sim::Here()) {
  sim::CopyBlocks({"DataCopy", site}, dst.view(), src.view(), params);
}

template <typename T, template <typename> class Dst, template <typename> class Src>
void DataCopy(const Dst<T>& dst, const Src<T>& src, const SliceInfo* to, const SliceInfo* from,
              int64_t axes = 1, sim::Site site = sim::Here()) {
  sim::CopySlices({"DataCopy", site}, dst.view(), src.view(), to, from, axes);
}

template <typename T>
void DataCopy(const GlobalTensor<T>& dst, const LocalTensor<T>& src, const Nz2NdParamsFull& params,
              sim::Site site = sim::Here()) {
  sim::CopyFromNz({"DataCopy", site}, dst.view(), src.view(), params);
}

template <typename T>
void DataCopy(const LocalTensor<T>& dst, const GlobalTensor<T>& src, const Nd2NzParams& params,
              sim::Site site = sim::Here()) {
  sim::CopyToNz({"DataCopy", site}, dst.view(), src.view(), params);
}

template <typename T>
void DataCopyPad(const LocalTensor<T>& dst, const GlobalTensor<T>& src,
                 const DataCopyExtParams& params, const DataCopyPadExtParams<T>& pad,
                 sim::Site site = sim::Here()) {
  sim::CopyBytes({"DataCopyPad", site}, dst.view(), src.view(), params,
                 {pad.isPad, pad.leftPadding, pad.rightPadding, sim::BitsOf(pad.paddingValue)});
}

template <typename T>
void DataCopyPad(const GlobalTensor<T>& dst, const LocalTensor<T>& src,
                 const DataCopyExtParams& params, sim::Site site = sim::Here()) {
  sim::CopyBytes({"DataCopyPad", site}, dst.view(), src.view(), params);
}

// With DataCopyParams, blockLen and the gap in global memory count bytes.
template <typename T>
void DataCopyPad(const LocalTensor<T>& dst, const GlobalTensor<T>& src,
                 const DataCopyParams& params, const DataCopyPadParams& pad,
                 sim::Site site = sim::Here()) {
  const sim::Call call{"DataCopyPad", site};
  sim::CopyBytes(call, dst.view(), src.view(), sim::InBytes(call, params),
                 {pad.isPad, pad.leftPadding, pad.rightPadding, pad.paddingValue});
}

template <typename T>
void DataCopyPad(const GlobalTensor<T>& dst, const LocalTensor<T>& src,
                 const DataCopyParams& params, sim::Site site = sim::Here()) {
  DataCopyPad(dst, src, sim::InBytes({"DataCopyPad", site}, params), site);
}

// The filler for a DataCopyPad whose isPad is false.
template <typename T>
void SetPadValue(T value, sim::Site site = sim::Here()) {
  sim::SetPadding({"SetPadValue", site}, sim::BitsOf(value), sizeof(T));
}

template <typename T>
void SetAtomicAdd(sim::Site site = sim::Here()) {
  sim::StoreAtomically({"SetAtomicAdd", site}, sim::Atomic::kAdd, sim::TypeOf<T>());
}

template <typename T>
void SetAtomicMax(sim::Site site = sim::Here()) {
  sim::StoreAtomically({"SetAtomicMax", site}, sim::Atomic::kMax, sim::TypeOf<T>());
}

template <typename T>
void SetAtomicMin(sim::Site site = sim::Here()) {
  sim::StoreAtomically({"SetAtomicMin", site}, sim::Atomic::kMin, sim::TypeOf<T>());
}

template <typename T>
void SetAtomicType(sim::Site site = sim::Here()) {
  sim::SetAtomicElement({"SetAtomicType", site}, sim::TypeOf<T>());
}

inline void DisableDmaAtomic(sim::Site site = sim::Here()) {
  sim::StoreNormally({"DisableDmaAtomic", site});
}

inline void SetAtomicNone(sim::Site site = sim::Here()) {
  sim::StoreNormally({"SetAtomicNone", site});
}

}  // namespace AscendC
