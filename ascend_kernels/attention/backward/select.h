// Zeroing that also removes NaN, which multiplying by zero does not.
#pragma once

#include "attention/tile.h"

namespace ascend_ops::attention::backward {

// Sets a bit where x != value. Both tensors have room for a multiple of 64.
__aicore__ inline void MarkUnequal(const Bits& bits, const LocalTensor<float>& x, float value,
                                   uint32_t count) {
  const uint32_t whole = RoundUp(count, kRepeatFloats);
  // NE would not do: the hardware makes it false for NaN.
  AscendC::CompareScalar(bits, x, value, AscendC::CMPMODE::EQ, whole);
  VectorBarrier();
  AscendC::Not(Words(bits), Words(bits), whole / kWordBits);
  VectorBarrier();
}

__aicore__ inline void ZeroUnless(const LocalTensor<float>& to, const LocalTensor<float>& x,
                                  const Bits& kept, uint32_t count) {
  AscendC::Select(to, kept, x, 0.0f, AscendC::SELMODE::VSEL_TENSOR_SCALAR_MODE, count);
  VectorBarrier();
}

// x = 0 where marks == value. `work` takes the bits.
__aicore__ inline void ZeroWhereEqual(const LocalTensor<float>& x, const LocalTensor<float>& marks,
                                      float value, const LocalTensor<float>& work, uint32_t count) {
  const Bits kept = work.ReinterpretCast<uint8_t>();
  MarkUnequal(kept, marks, value, count);
  ZeroUnless(x, x, kept, count);
}

}  // namespace ascend_ops::attention::backward
