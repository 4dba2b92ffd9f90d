// Zeroing that also removes NaN, which multiplying by zero does not.
#pragma once

#include "torch_ascend_ops/hardware.h"

namespace ascend_ops::attention::backward {

// x = 0 where marks == value. `marks`, and `work` in bits, have room for a multiple of 64.
__aicore__ inline void ZeroWhereEqual(const LocalTensor<float>& x, const LocalTensor<float>& marks,
                                      float value, const LocalTensor<float>& work, uint32_t count) {
  const LocalTensor<uint8_t> kept = work.ReinterpretCast<uint8_t>();
  const LocalTensor<uint16_t> words = work.ReinterpretCast<uint16_t>();
  const uint32_t bits = RoundUp(count, kRepeatFloats);
  // NE would not do: the hardware makes it false for NaN.
  AscendC::CompareScalar(kept, marks, value, AscendC::CMPMODE::EQ, bits);
  VectorBarrier();
  AscendC::Not(words, words, bits / 16);
  VectorBarrier();
  AscendC::Select(x, kept, x, 0.0f, AscendC::SELMODE::VSEL_TENSOR_SCALAR_MODE, count);
  VectorBarrier();
}

}  // namespace ascend_ops::attention::backward
