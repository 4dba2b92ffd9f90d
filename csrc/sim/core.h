// The state of one core during one launch.
//
// The model runs each call at once, in program order. What the device would run concurrently is
// tracked with vector clocks, so a race is found whatever the timing.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "sim/instruction.h"
#include "sim/local_memory.h"
#include "sim/queues.h"
#include "sim/registers.h"
#include "sim/violation.h"

namespace ascend_ops::sim {

class GlobalMemory;
class Scheduler;

using Clocks = std::map<int, Clock>;  // By the core's number.

// A message through global memory: its sender, and what had finished on each core by then.
struct Signal {
  InstructionId sender;
  Clocks finished;
};

// What the cores of one launch share.
struct Chip {
  const Grid& grid;
  bool timed;
  GlobalMemory& global;
  Scheduler* scheduler;
};

class Core {
 public:
  // Becomes the calling thread's running core. `number` is its place among all of the launch's.
  Core(const Chip& chip, const CoreId& id, int number);
  Core(const Core&) = delete;
  ~Core();
  // Becomes the running core again, after others have had a turn.
  void Resume();

  // Logs the current call as the next instruction of `pipe`.
  Instruction& Issue(pipe_t pipe, double cycles = 0);
  // The same for a scalar load or store of UB. In an unbroken run of those, the accesses of one
  // line share an entry, so that a scalar loop does not fill the log.
  void IssueLocalAccess();

  // What is sure to have finished before the next instruction of `pipe` starts.
  Clock Before(pipe_t pipe) const;
  // The same, and all that `pipe` has been given so far.
  Clock After(pipe_t pipe) const;
  // Holds back the later instructions of `pipe`, and for PIPE_S all of them, until `clock`.
  void Await(pipe_t pipe, const Clock& clock);

  void RaiseFlag(AscendC::HardEvent event, int id);
  void AwaitFlag(AscendC::HardEvent event, int id);
  void Barrier(pipe_t pipe);
  // What a core learns by seeing the effect of the latest instruction, a scalar one.
  Signal Announce() const;
  // Makes the latest instruction, a scalar one, wait for `signal` and learn what it knew.
  void Learn(const Signal& signal);
  // Orders the latest instruction after `earlier`, if bisheng would do so by itself.
  bool InsertCompilerSync(Sequence earlier);
  // The checks for the end of the kernel.
  void Finish() const;

  void CheckPipe(pipe_t pipe) const;
  // Refuses an operand that is elsewhere, misaligned, or in a buffer that has been freed.
  void CheckOperand(const char* name, const Local& tensor, Memory memory, int alignment) const;
  // Refuses the bytes from `offset` up to `end`, counted from the tensor's start, if not its own.
  void CheckRange(const Local& tensor, int64_t offset, int64_t end) const;

  // The memory, ready for the latest instruction to touch.
  LocalMemory& Use(Memory memory);
  // Checks and records an access by the latest instruction.
  Bytes Read(const Local& tensor, int64_t offset, int64_t bytes);
  Bytes Write(const Local& tensor, int64_t offset, int64_t bytes);
  void Poison(const Local& tensor);
  // The tensor's bytes, with no check or record.
  Bytes Peek(const Local& tensor) { return Borrow(tensor.memory).At(tensor.address); }

  // Where in UB a __ubuf__ pointer points, if it is one.
  std::optional<int64_t> OffsetInUb(uintptr_t pointer) const;

  const Chip& chip;
  const CoreId id;
  const int number;
  Call call;          // The one being run.
  int64_t calls = 0;  // So far.
  std::vector<Instruction> log;
  Clocks other_cores;  // By number: what cross-core flags have shown to be finished.
  Allocator allocator;
  VectorRegisters vector;
  CubeRegisters cube;
  AtomicMode atomic;
  uint64_t pad_value = 0;   // From SetPadValue or the last padded copy.
  int pad_value_bytes = 0;  // 0 unless it is from SetPadValue.
  // The first store past the data cache that no barrier has followed, or 0.
  Sequence unfenced_store = 0;
  double scalar_cycles = 0;  // Of work since the last instruction.
  // For GetSystemCycle: each pipe's cycles in the first `counted` entries of the log.
  std::array<double, kPipes> busy{};
  size_t counted = 0;

 private:
  struct Flag {
    int key;
    Call set_by;
    Clock clock;
  };

  struct AccessRun {
    int64_t next_call = 0;
    size_t first_entry = 0;
    int accesses = 0;
  };

  double IssueCycles() const;
  // Counts a flag or a barrier, which takes a place in the pipe's queue.
  void IssueControl(pipe_t pipe);
  int FlagKey(AscendC::HardEvent event, int id) const;
  LocalMemory& Borrow(Memory memory);
  Bytes Touch(const Local& tensor, int64_t offset, int64_t bytes, bool write);

  Sequence latest_ = 0;  // The last in the log, unless it is an access that shares an entry.
  AccessRun run_;
  int64_t last_issuing_call_ = 0;
  std::array<int, kPipes> controls_{};  // Since each pipe's last instruction.
  Clock issued_{};
  std::array<Clock, kPipes> awaited_{};
  std::vector<Flag> raised_;
  std::array<LocalMemory*, kMemories> memories_{};
};

std::string NameOf(const CoreId& core);

// The names of a kernel's accesses through plain pointers, which bisheng does not follow.
inline constexpr char kPointerLoad[] = "load", kPointerStore[] = "store";
inline bool ThroughPointer(const Call& call) {
  return call.name == kPointerLoad || call.name == kPointerStore;
}

// The core that the calling thread is running.
Core& RunningCore();

// The same, after noting which call of the kernel it has reached. The launch may be stopped here.
Core& Enter(const Call& call);

}  // namespace ascend_ops::sim
