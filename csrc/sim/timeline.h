// The cost model: when each instruction of a launch would run.
#pragma once

#include <vector>

#include "sim/instruction.h"
#include "sim/launch/interruption.h"

namespace ascend_ops::sim {

// In cycles from the start of the launch.
struct Slot {
  double issued = -1;  // When the scalar unit has put it in its pipe's queue; negative until then.
  double start = 0;
  double pipe_free = 0;  // When its pipe can start the next instruction.
  double finish = -1;    // When others may use its results; negative until it has been placed.
};

// When a block can begin, if its core is free.
double StartOf(const Grid& grid, const CoreId& core);

// A slot for each instruction of each program.
std::vector<std::vector<Slot>> PlaceInTime(const Grid& grid, const std::vector<Program>& programs,
                                           Interruption& interruption);

// The least that the operation's own bytes and arithmetic take on the whole chip.
double RooflineCycles(const Grid& grid);

}  // namespace ascend_ops::sim
