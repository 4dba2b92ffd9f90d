// Transpose and TransDataTo5HD. Each takes a cycle for 256 bytes.
#include "model/rearrange.h"
#include "sim/vector/unit.h"

namespace ascend_ops::sim {
namespace {

using AscendC::TransposeType;

constexpr int kSide = AscendC::NCHW_CONV_ADDR_LIST_SIZE;
constexpr int kSquareBytes = kSide * kBlockBytes;

int TransposableSize(Type type) {
  CheckType(type, {Type::kInt8, Type::kUint8, Type::kInt16, Type::kUint16, Type::kHalf,
                   Type::kInt32, Type::kUint32, Type::kFloat});
  return SizeOf(type);
}

void TransposeMatrix(Bytes dst, Bytes src, int64_t rows, int64_t columns, int size) {
  for (int64_t at = 0; at < rows * columns; ++at) {
    (dst + (at % columns * rows + at / columns) * size).CopyFrom(src + at * size, size);
  }
}

}  // namespace

void TransposeSquare(const Call& call, const Local& dst, const Local& src) {
  Core& core = Enter(call);
  CheckType(src.type, {Type::kInt16, Type::kUint16, Type::kHalf});
  core.CheckOperand("dst", dst, Memory::kUb, kBlockBytes);
  core.CheckOperand("src", src, Memory::kUb, kBlockBytes);
  if (dst.address != src.address) CheckApart(dst, kSquareBytes, src, kSquareBytes);
  IssueUnmasked(core, kSquareBytes / kRepeatBytes);
  Register square;
  square.bytes().CopyFrom(core.Read(src, 0, kSquareBytes), kSquareBytes);
  TransposeMatrix(core.Write(dst, 0, kSquareBytes), square.bytes(), kSide, kSide, 2);
}

void TransposeAxes(const Call& call, const Local& dst, const Local& src, const Local& scratch,
                   const AscendC::TransposeParamsExt& p) {
  Core& core = Enter(call);
  if (p.transposeType == TransposeType::TRANSPOSE_TYPE_NONE) return;
  if (p.transposeType == TransposeType::TRANSPOSE_ND2ND_B16) {
    CheckType(src.type, {Type::kUint16});
    CheckField("hSize", p.hSize, kSide, kSide);
    CheckField("wSize", p.wSize, kSide, kSide);
    return TransposeSquare(call, dst, src);
  }
  const int size = TransposableSize(src.type);
  const int64_t plane = p.hSize * p.wSize;
  CheckField("nSize", p.nSize, 0, UINT16_MAX);
  CheckField("cSize", p.cSize, 0, 4095);
  CheckField("hSize * wSize", plane, 0, 4095);
  if (plane * size % kBlockBytes)
    Fail(Rule::kField, {"hSize * wSize must make whole 32-byte blocks"});
  const int64_t image = p.cSize * plane * size;
  const int64_t bytes = p.nSize * image;
  if (!bytes) return;
  core.CheckOperand("dst", dst, Memory::kUb, kBlockBytes);
  core.CheckOperand("src", src, Memory::kUb, kBlockBytes);
  core.CheckOperand("sharedTmpBuffer", scratch, Memory::kUb, kBlockBytes);
  const bool to_nhwc = p.transposeType == TransposeType::TRANSPOSE_NCHW2NHWC;
  const int64_t scratch_bytes =
      (to_nhwc ? p.cSize + 2 : 2 * p.cSize + 1) * kSquareBytes * (size == 1 ? 2 : 1);
  CheckApart(dst, bytes, src, bytes);
  CheckApart(scratch, scratch_bytes, src, bytes);
  CheckApart(dst, bytes, scratch, scratch_bytes);
  IssueUnmasked(core, CeilDiv(bytes, kRepeatBytes));
  core.Write(scratch, 0, scratch_bytes).Poison(scratch_bytes);
  const Bytes from = core.Read(src, 0, bytes);
  const Bytes to = core.Write(dst, 0, bytes);
  for (int64_t at = 0; at < bytes; at += image) {
    TransposeMatrix(to + at, from + at, to_nhwc ? p.cSize : plane, to_nhwc ? plane : p.cSize, size);
  }
}

// The 16 source blocks are rows. Each column fills a block of dst, or half of one, or two.
void TransposeBlocks(const Call& call, const BlockList& dst, const BlockList& src,
                     const AscendC::TransDataTo5HDParams& p) {
  Core& core = Enter(call);
  const int size = TransposableSize(src[0].type);
  CheckField("repeatTimes", p.repeatTimes, 0, UINT8_MAX);
  CheckField("dstRepStride", p.dstRepStride, 0, UINT16_MAX);
  CheckField("srcRepStride", p.srcRepStride, 0, UINT16_MAX);
  for (int i = 0; i < kSide; ++i) {
    core.CheckOperand("dst", dst[i], Memory::kUb, kBlockBytes);
    core.CheckOperand("src", src[i], Memory::kUb, kBlockBytes);
  }
  const int run = size == 1 ? kBlockBytes / 2 : kBlockBytes;
  IssueUnmasked(core, p.repeatTimes * kSide * run / kRepeatBytes);
  Register in, out;
  for (int64_t repeat = 0; repeat < p.repeatTimes; ++repeat) {
    // A lone repeat is already one stride on.
    const int64_t step = (p.repeatTimes == 1 ? 1 : repeat) * kBlockBytes;
    const int64_t from = step * p.srcRepStride + p.srcHighHalf * (kBlockBytes - run);
    const int64_t to = step * p.dstRepStride + p.dstHighHalf * (kBlockBytes - run);
    for (int i = 0; i < kSide; ++i) {
      (in.bytes() + i * run).CopyFrom(core.Read(src[i], from, run), run);
      const int64_t at = src[i].address + from;
      if (core.Use(Memory::kUb).Wrote(at / kBlockBytes, ByteMask(0, run) << at % kBlockBytes)) {
        FailUnlessWaived(Rule::kOverlap,
                         {"repeat ", repeat, " reads what an earlier repeat wrote"});
      }
    }
    TransposeMatrix(out.bytes(), in.bytes(), kSide, run / size, size);
    for (int i = 0; i < kSide; ++i)
      core.Write(dst[i], to, run).CopyFrom(out.bytes() + i * run, run);
  }
}

void TransposeBlocks(const Call& call, Type type, const uint64_t* dst, const uint64_t* src,
                     const AscendC::TransDataTo5HDParams& p) {
  BlockList to, from;
  for (int i = 0; i < kSide; ++i) {
    to[i] = TensorAt(call, Memory::kUb, type, dst[i]);
    from[i] = TensorAt(call, Memory::kUb, type, src[i]);
  }
  TransposeBlocks(call, to, from, p);
}

}  // namespace ascend_ops::sim
