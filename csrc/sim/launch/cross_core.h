// The flags through which the cores of a __mix__ kernel wait for each other.
#pragma once

#include <deque>
#include <map>

#include "sim/core.h"

namespace ascend_ops::sim {

class CrossCoreFlags {
 public:
  CrossCoreFlags() = default;
  explicit CrossCoreFlags(const std::vector<CoreId>& cores);

  void Raise(Core& core, int mode, pipe_t pipe, int id);
  void Await(Core& core, int id);
  void CheckNoneIsLeftSet() const;

 private:
  // What a flag tells the core that waits for it.
  struct Signal {
    Call call;
    std::vector<InstructionId> raised_by;
    std::map<int, Clock> finished;  // By core.
  };
  struct Seat {
    CoreId id;
    // By mode and id: flags that this core has set and its partners have not yet.
    std::map<std::pair<int, int>, std::deque<Signal>> raised;
    std::map<int, std::deque<Signal>> arrived;  // By id.
  };

  std::vector<int> Partners(const CoreId& core, int mode, bool cubes) const;

  std::vector<Seat> seats_;
};

}  // namespace ascend_ops::sim
