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

}  // namespace AscendC

namespace ascend_ops::sim {

using Padding = AscendC::DataCopyPadExtParams<uint64_t>;

AscendC::DataCopyParams WholeBlocks(const Call& call, int64_t bytes);
void CopyBlocks(const Call&, const Local& dst, const Global& src, const AscendC::DataCopyParams&);
void CopyBlocks(const Call&, const Global& dst, const Local& src, const AscendC::DataCopyParams&);
void CopyBlocks(const Call&, const Local& dst, const Local& src, const AscendC::DataCopyParams&);
void CopyBytes(const Call&, const Local& dst, const Global& src, const AscendC::DataCopyExtParams&,
               const Padding&);
void CopyBytes(const Call&, const Global& dst, const Local& src, const AscendC::DataCopyExtParams&);
void CopyToNz(const Call&, const Local& dst, const Global& src, const AscendC::Nd2NzParams&);
void SetPadding(const Call& call, uint64_t bits, int size);
void AddAtomically(const Call& call, Type type);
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
  DataCopy(dst, src, sim::WholeBlocks({"DataCopy", site}, count * sizeof(T)), site);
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

// The filler for a DataCopyPad whose isPad is false.
template <typename T>
void SetPadValue(T value, sim::Site site = sim::Here()) {
  sim::SetPadding({"SetPadValue", site}, sim::BitsOf(value), sizeof(T));
}

template <typename T>
void SetAtomicAdd(sim::Site site = sim::Here()) {
  sim::AddAtomically({"SetAtomicAdd", site}, sim::TypeOf<T>());
}

inline void SetAtomicNone(sim::Site site = sim::Here()) {
  sim::StoreNormally({"SetAtomicNone", site});
}

}  // namespace AscendC
