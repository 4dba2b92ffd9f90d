// What stands behind TPipe, TBuf, TQue and TBufPool on one core.
#pragma once

#include <array>
#include <map>
#include <set>
#include <vector>

#include "model/queue.h"
#include "sim/chip.h"

namespace ascend_ops::sim {

struct Allocator {
  enum class State { kFree, kTaken, kQueued, kKept };  // kKept: it has outlived its TPipe.

  struct Buffer {
    Local tensor;
    int queue;  // -1 for a TBuf.
    State state;
    int pool;
    int event_id = -1;  // Of the flag that the last EnQue or FreeTensor set.
  };

  struct Queue {
    AscendC::HardEvent filled;
    AscendC::HardEvent drained;
    Memory memory;
    int depth;
    int first_buffer;
    int buffers = 0;
    int cursor = 0;
    std::vector<int> waiting;
  };

  struct Pool {
    Memory memory;
    int64_t begin;
    int64_t cursor;
    int64_t end;
    int max_buffers;
    int buffers = 0;
  };

  void CheckAlive(const char* name, const Local& tensor) const;
  // For an operand given by GetPhyAddr: the rest of the live buffer there, or else of the memory.
  Local TensorAt(Memory memory, Type type, uint64_t address) const;
  // A tensor at a fixed address, with the bytes after it that no other tensor starts in.
  Local WithSlack(const Local& tensor) const;
  // Notes that Select's scratch space is in use, and refuses buffers that reach into it.
  void ReserveSelectScratch();

  AscendC::TPipe* pipe = nullptr;
  bool state_was_reset = false;
  std::set<std::pair<Memory, int64_t>> fixed_tensors;  // Where each starts.
  std::set<Memory> allocated;  // The memories that have a LocalMemAllocator.
  bool uses_select_scratch = false;
  std::array<int64_t, kMemories> used{};
  // For memories that Matmul objects share: where their buffers start, and the farthest end.
  std::map<Memory, std::pair<int64_t, int64_t>> shared;
  std::array<uint8_t, 64> reserved_ids{};  // A bit for each id, by HardEvent.
  // Buffers and queues keep their numbers after a Reset, so that a stale one can be told.
  std::vector<Buffer> buffers;
  std::vector<Queue> queues;
  std::vector<Pool> pools;
  int first_live_buffer = 0;
  int first_live_pool = 0;
  int pipe_buffers = 0;  // The live ones outside pools.
};

Memory MemoryAt(AscendC::TPosition position);
// The running core's, which must have a TPipe.
Allocator& OpenAllocator(const Call& call);
// `queue` is -1 for a TBuf.
Local AddBuffer(Allocator& allocator, int pool, Memory memory, int64_t bytes, int queue);
// Waits for the last user of a buffer that has been freed.
void Drain(const Call& call, Allocator& allocator, Allocator::Buffer& buffer);

}  // namespace ascend_ops::sim
