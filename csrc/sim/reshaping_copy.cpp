// The forms of DataCopy that change the layout: to and from NZ order, and slices.
#include "model/copy.h"
#include "sim/core.h"
#include "sim/global_memory.h"

namespace ascend_ops::sim {
namespace {

using AscendC::SliceInfo;
using Kind = GlobalMemory::Kind;

constexpr int64_t kMaxMatrices = 4095;

// The offset in bytes of each piece, the first axis fastest.
std::vector<int64_t> PiecesOf(const SliceInfo* slices, int64_t axes, int size) {
  std::vector<int64_t> offsets{0};
  int64_t pitch = size;
  for (const SliceInfo* axis = slices; axis != slices + axes; pitch *= axis++->shapeValue) {
    CheckField("burstLen", axis->burstLen, 1, axis == slices ? UINT16_MAX : 1);
    CheckField("stride", axis->stride, 0, UINT32_MAX);
    CheckField("shapeValue", axis->shapeValue, 1, UINT32_MAX);
    CheckField("endIndex", axis->endIndex, 0, axis->shapeValue);
    CheckField("startIndex", axis->startIndex, 0, axis->endIndex);
    const int64_t step = (axis == slices ? axis->burstLen * kBlockBytes / size : 1) + axis->stride;
    const int64_t span = axis->endIndex - axis->startIndex + 1 + axis->stride;
    if (span % step)
      Fail(Rule::kField, {"the slice of axis ", axis - slices, " is not whole pieces"});
    CheckField("the number of pieces", offsets.size() * (span / step), 1,
               kCapacity[static_cast<int>(Memory::kUb)] / kBlockBytes);
    std::vector<int64_t> wider;
    for (int64_t at = axis->startIndex; at <= axis->endIndex; at += step) {
      for (int64_t offset : offsets) wider.push_back(offset + at * pitch);
    }
    offsets = std::move(wider);
  }
  return offsets;
}

template <typename Dst, typename Src>
void CopyPieces(const Call& call, const Dst& dst, const Src& src, const SliceInfo* to,
                const SliceInfo* from, int64_t axes) {
  Enter(call);
  CheckField("dimValue", axes, 1, AscendC::K_MAX_DIM);
  const std::vector<int64_t> targets = PiecesOf(to, axes, SizeOf(src.type));
  const std::vector<int64_t> sources = PiecesOf(from, axes, SizeOf(src.type));
  if (to->burstLen != from->burstLen || targets.size() != sources.size()) {
    Fail(Rule::kField, {"the two slices differ in burstLen or in their number of pieces"});
  }
  for (size_t i = 0; i < targets.size(); ++i) {
    Dst target = dst;
    Src source = src;
    target.address += targets[i];
    source.address += sources[i];
    CopyBlocks(call, target, source, {1, to->burstLen, 0, 0});
  }
}

}  // namespace

void CopyToNz(const Call& call, const Local& dst, const Global& src,
              const AscendC::Nd2NzParams& params) {
  Core& core = Enter(call);
  constexpr int64_t kMaxRows = 16384;
  CheckField("ndNum", params.ndNum, 0, kMaxMatrices);
  CheckField("nValue", params.nValue, 0, kMaxRows);
  CheckField("dValue", params.dValue, 0, UINT16_MAX);
  CheckField("srcNdMatrixStride", params.srcNdMatrixStride, 0, UINT16_MAX);
  CheckField("srcDValue", params.srcDValue, 1, UINT16_MAX);
  CheckField("dstNzC0Stride", params.dstNzC0Stride, 1, kMaxRows);
  CheckField("dstNzNStride", params.dstNzNStride, 1, kMaxRows);
  CheckField("dstNzMatrixStride", params.dstNzMatrixStride, 0,
             dst.memory == Memory::kUb ? UINT16_MAX : kMaxRows);
  if (!params.nValue || !params.dValue) return;
  const int size = SizeOf(src.type);
  const Bursts rows{params.nValue, params.dValue * size, params.srcDValue * size};
  for (int64_t matrix = 0; matrix < params.ndNum; ++matrix) {
    Global from = src;
    from.address += matrix * params.srcNdMatrixStride * size;
    Local to = dst;
    to.address += matrix * params.dstNzMatrixStride * size;
    core.CheckOperand("dst", to, to.memory == Memory::kUb ? Memory::kUb : Memory::kL1, kBlockBytes);
    core.Issue(PIPE_MTE2, kInstructionCycles);
    const Bytes global = core.chip.global.Copy(core, from, rows, Kind::kRead);
    LocalMemory& memory = core.Use(to.memory);
    const int64_t strips = CeilDiv(rows.bytes, kBlockBytes);
    const auto block_of = [&](int64_t row, int64_t strip) {
      return row * params.dstNzNStride + strip * params.dstNzC0Stride;
    };
    core.CheckRange(to, 0, (block_of(rows.count - 1, strips - 1) + 1) * kBlockBytes);
    for (int64_t row = 0; row < rows.count; ++row) {
      for (int64_t strip = 0; strip < strips; ++strip) {
        const int64_t block = to.address / kBlockBytes + block_of(row, strip);
        if (memory.Wrote(block, UINT32_MAX))
          FailUnlessWaived(Rule::kOverlap, {"the strides write one block twice"});
        memory.Touch(block, UINT32_MAX, true);
        const Bytes target = memory.At(block * kBlockBytes);
        const int64_t bytes = std::min<int64_t>(kBlockBytes, rows.bytes - strip * kBlockBytes);
        ReadGlobal(target, global, row * rows.pitch + strip * kBlockBytes, bytes);
        if (bytes < kBlockBytes) (target + bytes).Fill(kBlockBytes - bytes, 0, 1);
      }
    }
  }
}

void CopyFromNz(const Call& call, const Global& dst, const Local& src,
                const AscendC::Nz2NdParamsFull& params) {
  Core& core = Enter(call);
  const int size = SizeOf(src.type);
  if (size != 2 && size != 4) CheckType(src.type, {});
  CheckField("ndNum", params.ndNum, 0, kMaxMatrices);
  CheckField("nValue", params.nValue, 1, 8192);
  CheckField("dValue", params.dValue, 1, 8192);
  CheckField("srcNdMatrixStride", params.srcNdMatrixStride, 1, 512);
  CheckField("srcNStride", params.srcNStride, 0, 4096);
  CheckField("dstDStride", params.dstDStride, 1, UINT16_MAX);
  CheckField("dstNdMatrixStride", params.dstNdMatrixStride, 1, UINT16_MAX);
  if (params.dValue % kFractalRows) Fail(Rule::kField, {"dValue must be a multiple of 16"});
  core.CheckOperand("src", src, Memory::kUb, kBlockBytes);
  const int64_t row = kFractalRows * size;
  for (int64_t matrix = 0; matrix < params.ndNum; ++matrix) {
    for (int64_t strip = 0; strip < params.dValue / kFractalRows; ++strip) {
      Global to = dst;
      to.address += matrix * params.dstNdMatrixStride * size + strip * row;
      const int64_t from =
          (matrix * params.srcNdMatrixStride * kFractalRows + strip * params.srcNStride) * row;
      core.Issue(PIPE_MTE3, kInstructionCycles);
      StoreBursts(core, to, {params.nValue, row, params.dstDStride * size},
                  core.Read(src, from, params.nValue * row), row);
    }
  }
}

void CopySlices(const Call& call, const Local& dst, const Global& src, const SliceInfo* to,
                const SliceInfo* from, int64_t axes) {
  CopyPieces(call, dst, src, to, from, axes);
}

void CopySlices(const Call& call, const Global& dst, const Local& src, const SliceInfo* to,
                const SliceInfo* from, int64_t axes) {
  CopyPieces(call, dst, src, to, from, axes);
}

}  // namespace ascend_ops::sim
