// Follows a whole program's source, whose main and whose ways to exit the linker then wraps.
#pragma once

namespace ascend_ops::sim {

void BeginProgram(const char* waived_rules);
// Runs what is still queued and reports each fault. Returns `status`, but not 0 after a fault.
int EndProgram(int status);

}  // namespace ascend_ops::sim

extern "C" {

__attribute__((constructor(101))) static void ascend_ops_begin() {
  ascend_ops::sim::BeginProgram(ASCEND_SIM_WAIVED_RULES);
}

int __real_main(int count, char** arguments, char** environment);
int __wrap_main(int count, char** arguments, char** environment) {
  return ascend_ops::sim::EndProgram(__real_main(count, arguments, environment));
}

#define ASCEND_SIM_WRAP(exit)     \
  void __real_##exit(int status); \
  void __wrap_##exit(int status) { __real_##exit(ascend_ops::sim::EndProgram(status)); }

ASCEND_SIM_WRAP(exit)
ASCEND_SIM_WRAP(_exit)
ASCEND_SIM_WRAP(_Exit)
ASCEND_SIM_WRAP(quick_exit)

}  // extern "C"
