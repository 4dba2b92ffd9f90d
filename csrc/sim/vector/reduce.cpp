// Reductions of pairs, of blocks, of repeats and of whole tensors.
#include "sim/vector/unit.h"

namespace ascend_ops::sim {
namespace {

using AscendC::ReduceOrder;

constexpr double kSlowRepeatCycles = 7;

template <typename T>
struct Reduction {
  T value;
  bool any_active;
  bool poisoned;
};

template <typename T>
T Combine(Op op, T a, T b) {
  return op == Op::kAdd ? Sum(a, b) : op == Op::kMax ? Larger(a, b) : Smaller(a, b);
}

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
      values[i] = Combine(op, a, b);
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
  CheckType(dst.tensor.type, {src.tensor.type});
  core.CheckOperand("dst", dst.tensor, Memory::kUb, result_bytes);
  CheckField("dstRepStride", dst.repeat_stride, 0, UINT16_MAX);
  unit.CheckSource("src", src, kWideStrides);
}

// A result for each `group` lanes. A group with no active lane keeps its old result.
template <typename T>
void ReduceGroups(Core& core, Op op, const Operand& dst, const Operand& src, const Extent& extent,
                  int group, double cycles) {
  constexpr int kSize = sizeof(T);
  const int groups = kRepeatBytes / kSize / group;
  VectorUnit unit(core, extent, kSize, cycles);
  CheckOperands(core, unit, dst, std::min(groups * kSize, kBlockBytes), src);
  Register in, out;
  while (unit.Next()) {
    unit.Load(src, in);
    bool active[kRepeatBytes / 2 / kSize];
    for (int i = 0; i < groups; ++i) {
      const Reduction<T> result = Reduce<T>(op, unit, in, i * group, group);
      active[i] = result.any_active;
      Put(out.bytes() + i * kSize, BitsOf(result.value), kSize, result.poisoned);
    }
    const int64_t first = unit.repeat() * dst.repeat_stride * groups;
    for (bool* at = active; (at = std::find(at, active + groups, true)) != active + groups;) {
      const int begin = at - active;
      at = std::find(at, active + groups, false);
      const int bytes = (at - active - begin) * kSize;
      unit.WriteRun(dst.tensor, (first + begin) * kSize, bytes)
          .CopyFrom(out.bytes() + begin * kSize, bytes);
    }
  }
}

// What the vendor asks of sharedTmpBuffer, and the number of further rounds that use it.
std::pair<int64_t, int> ScratchBytesAndRounds(int64_t repeats, int result_bytes,
                                              bool keeps_rounds) {
  int64_t bytes = repeats * result_bytes;
  int64_t total = RoundUp(bytes, kBlockBytes);
  int rounds = 0;
  do {
    bytes = CeilDiv(bytes, kRepeatBytes) * result_bytes;
    total += keeps_rounds * RoundUp(bytes, kBlockBytes);
    ++rounds;
  } while (bytes > result_bytes);
  return {total, rounds};
}

template <typename T>
T SumPairwise(std::vector<T> terms) {
  for (size_t step = 1; step < terms.size(); step *= 2) {
    for (size_t i = 0; i + step < terms.size(); i += 2 * step)
      terms[i] = Sum(terms[i], terms[i + step]);
  }
  return terms[0];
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
    ReduceGroups<decltype(zero)>(core, op, dst, src, extent, kBlockBytes / sizeof(zero),
                                 sizeof(zero) == 2 ? kSlowRepeatCycles : 1);
  });
}

void ReducePairs(const Call& call, Op op, const Operand& dst, const Operand& src,
                 const Extent& extent) {
  Core& core = Enter(call);
  if (op != Op::kAdd) Fail(Rule::kField, {"pairs can only be summed"});
  Dispatch<float, Half>(src.tensor.type, [&](auto zero) {
    ReduceGroups<decltype(zero)>(core, op, dst, src, extent, 2, 1);
  });
}

// CANN builds these from several instructions, whose cycles are charged to one here.
void ReduceAll(const Call& call, Op op, const Local& dst, const Operand& src, const Local& scratch,
               bool with_index, const Extent& extent) {
  Core& core = Enter(call);
  Dispatch<float, Half>(src.tensor.type, [&](auto zero) {
    using T = decltype(zero);
    constexpr int kSize = sizeof(T);
    const bool running_sum = op == Op::kAdd && extent.counted;
    VectorUnit unit(core, running_sum ? extent : Private(extent), kSize, kSlowRepeatCycles,
                    INT32_MAX);
    core.CheckOperand("dst", dst, Memory::kUb, with_index ? 2 * kSize : kSize);
    core.CheckOperand("sharedTmpBuffer", scratch, Memory::kUb, kBlockBytes);
    unit.CheckSource("src", src, kWideStrides);
    if (!unit.repeats()) return;
    Register in;
    std::vector<T> partial;
    T total = 0;
    bool poisoned = false;
    int64_t index = -1;
    while (unit.Next()) {
      unit.Load(src, in);
      const Reduction<T> result = Reduce<T>(op, unit, in, 0, unit.lanes());
      const T next = partial.empty() ? result.value : Combine(op, total, result.value);
      if (with_index && (partial.empty() || next != total)) {
        const int lane = IndexOf(result.value, unit, in);
        index = lane < 0 ? -1 : unit.repeat() * unit.lanes() + lane;
      }
      if (!partial.empty() && result.value == total && BitsOf(result.value) != BitsOf(total))
        index = -1;
      total = next;
      poisoned |= result.poisoned;
      partial.push_back(result.value);
    }
    const auto [bytes, rounds] =
        ScratchBytesAndRounds(unit.repeats(), op == Op::kAdd ? kSize : 2 * kSize, with_index);
    unit.AddCycles(rounds * (kInstructionCycles + kSlowRepeatCycles));
    if (running_sum) {
      core.vector.sum = poisoned ? std::nullopt : std::optional(std::pair(dst.type, BitsOf(total)));
    } else {
      core.Write(scratch, 0, bytes).Poison(bytes);
      core.vector.sum.reset();
      if (op == Op::kAdd) total = SumPairwise(std::move(partial));
    }
    Put(core.Write(dst, 0, kSize), BitsOf(total), kSize, poisoned);
    if (!with_index) return;
    CheckField("the index", index, -1, LowBits(8 * kSize));
    // The vendor does not say which index it gives when the repeats are not consecutive.
    const bool open =
        index < 0 || (src.repeat_stride != kRepeatBytes / kBlockBytes && index >= unit.lanes());
    Put(core.Write(dst, kSize, kSize), open ? 0 : index, kSize, poisoned || open);
  });
}

uint64_t LastSum(const Call& call, Type type) {
  Core& core = Enter(call);
  if (!core.vector.sum || core.vector.sum->first != type) {
    Fail(Rule::kUninitialised, {"no ReduceSum with a count has left a defined ", NameOf(type)});
  }
  return core.vector.sum->second;
}

}  // namespace ascend_ops::sim
