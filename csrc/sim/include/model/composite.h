// Calls that the model builds from others, as their pages describe them.
#pragma once

#include "model/copy.h"
#include "model/debug.h"
#include "model/queue.h"
#include "model/rearrange.h"
#include "model/select.h"
#include "model/vector.h"

namespace ascend_ops::sim {

// The right side of dst = a + b, which runs over all of dst.
template <typename Function>
struct TensorExpression {
  using IsTensorExpression = void;
  Function Into;
};
template <typename Function>
TensorExpression(Function) -> TensorExpression<Function>;

template <AscendC::HardEvent kEvent>
void OrderPipes() {
  const int id = GetTPipePtr()->FetchEventID(kEvent);
  AscendC::SetFlag<kEvent>(id);
  AscendC::WaitFlag<kEvent>(id);
}

}  // namespace ascend_ops::sim

namespace AscendC {

#define ASCEND_SIM_OPERATOR(symbol, ...)                                    \
  template <typename T>                                                     \
  auto operator symbol(const LocalTensor<T>& a, const LocalTensor<T>& b) {  \
    return sim::TensorExpression{[a, b](const auto& dst) { __VA_ARGS__; }}; \
  }
#define ASCEND_SIM_ARITHMETIC(symbol, Name) \
  ASCEND_SIM_OPERATOR(symbol, Name(dst, a, b, dst.GetSize()))
#define ASCEND_SIM_COMPARISON(symbol, mode) \
  ASCEND_SIM_OPERATOR(symbol, Compare(dst, a, b, CMPMODE::mode, a.GetSize()))

// clang-format off
  ASCEND_SIM_ARITHMETIC(+, Add) ASCEND_SIM_ARITHMETIC(-, Sub) ASCEND_SIM_ARITHMETIC(*, Mul)
  ASCEND_SIM_ARITHMETIC(/, Div) ASCEND_SIM_ARITHMETIC(&, And) ASCEND_SIM_ARITHMETIC(|, Or)
  ASCEND_SIM_COMPARISON(<, LT) ASCEND_SIM_COMPARISON(<=, LE) ASCEND_SIM_COMPARISON(==, EQ)
  ASCEND_SIM_COMPARISON(>, GT) ASCEND_SIM_COMPARISON(>=, GE) ASCEND_SIM_COMPARISON(!=, NE)
// clang-format on

#undef ASCEND_SIM_OPERATOR
#undef ASCEND_SIM_ARITHMETIC
#undef ASCEND_SIM_COMPARISON

                template <typename T, bool kSetMask = true>
                void ShiftRight(const LocalTensor<T>& dst, const LocalTensor<T>& src, const T& bits,
                                sim::Mask mask, int64_t repeats, const UnaryRepeatParams& p,
                                bool round) {
  if (round && std::is_signed_v<T>) sim::Lacks({"ShiftRight", sim::Here()}, "roundEn");
  ShiftRight<T, kSetMask>(dst, src, bits, mask, repeats, p);
}

// A sorted record has 8 bytes. These count the elements of type T that records take.
template <typename T>
uint32_t GetSortLen(uint32_t records) {
  return records * (8 / sizeof(T));
}

template <typename T>
uint32_t GetSortOffset(uint32_t records) {
  return GetSortLen<T>(records);
}

// An A2 sorts the scores as they are.
template <typename T>
void Concat(LocalTensor<T>& concat, const LocalTensor<T>& src, const LocalTensor<T>&, int32_t) {
  concat = src;
}

template <typename T, bool kStopsEarly = false>
void MrgSort(const LocalTensor<T>& dst, const MrgSortSrcList<T>& src, const uint16_t* lengths,
             uint32_t* taken, uint16_t valid, int32_t repeats) {
  MrgSort(dst, src, {lengths, kStopsEarly, valid, repeats});
  if constexpr (kStopsEarly) {
    for (int i = 0; i < 4; ++i) taken[i] = sim::MergedFrom({"MrgSort", sim::Here()}, i);
  }
}

// Sorts groups of 32, and if kFull merges them, four runs at a time, between dst and `scratch`.
template <typename T, bool kFull>
void Sort(const LocalTensor<T>& dst, const LocalTensor<T>& scores,
          const LocalTensor<uint32_t>& indices, LocalTensor<T>& scratch, int32_t repeats) {
  Sort32(dst, scores, indices, repeats);
  if constexpr (kFull) {
    const int32_t total = 32 * repeats;
    LocalTensor<T> sides[] = {dst, scratch};
    int side = 0;
    for (int32_t run = 32; run < total; run *= 4, side ^= 1) {
      PipeBarrier<PIPE_V>();
      for (int32_t first = 0; first < total; first += 4 * run) {
        LocalTensor<T> runs[4];
        uint16_t lengths[4] = {};
        int count = 0;
        for (int32_t at = first; count < 4 && at < total; at += run, ++count) {
          runs[count] = sides[side][GetSortOffset<T>(at)];
          lengths[count] = total - at < run ? total - at : run;
        }
        const LocalTensor<T> merged = sides[side ^ 1][GetSortOffset<T>(first)];
        if (count == 1) {
          DataCopy(merged, runs[0], GetSortLen<T>(lengths[0]));
        } else {
          MrgSort(merged, {runs[0], runs[1], runs[2], runs[3]},
                  {lengths, false, (1 << count) - 1, 1});
        }
      }
    }
    if (side == 0) return;
    PipeBarrier<PIPE_V>();
    DataCopy(dst, scratch, GetSortLen<T>(total));
  }
}

// A repeat takes 32 records apart.
template <typename T>
void Extract(const LocalTensor<T>& scores, const LocalTensor<uint32_t>& indices,
             const LocalTensor<T>& sorted, int32_t repeats) {
  constexpr int kEvenLanes = 1, kOddLanes = 2, kFirstOfFour = 3;
  const GatherMaskParams params{1, repeats, DEFAULT_REPEAT_STRIDE, 0};
  uint64_t kept;
  GatherMask(scores, sorted, sizeof(T) == 4 ? kEvenLanes : kFirstOfFour, false, 0, params, kept);
  GatherMask(indices, sorted.template ReinterpretCast<uint32_t>(), kOddLanes, false, 0, params,
             kept);
}

// Fills global memory from the part of UB that no buffer has taken.
template <typename T>
void InitOutput(GlobalTensor<T> dst, uint32_t count, T value = 0) {
  if (ASCEND_IS_AIC || count == 0) return;
  LocalTensor<uint32_t> words;
  PopStackBuffer<uint32_t, TPosition::LCM>(words);
  const uint32_t room = words.GetLength() / ONE_BLK_SIZE * ONE_BLK_SIZE / sizeof(T);
  const uint32_t step = count < room ? count : room;
  uint64_t bits = sim::BitsOf(value);
  for (size_t width = sizeof(T); width < 8; width *= 2) bits |= bits << 8 * width;
  ascendc_assert(bits >> 32 == static_cast<uint32_t>(bits), "a 64-bit value needs equal halves");
  Duplicate(words, static_cast<uint32_t>(bits), (step * sizeof(T) + 3) / 4);
  sim::OrderPipes<HardEvent::V_MTE3>();
  for (uint32_t done = 0; done < count; done += step) {
    const uint32_t part = count - done < step ? count - done : step;
    DataCopyPad(dst[done], words.ReinterpretCast<T>(), {1, part * sizeof(T), 0, 0, 0});
  }
}

}  // namespace AscendC
