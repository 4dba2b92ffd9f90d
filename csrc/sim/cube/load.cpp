// What feeds and drains the cube unit: InitConstValue, LoadData and Fixpipe.
#include "model/cube.h"
#include "sim/core.h"
#include "sim/global_memory.h"
#include "sim/lanes.h"

namespace ascend_ops::sim {
namespace {

using AscendC::LoadData2DParams;

void CheckStartAndRepeats(const LoadData2DParams& params) {
  CheckField("startIndex", params.startIndex, 0, UINT16_MAX);
  CheckField("repeatTimes", params.repeatTimes, 0, UINT8_MAX);
}

void IssueLoad(Core& core, const Local& dst, const Local& src, int64_t fractals) {
  const bool to_a = dst.memory == Memory::kL0a;
  core.CheckOperand("dst", dst, to_a ? Memory::kL0a : Memory::kL0b, kFractalBytes);
  core.CheckOperand("src", src, Memory::kL1, kBlockBytes);
  core.Issue(PIPE_MTE1, fractals * kFractalBytes / (to_a ? kL0aBytesPerCycle : kL0bBytesPerCycle));
}

// Converts one element of a product as Fixpipe does.
void Finish(Bytes out, Type to, Bytes in, Type from, bool relu) {
  Dispatch<int32_t, float>(from, [&](auto zero) {
    auto value = Element<decltype(zero)>(in.data, 0);
    if (relu) value = Larger(value, zero);
    const uint64_t bits = to == Type::kHalf     ? BitsOf(Half(value))
                          : to == Type::kBfloat ? BitsOf(Bfloat(value))
                                                : BitsOf(value);
    out.Fill(SizeOf(to), bits, SizeOf(to));
  });
  if (Element<uint32_t>(in.poison, 0)) out.Poison(SizeOf(to));
}

}  // namespace

void FillL1(const Call& call, const Local& dst,
            const AscendC::InitConstValueParams<uint64_t>& params) {
  Core& core = Enter(call);
  if (SizeOf(dst.type) != 2 && SizeOf(dst.type) != 4) CheckType(dst.type, {});
  CheckField("repeatTimes", params.repeatTimes, 0, INT16_MAX);
  CheckField("blockNum", params.blockNum, 0, INT16_MAX);
  CheckField("dstGap", params.dstGap, 0, INT16_MAX);
  core.CheckOperand("dst", dst, Memory::kL1, kBlockBytes);
  const int64_t bytes = params.blockNum * kBlockBytes;
  core.Issue(PIPE_MTE2, kInstructionCycles + params.repeatTimes * CeilDiv(bytes, kRepeatBytes));
  for (int64_t i = 0; bytes && i < params.repeatTimes; ++i) {
    core.Write(dst, i * (bytes + params.dstGap * kBlockBytes), bytes)
        .Fill(bytes, params.initValue, SizeOf(dst.type));
  }
}

void LoadFractals(const Call& call, const Local& dst, const Local& src,
                  const LoadData2DParams& params) {
  Core& core = Enter(call);
  CheckStartAndRepeats(params);
  CheckField("srcStride", params.srcStride, 0, UINT16_MAX);
  CheckField("dstGap", params.dstGap, 0, UINT16_MAX);
  CheckField("addrMode", params.addrMode, 0, 0);
  if (params.ifTranspose && SizeOf(src.type) != 2) {
    Fail(Rule::kType, {"only 16-bit elements can be transposed, not ", NameOf(src.type)});
  }
  IssueLoad(core, dst, src, params.repeatTimes);
  for (int64_t i = 0; i < params.repeatTimes; ++i) {
    const int64_t offset = i * (params.dstGap + 1) * kFractalBytes;
    const Bytes to = core.Write(dst, offset, kFractalBytes);
    const Bytes from =
        core.Read(src, (params.startIndex + i * params.srcStride) * kFractalBytes, kFractalBytes);
    to.CopyFrom(from, kFractalBytes);
    for (int at = 0; params.ifTranspose && at < kFractalRows * kFractalRows; ++at) {
      (to + 2 * at).CopyFrom(from + 2 * (at % kFractalRows * kFractalRows + at / kFractalRows), 2);
    }
    if (dst.memory == Memory::kL0b)
      core.l0b_is_sparse[(dst.address + offset) / kFractalBytes] = false;
  }
}

// The indices of the L0B byte at address a are taken to be at a / 4 in the hidden buffer, which is
// what CANN's Matmul relies on when it double-buffers L0B.
void LoadSparseFractals(const Call& call, const Local& dst, const Local& src, const Local& index,
                        const LoadData2DParams& params) {
  Core& core = Enter(call);
  CheckStartAndRepeats(params);
  if (params.srcStride > 1 || params.dstGap || params.ifTranspose) {
    Fail(Rule::kField, {"the load is contiguous: srcStride, dstGap and ifTranspose are ignored"});
  }
  core.CheckOperand("dst", dst, Memory::kL0b, kFractalBytes);
  core.CheckOperand("idx", index, Memory::kL1, kBlockBytes);
  IssueLoad(core, dst, src, params.repeatTimes);
  const int64_t start = params.startIndex * kFractalBytes;
  const int64_t bytes = params.repeatTimes * kFractalBytes;
  core.Write(dst, 0, bytes).CopyFrom(core.Read(src, start, bytes), bytes);
  // These bytes change together with L0B's, so any race on them has been found there.
  core.Use(Memory::kIndex)
      .At(dst.address / 4)
      .CopyFrom(core.Read(index, start / 4, bytes / 4), bytes / 4);
  std::fill_n(core.l0b_is_sparse.begin() + dst.address / kFractalBytes, params.repeatTimes, true);
}

void StoreProduct(const Call& call, const Global& dst, const Local& src,
                  const AscendC::FixpipeParamsV220& params, AscendC::CO2Layout layout) {
  Core& core = Enter(call);
  const bool nz = layout == AscendC::CO2Layout::NZ;
  CheckType(src.type, {Type::kInt32, Type::kFloat});
  const Type result = params.quantPre == F322F16    ? Type::kHalf
                      : params.quantPre == F322BF16 ? Type::kBfloat
                                                    : src.type;
  if (dst.type != result || (params.quantPre != NoQuant && src.type != Type::kFloat)) {
    Fail(Rule::kType,
         {"this quantPre does not turn ", NameOf(src.type), " into ", NameOf(dst.type)});
  }
  CheckField("nSize", params.nSize, 0, 4095);
  CheckField("mSize", params.mSize, 0, nz ? UINT16_MAX : 8192);
  CheckField("srcStride", params.srcStride, params.mSize, UINT16_MAX);
  CheckField("dstStride", params.dstStride, 1, UINT32_MAX);
  if (params.srcStride % kFractalRows || (nz && params.nSize % kFractalRows)) {
    Fail(Rule::kField, {"srcStride, and for NZ output nSize, must be multiples of 16"});
  }
  if (params.ndNum != 1 || params.unitFlag) {
    Fail(Rule::kUndocumented, {"the host model has only ndNum 1 and unitFlag 0"});
  }
  if (!params.nSize || !params.mSize) return;
  core.CheckOperand("src", src, Memory::kL0c, 64);
  if (nz) CheckAligned(dst, kBlockBytes);
  core.Issue(PIPE_FIX, kInstructionCycles);

  const int size = SizeOf(dst.type);
  const int64_t strips = CeilDiv(params.nSize, kFractalRows);
  const Bursts bursts =
      nz ? Bursts{strips, params.mSize * kFractalRows * size, params.dstStride * kBlockBytes}
         : Bursts{params.mSize, params.nSize * size, params.dstStride * size};
  constexpr int kRowBytes = kFractalRows * 4;
  core.CheckRange(src, 0, ((strips - 1) * params.srcStride + params.mSize) * kRowBytes);
  std::vector<uint8_t> staging(2 * bursts.count * bursts.bytes);
  const Bytes out{staging.data(), staging.data() + staging.size() / 2};
  for (int64_t strip = 0; strip < strips; ++strip) {
    const Bytes in = core.Read(src, strip * params.srcStride * kRowBytes, params.mSize * kRowBytes);
    const int64_t columns = std::min<int64_t>(kFractalRows, params.nSize - strip * kFractalRows);
    for (int64_t row = 0; row < params.mSize; ++row) {
      const int64_t first = nz ? (strip * params.mSize + row) * kFractalRows
                               : row * params.nSize + strip * kFractalRows;
      for (int64_t i = 0; i < columns; ++i) {
        Finish(out + (first + i) * size, dst.type, in + (row * kRowBytes + i * 4), src.type,
               params.reluEn);
      }
    }
  }
  StoreBursts(core, dst, bursts, out, bursts.bytes);
}

}  // namespace ascend_ops::sim
