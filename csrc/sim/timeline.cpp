#include "sim/timeline.h"

#include <queue>
#include <unordered_map>

#include "sim/chip.h"

namespace ascend_ops::sim {
namespace {

// Something that serves the transfers of all cores in the order that they start.
class Channel {
 public:
  Channel(double bytes_per_microsecond, const Grid& grid)
      : rate_(bytes_per_microsecond / Megahertz(grid.cube_cores)) {}

  // When the last of the bytes has passed.
  double Pass(double bytes, double start) {
    return bytes ? free_ = std::max(free_, start) + bytes / rate_ : start;
  }

 private:
  const double rate_;
  double free_ = 0;
};

struct Service {
  double end = 0;      // When the last byte has moved.
  double latency = 0;  // Until others may use it.
};

// HBM behind L2, which starts empty and evicts its oldest line. A line costs HBM time when it
// enters, read or written. L2 reads a line at a time, however little of it is wanted. A read that
// starts inside a sector pays HBM for all its lines again, which fits the vendor's ragged copies.
class MemorySystem {
 public:
  explicit MemorySystem(const Grid& grid)
      : hbm_(kHbmBytesPerMicrosecond, grid),
        l2_reads_(kL2ReadBytesPerMicrosecond, grid),
        l2_(kL2BytesPerMicrosecond, grid),
        l2_lines_(grid.l2_bytes / kL2LineBytes) {}

  Service Serve(const Transfer& transfer, double start) {
    constexpr int kSectorBytes = 128;  // The least that moves between L2 and a core.
    double end = start, filled = 0;
    int64_t l2_bytes = 0, hbm_lines = 0;
    bool fetches = false;
    fetched_.clear();
    for (int64_t burst = 0; burst < transfer.bursts.count; ++burst) {
      const int64_t from = transfer.address + burst * transfer.bursts.pitch;
      const int64_t to = from + transfer.bursts.bytes;
      for (int64_t at = from / kL2LineBytes * kL2LineBytes; at < to; at += kL2LineBytes) {
        const int64_t bytes = RoundUp(std::min(to, at + kL2LineBytes), kSectorBytes) -
                              std::max(from / kSectorBytes * kSectorBytes, at);
        const bool miss = transfer.bypass_l2 || Enters(at, filled);
        if (transfer.write) {
          end += bytes / kL2WriteBytesPerCore;
        } else {
          end += std::max(kL2LineBytes / kL2ReadBytesPerCore, miss * bytes / kHbmBytesPerCore);
          fetches |= miss;
        }
        l2_bytes += transfer.write ? bytes : kL2LineBytes;
        hbm_lines += miss || (!transfer.write && from % kSectorBytes != 0);
      }
    }
    end = std::max({end, l2_.Pass(l2_bytes, start), hbm_.Pass(hbm_lines * kL2LineBytes, start)});
    if (!transfer.write) {
      end = std::max({end, l2_reads_.Pass(l2_bytes, start), filled});
      for (Line* line : fetched_) line->filled = end;
    }
    return {end, fetches ? kHbmLatencyCycles : kGlobalLatencyCycles};
  }

 private:
  struct Line {
    int64_t number;  // In the order of entry.
    double filled;   // Until then it is on its way from HBM, and other readers wait for it.
  };

  // If the line is there already, raises `filled` to the time of its arrival.
  bool Enters(int64_t address, double& filled) {
    const auto [entry, is_new] = lines_.try_emplace(address);
    Line& line = entry->second;
    if (!is_new && entries_ - line.number < l2_lines_) {
      filled = std::max(filled, line.filled);
      return false;
    }
    line = {entries_++, 0};
    fetched_.push_back(&line);
    return true;
  }

  Channel hbm_, l2_reads_, l2_;
  const int64_t l2_lines_;
  int64_t entries_ = 0;
  std::unordered_map<int64_t, Line> lines_;
  std::vector<Line*> fetched_;  // By the transfer that is being served.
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

  std::vector<std::vector<Slot>> Run(Interruption& interruption) && {
    for (size_t pipe = 0; pipe < pipes_.size(); ++pipe) Offer(pipe);
    while (!ready_.empty()) {
      interruption.Step();
      const auto [start, number] = ready_.top();
      ready_.pop();
      Pipe& pipe = pipes_[number];
      const int core = number / kPipes;
      const Sequence sequence = pipe.work[pipe.next++].sequence;
      const Instruction& instruction = programs_[core].instructions[sequence - 1];
      const Transfer& transfer = instruction.transfer;
      const Service service = transfer.bursts.count ? memory_.Serve(transfer, start) : Service{};
      pipe.free = std::max(start + instruction.cycles, service.end);
      slots_[core][sequence - 1] = {start, pipe.free, pipe.free + service.latency};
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

std::vector<std::vector<Slot>> PlaceInTime(const Grid& grid, const std::vector<Program>& programs,
                                           Interruption& interruption) {
  return Timeline(grid, programs).Run(interruption);
}

double RooflineCycles(const Grid& grid) {
  return std::max({grid.min_gm_bytes * Megahertz(grid.cube_cores) / kHbmBytesPerMicrosecond,
                   grid.min_vector_cycles / grid.vector_cores,
                   grid.min_cube_cycles / grid.cube_cores});
}

}  // namespace ascend_ops::sim
