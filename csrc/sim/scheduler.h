// Runs the cores of a __mix__ kernel, which wait for each other through cross-core flags.
//
// Each core has a thread, but only one runs at a time, until it must wait. So a launch is
// repeatable, and a deadlock is the plain fact that no core can go on.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <thread>

#include "sim/core.h"

namespace ascend_ops::sim {

class Scheduler {
 public:
  explicit Scheduler(const std::vector<CoreId>& cores);

  // Calls run(number) for every core, and throws the first violation.
  void Run(const std::function<void(int)>& run);

  void Raise(Core& core, int mode, pipe_t pipe, int id);
  void Await(Core& core, int id);

 private:
  // What a flag tells the core that waits for it.
  struct Signal {
    Call call;
    std::vector<InstructionId> raised_by;
    std::vector<Clock> finished;  // By core.
  };
  struct Seat {
    CoreId id;
    std::thread thread;
    std::condition_variable turn;
    bool done = false;
    int awaited_id = -1;
    Call waiting_in{};
    // By mode and id: flags that this core has set and its partners have not yet.
    std::map<std::pair<int, int>, std::deque<Signal>> raised;
    std::map<int, std::deque<Signal>> arrived;  // By id.
  };
  struct Cancelled {};

  static constexpr int kNobody = -1;

  std::vector<int> Partners(const CoreId& core, int mode, bool cubes) const;
  int Pick();
  void CheckFinished() const;
  void WaitForTurn(int number);
  void GiveTurn(int number);

  std::vector<Seat> seats_;
  std::mutex mutex_;
  std::condition_variable idle_;
  int running_ = kNobody;
  std::optional<Violation> failure_;
};

}  // namespace ascend_ops::sim
