// Unit flags, by which Mmad and Fixpipe hand each other fractals of L0C with no flag or barrier.
#pragma once

#include "sim/core.h"

namespace ascend_ops::sim {

constexpr int kProductFractalBytes = 2 * kFractalBytes;

// Has the latest instruction wait its turn at these bytes of `c`, and with unitFlag 3 pass it on.
inline void TakeTurn(Core& core, int64_t unit_flag, const Local& c, int64_t offset, int64_t bytes) {
  if (!unit_flag) return;
  CheckField("a unitFlag other than 0", unit_flag, 2, 3);
  core.CheckRange(c, offset, offset + bytes);
  Instruction& instruction = core.log.back();
  const bool reads = instruction.pipe == PIPE_FIX;
  std::vector<UnitFlag>& flags = core.cube.unit_flags;
  flags.resize(kCapacity[static_cast<int>(Memory::kL0c)] / kProductFractalBytes);
  const int64_t begin = c.address + offset;
  for (int64_t at = begin / kProductFractalBytes; at * kProductFractalBytes < begin + bytes; ++at) {
    UnitFlag& flag = flags[at];
    if (flag.full != reads) {
      Fail(Rule::kDeadlock,
           {"waits for the unit flag of L0C at ", at * kProductFractalBytes, ", which no earlier ",
            reads ? "Mmad" : "Fixpipe", " with unitFlag 3 has passed on"});
    }
    Merge(instruction.after, flag.changed_after);
    if (unit_flag == 2) continue;
    flag = {!reads, instruction.after};
    flag.changed_after[instruction.pipe] = core.log.size();
  }
}

}  // namespace ascend_ops::sim
