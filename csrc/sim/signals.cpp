// The calls by which vector cores signal each other through a workspace in global memory.
//
// The workspace is checked, but the signals go by mailboxes that are named after its addresses.
#include "sim/global_memory.h"
#include "sim/scheduler.h"

namespace ascend_ops::sim {
namespace {

int VectorCores(const Core& core) { return core.id.blocks * core.id.sub_blocks; }

// Each of these calls waits for all of the core's pipes, and uses the scratch space.
Core& Begin(const Call& call, const Workspaces& spaces, int64_t scratch_blocks) {
  Core& core = Enter(call);
  const Grid& grid = core.chip.grid;
  if (static_cast<size_t>(grid.blocks * (grid.type.cubes + grid.type.vectors)) >
      CoresAtOnce(grid)) {
    Fail(Rule::kLaunch, {"cores can wait for each other only if all blocks run at once"});
  }
  core.CheckOperand("ubWorkspace", spaces.scratch, Memory::kUb, kBlockBytes);
  core.Barrier(PIPE_ALL);
  core.Issue(PIPE_S, kGlobalLatencyCycles);
  core.Write(spaces.scratch, 0, scratch_blocks * kBlockBytes).Poison(scratch_blocks * kBlockBytes);
  core.Barrier(PIPE_ALL);
  return core;
}

// A slot of the workspace is 32 bytes. Its first word counts as a signal unless it starts as 0.
uintptr_t Slot(Core& core, const Workspaces& spaces, int64_t slot, bool must_be_clear) {
  const Bytes word = core.chip.global.Peek(spaces.shared, (slot + 1) * kBlockBytes);
  const int64_t at = slot * kBlockBytes;
  if (must_be_clear &&
      (AnySet(word.data + at, 4) || (word.poison && AnySet(word.poison + at, 4)))) {
    FailUnlessWaived(Rule::kUninitialised, {"gmWorkspace must start as zeros"});
  }
  return spaces.shared.address + at;
}

void Post(Core& core, uintptr_t mailbox) {
  core.chip.global.mailboxes[mailbox].push_back(core.Announce());
}

void Collect(Core& core, uintptr_t mailbox, int sender) {
  std::deque<Signal>& signals = core.chip.global.mailboxes[mailbox];
  core.chip.scheduler->WaitUntil(
      core, [&] { return !signals.empty(); }, Join({"a signal from block ", sender}).c_str());
  core.Learn(signals.front());
  signals.pop_front();
}

uintptr_t EventSlot(Core& core, const Workspaces& spaces, int block, int event, bool vectors_only) {
  const int cores = core.id.blocks * (vectors_only ? 1 : 2);
  CheckField("blockIdx", block, 0, cores - 1);
  CheckField("eventID", event, 0, INT32_MAX);
  return Slot(core, spaces, int64_t{cores} * event + block, true);
}

Core& BeginRelay(const Call& call, const Workspaces& spaces) {
  Core& core = Begin(call, spaces, Enter(call).id.blocks + 1);
  if (!core.chip.global.mailboxes.count(Slot(core, spaces, core.id.block, false))) {
    Fail(Rule::kUninitialised, {"this core has not called InitDetermineComputeWorkspace"});
  }
  return core;
}

}  // namespace

void SyncInSoftware(const Call& call, const Workspaces& spaces, int cores) {
  const int all = VectorCores(Enter(call));
  CheckField("usedCores", cores, 0, all);
  if (!cores) cores = all;
  Core& core = Begin(call, spaces, cores);
  CheckField("the index of a core that takes part", core.id.block, 0, cores - 1);
  // Each pair of cores has a mailbox: the receiver's slot, marked in the high bits with the sender.
  const auto mailbox = [&](int from, int to) {
    return Slot(core, spaces, to, true) | uintptr_t{from + 1u} << 56;
  };
  for (int other = 0; other < cores; ++other) {
    if (other != core.id.block) Post(core, mailbox(core.id.block, other));
  }
  core.Issue(PIPE_S, kGlobalLatencyCycles);
  for (int other = 0; other < cores; ++other) {
    if (other != core.id.block) Collect(core, mailbox(other, core.id.block), other);
  }
}

void PostSignal(const Call& call, const Workspaces& spaces, int block, int event,
                bool vectors_only) {
  Core& core = Begin(call, spaces, 1);
  Post(core, EventSlot(core, spaces, block, event, vectors_only));
}

void AwaitSignal(const Call& call, const Workspaces& spaces, int block, int event,
                 bool vectors_only) {
  Core& core = Begin(call, spaces, 1);
  Collect(core, EventSlot(core, spaces, block, event, vectors_only), block);
}

void OpenRelay(const Call& call, const Workspaces& spaces) {
  Core& core = Begin(call, spaces, Enter(call).id.blocks + 1);
  core.chip.global.mailboxes[Slot(core, spaces, core.id.block, false)];
}

void AwaitRelay(const Call& call, const Workspaces& spaces) {
  Core& core = BeginRelay(call, spaces);
  if (core.id.block) Collect(core, Slot(core, spaces, core.id.block - 1, false), core.id.block - 1);
}

void PassRelay(const Call& call, const Workspaces& spaces) {
  Core& core = BeginRelay(call, spaces);
  Post(core, Slot(core, spaces, core.id.block, false));
}

}  // namespace ascend_ops::sim
