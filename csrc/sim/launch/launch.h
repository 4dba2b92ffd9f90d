// What a whole program needs of its launches.
#pragma once

#include <string>

namespace ascend_ops::sim {

struct ProgramHooks {
  // They hear of each violation as it happens, whether or not the program ever asks.
  void (*on_violation)(const std::string& message) = [](const std::string&) {};
  void (*on_warning)(const std::string& message) = [](const std::string&) {};
  const char* waived_rules = "";  // As Waivers takes them.
};

extern ProgramHooks program_hooks;

}  // namespace ascend_ops::sim
