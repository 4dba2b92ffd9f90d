#include "sim/launch/fiber.h"

#include <sys/mman.h>

#include <mutex>
#include <new>

namespace ascend_ops::sim {
namespace {

constexpr int kFatalSignals[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGABRT};

thread_local Fiber* running = nullptr;

// The handlers are the process's, so the first guard installs them and the last one leaves.
std::mutex guards_mutex;
int guards = 0;
struct sigaction previous_actions[NSIG];

uintptr_t InstructionOf(const ucontext_t& context) {
#if defined(__x86_64__)
  return context.uc_mcontext.gregs[REG_RIP];
#elif defined(__aarch64__)
  return context.uc_mcontext.pc;
#else
  return 0;
#endif
}

}  // namespace

Fiber::Fiber() {
  void* memory = mmap(nullptr, kGuardBytes + kStackBytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  mprotect(memory, kGuardBytes, PROT_NONE);
  stack_ = reinterpret_cast<uintptr_t>(memory) + kGuardBytes;
}

Fiber::~Fiber() {
  munmap(reinterpret_cast<void*>(stack_ - kGuardBytes), kGuardBytes + kStackBytes);
}

void Fiber::Assign(std::function<void()> body) {
  body_ = std::move(body);
  finished = false;
  getcontext(&own_);
  own_.uc_stack = {reinterpret_cast<void*>(stack_), 0, kStackBytes};
  own_.uc_link = &caller_;
  const auto start = [] {
    Fiber& fiber = *running;
    fiber.body_();
    fiber.finished = true;
  };
  makecontext(&own_, start, 0);
}

void Fiber::Resume() {
  running = this;
  swapcontext(&caller_, &own_);
  running = nullptr;
}

void Fiber::Suspend() { swapcontext(&own_, &caller_); }

CrashGuard::CrashGuard() : handler_stack_(64 << 10) {
  const stack_t stack{handler_stack_.data(), 0, handler_stack_.size()};
  sigaltstack(&stack, &previous_stack_);
  const std::lock_guard lock(guards_mutex);
  if (guards++) return;
  struct sigaction action{};
  action.sa_sigaction = Handle;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  for (int signal : kFatalSignals) sigaction(signal, &action, &previous_actions[signal]);
}

CrashGuard::~CrashGuard() {
  sigaltstack(&previous_stack_, nullptr);
  const std::lock_guard lock(guards_mutex);
  if (--guards) return;
  for (int signal : kFatalSignals) sigaction(signal, &previous_actions[signal], nullptr);
}

void CrashGuard::Handle(int signal, siginfo_t* info, void* context) {
  if (!running) {  // Somebody else's crash goes where it would have gone.
    sigaction(signal, &previous_actions[signal], nullptr);
    raise(signal);
    return;
  }
  const uintptr_t below_stack = running->stack_ - reinterpret_cast<uintptr_t>(info->si_addr);
  running->crash = {signal, InstructionOf(*static_cast<ucontext_t*>(context)),
                    signal == SIGSEGV && below_stack <= Fiber::kGuardBytes};
  setcontext(&running->caller_);
}

}  // namespace ascend_ops::sim
