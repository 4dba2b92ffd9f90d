// A function with a stack of its own, which runs on its caller's thread and can stop half way.
#pragma once

#include <signal.h>
#include <ucontext.h>

#include <cstdint>
#include <functional>
#include <vector>

namespace ascend_ops::sim {

class Fiber {
 public:
  struct Crash {
    int signal = 0;
    uintptr_t instruction = 0;
    bool out_of_stack = false;
  };

  Fiber();
  Fiber(const Fiber&) = delete;
  ~Fiber();

  // What the next Resume starts. It must not throw.
  void Assign(std::function<void()> body);
  // Runs until the body returns, suspends itself or crashes. A fiber may be left unfinished.
  void Resume();
  void Suspend();

  bool Holds(uintptr_t address) const { return address - stack_ < kStackBytes; }

  bool finished = false;
  Crash crash;

 private:
  friend class CrashGuard;

  static constexpr uintptr_t kStackBytes = 8 << 20;
  static constexpr uintptr_t kGuardBytes = 1 << 20;

  uintptr_t stack_;
  std::function<void()> body_;
  ucontext_t own_;
  ucontext_t caller_;
};

// While one lives, a fatal signal in a fiber of its thread ends that fiber instead of the process.
class CrashGuard {
 public:
  CrashGuard();
  CrashGuard(const CrashGuard&) = delete;
  ~CrashGuard();

 private:
  static void Handle(int signal, siginfo_t* info, void* context);

  std::vector<char> handler_stack_;
  stack_t previous_stack_;
};

}  // namespace ascend_ops::sim
