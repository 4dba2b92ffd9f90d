// What feeds the cube unit whole fractals: Fill and the two-dimensional loads.
#include "model/load.h"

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

// A square matrix of `kSide`, whose rows are cut into fractals (32 bits) or stacked in them.
template <int kBits, int kSide>
void TransposeSquare(uint8_t* const* fractals, const uint8_t* square) {
  constexpr int kPerRow = 8 * kBlockBytes / kBits;
  const auto place = [](int row, int column) {
    return (column / kPerRow * kSide + row) * kPerRow + column % kPerRow;
  };
  for (int row = 0; row < kSide; ++row) {
    for (int column = 0; column < kSide; ++column) {
      const int from = place(column, row);
      uint8_t* fractal = fractals[place(row, column) / (kFractalRows * kPerRow)];
      const int to = place(row, column) % (kFractalRows * kPerRow);
      if constexpr (kBits == 4) {
        fractal[to / 2] =
            to % 2 ? fractal[to / 2] | NibbleAt(square, from) << 4 : NibbleAt(square, from);
      } else {
        std::memcpy(fractal + to * kBits / 8, square + from * kBits / 8, kBits / 8);
      }
    }
  }
}

Bytes WriteFractal(Core& core, const Local& dst, int64_t fractal) {
  const int64_t offset = fractal * kFractalBytes;
  const Bytes bytes = core.Write(dst, offset, kFractalBytes);
  if (dst.memory == Memory::kL0b)
    core.cube.l0b_is_sparse[(dst.address + offset) / kFractalBytes] = false;
  return bytes;
}

void CheckStrides(const LoadData2DParams& params, int64_t max_mode) {
  CheckStartAndRepeats(params);
  CheckField("srcStride", params.srcStride, 0, UINT16_MAX);
  CheckField("dstGap", params.dstGap, 0, UINT16_MAX);
  CheckField("addrMode", params.addrMode, 0, max_mode);
}

}  // namespace

void FillBlocks(const Call& call, const Local& dst,
                const AscendC::InitConstValueParams<uint64_t>& params) {
  Core& core = Enter(call);
  if (SizeOf(dst.type) != 2 && SizeOf(dst.type) != 4) CheckType(dst.type, {});
  CheckField("repeatTimes", params.repeatTimes, 0, INT16_MAX);
  CheckField("blockNum", params.blockNum, 0, INT16_MAX);
  CheckField("dstGap", params.dstGap, 0, INT16_MAX);
  const bool l0 = dst.memory == Memory::kL0a || dst.memory == Memory::kL0b;
  const int unit = l0 ? kFractalBytes : kBlockBytes;
  core.CheckOperand("dst", dst, l0 ? dst.memory : Memory::kL1, unit);
  const int64_t bytes = params.blockNum * unit;
  core.Issue(l0 ? PIPE_MTE1 : PIPE_MTE2,
             kInstructionCycles + params.repeatTimes * CeilDiv(bytes, kRepeatBytes));
  for (int64_t i = 0; bytes && i < params.repeatTimes; ++i) {
    core.Write(dst, i * (bytes + params.dstGap * unit), bytes)
        .Fill(bytes, params.initValue, SizeOf(dst.type));
  }
}

void LoadFractals(const Call& call, const Local& dst, const Local& src,
                  const LoadData2DParams& params) {
  Core& core = Enter(call);
  CheckStrides(params, 0);
  if (params.ifTranspose && SizeOf(src.type) != 2) {
    Fail(Rule::kType, {"only 16-bit elements can be transposed, not ", NameOf(src.type)});
  }
  IssueLoad(core, dst, src, params.repeatTimes);
  for (int64_t i = 0; i < params.repeatTimes; ++i) {
    const Bytes to = WriteFractal(core, dst, i * (params.dstGap + 1));
    const Bytes from =
        core.Read(src, (params.startIndex + i * params.srcStride) * kFractalBytes, kFractalBytes);
    to.CopyFrom(from, kFractalBytes);
    if (!params.ifTranspose) continue;
    TransposeSquare<16, 16>(&to.data, from.data);
    if (AnySet(from.poison, kFractalBytes)) TransposeSquare<16, 16>(&to.poison, from.poison);
  }
}

void LoadFractals(const Call& call, const Local& dst, const Global& src,
                  const LoadData2DParams& params) {
  Core& core = Enter(call);
  const bool l0 = dst.memory == Memory::kL0a || dst.memory == Memory::kL0b;
  CheckStrides(params, !l0);
  if (params.ifTranspose) Fail(Rule::kField, {"a load from global memory cannot transpose"});
  core.CheckOperand("dst", dst, l0 ? dst.memory : Memory::kL1, l0 ? kFractalBytes : kBlockBytes);
  if (!params.repeatTimes) return;
  const int64_t last = params.repeatTimes - 1;
  Global lowest = src;
  lowest.address += (params.startIndex - params.addrMode * last * params.srcStride) * kFractalBytes;
  const Bursts bursts{params.repeatTimes, kFractalBytes, params.srcStride * kFractalBytes};
  core.Issue(PIPE_MTE2, kInstructionCycles);
  const Bytes global = core.chip.global.Copy(core, lowest, bursts, GlobalMemory::Kind::kRead);
  for (int64_t i = 0; i <= last; ++i) {
    ReadGlobal(WriteFractal(core, dst, i * (params.dstGap + 1)), global,
               (params.addrMode ? last - i : i) * bursts.pitch, kFractalBytes);
  }
}

void LoadTransposed(const Call& call, const Local& dst, const Local& src,
                    const AscendC::LoadData2dTransposeParams& params) {
  Core& core = Enter(call);
  CheckType(src.type,
            {dst.memory == Memory::kL0b ? Type::kInt4 : Type::kInt8, Type::kInt8, Type::kUint8,
             Type::kHalf, Type::kBfloat, Type::kInt32, Type::kUint32, Type::kFloat});
  CheckStrides({params.startIndex, params.repeatTimes, params.srcStride, 0, params.dstGap, true,
                params.addrMode},
               1);
  CheckField("dstFracGap", params.dstFracGap, 0, UINT16_MAX);
  const int bits = BitsIn(src.type);
  const int fractals = bits == 4 ? 4 : bits == 16 ? 1 : 2;
  const auto transpose = bits == 4    ? TransposeSquare<4, 64>
                         : bits == 8  ? TransposeSquare<8, 32>
                         : bits == 16 ? TransposeSquare<16, 16>
                                      : TransposeSquare<32, 16>;
  IssueLoad(core, dst, src, params.repeatTimes * fractals);
  std::set<int64_t> written;
  for (int64_t i = 0; i < params.repeatTimes; ++i) {
    const int64_t square = params.startIndex + (params.addrMode ? -i : i) * params.srcStride;
    const Bytes from = core.Read(src, square * fractals * kFractalBytes, fractals * kFractalBytes);
    uint8_t *data[4], *poison[4];
    for (int part = 0; part < fractals; ++part) {
      const int64_t fractal = i * (params.dstGap + 1) + part * (params.dstFracGap + 1);
      if (!written.insert(fractal).second)
        Fail(Rule::kOverlap, {"the gaps write fractal ", fractal, " twice"});
      const Bytes to = WriteFractal(core, dst, fractal);
      data[part] = to.data;
      poison[part] = to.poison;
    }
    transpose(data, from.data);
    transpose(poison, from.poison);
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
  std::fill_n(core.cube.l0b_is_sparse.begin() + dst.address / kFractalBytes, params.repeatTimes,
              true);
}

}  // namespace ascend_ops::sim
