// What sim.record() learns of a launch.
#pragma once

#include <string>

#include "sim/global_memory.h"
#include "sim/launch/call_chains.h"
#include "sim/launch/interruption.h"

namespace ascend_ops::sim {

// A line of JSON with the fields of sim.Launch, and "events", which is empty unless `traced`.
std::string Report(const Grid& grid, CallChains& chains, const GlobalMemory& global,
                   std::vector<Program> programs, bool traced, Interruption& interruption);

}  // namespace ascend_ops::sim
