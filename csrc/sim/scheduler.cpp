#include "sim/scheduler.h"

#include <cstring>
#include <mutex>
#include <stdexcept>
#include <utility>

#include "sim/global_memory.h"

namespace ascend_ops::sim {
namespace {

constexpr int64_t kMaxBlocks = 65535;
constexpr int kEffortOfACall = 1 << 10;  // A basic block of a translated kernel is 1.
constexpr int kEffortBetweenPauses = 16 * kEffortOfACall;
constexpr int64_t kRereadsPerTurn = 64;
constexpr int64_t kMaxIdleReads = 1 << 20;
constexpr size_t kMaxPolledAddresses = 128;    // More than a flag for each core.
constexpr size_t kMaxInstructions = 16000000;  // Of one core, whose log then takes 2.7 GB.

thread_local Scheduler* current = nullptr;

int64_t BlocksAtOnce(const Grid& grid) {
  return grid.type.cubes ? grid.cube_cores : grid.vector_cores;
}

std::vector<CoreId> CoresOf(const Grid& grid) {
  const KernelType& type = grid.type;
  if (grid.said_mixed != type.Mixed()) {
    FailAt(grid.call, Rule::kLaunch,
           {"the launch's `mixed` must be set exactly if the kernel is marked __mix__(1, 2)"});
  }
  const int64_t limit = grid.compiler_sync && !type.Mixed() ? kMaxBlocks : BlocksAtOnce(grid);
  if (grid.blocks < 1 || grid.blocks > limit) {
    FailAt(grid.call, Rule::kLaunch, {"blocks must be from 1 to ", limit, ", got ", grid.blocks});
  }
  const int blocks = grid.blocks;
  std::vector<CoreId> cores;
  for (int block = 0; block < blocks; ++block) {
    if (type.cubes) cores.push_back({true, block, 1, blocks});
    for (int part = 0; part < type.vectors; ++part)
      cores.push_back({false, type.vectors * block + part, type.vectors, blocks});
  }
  return cores;
}

Violation Crashed(const Core& core, const Fiber::Crash& crash, CallStack stack,
                  CallChains& chains) {
  const bool located = chains.Holds(crash.instruction) && stack.size();
  stack.Push(crash.instruction + 1);
  const Site site = located ? chains.Intern(stack, {}) : core.call.site;
  const char* cause = crash.out_of_stack       ? "it ran out of stack"
                      : crash.signal == SIGFPE ? "integer division by zero, or its overflow"
                                               : strsignal(crash.signal);
  return {Join({site.file, ":", site.line, ": the kernel crashed ",
                located ? "here" : "at or after this line", ": ", cause, " [crash]"})};
}

}  // namespace

__thread int64_t block_idx;
__thread int64_t block_num;
__thread int32_t g_coreType;

size_t CoresAtOnce(const Grid& grid) {
  return BlocksAtOnce(grid) * (grid.type.cubes + grid.type.vectors);
}

Core& Enter(const Call& call) {
  if (!current) throw std::logic_error(Describe(call) + " is called outside a kernel");
  Core& core = RunningCore();
  core.call = {call.name, current->chains.Intern(current->Stack(), call.site)};
  ++core.calls;
  current->Spend(kEffortOfACall);
  return core;
}

Scheduler::Scheduler(const Grid& grid, const Closure& kernel, CallChains& chains,
                     GlobalMemory& global, bool timed, Interruption& interruption)
    : kernel(kernel),
      chains(chains),
      chip_{grid, timed, global, this},
      interruption_(interruption),
      cores_(CoresOf(grid)),
      programs_(timed ? cores_.size() : 0) {
  if (cores_.size() <= CoresAtOnce(grid) || grid.type.synchronised) flags = CrossCoreFlags(cores_);
}

Scheduler* Scheduler::Current() { return current; }

std::vector<Program> Scheduler::Run() {
  static std::recursive_mutex locals_mutex;  // Threads would share a kernel's variables.
  std::unique_lock lock(locals_mutex, std::defer_lock);
  if (kernel.local_bytes) lock.lock();
  while (Seat* seat = Pick()) {
    GiveTurn(*seat);
    if (seat->fiber.crash.signal)
      failure_ = Crashed(*seat->core, seat->fiber.crash, seat->stack, chains);
    if (failure_) {
      throw Violation{
          Join({failure_->message, " (", chip_.grid.call.name, ", ", NameOf(seat->core->id), ")"})};
    }
    if (seat->fiber.finished) Retire(*seat);
  }
  for (const auto& seat : seats_) {
    FailAt(seat->core->call, Rule::kDeadlock,
           {NameOf(seat->core->id), " waits for ", seat->waits_for,
            started_ < cores_.size() ? ", but later blocks cannot start until a core is free"
                                     : ", but every other core has ended or is waiting too"});
  }
  flags.CheckNoneIsLeftSet();
  return std::move(programs_);
}

// The first core that can go on. Those that seem to poll come last, and take turns.
Scheduler::Seat* Scheduler::Pick() {
  Seat* polling = nullptr;
  for (const auto& seat : seats_) {
    if (!seat->gave_way && (*seat->ready)()) return seat.get();
    if (seat->gave_way && (!polling || seat->gave_way < polling->gave_way)) polling = seat.get();
  }
  const bool can_start = started_ < cores_.size() && seats_.size() < CoresAtOnce(chip_.grid);
  return can_start ? StartNextCore() : polling;
}

Scheduler::Seat* Scheduler::StartNextCore() {
  Seat& seat = *seats_.emplace_back(spare_ ? std::move(spare_) : std::make_unique<Seat>());
  seat.core.emplace(chip_, cores_[started_], started_);
  seat.stack = {};
  seat.locals.assign(kernel.locals, kernel.locals + kernel.local_bytes);
  seat.fiber.Assign([this, &seat] { RunCore(seat); });
  ++started_;
  return &seat;
}

void Scheduler::RunCore(Seat& seat) {
  try {
    constexpr int kAlignmentBits = 64 * 8;
    void* copy = __builtin_alloca_with_align(kernel.bytes, kAlignmentBits);
    (seat.core->id.cube ? kernel.run_on_cube
                        : kernel.run)(std::memcpy(copy, kernel.data, kernel.bytes));
    seat.core->Finish();
  } catch (const Violation& violation) {
    failure_ = violation;
  } catch (const std::exception& error) {
    failure_ = Violation{Join({"the host model could not go on: ", error.what()})};
  } catch (...) {
    failure_ = Violation{"the kernel threw an exception [crash]"};
  }
}

void Scheduler::GiveTurn(Seat& seat) {
  const CoreId& id = seat.core->id;
  running_ = &seat;
  seat.gave_way = 0;
  ++turns_;
  do {
    seat.core->Resume();
    block_idx = id.block / id.sub_blocks;
    block_num = id.blocks;
    g_coreType = id.cube ? AscendC::AIC : AscendC::AIV;
    paused_ = false;
    current = this;
    std::swap_ranges(seat.locals.begin(), seat.locals.end(), kernel.locals);
    seat.fiber.Resume();
    std::swap_ranges(seat.locals.begin(), seat.locals.end(), kernel.locals);
    current = nullptr;
    interruption_.Check();
  } while (paused_);
}

void Scheduler::Retire(Seat& seat) {
  if (chip_.timed) programs_[seat.core->number] = {seat.core->id, std::move(seat.core->log)};
  seat.core.reset();
  seat.read = {};
  NoteProgress();
  const auto place = std::find_if(seats_.begin(), seats_.end(),
                                  [&](const auto& each) { return each.get() == &seat; });
  spare_ = std::move(*place);
  seats_.erase(place);
}

// A fiber must not stop while it unwinds, since the exceptions in flight are the thread's.
void Scheduler::Pause() {
  effort_left_ = kEffortBetweenPauses;
  if (std::uncaught_exceptions()) return;
  if (const Core& core = *running_->core; core.log.size() > kMaxInstructions) {
    Abandon({Join({core.call.site.file, ":", core.call.site.line, ": ", core.call.name,
                   ": the model follows a core for ", kMaxInstructions,
                   " instructions, and this one goes on [launch]"})});
  }
  if (!interruption_.Due()) return;
  paused_ = true;
  running_->fiber.Suspend();
}

void Scheduler::WaitUntil(Core&, const std::function<bool()>& ready, const char* what) {
  if (ready()) return;
  running_->ready = &ready;
  running_->waits_for = what;
  running_->fiber.Suspend();
}

void Scheduler::NoteProgress() {
  idle_reads_ = 0;
  if (!idle_addresses_.empty()) idle_addresses_.clear();
}

void Scheduler::NotePoll(Core& core, uintptr_t address) {
  Seat& seat = *running_;
  const int64_t written = chip_.global.written_bytes;
  if (std::exchange(written_bytes_, written) != written) NoteProgress();
  if (seat.read.insert(address).second) {
    seat.rereads = 0;
    return NoteProgress();
  }
  // Only the scalar unit can look at a flag.
  const Sequence scalar = core.After(PIPE_S)[PIPE_S];
  if (std::exchange(seat.last_scalar, scalar) == scalar) return NoteProgress();
  idle_addresses_.insert(address);
  if (idle_addresses_.size() > kMaxPolledAddresses) NoteProgress();
  if (++idle_reads_ > kMaxIdleReads) {
    FailAt(core.call, Rule::kDeadlock,
           {"polls global memory that no core writes: in ", kMaxIdleReads,
            " reads, no core has written, read anything new or ended"});
  }
  if (++seat.rereads % kRereadsPerTurn) return;
  seat.gave_way = turns_;
  seat.fiber.Suspend();
}

void Scheduler::Abandon(Violation&& violation) {
  failure_ = std::move(violation);
  running_->fiber.Suspend();
  std::abort();
}

bool Scheduler::IsPrivate(uintptr_t address) const {
  return running_->fiber.Holds(address) ||
         address - reinterpret_cast<uintptr_t>(&*running_->core) < sizeof(Core);
}

}  // namespace ascend_ops::sim
