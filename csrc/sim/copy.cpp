// DataCopy and DataCopyPad.
#include "model/copy.h"

#include "sim/core.h"
#include "sim/global_memory.h"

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

void Store(Core& core, const Global& dst, const Bursts& bursts, const Local& src,
           int64_t src_pitch) {
  core.CheckOperand("src", src, Memory::kUb, kBlockBytes);
  core.Issue(PIPE_MTE3, kInstructionCycles);
  for (int64_t i = 1; i < bursts.count; ++i) core.Read(src, i * src_pitch, bursts.bytes);
  StoreBursts(core, dst, bursts, core.Read(src, 0, bursts.bytes), src_pitch);
}

}  // namespace

DataCopyParams WholeBlocks(const Call& call, int64_t bytes) {
  Enter(call);
  if (bytes % kBlockBytes) {
    Fail(Rule::kField, {"the count makes ", bytes, " bytes, which would be rounded down to 32"});
  }
  return {1, bytes / kBlockBytes, 0, 0};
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
  Store(core, dst, BurstsOf(params, params.dstGap), src, BurstsOf(params, params.srcGap).pitch);
}

void CopyBlocks(const Call& call, const Local& dst, const Local& src,
                const DataCopyParams& params) {
  Core& core = Enter(call);
  if (!CheckFields(params)) return;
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
    Fail(Rule::kField, {"64-bit elements can only be padded with 0"});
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

void CopyToNz(const Call& call, const Local& dst, const Global& src,
              const AscendC::Nd2NzParams& params) {
  Core& core = Enter(call);
  constexpr int64_t kMaxRows = 16384;
  CheckField("ndNum", params.ndNum, 0, kMaxBursts);
  CheckField("nValue", params.nValue, 0, kMaxRows);
  CheckField("dValue", params.dValue, 0, UINT16_MAX);
  CheckField("srcNdMatrixStride", params.srcNdMatrixStride, 0, UINT16_MAX);
  CheckField("srcDValue", params.srcDValue, 1, UINT16_MAX);
  CheckField("dstNzC0Stride", params.dstNzC0Stride, 1, kMaxRows);
  CheckField("dstNzNStride", params.dstNzNStride, 1, kMaxRows);
  CheckField("dstNzMatrixStride", params.dstNzMatrixStride, 0, kMaxRows);
  if (!params.nValue || !params.dValue) return;
  const int size = SizeOf(src.type);
  const Bursts rows{params.nValue, params.dValue * size, params.srcDValue * size};
  for (int64_t matrix = 0; matrix < params.ndNum; ++matrix) {
    Global from = src;
    from.address += matrix * params.srcNdMatrixStride * size;
    Local to = dst;
    to.address += matrix * params.dstNzMatrixStride * size;
    core.CheckOperand("dst", to, Memory::kL1, kBlockBytes);
    core.Issue(PIPE_MTE2, kInstructionCycles);
    const Bytes global = core.chip.global.Copy(core, from, rows, Kind::kRead);
    LocalMemory& l1 = core.Use(Memory::kL1);
    const int64_t strips = CeilDiv(rows.bytes, kBlockBytes);
    const auto block_of = [&](int64_t row, int64_t strip) {
      return row * params.dstNzNStride + strip * params.dstNzC0Stride;
    };
    core.CheckRange(to, 0, (block_of(rows.count - 1, strips - 1) + 1) * kBlockBytes);
    for (int64_t row = 0; row < rows.count; ++row) {
      for (int64_t strip = 0; strip < strips; ++strip) {
        const int64_t block = to.address / kBlockBytes + block_of(row, strip);
        if (l1.Wrote(block, UINT32_MAX))
          Fail(Rule::kOverlap, {"the strides write one block twice"});
        l1.Touch(block, UINT32_MAX, true);
        const Bytes target = l1.At(block * kBlockBytes);
        const int64_t bytes = std::min<int64_t>(kBlockBytes, rows.bytes - strip * kBlockBytes);
        ReadGlobal(target, global, row * rows.pitch + strip * kBlockBytes, bytes);
        if (bytes < kBlockBytes) (target + bytes).Fill(kBlockBytes - bytes, 0, 1);
      }
    }
  }
}

void SetPadding(const Call& call, uint64_t bits, int size) {
  Core& core = Enter(call);
  core.pad_value = bits;
  core.pad_value_bytes = size;
}

void AddAtomically(const Call& call, Type type) {
  Core& core = Enter(call);
  CheckType(type, {Type::kInt16, Type::kInt32, Type::kHalf, Type::kBfloat, Type::kFloat});
  core.atomic_add = type;
}

void StoreNormally(const Call& call) { Enter(call).atomic_add.reset(); }

}  // namespace ascend_ops::sim
