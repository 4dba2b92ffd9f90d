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
//
// Each core has an issuer, its scalar unit, which goes through the program and fills the pipes'
// queues. It stops for its own instructions, for what it is told to wait for, and at a full queue.
class Timeline {
 public:
  Timeline(const Grid& grid, const std::vector<Program>& programs)
      : programs_(programs), memory_(grid), pipes_(programs.size() * kPipes) {
    for (size_t core = 0; core < programs.size(); ++core) {
      slots_.emplace_back(programs[core].instructions.size());
      issuers_.push_back({0, StartOf(grid, programs[core].core)});
    }
  }

  std::vector<std::vector<Slot>> Run(Interruption& interruption) && {
    for (size_t core = 0; core < programs_.size(); ++core) Issue(core);
    while (!ready_.empty()) {
      interruption.Step();
      const auto [start, number] = ready_.top();
      ready_.pop();
      Place(number, start);
      std::vector<Waiter> woken;
      woken.swap(pipes_[number].waiters);
      Offer(number);
      for (const auto [core, pipe] : woken) {
        pipe == kIssuer ? Issue(core) : Offer(core * kPipes + pipe);
      }
    }
    return std::move(slots_);
  }

 private:
  static constexpr int kIssuer = kPipes;
  struct Waiter {
    int core;
    int pipe;  // Or kIssuer.
  };
  struct Issuer {
    Sequence issued;
    double free;
  };
  struct Pipe {
    std::vector<Sequence> issued;
    size_t placed = 0;
    size_t dequeued = 0;  // Those that the issuer knows to have left the queue.
    int entries = 0;      // Of the others.
    double free = 0;
    std::vector<Waiter> waiters;  // For one of this pipe's instructions to be placed.
  };

  const Instruction& At(InstructionId id) const {
    return programs_[id.core].instructions[id.sequence - 1];
  }
  Slot& SlotOf(InstructionId id) { return slots_[id.core][id.sequence - 1]; }

  // Raises `time` to a moment of `other`, or parks the waiter if that has not been placed yet.
  bool Await(Waiter waiter, InstructionId other, double& time,
             double Slot::* moment = &Slot::finish) {
    if (!other.sequence) return true;
    const Slot& slot = SlotOf(other);
    if (slot.finish < 0) {
      pipes_[other.core * kPipes + At(other).pipe].waiters.push_back(waiter);
      return false;
    }
    time = std::max(time, slot.*moment);
    return true;
  }

  // Issues the core's instructions until one needs the time of something that is not placed.
  void Issue(int core) {
    auto& [issued, free] = issuers_[core];
    const Waiter issuer{core, kIssuer};
    while (issued < programs_[core].instructions.size()) {
      const InstructionId id{core, issued + 1};
      const Instruction& instruction = At(id);
      const Preparation& preparation = instruction.preparation;
      const bool follows_scalar = issued && At({core, issued}).pipe == PIPE_S;
      if (follows_scalar && !Await(issuer, {core, issued}, free)) return;
      for (Sequence earlier : preparation.after) {
        if (!Await(issuer, {core, earlier}, free)) return;
      }
      for (InstructionId other : instruction.after_other_cores) {
        if (!Await(issuer, other, free)) return;
      }
      const int number = core * kPipes + instruction.pipe;
      Pipe& pipe = pipes_[number];
      while (pipe.entries && pipe.entries + preparation.queue_entries > kQueueEntries) {
        const InstructionId oldest{core, pipe.issued[pipe.dequeued]};
        if (!Await(issuer, oldest, free, &Slot::start)) return;
        pipe.entries -= At(oldest).preparation.queue_entries;
        ++pipe.dequeued;
      }
      SlotOf(id).issued = free += preparation.cycles;
      pipe.entries += preparation.queue_entries;
      pipe.issued.push_back(++issued);
      if (pipe.placed + 1 == pipe.issued.size()) Offer(number);
    }
  }

  // Lines up a pipe's next instruction, or parks the pipe until what that waits for is placed.
  void Offer(int number) {
    const Pipe& pipe = pipes_[number];
    if (pipe.placed == pipe.issued.size()) return;
    const InstructionId id{number / kPipes, pipe.issued[pipe.placed]};
    double start = std::max(pipe.free, SlotOf(id).issued);
    for (Sequence earlier : At(id).after) {
      if (!Await({id.core, number % kPipes}, {id.core, earlier}, start)) return;
    }
    ready_.push({start, number});
  }

  void Place(int number, double start) {
    Pipe& pipe = pipes_[number];
    const InstructionId id{number / kPipes, pipe.issued[pipe.placed++]};
    const Instruction& instruction = At(id);
    const Service service = instruction.transfer.bursts.count
                                ? memory_.Serve(instruction.transfer, start)
                                : Service{0, instruction.pipe == PIPE_MTE1 ? kL0LatencyCycles : 0};
    pipe.free = std::max(start + instruction.cycles, service.end);
    Slot& slot = SlotOf(id);
    slot = {slot.issued, start, pipe.free, pipe.free + service.latency};
  }

  using Start = std::pair<double, int>;

  const std::vector<Program>& programs_;
  MemorySystem memory_;
  std::vector<Issuer> issuers_;
  std::vector<Pipe> pipes_;  // kPipes for each core.
  std::vector<std::vector<Slot>> slots_;
  std::priority_queue<Start, std::vector<Start>, std::greater<>> ready_;
};

}  // namespace

// Cores of one kind fetch the same code, and the chip serves one address to one core at a time.
double StartOf(const Grid& grid, const CoreId& core) {
  const int64_t place = core.block % (core.cube ? grid.cube_cores : grid.vector_cores);
  return (kLaunchMicroseconds + place * kNextCoreMicroseconds) * Megahertz(grid.cube_cores);
}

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
