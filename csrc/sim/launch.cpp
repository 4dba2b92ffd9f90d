// Runs a launch, and is the model's interface to python/ops/sim.py.
#include <utility>

#include "acl/acl.h"
#include "api/entry.h"
#include "sim/core.h"
#include "sim/global_memory.h"
#include "sim/scheduler.h"
#include "sim/timeline.h"

namespace ascend_ops::sim {
namespace {

enum class Detail : int64_t { kNothing, kTotals, kTrace };

constexpr aclError kKernelFault = 507015;  // ACL_ERROR_RT_AICORE_EXCEPTION.

// One call from Python, which may make several launches.
struct Session {
  Detail detail = Detail::kNothing;
  std::vector<Region> regions;
  std::string report;  // A line of JSON for each launch.
  aclError error = ACL_SUCCESS;
  std::string message;
};

thread_local Session session;

std::vector<CoreId> CoresOf(const Grid& grid) {
  const bool mixed = grid.type == KernelType::kMixed;
  const bool cubes = mixed || grid.type == KernelType::kCube;
  if (grid.said_mixed != mixed) {
    FailAt(grid.call, Rule::kLaunch,
           {"the launch's `mixed` must be set exactly if the kernel is marked __mix__(1, 2)"});
  }
  const int64_t limit = cubes ? grid.cube_cores : grid.vector_cores;
  if (grid.blocks < 1 || grid.blocks > limit) {
    FailAt(grid.call, Rule::kLaunch, {"blocks must be from 1 to ", limit, ", got ", grid.blocks});
  }
  const int blocks = grid.blocks;
  std::vector<CoreId> cores;
  for (int block = 0; block < blocks; ++block) {
    cores.push_back({cubes, block, 1, blocks});
    for (int half = 0; mixed && half < 2; ++half)
      cores.push_back({false, 2 * block + half, 2, blocks});
  }
  return cores;
}

int64_t Whole(double cycles) { return cycles + 0.5; }

// An event is [core, pipe, call, source, start, end]. A pipe is busy until its data has arrived.
std::string Report(const Chip& chip, const std::vector<Program>& programs) {
  const auto slots = PlaceInTime(chip.grid, programs);
  double cycles = 0;
  int cores = 0;
  std::array<double, kPipes> busiest{};
  std::string events;
  for (size_t core = 0; core < programs.size(); ++core) {
    std::array<double, kPipes> busy{};
    std::array<double, kPipes> busy_until{};
    bool works = false;
    for (size_t i = 0; i < slots[core].size(); ++i) {
      const Instruction& instruction = programs[core].instructions[i];
      const Slot& slot = slots[core][i];
      const pipe_t pipe = instruction.pipe;
      const double from = std::max(slot.start, busy_until[pipe]);
      busy_until[pipe] = std::max(from, slot.finish);
      busy[pipe] += busy_until[pipe] - from;
      busiest[pipe] = std::max(busiest[pipe], busy[pipe]);
      cycles = std::max(cycles, slot.finish);
      works |= instruction.cycles > 0 && instruction.after_other_cores.empty();
      if (session.detail != Detail::kTrace) continue;
      const char* slash = std::strrchr(instruction.call.site.file, '/');
      events += Join(
          {events.empty() ? "[\"" : ",[\"", NameOf(programs[core].core), "\",\"", NameOf(pipe),
           "\",\"", instruction.call.name, "\",\"", slash ? slash + 1 : instruction.call.site.file,
           ":", instruction.call.site.line, "\",", Whole(from), ",", Whole(busy_until[pipe]), "]"});
    }
    cores += works;
  }
  std::string pipes;
  for (int pipe = 0; pipe < kPipes; ++pipe) {
    pipes += Join({pipe ? ",\"" : "\"", NameOf(pipe_t(pipe)), "\":", Whole(busiest[pipe])});
  }
  return Join({"{\"kernel\":\"", chip.grid.call.name, "\",\"cores\":", cores,
               ",\"gm_read_bytes\":", chip.global.read_bytes,
               ",\"gm_written_bytes\":", chip.global.written_bytes, ",\"cycles\":", Whole(cycles),
               ",\"roofline_cycles\":", std::max<int64_t>(1, Whole(RooflineCycles(chip.grid))),
               ",\"megahertz\":", Whole(Megahertz(chip.grid.cube_cores)), ",\"pipe_cycles\":{",
               pipes, "},\"events\":[", events, "]}\n"});
}

void Run(const Grid& grid, void (*body)(const void*), const void* closure) {
  const std::vector<CoreId> cores = CoresOf(grid);
  std::optional<Scheduler> scheduler;
  if (grid.type == KernelType::kMixed || grid.type == KernelType::kSynchronisedVector) {
    scheduler.emplace(cores);
  }
  GlobalMemory global(session.regions);
  const Chip chip{grid, session.detail != Detail::kNothing, global,
                  scheduler ? &*scheduler : nullptr};
  std::vector<Program> programs(cores.size());
  const auto run_core = [&](int number) {
    try {
      Core core(chip, cores[number], number, cores.size());
      body(closure);
      core.Finish();
      if (chip.timed) programs[number] = {core.id, std::move(core.log)};
    } catch (Violation& violation) {
      violation.message += Join({" (", grid.call.name, ", ", NameOf(cores[number]), ")"});
      throw;
    }
  };
  if (scheduler) {
    scheduler->Run(run_core);
  } else {
    for (size_t number = 0; number < cores.size(); ++number) run_core(number);
  }
  if (chip.timed) session.report += Report(chip, programs);
}

}  // namespace

void RunGrid(const Grid& grid, void (*body)(const void*), const void* closure) {
  try {
    return Run(grid, body, closure);
  } catch (const Violation& violation) {
    session.message = violation.message;
  } catch (const std::exception& error) {
    session.message = Join({"the host model could not go on: ", error.what()});
  }
  session.error = kKernelFault;
}

// Each region is: whether it is the workspace, its allocation, its start, the bytes of a run, the
// number of axes, and a count and a pitch for each axis.
ASCEND_OPS_EXPORT void ascend_ops_sim_begin(int64_t detail, const int64_t* words, int64_t regions) {
  session = {static_cast<Detail>(detail)};
  for (; regions; --regions) {
    Region& region = session.regions.emplace_back();
    region.is_workspace = *words++;
    region.allocation = *words++;
    region.start = *words++;
    region.run_bytes = *words++;
    region.axes.resize(*words++);
    for (Region::Axis& axis : region.axes) axis = {*words++, *words++};
  }
}

// Returns the report, which lasts until the thread's next call.
ASCEND_OPS_EXPORT const char* ascend_ops_sim_end() {
  session.regions.clear();
  return session.report.c_str();
}

}  // namespace ascend_ops::sim

aclError aclrtGetLastError(aclrtLastErrLevel) {
  return std::exchange(ascend_ops::sim::session.error, ACL_SUCCESS);
}

const char* aclGetRecentErrMsg() { return ascend_ops::sim::session.message.c_str(); }
