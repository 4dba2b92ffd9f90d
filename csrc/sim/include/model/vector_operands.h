// The parameters of vector calls, and the form in which they reach the model.
#pragma once

#include "model/tensor.h"

namespace AscendC {

enum class RoundMode {
  CAST_NONE,
  CAST_RINT,
  CAST_FLOOR,
  CAST_CEIL,
  CAST_ROUND,
  CAST_TRUNC,
  CAST_ODD
};
enum class CMPMODE { LT, GT, EQ, LE, GE, NE };
enum class SELMODE { VSEL_CMPMASK_SPR, VSEL_TENSOR_SCALAR_MODE, VSEL_TENSOR_TENSOR_MODE };
enum class ReduceOrder { ORDER_VALUE_INDEX, ORDER_INDEX_VALUE, ORDER_ONLY_VALUE, ORDER_ONLY_INDEX };
enum class ReduceType { SUM, MAX, MIN };
enum class MaskMode : uint8_t { NORMAL, COUNTER };

constexpr uint64_t MASK_PLACEHOLDER = 0;
inline constexpr uint64_t MASK_PLACEHOLDER_LIST[2] = {};

// All strides count 32-byte blocks.
struct UnaryRepeatParams {
  UnaryRepeatParams() = default;
  UnaryRepeatParams(sim::Integer dst_block, sim::Integer src_block, sim::Integer dst_repeat,
                    sim::Integer src_repeat)
      : dstBlkStride(dst_block),
        srcBlkStride(src_block),
        dstRepStride(dst_repeat),
        srcRepStride(src_repeat) {}

  int64_t dstBlkStride = 1;
  int64_t srcBlkStride = 1;
  int64_t dstRepStride = 8;
  int64_t srcRepStride = 8;
};

struct BinaryRepeatParams {
  BinaryRepeatParams() = default;
  BinaryRepeatParams(sim::Integer dst_block, sim::Integer src0_block, sim::Integer src1_block,
                     sim::Integer dst_repeat, sim::Integer src0_repeat, sim::Integer src1_repeat)
      : dstBlkStride(dst_block),
        src0BlkStride(src0_block),
        src1BlkStride(src1_block),
        dstRepStride(dst_repeat),
        src0RepStride(src0_repeat),
        src1RepStride(src1_repeat) {}

  int64_t dstBlkStride = 1;
  int64_t src0BlkStride = 1;
  int64_t src1BlkStride = 1;
  int64_t dstRepStride = 8;
  int64_t src0RepStride = 8;
  int64_t src1RepStride = 8;
};

struct CopyRepeatParams {
  CopyRepeatParams() = default;
  CopyRepeatParams(sim::Integer dst_block, sim::Integer src_block, sim::Integer dst_repeat,
                   sim::Integer src_repeat)
      : dstStride(dst_block),
        srcStride(src_block),
        dstRepeatSize(dst_repeat),
        srcRepeatSize(src_repeat) {}

  int64_t dstStride = 0;  // The vendor's defaults, though 1 is what gives consecutive blocks.
  int64_t srcStride = 0;
  int64_t dstRepeatSize = 8;
  int64_t srcRepeatSize = 8;
};

struct BrcbRepeatParams {
  BrcbRepeatParams() = default;
  BrcbRepeatParams(sim::Integer block, sim::Integer repeat)
      : dstBlkStride(block), dstRepStride(repeat) {}

  int64_t dstBlkStride = 1;
  int64_t dstRepStride = 8;
};

using GatherRepeatParams = BrcbRepeatParams;

struct GatherMaskParams {
  GatherMaskParams() = default;
  GatherMaskParams(sim::Integer src0_block, sim::Integer repeats, sim::Integer src0_repeat,
                   sim::Integer src1_repeat)
      : src0BlockStride(src0_block),
        repeatTimes(repeats),
        src0RepeatStride(src0_repeat),
        src1RepeatStride(src1_repeat) {}

  int64_t src0BlockStride = 1;
  int64_t repeatTimes = 0;
  int64_t src0RepeatStride = 8;
  int64_t src1RepeatStride = 8;
};

}  // namespace AscendC

namespace ascend_ops::sim {

// The lanes of a repeat that take part: so many leading ones, or one bit for each.
struct Mask {
  template <typename T, typename = std::enable_if_t<std::is_convertible_v<T, int64_t>>>
  Mask(T lanes) : leading(lanes) {}
  Mask(const uint64_t* words) : bits(words) {}

  int64_t leading = 0;
  const uint64_t* bits = nullptr;
};

// Whether a call sets the mask register from its arguments, or reads it (isSetMask = false), or has
// no documented use for it, or is known to ignore it.
enum class MaskUse { kReads, kSets, kPrivate, kNone };

// How much a call processes: `count` consecutive elements, or `mask` in each of `repeats`.
struct Extent {
  Extent(Mask lanes, int64_t times, bool sets_mask = true)
      : mask(lanes), repeats(times), use(MaskUse(sets_mask)) {}

  bool counted = false;
  int64_t count = 0;
  Mask mask;
  int64_t repeats;
  MaskUse use;
};

inline Extent Counted(int64_t count, bool sets_mask = true) {
  Extent extent{0, 0, sets_mask};
  extent.counted = true;
  extent.count = count;
  return extent;
}

void SetMaskMode(const Call&, AscendC::MaskMode);
void SetMaskBits(const Call&, AscendC::MaskMode, int element_bytes, uint64_t high, uint64_t low);
void SetMaskLength(const Call&, AscendC::MaskMode, int element_bytes, int64_t length);
void ResetMaskBits(const Call&);

// A tensor with its strides, which a counted call ignores, or a scalar in every lane.
struct Operand {
  template <typename T>
  Operand(const AscendC::LocalTensor<T>& local, int64_t block = 1, int64_t repeat = 8)
      : tensor(local.view()), block_stride(block), repeat_stride(repeat) {}
  template <typename T>
  explicit Operand(const T& value) : is_scalar(true), scalar(BitsOf(value)) {
    tensor.type = TypeOf<T>();
  }

  Local tensor;
  int64_t block_stride = 0;
  int64_t repeat_stride = 0;
  bool is_scalar = false;
  uint64_t scalar = 0;
};

enum class Op {
  kAdd,
  kSub,
  kMul,
  kDiv,
  kMax,
  kMin,
  kAnd,
  kOr,
  kShiftLeft,
  kShiftRight,
  kExp,
  kLn,
  kSqrt,
  kAbs,
  kNot,
  kRelu,
  kLeakyRelu,
  kAddRelu,
  kSubRelu,
  kReciprocal,
  kRsqrt,
};

// A function of one operand takes a scalar `b` and ignores it.
void Elementwise(const Call&, Op op, const Operand& dst, const Operand& a, const Operand& b,
                 const Extent&);
// dst + a * b, dst * a + b, and the latter's Relu.
enum class Fusion { kIntoDst, kTimesDst, kTimesDstRelu };
void MultiplyAdd(const Call&, Fusion, const Operand& dst, const Operand& a, const Operand& b,
                 const Extent&);
void ComputeAndConvert(const Call&, Op op, const Operand& dst, const Operand& a, const Operand& b,
                       const Extent&);
void SetDequantScale(const Call&, Half scale);
void Convert(const Call&, const Operand& dst, const Operand& src, AscendC::RoundMode,
             const Extent&);
void CompareLanes(const Call&, const Local& dst, const Operand& a, const Operand& b,
                  AscendC::CMPMODE, const Extent&);
// These four use the 128-bit compare register.
void CompareToRegister(const Call&, const Operand& a, const Operand& b, AscendC::CMPMODE,
                       const Extent&);
void StoreCompareRegister(const Call&, const Local& dst);
void LoadCompareRegister(const Call&, const Local& src);
// `b` is the tensor of choices in VSEL_TENSOR_SCALAR_MODE, whose scalar is in the register.
void SelectByRegister(const Call&, const Operand& dst, const Operand& a, const Operand& b,
                      AscendC::SELMODE, int64_t repeats);
void SelectLanes(const Call&, const Operand& dst, const Local& choice, const Operand& a,
                 const Operand& b, AscendC::SELMODE, const Extent&);
// dst's repeat stride counts the results of one repeat.
void ReduceRepeats(const Call&, Op op, const Operand& dst, const Operand& src, AscendC::ReduceOrder,
                   const Extent&);
void ReduceBlocks(const Call&, Op op, const Operand& dst, const Operand& src, const Extent&);
void ReducePairs(const Call&, Op op, const Operand& dst, const Operand& src, const Extent&);
void ReduceAll(const Call&, Op op, const Local& dst, const Operand& src, const Local& scratch,
               bool with_index, const Extent&);
uint64_t LastSum(const Call&, Type type);
void MoveLanes(const Call&, const Operand& dst, const Operand& src, const Extent&);
void BroadcastToBlocks(const Call&, const Operand& dst, const Local& src, int64_t repeats);
void GatherLanes(const Call&, const Operand& dst, const Local& src, const Operand& offsets,
                 int64_t base, const Extent&);
void GatherBlocks(const Call&, const Operand& dst, const Local& src, const Local& offsets,
                  int64_t repeats);
// `pattern` is a tensor of bits, or a scalar that names a built-in pattern.
int64_t CompactLanes(const Call&, const Local& dst, const Operand& src, const Operand& pattern,
                     bool counted, int64_t count, int64_t repeats);
void CountUp(const Call&, const Local& dst, double first, int64_t count);

}  // namespace ascend_ops::sim
