// Elementwise instructions on two-dimensional regions of UB, within the hardware's field widths.
#pragma once

#include "torch_ascend_ops/hardware.h"

namespace ascend_ops {

// Lines of 32-bit elements. Element (line, col) is at line * pitch + col * step, to the block.
template <typename T = float>
struct Lines {
  LocalTensor<T> data;
  uint32_t pitch;     // A multiple of 8. With 0, every line reads the same elements.
  uint32_t step = 1;  // With 0, a line reads one block over and over.
};

// Covers `lines` x `width` elements with as few instructions as it can. Their repeats normally run
// down the lines, 64 columns at a time. They run along a line where lines are few and long, or
// further apart than a repeat stride reaches.
class Sweep {
 public:
  __aicore__ inline Sweep(uint32_t lines, uint32_t width, uint32_t widest_pitch)
      : lines_(lines),
        width_(width),
        down_(widest_pitch <= kMaxRepeatStride * kBlockFloats && width <= lines * kRepeatFloats) {}

  __aicore__ inline bool Done() const { return line_ >= lines_ || width_ == 0; }

  __aicore__ inline void Next() {
    const uint32_t lines_covered = down_ ? Repeats() : 1;
    col_ += down_ ? kRepeatFloats : Repeats() * kRepeatFloats;
    if (col_ >= width_) {
      col_ = 0;
      line_ += lines_covered;
    }
  }

  __aicore__ inline uint64_t Mask() const { return Lesser(width_ - col_, kRepeatFloats); }

  __aicore__ inline uint8_t Repeats() const {
    const uint32_t left = down_ ? lines_ - line_ : Greater((width_ - col_) / kRepeatFloats, 1u);
    return static_cast<uint8_t>(Lesser(left, kMaxRepeats));
  }

  template <typename T>
  __aicore__ inline LocalTensor<T> Start(const Lines<T>& operand) const {
    return operand.data[line_ * operand.pitch + col_ * operand.step];
  }

  template <typename T>
  __aicore__ inline uint8_t RepeatStride(const Lines<T>& operand) const {
    return static_cast<uint8_t>(down_ ? operand.pitch / kBlockFloats
                                      : operand.step * kRepeatBlocks);
  }

 private:
  uint32_t lines_, width_;
  bool down_;
  uint32_t line_ = 0, col_ = 0;
};

// kAnd is bitwise. kSecond copies its second operand. kAddProduct adds a * b to dst.
enum class Binary { kAdd, kSub, kMul, kMax, kMin, kAnd, kSecond, kAddProduct };

namespace detail {

// `mask` is a count of lanes, or two words of bits.
template <Binary kOp, typename T, typename Mask>
__aicore__ inline void IssueArithmetic(const LocalTensor<T>& dst, const LocalTensor<T>& a,
                                       const LocalTensor<T>& b, Mask mask, uint8_t repeats,
                                       const AscendC::BinaryRepeatParams& strides) {
  if constexpr (kOp == Binary::kAdd) {
    AscendC::Add(dst, a, b, mask, repeats, strides);
  } else if constexpr (kOp == Binary::kSub) {
    AscendC::Sub(dst, a, b, mask, repeats, strides);
  } else if constexpr (kOp == Binary::kMul) {
    AscendC::Mul(dst, a, b, mask, repeats, strides);
  } else if constexpr (kOp == Binary::kMax) {
    AscendC::Max(dst, a, b, mask, repeats, strides);
  } else {
    static_assert(kOp == Binary::kMin);
    AscendC::Min(dst, a, b, mask, repeats, strides);
  }
}

}  // namespace detail

template <Binary kOp, typename T>
__aicore__ inline void Issue(const LocalTensor<T>& dst, const LocalTensor<T>& a,
                             const LocalTensor<T>& b, uint64_t mask, uint8_t repeats,
                             const AscendC::BinaryRepeatParams& strides) {
  if constexpr (kOp == Binary::kAnd) {  // A2 has it for 16-bit lanes only.
    AscendC::And(dst.template ReinterpretCast<uint16_t>(), a.template ReinterpretCast<uint16_t>(),
                 b.template ReinterpretCast<uint16_t>(), 2 * mask, repeats, strides);
  } else if constexpr (kOp == Binary::kAddProduct) {
    AscendC::MulAddDst(dst, a, b, mask, repeats, strides);
  } else if constexpr (kOp == Binary::kSecond) {
    AscendC::Copy(dst, b, mask, repeats,
                  AscendC::CopyRepeatParams(strides.dstBlkStride, strides.src1BlkStride,
                                            strides.dstRepStride, strides.src1RepStride));
  } else {
    detail::IssueArithmetic<kOp>(dst, a, b, mask, repeats, strides);
  }
}

// dst = a op b over `lines` x `width` elements. dst may be a.
template <Binary kOp, typename T = float>
__aicore__ inline void Apply(const Lines<T>& dst, const Lines<T>& a, const Lines<T>& b,
                             uint32_t lines, uint32_t width) {
  for (Sweep sweep(lines, width, Greater(dst.pitch, Greater(a.pitch, b.pitch))); !sweep.Done();
       sweep.Next()) {
    const AscendC::BinaryRepeatParams strides(1, static_cast<uint8_t>(a.step),
                                              static_cast<uint8_t>(b.step), sweep.RepeatStride(dst),
                                              sweep.RepeatStride(a), sweep.RepeatStride(b));
    Issue<kOp>(sweep.Start(dst), sweep.Start(a), sweep.Start(b), sweep.Mask(), sweep.Repeats(),
               strides);
  }
  VectorBarrier();
}

// Sets columns [from, to) of every line. `to` is a multiple of 8.
template <typename T>
__aicore__ inline void FillColumns(const Lines<T>& dst, uint32_t lines, uint32_t from, uint32_t to,
                                   T value) {
  if (from >= to) return;
  const uint32_t aligned = RoundUp(from, kBlockFloats);
  if (aligned != from) {
    const Lines<T> block{dst.data[aligned - kBlockFloats], dst.pitch};
    uint64_t lanes[2] = {(0xFFu << from % kBlockFloats) & 0xFFu, 0};
    for (Sweep sweep(lines, kBlockFloats, dst.pitch); !sweep.Done(); sweep.Next()) {
      AscendC::Duplicate(sweep.Start(block), value, lanes, sweep.Repeats(), 1,
                         sweep.RepeatStride(block));
    }
  }
  if (aligned != to) {
    const Lines<T> rest{dst.data[aligned], dst.pitch};
    for (Sweep sweep(lines, to - aligned, dst.pitch); !sweep.Done(); sweep.Next()) {
      AscendC::Duplicate(sweep.Start(rest), value, sweep.Mask(), sweep.Repeats(), 1,
                         sweep.RepeatStride(rest));
    }
  }
  VectorBarrier();
}

}  // namespace ascend_ops
