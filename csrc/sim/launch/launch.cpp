// Takes a launch to the scheduler: at once for a call from Python, otherwise through an ACL stream.
#include "sim/launch/launch.h"

#include <utility>

#include "api/entry.h"
#include "sim/acl/runtime.h"
#include "sim/launch/report.h"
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
  std::string waived_rules;
  std::vector<std::string> warnings;
};

thread_local Session* open_session = nullptr;
thread_local Configuration* configuration = nullptr;

// One for each rule and source line.
void AddWarnings(Session& session, const Waivers& waivers, CallChains& chains) {
  std::set<std::tuple<Rule, std::string, int>> seen;
  for (const Violation& violation : waivers.waived) {
    const Frame line = chains.LineOf(violation.site);
    if (!seen.insert({violation.rule, line.file, line.line}).second) continue;
    session.warnings.push_back(chains.Explain(violation.message));
  }
}

// Returns the violation, or "".
std::string Run(Session& session, Grid grid, const Closure& kernel, bool translated) {
  grid.cube_cores = session.cube_cores;
  grid.vector_cores = session.vector_cores;
  grid.l2_bytes = session.l2_bytes;
  const bool timed = session.detail != Detail::kNothing;
  CallChains chains(kernel, grid.call.name);
  Waivers waivers(session.waived_rules);
  std::string failure;
  try {
    std::optional<CrashGuard> guard;
    if (translated) guard.emplace();
    GlobalMemory global(session.regions);
    Interruption interruption(session.interrupted);
    auto programs = Scheduler(grid, kernel, chains, global, timed, interruption).Run();
    if (timed) {
      session.report += Report(grid, chains, global, std::move(programs),
                               session.detail == Detail::kTrace, interruption);
    }
  } catch (const Violation& violation) {
    failure = chains.Explain(violation.message);
  } catch (const std::exception& error) {
    failure = Join({"the host model could not go on: ", error.what()});
  }
  AddWarnings(session, waivers, chains);
  return failure;
}

std::string RunOnCard(const acl::Resources& card, const Grid& grid, const Closure& kernel,
                      bool translated) {
  Session session{card.cube_cores, card.vector_cores, card.l2_bytes};
  for (const auto& [start, bytes] : card.memory) {
    session.regions.push_back({start, start, bytes});
    session.regions.back().takes_undefined = true;
    session.regions.back().name = "the nearest allocation";
  }
  session.waived_rules = program_hooks.waived_rules;
  const std::string violation = Run(session, grid, kernel, translated);
  for (const std::string& warning : session.warnings) program_hooks.on_warning(warning);
  if (!violation.empty()) program_hooks.on_violation(violation);
  return violation;
}

// A mistake in how a kernel is started.
void Refuse(const Site& site, const std::string& reason) {
  const std::string message = Join({site.file, ":", site.line, ": ", reason, " [launch]"});
  if (Scheduler::Current()) Scheduler::Current()->Abandon({message});
  acl::SetError(ACL_ERROR_INVALID_PARAM, message);
  program_hooks.on_violation(message);
}

}  // namespace

ProgramHooks program_hooks;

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

void Configuration::Start(const Call& kernel, KernelType type, bool strict, Closure body,
                          const KernelCode* own, const KernelCode* all) {
  if (!configuration || configuration->used_ || Scheduler::Current()) {
    return Refuse(kernel.site, Join({kernel.name, " is __global__, but is called without <<<>>>"}));
  }
  configuration->used_ = true;
  for (const bool cube : {false, true}) {
    if (!own || !(cube ? type.cubes : type.vectors)) continue;
    const KernelCode* code = all;
    while (code && (code->core != (cube ? AscendC::AIC : AscendC::AIV) ||
                    std::strcmp(code->name, own->name))) {
      code = code->next;
    }
    if (!code || code->bytes != body.bytes) {
      return Refuse(kernel.site,
                    Join({kernel.name, code ? " has other parameters" : " is left out",
                          " when the file is compiled for ", cube ? "cube" : "vector", " cores"}));
    }
    (cube ? body.run_on_cube : body.run) = code->run;
  }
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

// For a user's kernel: what messages call a region, and the rules to waive, each between spaces.
ASCEND_OPS_EXPORT void ascend_ops_sim_name(int region, const char* name) {
  open_session->regions[region].name = name;
}

ASCEND_OPS_EXPORT void ascend_ops_sim_waive(const char* rules) {
  open_session->waived_rules = rules;
}

// A waived violation of the open session, or null past the last.
ASCEND_OPS_EXPORT const char* ascend_ops_sim_warning(int index) {
  const std::vector<std::string>& warnings = open_session->warnings;
  return static_cast<size_t>(index) < warnings.size() ? warnings[index].c_str() : nullptr;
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
