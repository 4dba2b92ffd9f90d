// Compare and Select.
#include "sim/vector/unit.h"

namespace ascend_ops::sim {
namespace {

using AscendC::CMPMODE;
using AscendC::SELMODE;
using Sharing = VectorUnit::Sharing;

constexpr int kRegisterBytes = 16;

// On an A2 every comparison with NaN is false, NE included.
template <typename T>
bool Holds(CMPMODE mode, T a, T b) {
  const bool less = mode == CMPMODE::LT || mode == CMPMODE::LE || mode == CMPMODE::NE;
  const bool greater = mode == CMPMODE::GT || mode == CMPMODE::GE || mode == CMPMODE::NE;
  const bool equal = mode == CMPMODE::EQ || mode == CMPMODE::LE || mode == CMPMODE::GE;
  return (less & (a < b)) | (greater & (a > b)) | (equal & (a == b));
}

// Writes one bit for each lane of a repeat.
void CompareRepeat(Bytes bits, CMPMODE mode, Type type, const Register& x, const Register& y) {
  Dispatch<float, Half, int32_t>(type, [&](auto zero) {
    using T = decltype(zero);
    constexpr int kLanes = kRepeatBytes / sizeof(T);
    uint8_t poison[kRepeatBytes];
    SpreadPoison(poison, x.poison, y.poison, kRepeatBytes, sizeof(T));
    bits.Fill(kLanes / 8, 0, 1);
    for (int i = 0; i < kLanes; ++i) {
      bits.data[i / 8] |= Holds(mode, Element<T>(x.data, i), Element<T>(y.data, i)) << i % 8;
      bits.poison[i / 8] |= (poison[i * sizeof(T)] & 1) << i % 8;
    }
  });
}

Register CompareRegister(const Core& core) {
  Register bits;
  for (int i = 0; i < kRegisterBytes; ++i) {
    bits.data[i] = core.vector.compare[i];
    bits.poison[i] = ~core.vector.compare_known[i];
  }
  return bits;
}

void SetCompareRegister(Core& core, Bytes bits) {
  for (int i = 0; i < kRegisterBytes; ++i) {
    core.vector.compare[i] = bits.data[i];
    core.vector.compare_known[i] = ~bits.poison[i];
  }
}

// Without a tensor of choices, they are in the compare register.
void Choose(Core& core, VectorUnit& unit, const Operand& dst, const Local* choice, const Operand& a,
            const Operand& b, bool reuses_bits) {
  CheckType(dst.tensor.type, {Type::kHalf, Type::kFloat});
  unit.CheckDestination(dst, kBinaryStrides);
  if (choice) {
    CheckType(choice->type, {Type::kUint8, Type::kUint16, Type::kUint32, Type::kUint64});
    core.CheckOperand("selMask", *choice, Memory::kUb, kBlockBytes);
  }
  unit.CheckSource("src0", a, kBinaryStrides);
  unit.CheckSource("src1", b, kBinaryStrides);
  Register held = CompareRegister(core), x, y, out;
  while (unit.Next()) {
    const int64_t offset = reuses_bits ? 0 : unit.repeat() * unit.lanes() / 8;
    const Bytes bits =
        choice ? unit.ReadRun(*choice, offset, CeilDiv(unit.used_lanes(), 8)) : held.bytes();
    unit.Load(a, x);
    unit.Load(b, y);
    Dispatch<float, Half>(dst.tensor.type, [&](auto zero) {
      constexpr int kSize = sizeof(zero);
      for (int i = 0; i < unit.used_lanes(); ++i) {
        const Bytes lane = out.bytes() + i * kSize;
        lane.CopyFrom((BitAt(bits.data, i) ? x : y).bytes() + i * kSize, kSize);
        if (BitAt(bits.poison, i)) lane.Poison(kSize);
      }
    });
    unit.Store(dst, out);
  }
}

}  // namespace

void CompareLanes(const Call& call, const Local& dst, const Operand& a, const Operand& b,
                  CMPMODE mode, const Extent& extent) {
  Core& core = Enter(call);
  const Type type = a.tensor.type;
  CheckType(type, {Type::kHalf, Type::kFloat, mode == CMPMODE::EQ ? Type::kInt32 : Type::kFloat});
  CheckType(dst.type, {Type::kUint8, b.is_scalar ? Type::kUint8 : Type::kInt8});
  const int size = SizeOf(type);
  const int lanes = kRepeatBytes / size;
  if (extent.counted && extent.count % lanes) {
    Fail(Rule::kField, {"count must be a multiple of ", lanes, ", got ", extent.count});
  }
  // An A2 ignores the mask, also in counter mode, where the vendor's Sign passes the repeats.
  VectorUnit unit(core, Unmasked(extent.counted ? extent : Extent(lanes, extent.repeats)), size, 1);
  if (extent.use != MaskUse::kReads) core.vector.mask.lost_in = core.call;
  core.CheckOperand("dst", dst, Memory::kUb, kBlockBytes);
  unit.CheckSource("src0", a, b.is_scalar ? kUnaryStrides : kBinaryStrides);
  unit.CheckSource("src1", b, kBinaryStrides);
  Register x, y;
  while (unit.Next()) {
    unit.Load(a, x, Sharing::kNothing);
    unit.Load(b, y, Sharing::kNothing);
    CompareRepeat(unit.WriteRun(dst, unit.repeat() * lanes / 8, lanes / 8), mode, type, x, y);
  }
}

// The vendor does not say what the bits of the other lanes become.
void CompareToRegister(const Call& call, const Operand& a, const Operand& b, CMPMODE mode,
                       const Extent& extent) {
  Core& core = Enter(call);
  CheckType(a.tensor.type, {Type::kHalf, Type::kFloat});
  VectorUnit unit(core, extent, SizeOf(a.tensor.type), 1);
  CheckField("the number of repeats", unit.repeats(), 0, 1);
  unit.CheckSource("src0", a, kBinaryStrides);
  unit.CheckSource("src1", b, kBinaryStrides);
  Register x, y, bits;
  while (unit.Next()) {
    unit.Load(a, x);
    unit.Load(b, y);
    CompareRepeat(bits.bytes(), mode, a.tensor.type, x, y);
    for (int i = 0; i < 8 * kRegisterBytes; ++i) bits.poison[i / 8] |= !unit.IsActive(i) << i % 8;
    SetCompareRegister(core, bits.bytes());
  }
}

void StoreCompareRegister(const Call& call, const Local& dst) {
  Core& core = Enter(call);
  core.CheckOperand("dst", dst, Memory::kUb, kRegisterBytes);
  core.Issue(PIPE_V, kInstructionCycles);
  core.Write(dst, 0, kRegisterBytes).CopyFrom(CompareRegister(core).bytes(), kRegisterBytes);
}

void LoadCompareRegister(const Call& call, const Local& src) {
  Core& core = Enter(call);
  core.CheckOperand("src", src, Memory::kUb, kRegisterBytes);
  core.Issue(PIPE_V, kInstructionCycles);
  SetCompareRegister(core, core.Read(src, 0, kRegisterBytes));
}

void SelectLanes(const Call& call, const Operand& dst, const Local& choice, const Operand& a,
                 const Operand& b, SELMODE mode, const Extent& extent) {
  Core& core = Enter(call);
  if (b.is_scalar != (mode == SELMODE::VSEL_TENSOR_SCALAR_MODE)) {
    Fail(Rule::kField, {"src1 is a scalar in VSEL_TENSOR_SCALAR_MODE and a tensor in the others"});
  }
  const bool reuses_bits = mode == SELMODE::VSEL_CMPMASK_SPR;
  if (!reuses_bits) core.allocator.ReserveSelectScratch();
  VectorUnit unit(core, extent, std::max(SizeOf(dst.tensor.type), 2), 1);
  // CANN first loads the compare register, in modes 1 and 2 by way of the scratch space.
  unit.AddCycles((reuses_bits ? 1 : 2) * kInstructionCycles);
  Choose(core, unit, dst, &choice, a, b, reuses_bits);
  core.vector.compare_known = {};
}

void SelectByRegister(const Call& call, const Operand& dst, const Operand& a, const Operand& b,
                      SELMODE mode, int64_t repeats) {
  Core& core = Enter(call);
  const int size = SizeOf(dst.tensor.type);
  VectorUnit unit(core, {0, repeats, false}, std::max(size, 2), 1);
  if (mode == SELMODE::VSEL_CMPMASK_SPR) return Choose(core, unit, dst, nullptr, a, b, true);
  const bool scalar = mode == SELMODE::VSEL_TENSOR_SCALAR_MODE;
  const Register held = CompareRegister(core);
  if (AnySet(held.poison, scalar ? size : 4)) {
    Fail(Rule::kUninitialised,
         {"SetCmpMask has not been given ", scalar ? "src1" : "the address of selMask"});
  }
  if (scalar) {
    Operand value(Element<uint64_t>(held.data, 0) & LowBits(8 * size));
    value.tensor.type = dst.tensor.type;
    return Choose(core, unit, dst, &b.tensor, a, value, false);
  }
  const Local choice =
      core.allocator.TensorAt(Memory::kUb, Type::kUint8, Element<uint32_t>(held.data, 0));
  Choose(core, unit, dst, &choice, a, b, false);
}

}  // namespace ascend_ops::sim
