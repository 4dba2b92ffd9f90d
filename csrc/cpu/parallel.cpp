#include "cpu/parallel.h"

#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <fstream>
#include <string>

// What `#pragma omp parallel` compiles to; the GNU, LLVM and Intel runtimes all export it. We link
// no runtime, because a second one would fight torch's spinning threads for the cores. torch loads
// its own globally, under whatever file name, and these weak references bind to that.
extern "C" {
#define FROM_TORCH __attribute__((weak, visibility("default")))
FROM_TORCH void GOMP_parallel(void (*run)(void*), void* data, unsigned threads, unsigned flags);
FROM_TORCH int omp_get_thread_num();
FROM_TORCH int omp_get_num_threads();
}

namespace ascend_ops {
namespace {

// Whether this thread came out of a fork(), which Linux remembers until an exec().
bool IsForkedThread() {
#ifdef __linux__
  constexpr unsigned kForkedWithoutExec = 0x40;  // PF_FORKNOEXEC. Every later thread has it too.
  if (syscall(SYS_gettid) != getpid()) return false;
  std::string stat;
  std::getline(std::ifstream("/proc/self/stat"), stat, '\0');
  unsigned flags = 0;
  // After the program's name come its state, five numbers and the flags.
  std::sscanf(stat.c_str() + (stat.rfind(')') + 1), " %*c %*d %*d %*d %*d %*d %u", &flags);
  return flags & kForkedWithoutExec;
#else
  return false;
#endif
}

// fork() copies the calling thread's pool but not the threads in it, and libgomp would wait for
// them forever. So that thread works alone in the child, also if it forked before we were loaded.
thread_local bool pool_is_lost = IsForkedThread();
[[maybe_unused]] const int kForkHandler =
    pthread_atfork(nullptr, nullptr, [] { pool_is_lost = true; });

struct Job {
  int64_t workers;
  int64_t count;
  RangeFunction function;
  const void* context;

  void RunShare(int64_t thread, int64_t threads) const {
    const int64_t each = count / workers, extra = count % workers;
    for (int64_t worker = thread; worker < workers; worker += threads) {
      const int64_t begin = worker * each + std::min(worker, extra);
      function(context, begin, begin + each + (worker < extra), worker);
    }
  }
};

}  // namespace

void RunOnTeam(int64_t threads, int64_t workers, int64_t count, RangeFunction function,
               const void* context) {
  if (workers == 1) return function(context, 0, count, 0);
  Job job{workers, count, function, context};
  if (GOMP_parallel == nullptr || pool_is_lost) return job.RunShare(0, 1);
  // Always the whole team: libgomp ends the threads that a smaller team leaves out, and torch's
  // next op would have to start them again.
  const auto run = [](void* data) {
    static_cast<const Job*>(data)->RunShare(omp_get_thread_num(), omp_get_num_threads());
  };
  GOMP_parallel(run, &job, threads, 0);
}

}  // namespace ascend_ops
