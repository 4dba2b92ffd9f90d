#include "sim/timeline.h"

#include <queue>
#include <unordered_map>

#include "sim/chip.h"

namespace ascend_ops::sim {
namespace {

// HBM behind L2, each serving the transfers of all cores in the order that they start. L2 starts
// empty and evicts its oldest line. A line costs HBM time when it enters, read or written. A read
// that starts inside a sector pays for all its lines again, which fits the vendor's ragged copies.
class MemorySystem {
 public:
  explicit MemorySystem(const Grid& grid)
      : hbm_rate_(kHbmBytesPerMicrosecond / Megahertz(grid.cube_cores)),
        l2_rate_(kL2BytesPerMicrosecond / Megahertz(grid.cube_cores)),
        l2_lines_(grid.l2_bytes / kL2LineBytes) {}

  // When the last byte of a transfer that starts at `start` has moved.
  double Serve(const Transfer& transfer, double start) {
    constexpr int kSectorBytes = 128;  // The least that moves between L2 and a core.
    double moved = 0;
    double moved_on_miss = 0;
    int64_t misses = 0;
    for (int64_t burst = 0; burst < transfer.bursts.count; ++burst) {
      const int64_t begin = transfer.address + burst * transfer.bursts.pitch;
      const int64_t end = begin + transfer.bursts.bytes;
      const bool ragged = !transfer.write && begin % kSectorBytes != 0;
      for (int64_t line = begin / kL2LineBytes; line * kL2LineBytes < end; ++line) {
        const int64_t bytes = RoundUp(std::min(end, (line + 1) * kL2LineBytes), kSectorBytes) -
                              std::max(begin / kSectorBytes * kSectorBytes, line * kL2LineBytes);
        const bool miss = transfer.bypass_l2 || Enters(line);
        moved += bytes;
        moved_on_miss += miss * bytes;
        misses += miss || ragged;
      }
    }
    const double on_core = transfer.write ? moved / kL2WriteBytesPerCore
                                          : moved_on_miss / kHbmBytesPerCore +
                                                (moved - moved_on_miss) / kL2ReadBytesPerCore;
    l2_free_ = std::max(l2_free_, start) + moved / l2_rate_;
    if (misses) hbm_free_ = std::max(hbm_free_, start) + misses * kL2LineBytes / hbm_rate_;
    return std::max({start + on_core, l2_free_, misses ? hbm_free_ : 0});
  }

 private:
  bool Enters(int64_t line) {
    const auto [entry, is_new] = entered_.try_emplace(line);
    if (!is_new && entries_ - entry->second < l2_lines_) return false;
    entry->second = entries_++;
    return true;
  }

  const double hbm_rate_;
  const double l2_rate_;
  const int64_t l2_lines_;
  double hbm_free_ = 0;
  double l2_free_ = 0;
  int64_t entries_ = 0;
  std::unordered_map<int64_t, int64_t> entered_;
};

// Places instructions in the order that they start, so that memory serves them in that order.
class Timeline {
 public:
  Timeline(const Grid& grid, const std::vector<Program>& programs)
      : programs_(programs), memory_(grid), pipes_(programs.size() * kPipes) {
    for (size_t core = 0; core < programs.size(); ++core) {
      slots_.emplace_back(programs[core].instructions.size());
      Sequence sequence = 0;
      Sequence last_scalar = 0;
      for (const Instruction& instruction : programs[core].instructions) {
        pipes_[core * kPipes + instruction.pipe].work.push_back({++sequence, last_scalar});
        if (instruction.pipe == PIPE_S) last_scalar = sequence;
      }
    }
  }

  std::vector<std::vector<Slot>> Run() && {
    for (size_t pipe = 0; pipe < pipes_.size(); ++pipe) Offer(pipe);
    while (!ready_.empty()) {
      const auto [start, number] = ready_.top();
      ready_.pop();
      Pipe& pipe = pipes_[number];
      const int core = number / kPipes;
      const Sequence sequence = pipe.work[pipe.next++].sequence;
      const Instruction& instruction = programs_[core].instructions[sequence - 1];
      const bool transfers = instruction.transfer.bursts.count;
      pipe.free = std::max(start + instruction.cycles,
                           transfers ? memory_.Serve(instruction.transfer, start) : 0);
      slots_[core][sequence - 1] = {start, pipe.free, pipe.free + transfers * kGlobalLatencyCycles};
      std::vector<int> woken;
      woken.swap(pipe.blocked);
      woken.push_back(number);
      for (int each : woken) Offer(each);
    }
    return std::move(slots_);
  }

 private:
  struct Work {
    Sequence sequence;
    Sequence last_scalar;  // Issue cannot run ahead of the scalar unit.
  };
  struct Pipe {
    std::vector<Work> work;
    size_t next = 0;
    double free = 0;
    std::vector<int> blocked;  // Pipes whose next instruction waits for one of this pipe's.
  };

  // Queues a pipe's next instruction, or parks the pipe until what that waits for is placed.
  void Offer(int number) {
    const Pipe& pipe = pipes_[number];
    if (pipe.next == pipe.work.size()) return;
    const int core = number / kPipes;
    const auto [sequence, last_scalar] = pipe.work[pipe.next];
    const Instruction& instruction = programs_[core].instructions[sequence - 1];
    const double issue = (sequence - last_scalar - (instruction.pipe == PIPE_S)) * kIssueCycles;
    double start = pipe.free;
    const auto placed = [&](InstructionId other, double delay) {
      const double finish = other.sequence ? slots_[other.core][other.sequence - 1].finish : 0;
      start = std::max(start, finish + delay);
      if (finish >= 0) return true;
      const pipe_t on = programs_[other.core].instructions[other.sequence - 1].pipe;
      pipes_[other.core * kPipes + on].blocked.push_back(number);
      return false;
    };
    if (!placed({core, last_scalar}, issue)) return;
    for (Sequence earlier : instruction.after) {
      if (!placed({core, earlier}, 0)) return;
    }
    for (InstructionId other : instruction.after_other_cores) {
      if (!placed(other, 0)) return;
    }
    ready_.push({start, number});
  }

  using Start = std::pair<double, int>;

  const std::vector<Program>& programs_;
  MemorySystem memory_;
  std::vector<Pipe> pipes_;  // kPipes for each core.
  std::vector<std::vector<Slot>> slots_;
  std::priority_queue<Start, std::vector<Start>, std::greater<>> ready_;
};

}  // namespace

std::vector<std::vector<Slot>> PlaceInTime(const Grid& grid, const std::vector<Program>& programs) {
  return Timeline(grid, programs).Run();
}

double RooflineCycles(const Grid& grid) {
  return std::max({grid.min_gm_bytes * Megahertz(grid.cube_cores) / kHbmBytesPerMicrosecond,
                   grid.min_vector_cycles / grid.vector_cores,
                   grid.min_cube_cycles / grid.cube_cores});
}

}  // namespace ascend_ops::sim
