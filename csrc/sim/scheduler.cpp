#include "sim/scheduler.h"

namespace ascend_ops::sim {
namespace {

constexpr int kSyncAllId = 14;

Scheduler& SchedulerOf(const Core& core, int id) {
  if (!core.chip.scheduler) {
    Fail(Rule::kLaunch, {"cores can signal each other only in a kernel marked __mix__"});
  }
  CheckField("the flag id", id, 0, kCrossCoreIds - 1);
  return *core.chip.scheduler;
}

}  // namespace

Scheduler::Scheduler(const std::vector<CoreId>& cores) : seats_(cores.size()) {
  for (size_t number = 0; number < cores.size(); ++number) seats_[number].id = cores[number];
}

void Scheduler::WaitForTurn(int number) {
  std::unique_lock lock(mutex_);
  (number == kNobody ? idle_ : seats_[number].turn).wait(lock, [&] { return running_ == number; });
}

void Scheduler::GiveTurn(int number) {
  std::lock_guard lock(mutex_);
  running_ = number;
  (number == kNobody ? idle_ : seats_[number].turn).notify_one();
}

// The first core that can go on. After a failure, that is one with a stack to unwind.
int Scheduler::Pick() {
  for (Seat& seat : seats_) {
    const bool started = seat.thread.joinable();
    if (seat.done || (failure_ && !started)) continue;
    if (failure_ || !started || !seat.arrived[seat.awaited_id].empty())
      return &seat - seats_.data();
  }
  return kNobody;
}

void Scheduler::Run(const std::function<void(int)>& run) {
  const auto guard = [this](const auto& action) {
    try {
      action();
    } catch (const Violation& violation) {
      failure_ = violation;
    } catch (const std::exception& error) {
      failure_ = Violation{Join({"the host model could not go on: ", error.what()})};
    } catch (const Cancelled&) {
    }
  };
  const auto run_all_that_can = [&] {
    for (int number; (number = Pick()) != kNobody;) {
      Seat& seat = seats_[number];
      if (!seat.thread.joinable()) {
        seat.thread = std::thread([&, number] {
          WaitForTurn(number);
          guard([&] { run(number); });
          seats_[number].done = true;
          GiveTurn(kNobody);
        });
      }
      GiveTurn(number);
      WaitForTurn(kNobody);
      if (seat.done) seat.thread.join();
    }
  };
  guard(run_all_that_can);
  if (!failure_) guard([this] { CheckFinished(); });
  run_all_that_can();
  if (failure_) throw *failure_;
}

void Scheduler::CheckFinished() const {
  for (const Seat& seat : seats_) {
    if (seat.done) continue;
    FailAt(seat.waiting_in, Rule::kDeadlock,
           {NameOf(seat.id), " waits for flag ", seat.awaited_id,
            ", but every other core has ended or is waiting too"});
  }
  const auto check = [](const std::deque<Signal>& signals, int id) {
    if (signals.empty()) return;
    FailAt(signals.front().call, Rule::kFlag,
           {"cross-core flag ", id, " is left set for the next kernel"});
  };
  for (const Seat& seat : seats_) {
    for (const auto& [key, signals] : seat.raised) check(signals, key.second);
    for (const auto& [id, signals] : seat.arrived) check(signals, id);
  }
}

// The cube or the vector cores of the whole launch in mode 0, else those of this core's block.
std::vector<int> Scheduler::Partners(const CoreId& core, int mode, bool cubes) const {
  std::vector<int> numbers;
  for (const Seat& seat : seats_) {
    const bool same_block = seat.id.block / seat.id.sub_blocks == core.block / core.sub_blocks;
    if (seat.id.cube == cubes && (mode == 0 || same_block))
      numbers.push_back(&seat - seats_.data());
  }
  return numbers;
}

void Scheduler::Raise(Core& core, int mode, pipe_t pipe, int id) {
  CheckField("the mode", mode, 0, core.chip.grid.type == KernelType::kMixed ? 2 : 0);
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
    Fail(Rule::kFlag, {"cross-core flag ", id, " can be set more than ", kMaxPendingCrossCoreFlags,
                       " times before it is awaited"});
  };
  const std::pair key{mode, id};
  post(seats_[core.number].raised[key], mine);

  // The flag arrives once all cores on this side have set it.
  const std::vector<int> senders = Partners(core.id, mode, core.id.cube);
  for (int sender : senders) {
    if (seats_[sender].raised[key].empty()) return;
  }
  Signal all{core.call, {}, std::vector<Clock>(seats_.size())};
  for (int sender : senders) {
    std::deque<Signal>& signals = seats_[sender].raised[key];
    all.raised_by.push_back(signals.front().raised_by.front());
    for (size_t i = 0; i < seats_.size(); ++i) Merge(all.finished[i], signals.front().finished[i]);
    signals.pop_front();
  }
  for (int receiver : Partners(core.id, mode, core.id.cube != (mode == 2))) {
    post(seats_[receiver].arrived[id], all);
  }
}

void Scheduler::Await(Core& core, int id) {
  Seat& seat = seats_[core.number];
  std::deque<Signal>& signals = seat.arrived[id];
  if (signals.empty()) {
    seat.awaited_id = id;
    seat.waiting_in = core.call;
    GiveTurn(kNobody);
    WaitForTurn(core.number);
    if (failure_) throw Cancelled{};
  }
  const Signal& signal = signals.front();
  for (size_t i = 0; i < seats_.size(); ++i) Merge(core.other_cores[i], signal.finished[i]);
  core.Await(PIPE_S, signal.finished[core.number]);
  core.Issue(PIPE_S, kGlobalLatencyCycles).after_other_cores = signal.raised_by;
  signals.pop_front();
}

void RaiseCrossCoreFlag(const Call& call, int mode, pipe_t pipe, int id) {
  Core& core = Enter(call);
  SchedulerOf(core, id).Raise(core, mode, pipe, id);
}

void AwaitCrossCoreFlag(const Call& call, int id) {
  Core& core = Enter(call);
  SchedulerOf(core, id).Await(core, id);
}

void SyncVectorCores(const Call& call) {
  Core& core = Enter(call);
  core.CheckPipe(PIPE_V);
  core.Barrier(PIPE_ALL);
  RaiseCrossCoreFlag(call, 0, PIPE_MTE3, kSyncAllId);
  AwaitCrossCoreFlag(call, kSyncAllId);
}

}  // namespace ascend_ops::sim
