// Reductions of lines of at most 64 floats, with which every reduction of rows ends.
//
// WholeReduce takes seven cycles a line. BlockReduce takes one, and only an eighth once each line
// is down to a block, since a repeat can then take its eight blocks from eight lines.
#pragma once

#include "torch_ascend_ops/detail/strided.h"

namespace ascend_ops::detail {

// Covers the first `width` <= 8 floats of each line, with a line to each block of a repeat.
class BlockSweep {
 public:
  __aicore__ inline BlockSweep(uint32_t lines, uint32_t width) : lines_(lines), width_(width) {}

  __aicore__ inline bool Done() const { return line_ >= lines_; }
  __aicore__ inline void Next() { line_ += Repeats() * kRepeatBlocks; }
  __aicore__ inline uint32_t Line() const { return line_; }

  __aicore__ inline uint8_t Repeats() const {
    return static_cast<uint8_t>(Lesser(Greater((lines_ - line_) / kRepeatBlocks, 1u), kMaxRepeats));
  }

  // A bit per lane. The last lines, if fewer than eight, get an instruction of their own.
  __aicore__ inline uint64_t Lanes() const {
    const uint32_t absent = kRepeatBlocks - Lesser(lines_ - line_, kRepeatBlocks);
    return (0x0101010101010101ull >> absent * kBlockFloats) * ((1u << width_) - 1);
  }

 private:
  uint32_t lines_, width_;
  uint32_t line_ = 0;
};

// `mask` is a count of lanes, or two words of bits. Strides are in blocks.
template <Binary kOp, typename Mask>
__aicore__ inline void IssueBlockReduce(const LocalTensor<float>& dst,
                                        const LocalTensor<float>& src, Mask mask, int32_t repeats,
                                        int32_t dst_stride, int32_t src_block_stride,
                                        int32_t src_stride) {
  if constexpr (kOp == Binary::kAdd) {
    AscendC::BlockReduceSum(dst, src, repeats, mask, dst_stride, src_block_stride, src_stride);
  } else if constexpr (kOp == Binary::kMin) {
    AscendC::BlockReduceMin(dst, src, repeats, mask, dst_stride, src_block_stride, src_stride);
  } else {
    AscendC::BlockReduceMax(dst, src, repeats, mask, dst_stride, src_block_stride, src_stride);
  }
}

// Each of `count` runs of `width` <= 64 floats becomes one value per block. Strides are in blocks.
template <Binary kOp>
__aicore__ inline void ReduceBlocks(const LocalTensor<float>& dst, uint32_t dst_stride,
                                    const LocalTensor<float>& src, uint32_t src_stride,
                                    uint32_t count, uint32_t width) {
  for (uint32_t run = 0; run < count; run += kMaxRepeats) {
    IssueBlockReduce<kOp>(dst[run * dst_stride * kBlockFloats],
                          src[run * src_stride * kBlockFloats], static_cast<int32_t>(width),
                          Lesser(count - run, kMaxRepeats), dst_stride, 1, src_stride);
  }
}

// One value per line, in one instruction that takes seven cycles a line. It needs no scratch, and
// dst need not start on a block.
template <Binary kOp>
__aicore__ inline void ReduceShortLines(const LocalTensor<float>& dst, const Lines<>& src,
                                        uint32_t lines, uint32_t width) {
  const int32_t mask = width, stride = src.pitch / kBlockFloats;
  for (uint32_t line = 0; line < lines; line += kMaxRepeats) {
    const int32_t repeats = Lesser(lines - line, kMaxRepeats);
    const LocalTensor<float> from = src.data[line * src.pitch];
    if constexpr (kOp == Binary::kAdd) {
      AscendC::WholeReduceSum(dst[line], from, mask, repeats, 1, 1, stride);
    } else if constexpr (kOp == Binary::kMin) {
      AscendC::WholeReduceMin(dst[line], from, mask, repeats, 1, 1, stride,
                              AscendC::ReduceOrder::ORDER_ONLY_VALUE);
    } else {
      AscendC::WholeReduceMax(dst[line], from, mask, repeats, 1, 1, stride,
                              AscendC::ReduceOrder::ORDER_ONLY_VALUE);
    }
  }
  VectorBarrier();
}

// One value per line. Lines of more than a block need a block of scratch each.
template <Binary kOp>
__aicore__ inline void ReduceLines(const LocalTensor<float>& dst, Lines<> src,
                                   const LocalTensor<float>& scratch, uint32_t lines,
                                   uint32_t width) {
  // A second instruction costs as much as WholeReduce on this many lines. Sums do not switch, so
  // that not even the sign of a zero depends on the number of lines.
  constexpr uint32_t kFewLines = 3;
  const bool few = kOp != Binary::kAdd && lines <= kFewLines && width > kBlockFloats;
  if (few || reinterpret_cast<uint64_t>(dst.GetPhyAddr()) % kBlockBytes != 0) {
    ReduceShortLines<kOp>(dst, src, lines, width);
    return;
  }
  if (width > kBlockFloats) {
    ReduceBlocks<kOp>(scratch, 1, src.data, src.pitch / kBlockFloats, lines, width);
    VectorBarrier();
    src = {scratch, kBlockFloats};
    width = DivideUp(width, kBlockFloats);
  }
  const uint32_t pitch = src.pitch / kBlockFloats;
  for (BlockSweep sweep(lines, width); !sweep.Done(); sweep.Next()) {
    uint64_t lanes[2] = {sweep.Lanes(), 0};
    IssueBlockReduce<kOp>(dst[sweep.Line()], src.data[sweep.Line() * src.pitch], lanes,
                          sweep.Repeats(), 1, pitch, pitch * kRepeatBlocks);
  }
  VectorBarrier();
}

// One value per line of `pairs`, whose lines are two blocks with `width` > 8 floats in use. The
// second block is first folded onto the first, in place.
template <Binary kOp>
__aicore__ inline void ReduceBlockPairs(const LocalTensor<float>& dst,
                                        const LocalTensor<float>& pairs, uint32_t lines,
                                        uint32_t width) {
  constexpr uint8_t kBlocks = 2, kRepeat = kBlocks * kRepeatBlocks;
  constexpr uint32_t kPitch = kBlocks * kBlockFloats;
  for (BlockSweep sweep(lines, width - kBlockFloats); !sweep.Done(); sweep.Next()) {
    const LocalTensor<float> first = pairs[sweep.Line() * kPitch];
    uint64_t lanes[2] = {sweep.Lanes(), 0};
    IssueArithmetic<kOp>(first, first, first[kBlockFloats], lanes, sweep.Repeats(),
                         {kBlocks, kBlocks, kBlocks, kRepeat, kRepeat, kRepeat});
  }
  VectorBarrier();
  ReduceLines<kOp>(dst, {pairs, kPitch}, pairs, lines, kBlockFloats);
}

}  // namespace ascend_ops::detail
