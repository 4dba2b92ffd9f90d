// The scalar unit's loads and stores.
#include "sim/core.h"
#include "sim/global_memory.h"

namespace ascend_ops::sim {
namespace {

Core& IssueAccess(const Call& call) {
  Core& core = Enter(call);
  core.Issue(PIPE_S, kScalarAccessCycles);
  return core;
}

uint64_t DefinedBits(Bytes element, Type type) {
  if (element.poison && AnySet(element.poison, SizeOf(type))) {
    Fail(Rule::kUninitialised, {"the value depends on undefined data"});
  }
  uint64_t bits = 0;
  std::memcpy(&bits, element.data, SizeOf(type));
  return bits;
}

}  // namespace

uint64_t ReadScalar(const Call& call, const Local& element) {
  Core& core = IssueAccess(call);
  core.CheckOperand("the element", element, Memory::kUb, SizeOf(element.type));
  return DefinedBits(core.Read(element, 0, SizeOf(element.type)), element.type);
}

void WriteScalar(const Call& call, const Local& element, uint64_t bits) {
  Core& core = IssueAccess(call);
  const int size = SizeOf(element.type);
  core.CheckOperand("the element", element, Memory::kUb, size);
  core.Write(element, 0, size).Fill(size, bits, size);
}

uint64_t ReadScalar(const Call& call, const Global& element) {
  Core& core = IssueAccess(call);
  CheckAligned(element, SizeOf(element.type));
  return DefinedBits(core.chip.global.Load(core, element), element.type);
}

void WriteScalar(const Call& call, const Global& element, uint64_t bits) {
  Core& core = IssueAccess(call);
  CheckAligned(element, SizeOf(element.type));
  const Bytes bytes = core.chip.global.Store(core, element);
  std::memcpy(bytes.data, &bits, SizeOf(element.type));
  if (bytes.poison) std::memset(bytes.poison, 0, SizeOf(element.type));
}

void FlushDataCache(const Call& call, const Global& element, AscendC::CacheLine lines) {
  Core& core = Enter(call);
  core.Issue(PIPE_S, kGlobalLatencyCycles);
  core.chip.global.Flush(core, element, lines == AscendC::CacheLine::ENTIRE_DATA_CACHE);
  // The call returns once the lines are in memory, so every later instruction sees them.
  for (int pipe = 0; pipe < kPipes; ++pipe) core.Await(pipe_t(pipe), core.After(PIPE_S));
}

}  // namespace ascend_ops::sim
