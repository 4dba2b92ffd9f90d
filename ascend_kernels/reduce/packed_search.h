// argmax down the columns of 16-bit floats, as one maximum of integers.
//
// An element becomes a word whose upper half orders it and whose lower half is 65535 minus its
// index. The largest word is the first largest element, and partial results merge the same way.
#pragma once

#include "reduce/axis_tiling.h"

namespace ascend_ops {

class PackedSearcher {
 public:
  using Value = int32_t;
  static constexpr uint32_t kPlanes = 1;
  static constexpr bool kWidens = false;

  static constexpr int32_t kLastIndex = 65535;
  static constexpr uint32_t kRepeatHalves = 2 * kRepeatFloats;  // A tile's width is a multiple.
  static constexpr uint32_t kTileElements = 12800;

  // An instruction is slower if it writes to a bank that it reads, so the tile, the work and the
  // words each lie in their own third of UB. These are bytes from its start.
  static constexpr uint32_t kWorkAt = kBankBytes + kRepeatFloats * sizeof(float);
  static constexpr uint32_t kWordsAt = 2 * kBankBytes;
  static constexpr uint32_t kEnd = kWordsAt + (kTileElements + kRepeatFloats) * sizeof(int32_t);

  __aicore__ inline explicit PackedSearcher(const AxisTiling& tiling) : t_(tiling) {}

  // The words keep their lower halves from tile to tile. A repeat of the tile makes two of words,
  // for its even and its odd columns, and the scratch starts with the offsets with which Settle
  // undoes that.
  __aicore__ inline void Prepare(const LocalTensor<float>& scratch) const {
    const uint32_t cols = t_.tile.cols;
    const LocalTensor<int32_t> words = Place<int32_t>(scratch, kWordsAt);
    AscendC::Duplicate(words, kLastIndex, cols);
    VectorBarrier();
    ExtendRows(words, UpperRows() * cols, cols, -1);
    if (t_.tile.rows > 1) {
      AscendC::Adds(Lower(words), words, -static_cast<int32_t>(UpperRows()),
                    t_.tile.rows / 2 * cols);
    }

    constexpr int32_t kRepeatBytes = kRepeatFloats * sizeof(int32_t);
    const LocalTensor<int32_t> offsets = scratch.ReinterpretCast<int32_t>();
    uint64_t odd[2] = {kOddLanes, 0};
    Ramp(offsets, kRepeatHalves, 2);
    AscendC::Adds(offsets, offsets, kRepeatBytes - 2, odd, 2, AscendC::UnaryRepeatParams());
    VectorBarrier();
    ExtendRows(offsets, cols, kRepeatHalves, 2 * kRepeatBytes);
  }

  __aicore__ inline void Reduce(const LocalTensor<int32_t>& row, uint32_t,
                                const LocalTensor<int32_t>& pairs, const TileShape& shape,
                                int64_t start, const LocalTensor<float>& scratch) const {
    const LocalTensor<int32_t> words = Place<int32_t>(scratch, kWordsAt);
    const LocalTensor<int32_t> work = Place<int32_t>(scratch, kWorkAt);
    const uint32_t count = shape.rows * shape.cols;
    MakeKeys(pairs.ReinterpretCast<int16_t>(), work.ReinterpretCast<int16_t>(), count);
    const uint32_t rows = Lesser(shape.rows, UpperRows());
    const uint32_t upper = rows * shape.cols, lower = count - upper;
    PackOddKeys(words[kRepeatFloats], pairs, upper, lower);
    AscendC::ShiftLeft(pairs, pairs, 16, count / 2);
    VectorBarrier();
    PackOddKeys(words, pairs, upper, lower);
    Apply<Binary::kMax, int32_t>({work, 0}, {words, 0}, {Lower(words), 0}, 1, lower);
    CopyElements(work[lower], words[lower], upper - lower);
    ReduceColumns<Binary::kMax>(row, work, work, rows, shape.cols);
    if (start > 0) {
      AscendC::Adds(row, row, static_cast<int32_t>(-start), shape.cols);
      VectorBarrier();
    }
  }

  __aicore__ inline void Merge(const LocalTensor<int32_t>& rows, uint32_t, uint32_t count,
                               const LocalTensor<float>&) const {
    ReduceColumns<Binary::kMax>(rows, rows, rows, count, t_.results);
  }

  __aicore__ inline LocalTensor<int32_t> Settle(const LocalTensor<int32_t>& row,
                                                const LocalTensor<float>& scratch) const {
    const LocalTensor<int32_t> work = Place<int32_t>(scratch, kWorkAt);
    AscendC::Gather(work, row, scratch.ReinterpretCast<uint32_t>(), 0, t_.results);
    VectorBarrier();
    return work;
  }

  __aicore__ inline void Finish(const Buffer& out, const LocalTensor<int32_t>& row, uint32_t,
                                const LocalTensor<float>&) const {
    const LocalTensor<uint16_t> halves = row.ReinterpretCast<uint16_t>();
    uint64_t keys[2] = {kOddLanes, kOddLanes};
    AscendC::Not(halves, halves, 2 * t_.results);
    VectorBarrier();
    AscendC::Duplicate(halves, uint16_t{0}, keys, DivideUp(t_.results, kRepeatFloats), 1,
                       kRepeatBlocks);
    VectorBarrier();
    AscendC::Cast(At<int64_t>(out), row, AscendC::RoundMode::CAST_NONE, t_.results);
    VectorBarrier();
  }

  __aicore__ inline uint32_t ResultBytes() const { return sizeof(int64_t); }

 private:
  static_assert(kTileElements / kRepeatFloats <= kMaxRepeats);
  static constexpr uint64_t kOddLanes = 0xAAAAAAAAAAAAAAAA;

  template <typename T>
  __aicore__ static inline LocalTensor<T> Place(const LocalTensor<float>& scratch, uint32_t at) {
    const uint32_t here = reinterpret_cast<uint64_t>(scratch.GetPhyAddr());
    return scratch[(at - here) / sizeof(float)].ReinterpretCast<T>();
  }

  // The later rows' words lie half a cycle of the banks on, to be read together with the earlier.
  __aicore__ inline uint32_t UpperRows() const { return DivideUp(t_.tile.rows, 2); }
  __aicore__ inline LocalTensor<int32_t> Lower(const LocalTensor<int32_t>& words) const {
    return words[UpperRows() * t_.tile.cols + kRepeatFloats];
  }

  __aicore__ inline int16_t InfinityBits() const { return t_.dtype == kFloat16 ? 0x7C00 : 0x7F80; }
  __aicore__ inline int16_t KeyOfZero() const { return INT16_MIN + InfinityBits(); }

  // Turns sign and magnitude into two's complement, in which -0 is +0. That is then lowered until
  // -inf is the least integer, so that negative NaNs wrap around to join the others at the top.
  __aicore__ inline void MakeKeys(const LocalTensor<int16_t>& bits,
                                  const LocalTensor<int16_t>& negative, uint32_t count) const {
    AscendC::Adds(negative, bits, int16_t{INT16_MIN}, count);
    VectorBarrier();
    AscendC::Maxs(negative, negative, int16_t{0}, count);
    AscendC::Maxs(bits, bits, int16_t{0}, count);
    VectorBarrier();
    AscendC::Sub(bits, bits, negative, count);
    VectorBarrier();
    AscendC::Adds(bits, bits, KeyOfZero(), count);
    VectorBarrier();
  }

  // Into the upper halves of every other repeat of words. All NaNs get the key just above +inf's.
  __aicore__ inline void PackOddKeys(const LocalTensor<int32_t>& words,
                                     const LocalTensor<int32_t>& pairs, uint32_t upper,
                                     uint32_t lower) const {
    const LocalTensor<int16_t> keys = pairs.ReinterpretCast<int16_t>();
    const int16_t nan = KeyOfZero() + InfinityBits() + 1;
    const AscendC::UnaryRepeatParams strides(1, 1, 2 * kRepeatBlocks, kRepeatBlocks);
    uint64_t odd[2] = {kOddLanes, kOddLanes};
    AscendC::Mins(words.ReinterpretCast<int16_t>(), keys, nan, odd, upper / kRepeatHalves, strides);
    if (lower > 0) {
      AscendC::Mins(Lower(words).ReinterpretCast<int16_t>(), keys[upper], nan, odd,
                    lower / kRepeatHalves, strides);
    }
    VectorBarrier();
  }

  const AxisTiling& t_;
};

}  // namespace ascend_ops
