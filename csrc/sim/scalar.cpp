// The scalar unit's loads and stores.
#include "model/scalar.h"

#include "sim/global_memory.h"

namespace ascend_ops::sim {
namespace {

Core& IssueAccess(const Call& call) {
  Core& core = Enter(call);
  core.IssueLocalAccess();
  return core;
}

Core& IssueGlobalAccess(const Call& call, const Global& element, bool cached) {
  Core& core = Enter(call);
  core.Issue(PIPE_S, cached ? kScalarAccessCycles : kGlobalLatencyCycles);
  CheckAligned(element, SizeOf(element.type));
  if (!cached && element.type > Type::kUint64) CheckType(element.type, {});
  return core;
}

}  // namespace

uint64_t ReadScalar(const Call& call, const Local& element) {
  Core& core = IssueAccess(call);
  core.CheckOperand("the element", element, Memory::kUb, SizeOf(element.type));
  const int size = SizeOf(element.type);
  const Bytes value = core.Read(element, 0, size);
  if (AnySet(value.poison, size))
    FailUnlessWaived(Rule::kUninitialised, {"the value depends on undefined data"});
  uint64_t bits = 0;
  std::memcpy(&bits, value.data, size);
  return bits;
}

void WriteScalar(const Call& call, const Local& element, uint64_t bits) {
  Core& core = IssueAccess(call);
  const int size = SizeOf(element.type);
  core.CheckOperand("the element", element, Memory::kUb, size);
  core.Write(element, 0, size).Fill(size, bits, size);
}

uint64_t ReadScalar(const Call& call, const Global& element) {
  Core& core = IssueGlobalAccess(call, element, true);
  return core.chip.global.Load(core, element, true);
}

void WriteScalar(const Call& call, const Global& element, uint64_t bits) {
  Core& core = IssueGlobalAccess(call, element, true);
  core.chip.global.Store(core, element, bits, true);
}

void ReadStruct(const Call& call, void* dst, const void* src, int64_t bytes) {
  for (int64_t at = 0, size; at < bytes; at += size) {
    const uintptr_t address = reinterpret_cast<uintptr_t>(src) + at;
    size = address % 8 || bytes - at < 8 ? 1 : 8;
    const uint64_t bits =
        ReadScalar(call, Global{size == 8 ? Type::kUint64 : Type::kUint8, false, address});
    std::memcpy(static_cast<char*>(dst) + at, &bits, size);
  }
}

uint8_t* SystemWorkspace(const Call& call) { return Enter(call).chip.global.SystemWorkspace(); }

uint64_t ReadUncached(const Call& call, const Global& element) {
  Core& core = IssueGlobalAccess(call, element, false);
  return core.chip.global.Load(core, element, false);
}

void WriteUncached(const Call& call, const Global& element, uint64_t bits) {
  Core& core = IssueGlobalAccess(call, element, false);
  core.chip.global.Store(core, element, bits, false);
}

void FlushDataCache(const Call& call, const Global& element, AscendC::CacheLine lines) {
  Core& core = Enter(call);
  core.Issue(PIPE_S, kGlobalLatencyCycles);
  core.chip.global.Flush(core, element, lines == AscendC::CacheLine::ENTIRE_DATA_CACHE);
  // The call returns once the lines are in memory, so every later instruction sees them.
  for (int pipe = 0; pipe < kPipes; ++pipe) core.Await(pipe_t(pipe), core.After(PIPE_S));
}

void ScalarBarrier(const Call& call, AscendC::MemDsbT memory) {
  Core& core = Enter(call);
  if (memory == AscendC::MemDsbT::ALL || memory == AscendC::MemDsbT::DDR) core.unfenced_store = 0;
}

// The timeline is made after the launch, so this counts the busiest pipe's own cycles so far.
int64_t SystemTicks(const Call& call) {
  constexpr double kMegahertz = 50;
  Core& core = Enter(call);
  core.Issue(PIPE_S, 1);
  for (; core.counted < core.log.size(); ++core.counted) {
    const Instruction& instruction = core.log[core.counted];
    core.busy[instruction.pipe] += instruction.cycles;
    core.busy[PIPE_S] += instruction.preparation.cycles;
  }
  return *std::max_element(core.busy.begin(), core.busy.end()) * kMegahertz /
         Megahertz(core.chip.grid.cube_cores);
}

}  // namespace ascend_ops::sim
