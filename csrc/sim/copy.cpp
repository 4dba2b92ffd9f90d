// DataCopy and DataCopyPad.
#include "model/copy.h"

#include "sim/core.h"
#include "sim/global_memory.h"
#include "sim/lanes.h"

namespace ascend_ops::sim {
namespace {

using AscendC::DataCopyExtParams;
using AscendC::DataCopyParams;
using Kind = GlobalMemory::Kind;

constexpr int64_t kMaxBursts = 4095;
constexpr int64_t kMaxBurstBytes = 2097151;

// Each returns whether there is anything to copy.
bool CheckFields(const DataCopyParams& params) {
  CheckField("blockCount", params.blockCount, 0, kMaxBursts);
  CheckField("blockLen", params.blockLen, 0, UINT16_MAX);
  CheckField("srcGap", params.srcGap, 0, UINT16_MAX);
  CheckField("dstGap", params.dstGap, 0, UINT16_MAX);
  return params.blockCount && params.blockLen;
}

bool CheckFields(const DataCopyExtParams& params, Type type) {
  CheckField("blockCount", params.blockCount, 0, kMaxBursts);
  CheckField("blockLen", params.blockLen, 0, kMaxBurstBytes);
  CheckField("srcStride", params.srcStride, 0, UINT32_MAX);
  CheckField("dstStride", params.dstStride, 0, UINT32_MAX);
  if (params.blockLen % SizeOf(type)) {
    Fail(Rule::kField, {"blockLen must be whole elements, got ", params.blockLen, " bytes"});
  }
  return params.blockCount && params.blockLen;
}

Bursts BurstsOf(const DataCopyParams& params, int64_t gap) {
  return {params.blockCount, params.blockLen * kBlockBytes, (params.blockLen + gap) * kBlockBytes};
}

// The bytes that a unit of blockLen and dstGap stands for, in a copy to this memory.
int64_t UnitOf(Memory dst) {
  return dst == Memory::kBias ? 64 : dst == Memory::kScales ? 128 : kBlockBytes;
}

// From L1 to the bias table or to Fixpipe's buffer.
void CopyToTable(Core& core, const Local& dst, const Local& src, const DataCopyParams& params) {
  constexpr int kBytesPerCycle = 32;
  const bool bias = dst.memory == Memory::kBias;
  bias ? CheckType(dst.type, {Type::kInt32, Type::kFloat}) : CheckType(dst.type, {Type::kUint64});
  CheckType(src.type, {dst.type, dst.type == Type::kFloat ? Type::kHalf : dst.type});
  if (params.blockCount > 1) {
    FailUnlessWaived(Rule::kUndocumented,
                     {"the vendor's page contradicts itself on the gaps; copy one run"});
  }
  core.CheckOperand("dst", dst, dst.memory, UnitOf(dst.memory));
  core.CheckOperand("src", src, Memory::kL1, kBlockBytes);
  const int64_t bytes = params.blockLen * UnitOf(dst.memory);
  core.Issue(bias ? PIPE_MTE1 : PIPE_FIX, bytes / kBytesPerCycle);
  const Bytes from = core.Read(src, 0, bytes);
  if (src.type == dst.type) return core.Write(dst, 0, bytes).CopyFrom(from, bytes);
  const Bytes to = core.Write(dst, 0, 2 * bytes);
  for (int64_t i = 0; i < bytes / 2; ++i) {
    SetElement<float>(to.data, i, Element<Half>(from.data, i));
    SetElement<uint32_t>(to.poison, i, Element<uint16_t>(from.poison, i) ? UINT32_MAX : 0);
  }
}

void Store(Core& core, const Global& dst, const Bursts& bursts, const Local& src, int64_t src_pitch,
           Memory memory = Memory::kUb) {
  core.CheckOperand("src", src, memory, kBlockBytes);
  core.Issue(PIPE_MTE3, kInstructionCycles);
  for (int64_t i = 1; i < bursts.count; ++i) core.Read(src, i * src_pitch, bursts.bytes);
  StoreBursts(core, dst, bursts, core.Read(src, 0, bursts.bytes), src_pitch);
}

}  // namespace

DataCopyParams WholeBlocks(const Call& call, Memory dst, int64_t bytes) {
  Enter(call);
  const int64_t unit = UnitOf(dst);
  if (bytes % unit) {
    FailUnlessWaived(Rule::kField,
                     {"the count makes ", bytes, " bytes, which would be rounded down to ", unit});
  }
  return {1, bytes / unit, 0, 0};
}

DataCopyExtParams InBytes(const Call& call, const DataCopyParams& params) {
  Enter(call);
  CheckFields(params);
  return {params.blockCount, params.blockLen, params.srcGap, params.dstGap, 0};
}

void CopyBlocks(const Call& call, const Local& dst, const Global& src,
                const DataCopyParams& params) {
  Core& core = Enter(call);
  if (!CheckFields(params)) return;
  core.CheckOperand("dst", dst, dst.memory == Memory::kL1 ? Memory::kL1 : Memory::kUb, kBlockBytes);
  CheckAligned(src, SizeOf(src.type));
  core.Issue(PIPE_MTE2, kInstructionCycles);
  const Bursts from = BurstsOf(params, params.srcGap);
  const Bursts to = BurstsOf(params, params.dstGap);
  const Bytes global = core.chip.global.Copy(core, src, from, Kind::kRead);
  for (int64_t i = 0; i < from.count; ++i) {
    ReadGlobal(core.Write(dst, i * to.pitch, to.bytes), global, i * from.pitch, from.bytes);
  }
}

void CopyBlocks(const Call& call, const Global& dst, const Local& src,
                const DataCopyParams& params) {
  Core& core = Enter(call);
  if (!CheckFields(params)) return;
  CheckAligned(dst, SizeOf(dst.type));
  Store(core, dst, BurstsOf(params, params.dstGap), src, BurstsOf(params, params.srcGap).pitch,
        src.memory == Memory::kL1 ? Memory::kL1 : Memory::kUb);
}

void CopyBlocks(const Call& call, const Local& dst, const Local& src,
                const DataCopyParams& params) {
  Core& core = Enter(call);
  if (!CheckFields(params)) return;
  if (UnitOf(dst.memory) != kBlockBytes) return CopyToTable(core, dst, src, params);
  CheckType(src.type, {dst.type});
  core.CheckOperand("dst", dst, Memory::kUb, kBlockBytes);
  core.CheckOperand("src", src, Memory::kUb, kBlockBytes);
  const Bursts from = BurstsOf(params, params.srcGap);
  const Bursts to = BurstsOf(params, params.dstGap);
  core.Issue(PIPE_V, kInstructionCycles + from.count * CeilDiv(from.bytes, kRepeatBytes));
  for (int64_t i = 0; i < to.count; ++i) core.Write(dst, i * to.pitch, to.bytes);
  LocalMemory& ub = core.Use(Memory::kUb);
  for (int64_t i = 0; i < from.count; ++i) {
    const Bytes source = core.Read(src, i * from.pitch, from.bytes);
    for (int64_t block = 0; block < params.blockLen; ++block) {
      if (ub.Wrote((src.address + i * from.pitch) / kBlockBytes + block, UINT32_MAX)) {
        Fail(Rule::kOverlap, {"dst overlaps src"});
      }
    }
    ub.At(dst.address + i * to.pitch).CopyFrom(source, from.bytes);
  }
}

void CopyBytes(const Call& call, const Local& dst, const Global& src,
               const DataCopyExtParams& params, const Padding& pad) {
  Core& core = Enter(call);
  const int size = SizeOf(src.type);
  CheckField("leftPadding", pad.leftPadding, 0, kBlockBytes / size);
  CheckField("rightPadding", pad.rightPadding, 0, kBlockBytes / size);
  if (size == 8 && pad.paddingValue)
    FailUnlessWaived(Rule::kField, {"64-bit elements can only be padded with 0"});
  if (!CheckFields(params, src.type)) return;
  core.CheckOperand("dst", dst, Memory::kUb, kBlockBytes);
  core.Issue(PIPE_MTE2, kInstructionCycles);
  const Bursts from{params.blockCount, params.blockLen, params.blockLen + params.srcStride};
  const Bytes global = core.chip.global.Copy(core, src, from, Kind::kRead);
  if (pad.isPad) SetPadding(call, pad.paddingValue, 0);
  const int64_t left = pad.leftPadding * size;
  const int64_t filled = left + from.bytes;
  const int64_t width = RoundUp(filled + pad.rightPadding * size, kBlockBytes);
  for (int64_t i = 0; i < from.count; ++i) {
    const Bytes row = core.Write(dst, i * (width + params.dstStride * kBlockBytes), width);
    ReadGlobal(row + left, global, i * from.pitch, from.bytes);
    if (!pad.leftPadding && !pad.rightPadding) {
      for (int64_t at = filled; at < width; at += size) (row + at).CopyFrom(row, size);
    } else if (pad.isPad || core.pad_value_bytes == size) {
      row.Fill(left, core.pad_value, size);
      (row + filled).Fill(width - filled, core.pad_value, size);
    } else {
      row.Poison(left);
      (row + filled).Poison(width - filled);
    }
  }
}

void CopyBytes(const Call& call, const Global& dst, const Local& src,
               const DataCopyExtParams& params) {
  Core& core = Enter(call);
  if (!CheckFields(params, src.type)) return;
  Store(core, dst, {params.blockCount, params.blockLen, params.blockLen + params.dstStride}, src,
        RoundUp(params.blockLen, kBlockBytes) + params.srcStride * kBlockBytes);
}

void SetPadding(const Call& call, uint64_t bits, int size) {
  Core& core = Enter(call);
  core.pad_value = bits;
  core.pad_value_bytes = size;
}

void SetAtomicElement(const Call& call, Type type) {
  Core& core = Enter(call);
  CheckType(type,
            {Type::kInt8, Type::kInt16, Type::kInt32, Type::kHalf, Type::kBfloat, Type::kFloat});
  core.atomic.type = type;
}

void StoreAtomically(const Call& call, Atomic operation, Type type) {
  SetAtomicElement(call, type);
  RunningCore().atomic.operation = operation;
}

void StoreNormally(const Call& call) { Enter(call).atomic = {}; }

}  // namespace ascend_ops::sim
