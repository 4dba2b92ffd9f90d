// Compare and Select.
#pragma once

#include "model/vector_operands.h"

#define ASCEND_SIM_COMPARE_SCALAR(Name)                                                            \
  template <typename T, typename U>                                                                \
  void Name(const LocalTensor<U>& dst, const LocalTensor<T>& a, T b, CMPMODE mode, int64_t count,  \
            sim::Site site = sim::Here()) {                                                        \
    sim::CompareLanes({#Name, site}, dst.view(), a, sim::Operand(b), mode, sim::Counted(count));   \
  }                                                                                                \
  template <typename T, typename U, bool kSetMask = true>                                          \
  void Name(const LocalTensor<U>& dst, const LocalTensor<T>& a, T b, CMPMODE mode, sim::Mask mask, \
            int64_t repeats, const UnaryRepeatParams& p, sim::Site site = sim::Here()) {           \
    sim::CompareLanes({#Name, site}, dst.view(), {a, p.srcBlkStride, p.srcRepStride},              \
                      sim::Operand(b), mode, {mask, repeats, kSetMask});                           \
  }

namespace AscendC {

ASCEND_SIM_COMPARE_SCALAR(CompareScalar)
ASCEND_SIM_COMPARE_SCALAR(Compares)

template <typename T, typename U>
void Compare(const LocalTensor<U>& dst, const LocalTensor<T>& a, const LocalTensor<T>& b,
             CMPMODE mode, int64_t count, sim::Site site = sim::Here()) {
  sim::CompareLanes({"Compare", site}, dst.view(), a, b, mode, sim::Counted(count));
}

template <typename T, typename U, bool kSetMask = true>
void Compare(const LocalTensor<U>& dst, const LocalTensor<T>& a, const LocalTensor<T>& b,
             CMPMODE mode, sim::Mask mask, int64_t repeats, const BinaryRepeatParams& p,
             sim::Site site = sim::Here()) {
  sim::CompareLanes({"Compare", site}, dst.view(), {a, p.src0BlkStride, p.src0RepStride},
                    {b, p.src1BlkStride, p.src1RepStride}, mode, {mask, repeats, kSetMask});
}

template <typename T, typename U>
void Select(const LocalTensor<T>& dst, const LocalTensor<U>& choice, const LocalTensor<T>& a,
            const LocalTensor<T>& b, SELMODE mode, int64_t count, sim::Site site = sim::Here()) {
  sim::SelectLanes({"Select", site}, dst, choice.view(), a, b, mode, sim::Counted(count));
}

template <typename T, typename U>
void Select(const LocalTensor<T>& dst, const LocalTensor<U>& choice, const LocalTensor<T>& a, T b,
            SELMODE mode, int64_t count, sim::Site site = sim::Here()) {
  sim::SelectLanes({"Select", site}, dst, choice.view(), a, sim::Operand(b), mode,
                   sim::Counted(count));
}

template <typename T, typename U, bool kSetMask = true>
void Select(const LocalTensor<T>& dst, const LocalTensor<U>& choice, const LocalTensor<T>& a,
            const LocalTensor<T>& b, SELMODE mode, sim::Mask mask, int64_t repeats,
            const BinaryRepeatParams& p, sim::Site site = sim::Here()) {
  static_assert(kSetMask, "isSetMask is reserved: use a form of Select that takes no mask");
  sim::SelectLanes({"Select", site}, {dst, p.dstBlkStride, p.dstRepStride}, choice.view(),
                   {a, p.src0BlkStride, p.src0RepStride}, {b, p.src1BlkStride, p.src1RepStride},
                   mode, {mask, repeats});
}

template <typename T, typename U, bool kSetMask = true>
void Select(const LocalTensor<T>& dst, const LocalTensor<U>& choice, const LocalTensor<T>& a, T b,
            SELMODE mode, sim::Mask mask, int64_t repeats, const BinaryRepeatParams& p,
            sim::Site site = sim::Here()) {
  static_assert(kSetMask, "isSetMask is reserved: use a form of Select that takes no mask");
  sim::SelectLanes({"Select", site}, {dst, p.dstBlkStride, p.dstRepStride}, choice.view(),
                   {a, p.src0BlkStride, p.src0RepStride}, sim::Operand(b), mode, {mask, repeats});
}

// The rest use the compare register.
template <typename T, bool kSetMask = true>
void Compare(const LocalTensor<T>& a, const LocalTensor<T>& b, CMPMODE mode, sim::Mask mask,
             const BinaryRepeatParams& p, sim::Site site = sim::Here()) {
  sim::CompareToRegister({"Compare", site}, {a, p.src0BlkStride, p.src0RepStride},
                         {b, p.src1BlkStride, p.src1RepStride}, mode, {mask, 1, kSetMask});
}

template <typename T>
void GetCmpMask(const LocalTensor<T>& dst, sim::Site site = sim::Here()) {
  sim::StoreCompareRegister({"GetCmpMask", site}, dst.view());
}

template <typename T>
void SetCmpMask(const LocalTensor<T>& src, sim::Site site = sim::Here()) {
  sim::LoadCompareRegister({"SetCmpMask", site}, src.view());
}

template <typename T, SELMODE kMode>
void Select(const LocalTensor<T>& dst, const LocalTensor<T>& a, const LocalTensor<T>& b,
            int64_t repeats, const BinaryRepeatParams& p, sim::Site site = sim::Here()) {
  static_assert(kMode != SELMODE::VSEL_TENSOR_SCALAR_MODE, "this form takes two tensors");
  sim::SelectByRegister({"Select", site}, {dst, p.dstBlkStride, p.dstRepStride},
                        {a, p.src0BlkStride, p.src0RepStride},
                        {b, p.src1BlkStride, p.src1RepStride}, kMode, repeats);
}

template <typename T, typename U>
void Select(const LocalTensor<T>& dst, const LocalTensor<U>& choice, const LocalTensor<T>& a,
            int64_t repeats, const BinaryRepeatParams& p, sim::Site site = sim::Here()) {
  sim::SelectByRegister({"Select", site}, {dst, p.dstBlkStride, p.dstRepStride},
                        {a, p.src0BlkStride, p.src0RepStride}, choice,
                        SELMODE::VSEL_TENSOR_SCALAR_MODE, repeats);
}

}  // namespace AscendC

#undef ASCEND_SIM_COMPARE_SCALAR
