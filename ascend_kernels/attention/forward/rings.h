// Slots in UB between global memory and the vector pipe. A TQue would do the same for several times
// the scalar work, which short tasks cannot hide.
#pragma once

#include "common/slots.h"

namespace ascend_ops::attention::forward {

template <HardEvent kFilled, HardEvent kFreed>
class UbRing {
 public:
  __aicore__ inline UbRing(AscendC::TPipe& pipe, uint32_t slots, uint32_t slot_floats)
      : flags_(pipe, slots),
        data_(Reserve<TPosition::VECCALC, float>(pipe, slots * slot_floats * sizeof(float))),
        slot_floats_(slot_floats) {}

  __aicore__ inline LocalTensor<float> BeginFill() { return At(flags_.BeginFill()); }
  __aicore__ inline void EndFill() { flags_.EndFill(); }
  __aicore__ inline LocalTensor<float> BeginUse() { return At(flags_.BeginUse()); }
  __aicore__ inline void EndUse() { flags_.EndUse(); }
  __aicore__ inline void Close(AscendC::TPipe& pipe) { flags_.Close(pipe); }

  // Goes from filling a slot straight to using it.
  __aicore__ inline void HandOver() {
    flags_.EndFill();
    flags_.BeginUse();
  }

 private:
  __aicore__ inline LocalTensor<float> At(uint32_t slot) const {
    return data_[slot * slot_floats_];
  }

  Slots<kFilled, kFreed> flags_;
  LocalTensor<float> data_;
  uint32_t slot_floats_;
};

using LoadRing = UbRing<HardEvent::MTE2_V, HardEvent::V_MTE2>;
using StoreRing = UbRing<HardEvent::V_MTE3, HardEvent::MTE3_V>;

}  // namespace ascend_ops::attention::forward
