// The start and the end of a program that `python -m torch_ascend_ops run` has built.
#include <cstdio>
#include <mutex>
#include <set>

#include "sim/acl/runtime.h"
#include "sim/launch/launch.h"

namespace ascend_ops::sim {
namespace {

std::mutex mutex;
std::vector<std::string>& said = *new std::vector<std::string>;

// The ACL stand-in repeats a violation under the kernel's name.
void SayOnce(const std::string& message) {
  const std::lock_guard lock(mutex);
  for (const std::string& earlier : said) {
    if (message.find(earlier) != std::string::npos) return;
  }
  said.push_back(message);
  std::fflush(stdout);
  std::fprintf(stderr, "%s\n", message.c_str());
}

void WarnOnce(const std::string& message) {
  static auto& places = *new std::set<std::string>;
  const std::lock_guard lock(mutex);
  if (!places.insert(message.substr(0, message.find(": "))).second) return;
  std::fflush(stdout);
  std::fprintf(stderr, "warning: %s\n", message.c_str());
}

}  // namespace

void BeginProgram(const char* waived_rules) { program_hooks = {SayOnce, WarnOnce, waived_rules}; }

int EndProgram(int status) {
  for (const std::string& fault : acl::Finish()) SayOnce(fault);
  const std::lock_guard lock(mutex);
  return status % 256 == 0 && !said.empty() ? 1 : status;
}

}  // namespace ascend_ops::sim
