// What a core has issued, and in what order it is sure to run.
#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "model/launch.h"
#include "model/pipe.h"

namespace ascend_ops::sim {

constexpr int kPipes = PIPE_ALL;

// A core numbers its instructions from 1 as it issues them.
using Sequence = uint32_t;

// A vector clock: for each pipe of one core, the last instruction that is sure to have finished.
using Clock = std::array<Sequence, kPipes>;

inline void Merge(Clock& into, const Clock& other) {
  for (int pipe = 0; pipe < kPipes; ++pipe) into[pipe] = std::max(into[pipe], other[pipe]);
}

// `count` runs of `bytes`, whose starts are `pitch` bytes apart.
struct Bursts {
  int64_t count = 0;
  int64_t bytes = 0;
  int64_t pitch = 0;

  int64_t Span() const { return (count - 1) * pitch + bytes; }
};

struct Transfer {
  uint64_t address = 0;  // As on a device, where allocations are aligned to L2 lines.
  Bursts bursts;
  bool write = false;
  bool bypass_l2 = false;
};

struct InstructionId {
  int core;
  Sequence sequence;
};

// What the scalar unit does between the instruction before and this one.
struct Preparation {
  Clock after{};          // What it waits for.
  float cycles = 0;       // How long it works.
  int queue_entries = 0;  // What it adds to the pipe's queue: flags, barriers and the instruction.
};

struct Instruction {
  Call call;
  pipe_t pipe;
  Clock after;
  std::vector<InstructionId> after_other_cores;
  double cycles = 0;  // For a transfer, the least that it takes.
  Transfer transfer;
  Preparation preparation;
  float conflict_cycles = 0;  // The part of `cycles` that UB's banks cost.
};

struct Program {
  CoreId core;
  std::vector<Instruction> instructions;
};

}  // namespace ascend_ops::sim
