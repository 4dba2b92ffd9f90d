// WholeReduce and BlockReduce.
#include "sim/vector_unit.h"

namespace ascend_ops::sim {
namespace {

using AscendC::ReduceOrder;

constexpr double kSlowRepeatCycles = 7;
constexpr int kBlocksPerRepeat = kRepeatBytes / kBlockBytes;

template <typename T>
struct Reduction {
  T value;
  bool any_active;
  bool poisoned;
};

// Combines neighbours pairwise, rounding at each step, over `count` lanes from `first`.
template <typename T>
Reduction<T> Reduce(Op op, const VectorUnit& unit, const Register& in, int first, int count) {
  const T identity = op == Op::kAdd ? 0.0f : op == Op::kMax ? -INFINITY : INFINITY;
  const bool may_be_poisoned = AnySet(in.poison + first * sizeof(T), count * sizeof(T));
  Reduction<T> result{identity, false, false};
  T values[kRepeatBytes / sizeof(T)];
  for (int i = 0; i < count; ++i) {
    const bool active = unit.IsActive(first + i);
    values[i] = active ? Element<T>(in.data, first + i) : identity;
    result.any_active |= active;
    result.poisoned |=
        may_be_poisoned && active && AnySet(in.poison + (first + i) * sizeof(T), sizeof(T));
  }
  for (int width = count / 2; width; width /= 2) {
    for (int i = 0; i < width; ++i) {
      const T a = values[2 * i];
      const T b = values[2 * i + 1];
      values[i] = op == Op::kAdd ? Sum(a, b) : op == Op::kMax ? Larger(a, b) : Smaller(a, b);
      result.value = values[i];
    }
  }
  return result;
}

// The first lane that holds `extreme`; -1 where the vendor does not say: for NaN, or +0 beside -0.
template <typename T>
int IndexOf(T extreme, const VectorUnit& unit, const Register& in) {
  int index = -1;
  for (int i = unit.used_lanes() - 1; i >= 0; --i) {
    const T value = Element<T>(in.data, i);
    if (!unit.IsActive(i) || value != extreme) continue;
    if (BitsOf(value) != BitsOf(extreme)) return -1;
    index = i;
  }
  return index;
}

void Put(Bytes slot, uint64_t bits, int size, bool poisoned) {
  slot.Fill(size, bits, size);
  if (poisoned) slot.Poison(size);
}

void CheckOperands(const Core& core, const VectorUnit& unit, const Operand& dst, int result_bytes,
                   const Operand& src) {
  core.CheckOperand("dst", dst.tensor, Memory::kUb, result_bytes);
  CheckField("dstRepStride", dst.repeat_stride, 0, UINT16_MAX);
  unit.CheckSource("src", src, kWideStrides);
}

}  // namespace

void ReduceRepeats(const Call& call, Op op, const Operand& dst, const Operand& src,
                   ReduceOrder order, const Extent& extent) {
  Core& core = Enter(call);
  Dispatch<float, Half>(src.tensor.type, [&](auto zero) {
    using T = decltype(zero);
    constexpr int kSize = sizeof(T);
    const bool has_value = order != ReduceOrder::ORDER_ONLY_INDEX;
    const bool has_index = order != ReduceOrder::ORDER_ONLY_VALUE;
    const int index_bytes = !has_index ? 0 : has_value ? kSize : 4;
    const int result_bytes = has_value * kSize + index_bytes;
    const int value_at = order == ReduceOrder::ORDER_INDEX_VALUE ? kSize : 0;
    const int index_at = order == ReduceOrder::ORDER_VALUE_INDEX ? kSize : 0;
    VectorUnit unit(core, extent, kSize, kSlowRepeatCycles);
    CheckOperands(core, unit, dst, result_bytes, src);
    Register in;
    while (unit.Next()) {
      unit.Load(src, in);
      const Reduction<T> result = Reduce<T>(op, unit, in, 0, unit.lanes());
      const Bytes out =
          unit.WriteRun(dst.tensor, unit.repeat() * dst.repeat_stride * result_bytes, result_bytes);
      if (has_value) Put(out + value_at, BitsOf(result.value), kSize, result.poisoned);
      if (has_index) {
        const int index = IndexOf(result.value, unit, in);
        Put(out + index_at, std::max(index, 0), index_bytes, result.poisoned || index < 0);
      }
    }
  });
}

void ReduceBlocks(const Call& call, Op op, const Operand& dst, const Operand& src,
                  const Extent& extent) {
  Core& core = Enter(call);
  Dispatch<float, Half>(src.tensor.type, [&](auto zero) {
    using T = decltype(zero);
    constexpr int kSize = sizeof(T);
    constexpr int kLanes = kBlockBytes / kSize;
    VectorUnit unit(core, extent, kSize, kSize == 2 ? kSlowRepeatCycles : 1);
    CheckOperands(core, unit, dst, kBlocksPerRepeat * kSize, src);
    Register in;
    while (unit.Next()) {
      unit.Load(src, in);
      for (int block = 0; block < kBlocksPerRepeat; ++block) {
        const Reduction<T> result = Reduce<T>(op, unit, in, block * kLanes, kLanes);
        if (!result.any_active) continue;
        const int64_t slot = unit.repeat() * dst.repeat_stride * kBlocksPerRepeat + block;
        Put(unit.WriteRun(dst.tensor, slot * kSize, kSize), BitsOf(result.value), kSize,
            result.poisoned);
      }
    }
  });
}

}  // namespace ascend_ops::sim
