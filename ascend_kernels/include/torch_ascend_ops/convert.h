// 16-bit data is computed in float32 and rounded once. 32-bit data is computed where it lies.
#pragma once

#include "torch_ascend_ops/hardware.h"

namespace ascend_ops {

// `count` elements as float32: `data` itself, or a conversion in `work`.
template <typename T>
__aicore__ inline LocalTensor<float> Widen(const LocalTensor<T>& data,
                                           const LocalTensor<float>& work, uint32_t count) {
  if constexpr (sizeof(T) == sizeof(float)) {
    return data.template ReinterpretCast<float>();
  } else {
    AscendC::Cast(work, data, AscendC::RoundMode::CAST_NONE, count);
    VectorBarrier();
    return work;
  }
}

// Where to compute a result that is bound for `data`: in `data` itself, or in `work`.
template <typename T>
__aicore__ inline LocalTensor<float> WideResult(const LocalTensor<T>& data,
                                                const LocalTensor<float>& work) {
  if constexpr (sizeof(T) == sizeof(float)) {
    return data.template ReinterpretCast<float>();
  } else {
    return work;
  }
}

// Brings a WideResult into `data`, rounding to nearest even.
template <typename T>
__aicore__ inline void Narrow(const LocalTensor<T>& data, const LocalTensor<float>& wide,
                              uint32_t count) {
  if constexpr (sizeof(T) != sizeof(float)) {
    AscendC::Cast(data, wide, AscendC::RoundMode::CAST_RINT, count);
    VectorBarrier();
  }
}

}  // namespace ascend_ops
