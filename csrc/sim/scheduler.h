// Runs the cores of one launch.
//
// Each core is a fiber, and runs until it ends, must wait, or seems to poll. So a launch is
// repeatable, and a deadlock is the plain fact that no core can go on.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <unordered_set>

#include "sim/core.h"
#include "sim/launch/call_chains.h"
#include "sim/launch/cross_core.h"
#include "sim/launch/fiber.h"
#include "sim/launch/interruption.h"

namespace ascend_ops::sim {

class Scheduler {
 public:
  Scheduler(const Grid& grid, const Closure& kernel, CallChains& chains, GlobalMemory& global,
            bool timed, Interruption& interruption);

  // Runs every core, and throws the first violation. The programs are empty unless it is timed.
  std::vector<Program> Run();

  // Lets other cores run until `ready`. `what` completes "waits for" in the report of a deadlock.
  void WaitUntil(Core& core, const std::function<bool()>& ready, const char* what);
  // Told of each read of global memory. A core that keeps to addresses it has read gives way to
  // the others, and the launch ends if none of them does anything either.
  void NotePoll(Core& core, uintptr_t address);

  // The scheduler whose core the calling thread is in, or null.
  static Scheduler* Current();
  // Counts the running core's work, so that a long launch can be interrupted.
  void Spend(int effort) {
    if ((effort_left_ -= effort) < 0) Pause();
  }
  // Ends the launch from code that cannot be unwound.
  [[noreturn]] void Abandon(Violation&& violation);
  // Whether the address is in the running core's stack or registers.
  bool IsPrivate(uintptr_t address) const;
  // The running core's.
  CallStack& Stack() { return running_->stack; }

  const Closure& kernel;
  CallChains& chains;
  CrossCoreFlags flags;

 private:
  struct Seat {
    Fiber fiber;
    CallStack stack;
    std::vector<char> locals;  // Swapped with the kernel's own during a turn.
    std::optional<Core> core;
    const std::function<bool()>* ready = nullptr;
    const char* waits_for = nullptr;
    int64_t gave_way = 0;  // The turn in which it did, or 0.
    std::unordered_set<uintptr_t> read;
    int64_t rereads = 0;       // Since its last new address.
    Sequence last_scalar = 0;  // At its last read.
  };

  Seat* Pick();
  Seat* StartNextCore();
  void RunCore(Seat& seat);
  void GiveTurn(Seat& seat);
  void Retire(Seat& seat);
  void Pause();
  void NoteProgress();

  const Chip chip_;
  Interruption& interruption_;
  const std::vector<CoreId> cores_;
  std::vector<Program> programs_;
  size_t started_ = 0;
  std::vector<std::unique_ptr<Seat>> seats_;  // Of the cores that are under way, in their order.
  std::unique_ptr<Seat> spare_;
  Seat* running_ = nullptr;
  int64_t turns_ = 0;
  std::optional<Violation> failure_;
  int effort_left_ = 0;
  bool paused_ = false;
  int64_t idle_reads_ = 0;  // By all cores, since any of them made progress.
  std::unordered_set<uintptr_t> idle_addresses_;
  int64_t written_bytes_ = 0;
};

// How many of the launch's cores the chip can run at once.
size_t CoresAtOnce(const Grid& grid);

void SyncAllCores(const Call& call);

}  // namespace ascend_ops::sim
