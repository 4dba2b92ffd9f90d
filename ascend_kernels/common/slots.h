// Buffers that two pipes of one core use in turn, for kernels that set their own flags.
#pragma once

#include "torch_ascend_ops/hardware.h"

namespace ascend_ops {

using AscendC::HardEvent;
using AscendC::TPosition;

template <TPosition kPosition, typename T>
__aicore__ inline LocalTensor<T> Reserve(AscendC::TPipe& pipe, uint32_t bytes) {
  AscendC::TBuf<kPosition> buffer;
  pipe.InitBuffer(buffer, bytes);
  return buffer.template Get<T>();
}

// The flags of a ring of slots, which one pipe fills and another uses in the same order. Each slot
// takes an ID of both events, and a core has six of each to spare.
template <HardEvent kFilled, HardEvent kFreed, uint32_t kMostSlots = 2>
class Slots {
 public:
  // The TPipe hands out the IDs because it keeps some for itself, and has set those already.
  __aicore__ inline explicit Slots(AscendC::TPipe& pipe, uint32_t slots = kMostSlots)
      : slots_(slots) {
    for (uint32_t slot = 0; slot < slots_; ++slot) {
      filled_[slot] = pipe.AllocEventID<kFilled>();
      freed_[slot] = pipe.AllocEventID<kFreed>();
      AscendC::SetFlag<kFreed>(freed_[slot]);
    }
  }

  // Each Begin returns its slot, and each End closes the oldest that is open.
  __aicore__ inline uint32_t BeginFill() {
    AscendC::WaitFlag<kFreed>(freed_[begin_fill_]);
    return Advance(begin_fill_);
  }
  __aicore__ inline void EndFill() { AscendC::SetFlag<kFilled>(filled_[Advance(end_fill_)]); }
  __aicore__ inline uint32_t BeginUse() {
    AscendC::WaitFlag<kFilled>(filled_[begin_use_]);
    return Advance(begin_use_);
  }
  __aicore__ inline void EndUse() { AscendC::SetFlag<kFreed>(freed_[Advance(end_use_)]); }

  // A flag left set would reach the next kernel.
  __aicore__ inline void Close(AscendC::TPipe& pipe) {
    for (uint32_t slot = 0; slot < slots_; ++slot) {
      AscendC::WaitFlag<kFreed>(freed_[slot]);
      pipe.ReleaseEventID<kFilled>(filled_[slot]);
      pipe.ReleaseEventID<kFreed>(freed_[slot]);
    }
  }

 private:
  __aicore__ inline uint32_t Advance(uint32_t& cursor) const {
    const uint32_t slot = cursor;
    cursor = slot + 1 == slots_ ? 0 : slot + 1;
    return slot;
  }

  uint32_t slots_, begin_fill_ = 0, end_fill_ = 0, begin_use_ = 0, end_use_ = 0;
  AscendC::TEventID filled_[kMostSlots], freed_[kMostSlots];
};

}  // namespace ascend_ops
