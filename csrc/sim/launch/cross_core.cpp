#include "sim/launch/cross_core.h"

#include <string_view>

#include "sim/scheduler.h"

namespace ascend_ops::sim {
namespace {

// The ids that SyncAll takes.
constexpr int kCubesMeetId = 11;
constexpr int kVectorsArriveId = 12;
constexpr int kVectorsLeaveId = 13;
constexpr int kVectorsMeetId = 14;

// The vendor's samples call SyncAll in __vector__ kernels, so a user's kernel may meet that way.
CrossCoreFlags& FlagsOf(const Core& core, int id) {
  const Grid& grid = core.chip.grid;
  const bool meeting = grid.compiler_sync && std::string_view(core.call.name) == "SyncAll";
  if (!grid.type.synchronised) {
    const char* reason = "cores can signal each other only in a kernel marked __mix__";
    if (static_cast<size_t>(grid.blocks) > CoresAtOnce(grid)) Fail(Rule::kLaunch, {reason});
    if (!meeting) FailUnlessWaived(Rule::kLaunch, {reason});
  }
  CheckField("the flag id", id, 0, kCrossCoreIds - 1);
  return core.chip.scheduler->flags;
}

}  // namespace

CrossCoreFlags::CrossCoreFlags(const std::vector<CoreId>& cores) {
  for (const CoreId& core : cores) seats_.push_back({core, {}, {}});
}

// The cube or the vector cores of the whole launch in mode 0, else those of this core's block.
std::vector<int> CrossCoreFlags::Partners(const CoreId& core, int mode, bool cubes) const {
  std::vector<int> numbers;
  for (const Seat& seat : seats_) {
    const bool same_block = seat.id.block / seat.id.sub_blocks == core.block / core.sub_blocks;
    if (seat.id.cube == cubes && (mode == 0 || same_block))
      numbers.push_back(&seat - seats_.data());
  }
  return numbers;
}

void CrossCoreFlags::Raise(Core& core, int mode, pipe_t pipe, int id) {
  CheckField("the mode", mode, 0, core.chip.grid.type.Mixed() ? 2 : 0);
  if (mode == 1 && core.id.cube) Fail(Rule::kPlacement, {"mode 1 is for vector cores"});
  if (pipe == PIPE_S || pipe == PIPE_ALL) {
    Fail(Rule::kField, {"the flag cannot be set on PIPE_", NameOf(pipe)});
  }
  const Clock finished = core.After(pipe);
  core.Issue(pipe).after = finished;
  Signal mine{core.call, {{core.number, static_cast<Sequence>(core.log.size())}}, core.other_cores};
  mine.finished[core.number] = finished;
  const auto post = [id](std::deque<Signal>& signals, const Signal& signal) {
    signals.push_back(signal);
    if (signals.size() <= kMaxPendingCrossCoreFlags) return;
    FailUnlessWaived(Rule::kFlag, {"cross-core flag ", id, " can be set more than ",
                                   kMaxPendingCrossCoreFlags, " times before it is awaited"});
  };
  const std::pair key{mode, id};
  post(seats_[core.number].raised[key], mine);

  // The flag arrives once all cores on this side have set it.
  const std::vector<int> senders = Partners(core.id, mode, core.id.cube);
  for (int sender : senders) {
    if (seats_[sender].raised[key].empty()) return;
  }
  Signal all{core.call, {}, {}};
  for (int sender : senders) {
    std::deque<Signal>& signals = seats_[sender].raised[key];
    all.raised_by.push_back(signals.front().raised_by.front());
    for (const auto& [other, clock] : signals.front().finished) Merge(all.finished[other], clock);
    signals.pop_front();
  }
  for (int receiver : Partners(core.id, mode, core.id.cube != (mode == 2))) {
    post(seats_[receiver].arrived[id], all);
  }
}

void CrossCoreFlags::Await(Core& core, int id) {
  std::deque<Signal>& signals = seats_[core.number].arrived[id];
  if (signals.empty()) {
    core.chip.scheduler->WaitUntil(
        core, [&] { return !signals.empty(); }, Join({"flag ", id}).c_str());
  }
  Signal& signal = signals.front();
  for (const auto& [other, clock] : signal.finished) Merge(core.other_cores[other], clock);
  core.Await(PIPE_S, signal.finished[core.number]);
  core.Issue(PIPE_S, kGlobalLatencyCycles).after_other_cores = signal.raised_by;
  signals.pop_front();
}

void CrossCoreFlags::CheckNoneIsLeftSet() const {
  const auto check = [](const std::deque<Signal>& signals, int id) {
    if (signals.empty()) return;
    FailUnlessWaived(signals.front().call, Rule::kFlag,
                     {"cross-core flag ", id, " is left set for the next kernel"});
  };
  for (const Seat& seat : seats_) {
    for (const auto& [key, signals] : seat.raised) check(signals, key.second);
    for (const auto& [id, signals] : seat.arrived) check(signals, id);
  }
}

void RaiseCrossCoreFlag(const Call& call, int mode, pipe_t pipe, int id) {
  Core& core = Enter(call);
  FlagsOf(core, id).Raise(core, mode, pipe, id);
}

void AwaitCrossCoreFlag(const Call& call, int id) {
  Core& core = Enter(call);
  FlagsOf(core, id).Await(core, id);
}

void SyncVectorCores(const Call& call) {
  Core& core = Enter(call);
  core.CheckPipe(PIPE_V);
  core.Barrier(PIPE_ALL);
  RaiseCrossCoreFlag(call, 0, PIPE_MTE3, kVectorsMeetId);
  AwaitCrossCoreFlag(call, kVectorsMeetId);
}

// Each cube core waits for its vector cores, meets the other cube cores, and then releases them.
void SyncAllCores(const Call& call) {
  Core& core = Enter(call);
  if (!core.chip.grid.type.Mixed()) {
    Fail(Rule::kDeadlock, {"with isAIVOnly false it needs both cube and vector cores"});
  }
  core.Barrier(PIPE_ALL);
  if (core.id.cube) {
    AwaitCrossCoreFlag(call, kVectorsArriveId);
    RaiseCrossCoreFlag(call, 0, PIPE_FIX, kCubesMeetId);
    AwaitCrossCoreFlag(call, kCubesMeetId);
    RaiseCrossCoreFlag(call, 2, PIPE_FIX, kVectorsLeaveId);
  } else {
    RaiseCrossCoreFlag(call, 2, PIPE_MTE3, kVectorsArriveId);
    AwaitCrossCoreFlag(call, kVectorsLeaveId);
  }
}

}  // namespace ascend_ops::sim
