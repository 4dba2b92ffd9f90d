#include "sim/launch/report.h"

#include <cstdio>

#include "sim/scheduler.h"
#include "sim/timeline.h"

namespace ascend_ops::sim {
namespace {

int64_t Whole(double cycles) { return cycles + 0.5; }

std::string Quoted(const std::string& text) {
  std::string quoted = "\"";
  for (unsigned char letter : text) {
    if (letter >= ' ' && letter != '"' && letter != '\\') {
      quoted += letter;
      continue;
    }
    char escape[8];
    quoted.append(escape, std::snprintf(escape, sizeof(escape), "\\u%04x", letter));
  }
  return quoted + "\"";
}

// Program i runs on core i % cores, and starts when the one before it there has ended.
void QueueOnCores(std::vector<Program>& programs, size_t cores) {
  std::vector<std::vector<InstructionId>> endings(cores);
  for (size_t number = 0; number < programs.size() && programs.size() > cores; ++number) {
    std::vector<InstructionId>& ending = endings[number % cores];
    Clock last{};
    Sequence sequence = 0;
    for (Instruction& instruction : programs[number].instructions) {
      auto& after = instruction.after_other_cores;
      if (!last[instruction.pipe]) after.insert(after.end(), ending.begin(), ending.end());
      last[instruction.pipe] = ++sequence;
    }
    if (sequence) ending.clear();
    for (Sequence each : last) {
      if (each) ending.push_back({static_cast<int>(number), each});
    }
  }
}

bool Works(const Program& program) {
  return std::any_of(
      program.instructions.begin(), program.instructions.end(),
      [](const auto& each) { return each.cycles > 0 && each.after_other_cores.empty(); });
}

// The cycles of each source line on each pipe, summed over the cores.
class Lines {
 public:
  struct Cycles {
    double busy = 0, in_conflicts = 0, waiting = 0;
  };
  struct Line {
    Frame place;
    std::array<Cycles, kPipes> pipes;
  };

  explicit Lines(CallChains& chains) : chains_(chains) {}

  Line& At(const Site& site) {
    Line*& line = by_site_[{site.file, site.line}];
    if (line) return *line;
    const Frame place = chains_.LineOf(site);
    return *(line = &lines_.try_emplace({place.file, place.line}, Line{place}).first->second);
  }

  // Each is [file, line, pipe, cycles, those in bank conflicts, cycles of waiting].
  std::string Json() const {
    std::string text;
    for (const auto& [key, line] : lines_) {
      for (int pipe = 0; pipe < kPipes; ++pipe) {
        const auto& [busy, in_conflicts, waiting] = line.pipes[pipe];
        if (!Whole(busy) && !Whole(waiting)) continue;
        text += Join({text.empty() ? "[" : ",[", Quoted(key.first), ",", key.second, ",\"",
                      NameOf(pipe_t(pipe)), "\",", Whole(busy), ",", Whole(in_conflicts), ",",
                      Whole(waiting), "]"});
      }
    }
    return text;
  }

 private:
  CallChains& chains_;
  std::map<std::pair<std::string, int>, Line> lines_;
  std::map<std::pair<const char*, int>, Line*> by_site_;
};

// When all that the instruction waits for has finished, on its core and on others.
double ReadyAt(const Instruction& instruction, size_t core,
               const std::vector<std::vector<Slot>>& slots) {
  double ready = 0;
  for (Sequence earlier : instruction.after) {
    if (earlier) ready = std::max(ready, slots[core][earlier - 1].finish);
  }
  for (const auto& [other, earlier] : instruction.after_other_cores) {
    if (earlier) ready = std::max(ready, slots[other][earlier - 1].finish);
  }
  return ready;
}

struct Usage {  // Of one core.
  std::array<double, kPipes> busy{};
  std::array<double, kPipes> busy_until{};
  bool works = false;
};

}  // namespace

// An event is [core, pipe, call, source, start, end, start of its wait, end of its wait]. A pipe is
// busy until its data has arrived.
std::string Report(const Grid& grid, CallChains& chains, const GlobalMemory& global,
                   std::vector<Program> programs, bool traced, Interruption& interruption) {
  std::vector<Usage> cores(CoresAtOnce(grid));
  for (size_t number = 0; number < programs.size(); ++number) {
    cores[number % cores.size()].works |= Works(programs[number]);
  }
  QueueOnCores(programs, cores.size());
  const auto slots = PlaceInTime(grid, programs, interruption);
  double cycles = 0, startup = 0;
  Lines lines(chains);
  std::array<double, kPipes> busiest{};
  std::string events;
  for (size_t number = 0; number < programs.size(); ++number) {
    auto& [busy, busy_until, works] = cores[number % cores.size()];
    const std::string core = NameOf(programs[number % cores.size()].core);
    const double begin = StartOf(grid, programs[number].core);
    startup = std::max(startup, begin);
    for (size_t i = 0; i < slots[number].size(); ++i) {
      interruption.Step();
      const Instruction& instruction = programs[number].instructions[i];
      const Slot& slot = slots[number][i];
      const pipe_t pipe = instruction.pipe;
      const double from = std::max(slot.start, busy_until[pipe]);
      const double idle = std::max(busy_until[pipe], begin);
      const double ready = std::max(idle, std::min(ReadyAt(instruction, number, slots), from));
      busy_until[pipe] = std::max(from, slot.finish);
      busy[pipe] += busy_until[pipe] - from;
      busy[PIPE_S] += instruction.preparation.cycles;
      for (pipe_t each : {pipe, PIPE_S}) busiest[each] = std::max(busiest[each], busy[each]);
      cycles = std::max(cycles, slot.finish);
      auto& [place, pipes] = lines.At(instruction.call.site);
      pipes[pipe].busy += busy_until[pipe] - from;
      pipes[pipe].in_conflicts += instruction.conflict_cycles;
      pipes[pipe].waiting += ready - idle;
      pipes[PIPE_S].busy += instruction.preparation.cycles;
      if (!traced) continue;
      events += Join({events.empty() ? "[\"" : ",[\"", core, "\",\"", NameOf(pipe), "\",\"",
                      instruction.call.name, "\",",
                      Quoted(Join({place.file.substr(place.file.rfind('/') + 1), ":", place.line})),
                      ",", Whole(from), ",", Whole(busy_until[pipe]), ",", Whole(idle), ",",
                      Whole(ready), "]"});
    }
  }
  std::string pipes;
  for (int pipe = 0; pipe < kPipes; ++pipe) {
    pipes += Join({pipe ? ",\"" : "\"", NameOf(pipe_t(pipe)), "\":", Whole(busiest[pipe])});
  }
  const double roofline = RooflineCycles(grid);
  // clang-format off
  return Join({
      "{\"kernel\":", Quoted(grid.call.name),
      ",\"cores\":", std::count_if(cores.begin(), cores.end(), [](auto& each) { return each.works; }),
      ",\"gm_read_bytes\":", global.read_bytes,
      ",\"gm_written_bytes\":", global.written_bytes,
      ",\"unordered_atomics\":", global.unordered_atomics,
      ",\"cycles\":", Whole(std::max(cycles, startup)),
      ",\"startup_cycles\":", Whole(startup),
      ",\"roofline_cycles\":", roofline > 0 ? Join({std::max<int64_t>(1, Whole(roofline))}) : "null",
      ",\"megahertz\":", Whole(Megahertz(grid.cube_cores)),
      ",\"pipe_cycles\":{", pipes, "},\"lines\":[", lines.Json(), "],\"events\":[", events, "]}\n"});
  // clang-format on
}

}  // namespace ascend_ops::sim
