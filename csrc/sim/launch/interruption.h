// Lets Python's signal handlers run during a long launch, and stop it.
#pragma once

#include <chrono>

#include "sim/violation.h"

namespace ascend_ops::sim {

class Interruption {
 public:
  // Not 0 if the launch must end. Null if there is nobody to ask.
  using Question = int (*)();

  explicit Interruption(Question question) : question_(question) {}

  bool Due() const { return question_ && Time::now() >= next_; }

  // Asks if it is time to, and may throw. Python must be called on the thread's own stack.
  void Check() {
    if (!Due()) return;
    if (question_()) throw Violation{"interrupted"};
    next_ = Time::now() + kInterval;
  }

  // For each round of a tight loop.
  void Step() {
    if (++steps_ % 4096 == 0) Check();
  }

 private:
  using Time = std::chrono::steady_clock;

  static constexpr std::chrono::milliseconds kInterval{50};

  const Question question_;
  Time::time_point next_ = Time::now() + kInterval;
  uint32_t steps_ = 0;
};

}  // namespace ascend_ops::sim
