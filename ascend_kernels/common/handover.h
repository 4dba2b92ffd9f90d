// How a cube core and its two vector cores pass tiles to each other through global memory.
#pragma once

#include "torch_ascend_ops/hardware.h"

namespace ascend_ops {

// A flag between the cores of one block of a mixed kernel. The cube core's signal reaches both
// vector cores, and the cube core waits for a signal from each. A flag counts up to 15 signals.
class Handover {
 public:
  static constexpr uint16_t kFlags = 11;  // SyncAll owns the later ones.

  __aicore__ inline explicit Handover(uint32_t flag) : flag_(static_cast<uint16_t>(flag)) {}

  // Signals once kPipe has finished what was issued to it so far.
  template <pipe_t kPipe>
  __aicore__ inline void Signal() const {
    AscendC::CrossCoreSetFlag<kCubeVectorMode, kPipe>(flag_);
  }

  // This core issues nothing more until the signal has come.
  __aicore__ inline void Wait() const { AscendC::CrossCoreWaitFlag(flag_); }

 private:
  static constexpr uint8_t kCubeVectorMode = 2;

  uint16_t flag_;
};

}  // namespace ascend_ops
