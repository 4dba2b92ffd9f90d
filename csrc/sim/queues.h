// What stands behind TPipe, TBuf and TQue on one core.
#pragma once

#include <array>
#include <vector>

#include "model/pipe.h"
#include "sim/chip.h"

namespace ascend_ops::sim {

struct Allocator {
  enum class State { kFree, kTaken, kQueued };

  struct Buffer {
    Local tensor;
    int queue;  // -1 for a TBuf.
    State state;
    int event_id = -1;  // Of the flag that the last EnQue or FreeTensor set.
  };

  struct Queue {
    AscendC::HardEvent filled;
    AscendC::HardEvent drained;
    int depth;
    int first_buffer;
    int buffers;
    int cursor = 0;
    std::vector<int> waiting;
  };

  void CheckAlive(const char* name, const Local& tensor) const;
  // For an operand given by GetPhyAddr: the rest of the live buffer there, or else of the memory.
  Local TensorAt(Memory memory, Type type, uint64_t address) const;
  // Notes that Select's scratch space is in use, and refuses buffers that reach into it.
  void ReserveSelectScratch();

  AscendC::TPipe* pipe = nullptr;
  bool state_was_reset = false;
  bool has_fixed_tensors = false;
  bool uses_select_scratch = false;
  std::array<int64_t, kMemories> used{};
  std::array<uint8_t, 64> reserved_ids{};  // A bit for each id, by HardEvent.
  // Buffers and queues keep their numbers after a Reset, so that a stale one can be told.
  std::vector<Buffer> buffers;
  std::vector<Queue> queues;
  int first_live_buffer = 0;
};

}  // namespace ascend_ops::sim
