// Takes a launch to the scheduler: at once for a call from Python, otherwise through an ACL stream.
#include "sim/launch/launch.h"

#include <utility>

#include "api/entry.h"
#include "sim/acl/runtime.h"
#include "sim/launch/report.h"
#include "sim/launch/source_lines.h"
#include "sim/scheduler.h"

namespace ascend_ops::sim {
namespace {

enum class Detail : int64_t { kNothing, kTotals, kTrace };

// Where launches run. Python opens one for each call, which may make several launches.
struct Session {
  int64_t cube_cores;
  int64_t vector_cores;
  int64_t l2_bytes;
  Detail detail = Detail::kNothing;
  Interruption::Question interrupted = nullptr;
  std::vector<Region> regions;
  std::string report;  // A line of JSON for each launch.
};

thread_local Session* open_session = nullptr;
thread_local Configuration* configuration = nullptr;

// Returns the violation, or "".
std::string Run(Session& session, Grid grid, const Closure& kernel, bool translated) {
  grid.cube_cores = session.cube_cores;
  grid.vector_cores = session.vector_cores;
  grid.l2_bytes = session.l2_bytes;
  const bool timed = session.detail != Detail::kNothing;
  try {
    std::optional<CrashGuard> guard;
    if (translated) guard.emplace();
    GlobalMemory global(session.regions);
    Interruption interruption(session.interrupted);
    auto programs = Scheduler(grid, kernel, global, timed, interruption).Run();
    if (timed) {
      session.report += Report(grid, kernel, global, std::move(programs),
                               session.detail == Detail::kTrace, interruption);
    }
    return "";
  } catch (const Violation& violation) {
    return WithLines(kernel, violation.message);
  } catch (const std::exception& error) {
    return Join({"the host model could not go on: ", error.what()});
  }
}

std::string RunOnCard(const acl::Resources& card, const Grid& grid, const Closure& kernel,
                      bool translated) {
  Session session{card.cube_cores, card.vector_cores, card.l2_bytes};
  for (const auto& [start, bytes] : card.memory) {
    session.regions.push_back({start, start, bytes});
    session.regions.back().takes_undefined = true;
  }
  const std::string violation = Run(session, grid, kernel, translated);
  if (on_violation && !violation.empty()) on_violation(violation);
  return violation;
}

// A mistake in how a kernel is started.
void Refuse(const Site& site, const std::string& reason) {
  const std::string message = Join({site.file, ":", site.line, ": ", reason, " [launch]"});
  if (Scheduler::Current()) Scheduler::Current()->Abandon({message});
  acl::SetError(ACL_ERROR_INVALID_PARAM, message);
  if (on_violation) on_violation(message);
}

}  // namespace

void (*on_violation)(const std::string& message) = nullptr;

void Submit(const Grid& grid, const Closure& kernel, void* stream, bool translated) {
  if (open_session) {
    const std::string violation = Run(*open_session, grid, kernel, translated);
    if (!violation.empty()) acl::SetError(ACL_ERROR_RT_AICORE_EXCEPTION, violation);
    return;
  }
  const std::string arguments(static_cast<const char*>(kernel.data), kernel.bytes);
  acl::Launch(stream, grid.call.name, [=](const acl::Resources& card) {
    Closure owned = kernel;
    owned.data = arguments.data();
    return RunOnCard(card, grid, owned, translated);
  });
}

Configuration::Configuration(Site site, uint32_t blocks, int64_t, void* stream)
    : site_(site), blocks_(blocks), stream_(stream), outer_(configuration) {
  if (Scheduler::Current()) Refuse(site, "only the host can start a kernel");
  configuration = this;
}

Configuration::~Configuration() {
  configuration = outer_;
  if (!used_ && !std::uncaught_exceptions()) Refuse(site_, "<<<>>> needs a __global__ function");
}

void Configuration::Start(const Call& kernel, KernelType type, bool strict, const Closure& body) {
  if (!configuration || configuration->used_ || Scheduler::Current()) {
    return Refuse(kernel.site, Join({kernel.name, " is __global__, but is called without <<<>>>"}));
  }
  configuration->used_ = true;
  Submit({kernel, type, configuration->blocks_, !strict}, body, configuration->stream_, true);
}

// The words are the cube cores, the vector cores, L2's bytes, the detail and the number of regions.
// Then for each region: whether it is the workspace, its allocation, its start, the bytes of a run,
// the number of axes, and a count and a pitch for each axis.
ASCEND_OPS_EXPORT void ascend_ops_sim_begin(const int64_t* words,
                                            Interruption::Question interrupted) {
  delete open_session;
  open_session =
      new Session{*words++, *words++, *words++, static_cast<Detail>(*words++), interrupted};
  for (int64_t regions = *words++; regions; --regions) {
    Region& region = open_session->regions.emplace_back();
    region.is_workspace = *words++;
    region.allocation = *words++;
    region.start = *words++;
    region.run_bytes = *words++;
    region.axes.resize(*words++);
    for (Region::Axis& axis : region.axes) axis = {*words++, *words++};
  }
}

// Whether a launch has written to a region of the open session.
ASCEND_OPS_EXPORT int64_t ascend_ops_sim_written(int region) {
  return open_session->regions[region].written;
}

// Returns the report, which lasts until the thread's next call.
ASCEND_OPS_EXPORT const char* ascend_ops_sim_end() {
  thread_local std::string report;
  const std::unique_ptr<Session> session(std::exchange(open_session, nullptr));
  report = session ? std::move(session->report) : "";
  return report.c_str();
}

}  // namespace ascend_ops::sim
