// The vector calls that move or make elements without arithmetic on them.
#include "sim/vector/unit.h"

namespace ascend_ops::sim {
namespace {

int MovableSize(Type type) {
  CheckType(type, {Type::kInt16, Type::kUint16, Type::kHalf, Type::kBfloat, Type::kInt32,
                   Type::kUint32, Type::kFloat});
  return SizeOf(type);
}

// GatherMask's patterns: even lanes, odd lanes, each lane of four in turn, and all.
bool InBuiltInPattern(int64_t pattern, int64_t lane) {
  return pattern <= 2 ? lane % 2 == pattern - 1 : pattern == 7 || lane % 4 == pattern - 3;
}

}  // namespace

void MoveLanes(const Call& call, const Operand& dst, const Operand& src, const Extent& extent) {
  Core& core = Enter(call);
  VectorUnit unit(core, extent, MovableSize(dst.tensor.type), 1);
  const StrideLimits limits = src.is_scalar ? kUnaryStrides : StrideLimits{UINT16_MAX, 4095};
  unit.CheckDestination(dst, limits);
  unit.CheckSource("src", src, limits);
  Register lanes;
  const auto move = [&](const Operand& to, const Operand& from) {
    while (unit.Next()) {
      unit.Load(from, lanes);
      unit.Store(to, lanes);
    }
  };
  if (src.is_scalar || !core.vector.mask.counter_mode) return move(dst, src);
  // In counter mode, each of Copy's repeats moves the whole count, in blocks at the block stride.
  CheckField("repeatTime", extent.repeats, 0, UINT8_MAX);
  const auto part = [](Operand operand, int64_t repeat) {
    operand.tensor.address += repeat * operand.repeat_stride * kBlockBytes;
    operand.repeat_stride = operand.block_stride * kRepeatBytes / kBlockBytes;
    return operand;
  };
  for (int64_t repeat = 0; repeat < extent.repeats; ++repeat) {
    move(part(dst, repeat), part(src, repeat));
    unit.Rewind();
  }
}

void BroadcastToBlocks(const Call& call, const Operand& dst, const Local& src, int64_t repeats) {
  Core& core = Enter(call);
  constexpr int kValues = kRepeatBytes / kBlockBytes;
  const int size = MovableSize(src.type);
  VectorUnit unit(core, Unmasked({kRepeatBytes / size, repeats}), size, 1);
  core.vector.mask.Fill();  // The vendor's Brcb starts with ResetMask.
  unit.CheckDestination(dst, kWideStrides);
  core.CheckOperand("src", src, Memory::kUb, kBlockBytes);
  Register out;
  while (unit.Next()) {
    const Bytes values = unit.ReadRun(src, unit.repeat() * kValues * size, kValues * size);
    for (int at = 0; at < kRepeatBytes; at += size) {
      (out.bytes() + at).CopyFrom(values + at / kBlockBytes * size, size);
    }
    unit.Store(dst, out);
  }
}

void GatherLanes(const Call& call, const Operand& dst, const Local& src, const Operand& offsets,
                 int64_t base, const Extent& extent) {
  Core& core = Enter(call);
  constexpr double kLanesPerCycle = 5;
  const int size = MovableSize(src.type);
  VectorUnit unit(core, Private(extent), size, kRepeatBytes / size / kLanesPerCycle);
  unit.CheckDestination(dst, kWideStrides);
  unit.CheckSource("srcOffset", offsets, kWideStrides);
  core.CheckOperand("src", src, Memory::kUb, kBlockBytes);
  CheckField("srcBaseAddr", base, 0, UINT32_MAX);
  Register where, out;
  while (unit.Next()) {
    unit.Load(offsets, where, VectorUnit::Sharing::kNothing);
    for (int i = 0; i < unit.used_lanes(); ++i) {
      if (!unit.IsActive(i)) continue;
      if (Element<uint32_t>(where.poison, i)) {
        Fail(Rule::kUninitialised,
             {"offset ", unit.repeat() * unit.lanes() + i, " depends on undefined data"});
      }
      const int64_t offset = Element<uint32_t>(where.data, i);
      if (offset % size || base % size) {
        Fail(Rule::kAlignment, {"offsets count bytes and must be multiples of ", size, ", got ",
                                base, " + ", offset});
      }
      (out.bytes() + i * size).CopyFrom(unit.ReadRun(src, base + offset, size), size);
    }
    unit.Store(dst, out);
  }
}

void GatherBlocks(const Call& call, const Operand& dst, const Local& src, const Local& offsets,
                  int64_t repeats) {
  Core& core = Enter(call);
  constexpr int kBlocks = kRepeatBytes / kBlockBytes;
  constexpr double kCyclesPerRepeat = 3;
  CheckType(src.type, {Type::kUint16, Type::kUint32});
  const int size = SizeOf(src.type);
  VectorUnit unit(core, Private({kRepeatBytes / size, repeats}), size, kCyclesPerRepeat);
  unit.CheckDestination(dst, kBinaryStrides);
  core.CheckOperand("src", src, Memory::kUb, kBlockBytes);
  core.CheckOperand("offset", offsets, Memory::kUb, kBlockBytes);
  Register out;
  while (unit.Next()) {
    const Bytes where = unit.ReadRun(offsets, unit.repeat() * kBlocks * 4, kBlocks * 4);
    if (AnySet(where.poison, kBlocks * 4))
      Fail(Rule::kUninitialised, {"an offset depends on undefined data"});
    for (int i = 0; i < kBlocks; ++i) {
      const int64_t offset = Element<uint32_t>(where.data, i);
      if (offset % kBlockBytes) {
        Fail(Rule::kAlignment, {"offsets count bytes and must be multiples of 32, got ", offset});
      }
      (out.bytes() + i * kBlockBytes).CopyFrom(unit.ReadRun(src, offset, kBlockBytes), kBlockBytes);
    }
    unit.Store(dst, out);
  }
}

int64_t CompactLanes(const Call& call, const Local& dst, const Operand& src, const Operand& pattern,
                     bool counted, int64_t count, int64_t repeats) {
  Core& core = Enter(call);
  const int size = MovableSize(dst.type);
  const int lanes = kRepeatBytes / size;
  if (pattern.is_scalar) {
    CheckField("src1Pattern", pattern.scalar, 1, 7);
  } else {
    CheckType(pattern.tensor.type, {size == 2 ? Type::kUint16 : Type::kUint32});
  }
  if (counted) CheckField("mask", count, 1, UINT32_MAX);
  CheckField("repeatTimes", repeats, 0, UINT16_MAX);
  // In counter mode one of its repeats may be many of the usual 256 bytes.
  const int64_t per_repeat = counted ? count : lanes;
  core.vector.mask.counter_mode = false;
  VectorUnit unit(core, Private({0, 0}), size, 0);
  unit.AddCycles(2 * repeats * CeilDiv(per_repeat, lanes));
  core.CheckOperand("dst", dst, Memory::kUb, kBlockBytes);
  unit.CheckSource("src0", src, {UINT8_MAX, UINT16_MAX});
  unit.CheckSource("src1Pattern", pattern, kBinaryStrides);
  const LocalMemory& ub = core.Use(Memory::kUb);
  int64_t kept = 0;
  for (int64_t repeat = 0; repeat < repeats; ++repeat) {
    const Bytes bits = pattern.is_scalar
                           ? Bytes{}
                           : core.Read(pattern.tensor, repeat * pattern.repeat_stride * kBlockBytes,
                                       CeilDiv(per_repeat, 8));
    for (int64_t i = 0; i < per_repeat; ++i) {
      if (bits.poison && BitAt(bits.poison, i)) {
        FailUnlessWaived(Rule::kUninitialised,
                         {"bit ", i, " of the pattern depends on undefined data"});
      }
      if (!(bits.data ? BitAt(bits.data, i) : InBuiltInPattern(pattern.scalar, i))) continue;
      const int64_t block = repeat * src.repeat_stride + i * size / kBlockBytes * src.block_stride;
      const int at = i * size % kBlockBytes;
      const Bytes element = core.Read(src.tensor, block * kBlockBytes + at, size);
      if (ub.Wrote(src.tensor.address / kBlockBytes + block, ByteMask(at, at + size))) {
        FailUnlessWaived(Rule::kOverlap, {"dst overwrites elements of src0 before they are read"});
      }
      const Bytes slot = core.Write(dst, kept++ * size, size);
      if (slot.data != element.data) slot.CopyFrom(element, size);
    }
  }
  return kept;
}

// CANN has the scalar unit write the first block, and grows the rest by a chain of Adds.
void CountUp(const Call& call, const Local& dst, double first, int64_t count) {
  Core& core = Enter(call);
  CheckField("count", count, 0, UINT32_MAX);
  core.vector.mask.Resolve(Private(Counted(count)));
  core.CheckOperand("dst", dst, Memory::kUb, kBlockBytes);
  Dispatch<float, Half, int32_t, int16_t>(dst.type, [&](auto zero) {
    using T = decltype(zero);
    constexpr int64_t kBlock = kBlockBytes / sizeof(T);
    constexpr int64_t kRepeat = kRepeatBytes / sizeof(T);
    const auto number = [](double value) -> T {
      return static_cast<std::conditional_t<std::is_integral_v<T>, int64_t, float>>(value);
    };
    const int64_t head = std::min(count, kBlock);
    core.Issue(PIPE_S, head * kScalarAccessCycles);
    const Bytes out = core.Write(dst, 0, head * sizeof(T));
    for (int64_t i = 0; i < head; ++i) SetElement(out.data, i, number(first + i));
    const int id = FreeEventId(call, AscendC::HardEvent::S_V, false);
    core.RaiseFlag(AscendC::HardEvent::S_V, id);
    core.AwaitFlag(AscendC::HardEvent::S_V, id);
    if (count > head) {
      const int64_t adds = CeilDiv(std::min(count, kRepeat), kBlock) + CeilDiv(count, kRepeat) - 2;
      core.Issue(PIPE_V, adds * (kInstructionCycles + 1));
      core.Write(dst, kBlockBytes, (count - head) * sizeof(T));
    }
    for (int64_t i = head; i < count; ++i) {
      const int64_t step = i < kRepeat ? kBlock : kRepeat;
      SetElement(out.data, i, Sum(Element<T>(out.data, i - step), number(step)));
    }
    std::memset(out.poison, 0, count * sizeof(T));
  });
}

}  // namespace ascend_ops::sim
