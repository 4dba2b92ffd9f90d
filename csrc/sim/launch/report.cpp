#include "sim/launch/report.h"

#include <cstdio>

#include "sim/launch/source_lines.h"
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

// Names the sites of a launch's instructions, without their folders.
class Sources {
 public:
  Sources(const Closure& kernel, const std::vector<Program>& programs) {
    std::set<int> distances;
    for (const Program& program : programs) {
      for (const Instruction& instruction : program.instructions) {
        if (instruction.call.site.file == kInCode) distances.insert(instruction.call.site.line);
      }
    }
    lines_ = LinesOf(kernel, distances);
  }

  std::string operator()(const Site& site) const {
    const std::string place =
        site.file == kInCode ? lines_.at(site.line) : Join({site.file, ":", site.line});
    return place.substr(place.rfind('/') + 1);
  }

 private:
  std::map<int, std::string> lines_;
};

struct Usage {  // Of one core.
  std::array<double, kPipes> busy{};
  std::array<double, kPipes> busy_until{};
  bool works = false;
};

}  // namespace

// An event is [core, pipe, call, source, start, end]. A pipe is busy until its data has arrived.
std::string Report(const Grid& grid, const Closure& kernel, const GlobalMemory& global,
                   std::vector<Program> programs, bool traced, Interruption& interruption) {
  std::vector<Usage> cores(CoresAtOnce(grid));
  for (size_t number = 0; number < programs.size(); ++number) {
    cores[number % cores.size()].works |= Works(programs[number]);
  }
  QueueOnCores(programs, cores.size());
  const auto slots = PlaceInTime(grid, programs, interruption);
  std::optional<Sources> sources;
  if (traced) sources.emplace(kernel, programs);
  double cycles = 0, startup = 0;
  std::array<double, kPipes> busiest{};
  std::string events;
  for (size_t number = 0; number < programs.size(); ++number) {
    auto& [busy, busy_until, works] = cores[number % cores.size()];
    const std::string core = NameOf(programs[number % cores.size()].core);
    startup = std::max(startup, StartOf(grid, programs[number].core));
    for (size_t i = 0; i < slots[number].size(); ++i) {
      interruption.Step();
      const Instruction& instruction = programs[number].instructions[i];
      const Slot& slot = slots[number][i];
      const pipe_t pipe = instruction.pipe;
      const double from = std::max(slot.start, busy_until[pipe]);
      busy_until[pipe] = std::max(from, slot.finish);
      busy[pipe] += busy_until[pipe] - from;
      busy[PIPE_S] += instruction.preparation.cycles;
      for (pipe_t each : {pipe, PIPE_S}) busiest[each] = std::max(busiest[each], busy[each]);
      cycles = std::max(cycles, slot.finish);
      if (!traced) continue;
      events += Join({events.empty() ? "[\"" : ",[\"", core, "\",\"", NameOf(pipe), "\",\"",
                      instruction.call.name, "\",", Quoted((*sources)(instruction.call.site)), ",",
                      Whole(from), ",", Whole(busy_until[pipe]), "]"});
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
      ",\"pipe_cycles\":{", pipes, "},\"events\":[", events, "]}\n"});
  // clang-format on
}

}  // namespace ascend_ops::sim
