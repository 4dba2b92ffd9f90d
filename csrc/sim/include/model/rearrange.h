// The vector calls that fill, gather, transpose and sort.
#pragma once

#include "model/vector_operands.h"

namespace AscendC {

constexpr int NCHW_CONV_ADDR_LIST_SIZE = 16;

enum class TransposeType : uint8_t {
  TRANSPOSE_TYPE_NONE,
  TRANSPOSE_ND2ND_B16,
  TRANSPOSE_NCHW2NHWC,
  TRANSPOSE_NHWC2NCHW,
  // The high-level API's.
  TRANSPOSE_NZ2ND_0213,
  TRANSPOSE_NZ2NZ_0213,
  TRANSPOSE_NZ2NZ_012_WITH_N,
  TRANSPOSE_NZ2ND_012_WITH_N,
  TRANSPOSE_NZ2ND_012_WITHOUT_N,
  TRANSPOSE_NZ2NZ_012_WITHOUT_N,
  TRANSPOSE_ND2ND_ONLY
};

struct TransposeParamsExt {
  TransposeParamsExt() = default;
  TransposeParamsExt(sim::Integer n, sim::Integer c, sim::Integer h, sim::Integer w,
                     TransposeType type)
      : nSize(n), cSize(c), hSize(h), wSize(w), transposeType(type) {}

  int64_t nSize = 0;
  int64_t cSize = 0;
  int64_t hSize = 0;
  int64_t wSize = 0;
  TransposeType transposeType = TransposeType::TRANSPOSE_ND2ND_B16;
};

struct TransDataTo5HDParams {
  TransDataTo5HDParams() = default;
  TransDataTo5HDParams(bool dst_high, bool src_high, sim::Integer repeats, sim::Integer dst_repeat,
                       sim::Integer src_repeat)
      : dstHighHalf(dst_high),
        srcHighHalf(src_high),
        repeatTimes(repeats),
        dstRepStride(dst_repeat),
        srcRepStride(src_repeat) {}

  bool dstHighHalf = false;
  bool srcHighHalf = false;
  int64_t repeatTimes = 1;
  int64_t dstRepStride = 0;
  int64_t srcRepStride = 0;
};

// The lengths count records of 8 bytes.
struct MrgSort4Info {
  MrgSort4Info() = default;
  MrgSort4Info(const uint16_t* lengths, bool stops, sim::Integer valid, sim::Integer repeats)
      : elementLengths{lengths[0], lengths[1], lengths[2], lengths[3]},
        ifExhaustedSuspension(stops),
        validBit(valid),
        repeatTimes(repeats) {}

  int64_t elementLengths[4] = {};
  bool ifExhaustedSuspension = false;
  int64_t validBit = 0;
  int64_t repeatTimes = 1;
};

template <typename T>
struct MrgSortSrcList {
  MrgSortSrcList() = default;
  MrgSortSrcList(const LocalTensor<T>& a, const LocalTensor<T>& b, const LocalTensor<T>& c,
                 const LocalTensor<T>& d)
      : src1(a), src2(b), src3(c), src4(d) {}

  LocalTensor<T> src1, src2, src3, src4;
};

}  // namespace AscendC

namespace ascend_ops::sim {

using BlockList = Local[AscendC::NCHW_CONV_ADDR_LIST_SIZE];

void TransposeSquare(const Call&, const Local& dst, const Local& src);
void TransposeAxes(const Call&, const Local& dst, const Local& src, const Local& scratch,
                   const AscendC::TransposeParamsExt&);
void TransposeBlocks(const Call&, const BlockList& dst, const BlockList& src,
                     const AscendC::TransDataTo5HDParams&);
void TransposeBlocks(const Call&, Type, const uint64_t* dst, const uint64_t* src,
                     const AscendC::TransDataTo5HDParams&);
void SortGroups(const Call&, const Local& dst, const Local& scores, const Local& indices,
                int64_t repeats);
void MergeQueues(const Call&, const Local& dst, const Local (&queues)[4],
                 const AscendC::MrgSort4Info&);
uint16_t MergedFrom(const Call&, int queue);

}  // namespace ascend_ops::sim

namespace AscendC {

template <typename T>
void Duplicate(const LocalTensor<T>& dst, const T& value, int64_t count,
               sim::Site site = sim::Here()) {
  sim::MoveLanes({"Duplicate", site}, dst, sim::Operand(value), sim::Counted(count));
}

template <typename T, bool kSetMask = true>
void Duplicate(const LocalTensor<T>& dst, const T& value, sim::Mask mask, int64_t repeats,
               int64_t dst_block, int64_t dst_repeat, sim::Site site = sim::Here()) {
  sim::MoveLanes({"Duplicate", site}, {dst, dst_block, dst_repeat}, sim::Operand(value),
                 {mask, repeats, kSetMask});
}

template <typename T, bool kSetMask = true>
void Copy(const LocalTensor<T>& dst, const LocalTensor<T>& src, sim::Mask mask, int64_t repeats,
          const CopyRepeatParams& p, sim::Site site = sim::Here()) {
  sim::MoveLanes({"Copy", site}, {dst, p.dstStride, p.dstRepeatSize},
                 {src, p.srcStride, p.srcRepeatSize}, {mask, repeats, kSetMask});
}

template <typename T>
void Brcb(const LocalTensor<T>& dst, const LocalTensor<T>& src, int64_t repeats,
          const BrcbRepeatParams& p, sim::Site site = sim::Here()) {
  sim::BroadcastToBlocks({"Brcb", site}, {dst, p.dstBlkStride, p.dstRepStride}, src.view(),
                         repeats);
}

template <typename T>
void Gather(const LocalTensor<T>& dst, const LocalTensor<T>& src,
            const LocalTensor<uint32_t>& offsets, int64_t base, int64_t count,
            sim::Site site = sim::Here()) {
  sim::GatherLanes({"Gather", site}, dst, src.view(), offsets, base, sim::Counted(count));
}

template <typename T>
void Gather(const LocalTensor<T>& dst, const LocalTensor<T>& src,
            const LocalTensor<uint32_t>& offsets, int64_t base, sim::Mask mask, int64_t repeats,
            int64_t dst_repeat, sim::Site site = sim::Here()) {
  sim::GatherLanes({"Gather", site}, {dst, 1, dst_repeat}, src.view(), {offsets, 1, 32 / sizeof(T)},
                   base, {mask, repeats});
}

template <typename T, typename U>
void GatherMask(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LocalTensor<U>& pattern,
                bool counted, int64_t count, const GatherMaskParams& p, uint64_t& kept,
                sim::Site site = sim::Here()) {
  kept = sim::CompactLanes({"GatherMask", site}, dst.view(),
                           {src, p.src0BlockStride, p.src0RepeatStride},
                           {pattern, 1, p.src1RepeatStride}, counted, count, p.repeatTimes);
}

template <typename T>
void GatherMask(const LocalTensor<T>& dst, const LocalTensor<T>& src, int64_t pattern, bool counted,
                int64_t count, const GatherMaskParams& p, uint64_t& kept,
                sim::Site site = sim::Here()) {
  kept = sim::CompactLanes({"GatherMask", site}, dst.view(),
                           {src, p.src0BlockStride, p.src0RepeatStride}, sim::Operand(pattern),
                           counted, count, p.repeatTimes);
}

template <typename T>
void CreateVecIndex(const LocalTensor<T>& dst, const T& first, int64_t count,
                    sim::Site site = sim::Here()) {
  sim::CountUp({"CreateVecIndex", site}, dst.view(), first, count);
}

template <typename T>
void Gatherb(const LocalTensor<T>& dst, const LocalTensor<T>& src,
             const LocalTensor<uint32_t>& offsets, int64_t repeats, const GatherRepeatParams& p,
             sim::Site site = sim::Here()) {
  sim::GatherBlocks({"Gatherb", site}, {dst, p.dstBlkStride ? p.dstBlkStride : 1, p.dstRepStride},
                    src.view(), offsets.view(), repeats);
}

template <typename T>
void Transpose(const LocalTensor<T>& dst, const LocalTensor<T>& src, sim::Site site = sim::Here()) {
  sim::TransposeSquare({"Transpose", site}, dst.view(), src.view());
}

template <typename T>
void Transpose(const LocalTensor<T>& dst, const LocalTensor<T>& src,
               const LocalTensor<uint8_t>& scratch, const TransposeParamsExt& p,
               sim::Site site = sim::Here()) {
  sim::TransposeAxes({"Transpose", site}, dst.view(), src.view(), scratch.view(), p);
}

template <typename T>
void TransDataTo5HD(const uint64_t* dst, const uint64_t* src, const TransDataTo5HDParams& p,
                    sim::Site site = sim::Here()) {
  sim::TransposeBlocks({"TransDataTo5HD", site}, sim::TypeOf<T>(), dst, src, p);
}

template <typename T>
void TransDataTo5HD(const LocalTensor<T> (&dst)[NCHW_CONV_ADDR_LIST_SIZE],
                    const LocalTensor<T> (&src)[NCHW_CONV_ADDR_LIST_SIZE],
                    const TransDataTo5HDParams& p, sim::Site site = sim::Here()) {
  sim::BlockList to, from;
  for (int i = 0; i < NCHW_CONV_ADDR_LIST_SIZE; ++i) {
    to[i] = dst[i].view();
    from[i] = src[i].view();
  }
  sim::TransposeBlocks({"TransDataTo5HD", site}, to, from, p);
}

template <typename T>
void Sort32(const LocalTensor<T>& dst, const LocalTensor<T>& scores,
            const LocalTensor<uint32_t>& indices, int64_t repeats, sim::Site site = sim::Here()) {
  sim::SortGroups({"Sort32", site}, dst.view(), scores.view(), indices.view(), repeats);
}

template <typename T>
void MrgSort(const LocalTensor<T>& dst, const MrgSortSrcList<T>& src, const MrgSort4Info& p,
             sim::Site site = sim::Here()) {
  sim::MergeQueues({"MrgSort", site}, dst.view(),
                   {src.src1.view(), src.src2.view(), src.src3.view(), src.src4.view()}, p);
}

inline void GetMrgSortResult(uint16_t& a, uint16_t& b, uint16_t& c, uint16_t& d,
                             sim::Site site = sim::Here()) {
  uint16_t* counts[] = {&a, &b, &c, &d};
  for (int i = 0; i < 4; ++i) *counts[i] = sim::MergedFrom({"GetMrgSortResult", site}, i);
}

}  // namespace AscendC
