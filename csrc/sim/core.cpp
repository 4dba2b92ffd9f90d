#include "sim/core.h"

#include <atomic>
#include <utility>

#include "sim/global_memory.h"

namespace ascend_ops::sim {
namespace {

thread_local Core* running = nullptr;

// Memories are kept between cores and launches, since making one costs more than a small kernel
// takes. There is no lock that a fork could leave held.
constexpr int kSpares = 4;
std::atomic<LocalMemory*> spares[kMemories][kSpares];

void Keep(int memory, LocalMemory* spare) {
  for (auto& slot : spares[memory]) {
    if (spare) spare = slot.exchange(spare);
  }
  delete spare;
}

pipe_t SourceOf(AscendC::HardEvent event) { return pipe_t(static_cast<int>(event) / 8); }
pipe_t DestinationOf(AscendC::HardEvent event) { return pipe_t(static_cast<int>(event) % 8); }

bool SameLine(const Call& a, const Call& b) {
  return a.name == b.name && a.site.line == b.site.line && a.site.file == b.site.file;
}

std::string NameOfFlag(AscendC::HardEvent event, int id) {
  return Join({"flag ", NameOf(SourceOf(event)), "_", NameOf(DestinationOf(event)), " ", id});
}

}  // namespace

Core& RunningCore() { return *running; }

const CoreId& ThisCore() { return running->id; }

std::string NameOf(const CoreId& core) {
  return Join({core.cube ? "cube core " : "vector core ", core.block});
}

Core::Core(const Chip& chip, const CoreId& id, int number)
    : chip(chip), id(id), number(number), call(chip.grid.call) {
  Resume();
}

void Core::Resume() { running = this; }

Core::~Core() {
  running = nullptr;
  for (int memory = 0; memory < kMemories; ++memory) Keep(memory, memories_[memory]);
}

Clock Core::Before(pipe_t pipe) const {
  // The scalar unit issues everything, so its waits hold for every pipe. Its own loads and stores
  // are in order among themselves, but another pipe needs a flag to see them.
  Clock clock = awaited_[PIPE_S];
  clock[PIPE_S] = pipe == PIPE_S ? issued_[PIPE_S] : 0;
  Merge(clock, awaited_[pipe]);
  return clock;
}

Clock Core::After(pipe_t pipe) const {
  Clock clock = Before(pipe);
  clock[pipe] = issued_[pipe];
  return clock;
}

// In a tight loop, the compiler works out all but the addresses beforehand.
double Core::IssueCycles() const {
  const bool loops =
      !log.empty() && calls - last_issuing_call_ <= 1 && SameLine(log.back().call, call);
  return loops ? kReissueCycles : kIssueCycles;
}

void Core::IssueControl(pipe_t pipe) {
  scalar_cycles += kControlCycles;
  if (pipe != PIPE_ALL) ++controls_[pipe];
}

Instruction& Core::Issue(pipe_t pipe, double cycles) {
  CheckPipe(pipe);
  if (pipe != PIPE_S) scalar_cycles += IssueCycles();
  last_issuing_call_ = calls;
  const Preparation preparation{awaited_[PIPE_S], float(std::exchange(scalar_cycles, 0)),
                                std::exchange(controls_[pipe], 0) + 1};
  log.push_back({call, pipe, Before(pipe), {}, cycles, {}, preparation});
  latest_ = issued_[pipe] = log.size();
  return log.back();
}

void Core::IssueLocalAccess() {
  constexpr int kLongestRun = 128;  // Bounds the search, and how far an access moves in time.
  if (calls != run_.next_call || run_.accesses == kLongestRun) run_ = {calls, log.size()};
  ++run_.next_call;
  ++run_.accesses;
  const auto same = std::find_if(log.begin() + run_.first_entry, log.end(),
                                 [&](const auto& entry) { return SameLine(entry.call, call); });
  if (same == log.end()) return void(Issue(PIPE_S, kScalarAccessCycles));
  same->cycles += kScalarAccessCycles;
  latest_ = same - log.begin() + 1;
}

void Core::Await(pipe_t pipe, const Clock& clock) { Merge(awaited_[pipe], clock); }

void Core::CheckPipe(pipe_t pipe) const {
  if (id.cube ? pipe == PIPE_V : pipe == PIPE_M || pipe == PIPE_MTE1 || pipe == PIPE_FIX) {
    Fail(Rule::kPlacement, {"this core has no ", NameOf(pipe), " pipe, and would skip the call"});
  }
}

int Core::FlagKey(AscendC::HardEvent event, int id) const {
  CheckField("the event id", id, 0, kEventIds - 1);
  CheckPipe(SourceOf(event));
  CheckPipe(DestinationOf(event));
  return static_cast<int>(event) * kEventIds + id;
}

void Core::RaiseFlag(AscendC::HardEvent event, int id) {
  const int key = FlagKey(event, id);
  for (const Flag& flag : raised_) {
    if (flag.key == key) {
      FailUnlessWaived(Rule::kFlag,
                       {NameOfFlag(event, id), " is still set, by ", Describe(flag.set_by)});
    }
  }
  IssueControl(SourceOf(event));
  raised_.push_back({key, call, After(SourceOf(event))});
}

void Core::AwaitFlag(AscendC::HardEvent event, int id) {
  const int key = FlagKey(event, id);
  const auto flag = std::find_if(raised_.begin(), raised_.end(),
                                 [key](const Flag& each) { return each.key == key; });
  if (flag == raised_.end()) {
    Fail(Rule::kDeadlock, {"waits for ", NameOfFlag(event, id), ", which has not been set"});
  }
  IssueControl(DestinationOf(event));
  Await(DestinationOf(event), flag->clock);
  raised_.erase(flag);
}

void Core::Barrier(pipe_t pipe) {
  if (pipe == PIPE_S) Fail(Rule::kField, {"there is no barrier for PIPE_S"});
  IssueControl(pipe);
  if (pipe == PIPE_ALL) {
    awaited_.fill(issued_);
    unfenced_store = 0;
  } else {
    CheckPipe(pipe);
    Await(pipe, After(pipe));
  }
}

Signal Core::Announce() const {
  Signal signal{{number, static_cast<Sequence>(log.size())}, other_cores};
  Clock& own = signal.finished[number] = After(PIPE_S);
  if (unfenced_store) own[PIPE_S] = unfenced_store - 1;
  return signal;
}

void Core::Learn(const Signal& signal) {
  for (const auto& [other, clock] : signal.finished) Merge(other_cores[other], clock);
  log.back().after_other_cores.push_back(signal.sender);
}

// On a vector core, bisheng orders dependent vector instructions, and the scalar unit with every
// other pipe. The credit is the least that such a flag gives: it is set right after `earlier`.
bool Core::InsertCompilerSync(Sequence earlier) {
  const Instruction& first = log[earlier - 1];
  Instruction& second = log.back();
  const bool scalar = first.pipe == PIPE_S || second.pipe == PIPE_S;
  const bool vector = first.pipe == PIPE_V && second.pipe == PIPE_V;
  if (!chip.grid.compiler_sync || id.cube || !(scalar || vector)) return false;
  if (ThroughPointer(first.call) || ThroughPointer(second.call)) return false;
  Clock finished = first.after;
  finished[first.pipe] = earlier;
  Await(second.pipe, finished);
  Merge(second.after, finished);
  run_ = {};  // Later accesses must not join entries from before the wait.
  return true;
}

void Core::Finish() const {
  chip.global.Finish(*this);
  for (const Flag& flag : raised_) {
    const auto event = static_cast<AscendC::HardEvent>(flag.key / kEventIds);
    FailUnlessWaived(flag.set_by, Rule::kFlag,
                     {NameOfFlag(event, flag.key % kEventIds), " is left set for the next kernel"});
  }
  // CATLASS's kernels destroy their TPipe at the start, and end with no barrier.
  const auto kept = [](const auto& buffer) { return buffer.state == Allocator::State::kKept; };
  const bool excused = std::any_of(allocator.buffers.begin(), allocator.buffers.end(), kept);
  for (int pipe = PIPE_V; pipe < kPipes && !excused; ++pipe) {
    if (issued_[pipe] > awaited_[PIPE_S][pipe]) {
      FailUnlessWaived(log[issued_[pipe] - 1].call, Rule::kRace,
                       {"may still be running when the kernel ends; without a TPipe, end with "
                        "PipeBarrier<PIPE_ALL>"});
    }
  }
  if (atomic.operation)
    FailUnlessWaived(chip.grid.call, Rule::kFlag, {"atomic stores are left on"});
  for (const UnitFlag& flag : cube.unit_flags) {
    if (!flag.full) continue;
    FailUnlessWaived(log[flag.changed_after[PIPE_M] - 1].call, Rule::kFlag,
                     {"leaves unit flags set that no Fixpipe with unitFlag 3 clears"});
  }
  if (vector.mask.counter_mode) {
    FailUnlessWaived(chip.grid.call, Rule::kFlag,
                     {"SetMaskCount is left on; end with SetMaskNorm"});
  }
}

void Core::CheckOperand(const char* name, const Local& tensor, Memory memory, int alignment) const {
  if (tensor.memory != memory) {
    Fail(Rule::kPlacement,
         {name, " must be in ", NameOf(memory), ", not in ", NameOf(tensor.memory)});
  }
  if (id.cube == (memory == Memory::kUb)) {
    Fail(Rule::kPlacement, {"this core has no ", NameOf(memory), ", and would skip the call"});
  }
  if (tensor.address % alignment) {
    Fail(Rule::kAlignment, {name, " must be aligned to ", alignment, " bytes, but is at ",
                            NameOf(memory), " address ", tensor.address});
  }
  allocator.CheckAlive(name, tensor);
}

void Core::CheckRange(const Local& tensor, int64_t offset, int64_t end) const {
  const int64_t start = tensor.address - tensor.begin;
  const int64_t bytes = RoundUp(tensor.end, kBlockBytes) - tensor.begin;
  const int64_t capacity =
      tensor.memory == Memory::kNone ? 0 : kCapacity[static_cast<int>(tensor.memory)];
  if (start + offset < 0 || start + end > bytes) {
    FailUnlessWaived(Rule::kOverflow, {"touches bytes ", start + offset, " to ", start + end,
                                       " of a ", bytes, "-byte buffer in ", NameOf(tensor.memory)});
  }
  if (tensor.address + offset < 0 || tensor.address + end > capacity) {
    Fail(Rule::kOverflow, {"touches bytes ", tensor.address + offset, " to ", tensor.address + end,
                           " of ", NameOf(tensor.memory), ", which has ", capacity});
  }
}

LocalMemory& Core::Borrow(Memory memory) {
  LocalMemory*& mine = memories_[static_cast<int>(memory)];
  if (!mine) {
    for (auto& slot : spares[static_cast<int>(memory)]) {
      if (!mine) mine = slot.exchange(nullptr);
    }
    if (!mine) mine = new LocalMemory(memory);
    mine->Reset();
  }
  return *mine;
}

std::optional<int64_t> Core::OffsetInUb(uintptr_t pointer) const {
  LocalMemory* ub = memories_[static_cast<int>(Memory::kUb)];
  if (!ub) return std::nullopt;
  const uintptr_t offset = pointer - reinterpret_cast<uintptr_t>(ub->At(0).data);
  if (offset > uintptr_t{kCapacity[static_cast<int>(Memory::kUb)]}) return std::nullopt;
  return offset;
}

LocalMemory& Core::Use(Memory memory) {
  LocalMemory& mine = Borrow(memory);
  const Instruction& last = log.back();
  mine.Begin(last.pipe, latest_, last.pipe == PIPE_S ? Before(PIPE_S) : last.after);
  return mine;
}

void Core::Poison(const Local& tensor) {
  const int64_t end = std::min(tensor.end, kCapacity[static_cast<int>(tensor.memory)]);
  if (end > tensor.begin) Borrow(tensor.memory).At(tensor.begin).Poison(end - tensor.begin);
}

Bytes Core::Touch(const Local& tensor, int64_t offset, int64_t bytes, bool write) {
  CheckRange(tensor, offset, offset + bytes);
  LocalMemory& memory = Use(tensor.memory);
  const int64_t first = tensor.address + offset;
  const int64_t last = first + bytes;
  for (int64_t at = first / kBlockBytes * kBlockBytes; at < last; at += kBlockBytes) {
    const uint32_t mask =
        ByteMask(std::max(first, at) - at, std::min<int64_t>(last - at, kBlockBytes));
    memory.Touch(at / kBlockBytes, mask, write);
  }
  return memory.At(first);
}

Bytes Core::Read(const Local& tensor, int64_t offset, int64_t bytes) {
  return Touch(tensor, offset, bytes, false);
}

Bytes Core::Write(const Local& tensor, int64_t offset, int64_t bytes) {
  return Touch(tensor, offset, bytes, true);
}

void RaiseFlag(const Call& call, AscendC::HardEvent event, int id) {
  Enter(call).RaiseFlag(event, id);
}

void AwaitFlag(const Call& call, AscendC::HardEvent event, int id) {
  Enter(call).AwaitFlag(event, id);
}

void Barrier(const Call& call, pipe_t pipe) { Enter(call).Barrier(pipe); }

}  // namespace ascend_ops::sim
