// Arithmetic, logic, Compare and Select.
#include "sim/vector_unit.h"

namespace ascend_ops::sim {
namespace {

using AscendC::CMPMODE;
using AscendC::SELMODE;
using Sharing = VectorUnit::Sharing;

template <typename T, typename Function>
void Map(uint8_t* __restrict out, const uint8_t* a, const uint8_t* b, const Function& function) {
  for (int i = 0; i < kRepeatBytes / int{sizeof(T)}; ++i) {
    SetElement<T>(out, i, function(Element<T>(a, i), Element<T>(b, i)));
  }
}

void CheckTypeFor(Op op, Type type) {
  switch (op) {
    case Op::kAdd:
    case Op::kSub:
    case Op::kMul:
    case Op::kMax:
    case Op::kMin:
      return CheckType(type, {Type::kHalf, Type::kFloat, Type::kInt16, Type::kInt32});
    case Op::kAnd:
    case Op::kOr:
    case Op::kNot:
      return CheckType(type, {Type::kInt16, Type::kUint16});
    case Op::kShiftLeft:
    case Op::kShiftRight:
      return CheckType(type, {Type::kInt16, Type::kUint16, Type::kInt32, Type::kUint32});
    case Op::kRelu:
      return CheckType(type, {Type::kHalf, Type::kFloat, Type::kInt32});
    default:
      return CheckType(type, {Type::kHalf, Type::kFloat});
  }
}

// Half is computed in float and rounded once, which for + - * / and sqrt is correct rounding.
template <typename T>
void Compute(Op op, Register& out, const Register& a, const Register& b) {
  using Wide = std::conditional_t<std::is_integral_v<T>, int64_t, float>;
  const auto map = [&](auto function) { Map<T>(out.data, a.data, b.data, function); };
  SpreadPoison(out.poison, a.poison, b.poison, kRepeatBytes, sizeof(T));
  if (op == Op::kAdd) return map([](Wide x, Wide y) { return x + y; });
  if (op == Op::kSub) return map([](Wide x, Wide y) { return x - y; });
  if (op == Op::kMul) return map([](Wide x, Wide y) { return x * y; });
  if (op == Op::kMax || op == Op::kRelu) return map([](Wide x, Wide y) { return Larger(x, y); });
  if (op == Op::kMin) return map([](Wide x, Wide y) { return Smaller(x, y); });
  if constexpr (!std::is_integral_v<T>) {
    if (op == Op::kDiv) return map([](float x, float y) { return x / y; });
    if (op == Op::kExp) return map([](float x, float) { return std::exp(x); });
    if (op == Op::kLn) return map([](float x, float) { return std::log(x); });
    if (op == Op::kSqrt) return map([](float x, float) { return std::sqrt(x); });
    if (op == Op::kAbs) return map([](float x, float) { return std::fabs(x); });
  }
}

// A defined 0 decides And, and a defined 1 decides Or, whatever the other bit is.
void ComputeBits(Op op, Register& out, const Register& a, const Register& b) {
  const uint8_t flip = op == Op::kOr ? 0xff : 0;
  for (int i = 0; i < kRepeatBytes; ++i) {
    const uint8_t x = a.data[i] ^ flip;
    const uint8_t y = b.data[i] ^ flip;
    const uint8_t open = (x | a.poison[i]) & (y | b.poison[i]);
    out.data[i] = op == Op::kNot ? ~x : (x & y) ^ flip;
    out.poison[i] = op == Op::kNot ? a.poison[i] : (a.poison[i] | b.poison[i]) & open;
  }
}

template <typename T>
void Shift(Op op, Register& out, const Register& a, const Register& b) {
  CheckField("the shift", Element<T>(b.data, 0), 0, 8 * sizeof(T));
  const auto shift = [op](int64_t x, int64_t bits) -> int64_t {
    return op == Op::kShiftLeft ? static_cast<uint64_t>(x) << bits : x >> bits;
  };
  Map<T>(out.data, a.data, b.data, shift);
  Map<T>(out.poison, a.poison, b.data, shift);
}

// On an A2 every comparison with NaN is false, NE included.
template <typename T>
bool Holds(CMPMODE mode, T a, T b) {
  const bool less = mode == CMPMODE::LT || mode == CMPMODE::LE || mode == CMPMODE::NE;
  const bool greater = mode == CMPMODE::GT || mode == CMPMODE::GE || mode == CMPMODE::NE;
  const bool equal = mode == CMPMODE::EQ || mode == CMPMODE::LE || mode == CMPMODE::GE;
  return (less & (a < b)) | (greater & (a > b)) | (equal & (a == b));
}

}  // namespace

void Elementwise(const Call& call, Op op, const Operand& dst, const Operand& a, const Operand& b,
                 const Extent& extent) {
  Core& core = Enter(call);
  const Type type = dst.tensor.type;
  CheckTypeFor(op, type);
  const bool slow = op == Op::kDiv || op == Op::kExp || op == Op::kLn || op == Op::kSqrt;
  VectorUnit unit(core, extent, SizeOf(type), slow ? 8 / SizeOf(type) : 1);
  const StrideLimits limits = b.is_scalar ? kUnaryStrides : kBinaryStrides;
  unit.CheckDestination(dst, limits);
  unit.CheckSource(b.is_scalar ? "src" : "src0", a, limits);
  unit.CheckSource("src1", b, limits);
  const bool bitwise = op == Op::kAnd || op == Op::kOr || op == Op::kNot;
  const bool accumulates =
      !slow && !bitwise && type != Type::kInt16 && !(dst.repeat_stride && b.repeat_stride);
  Register x, y, out;
  while (unit.Next()) {
    unit.Load(a, x);
    unit.Load(b, y, accumulates ? Sharing::kAccumulator : Sharing::kInPlace);
    if (bitwise) {
      ComputeBits(op, out, x, y);
    } else if (op == Op::kShiftLeft || op == Op::kShiftRight) {
      Dispatch<int16_t, uint16_t, int32_t, uint32_t>(
          type, [&](auto zero) { Shift<decltype(zero)>(op, out, x, y); });
    } else {
      Dispatch<float, Half, int32_t, int16_t>(
          type, [&](auto zero) { Compute<decltype(zero)>(op, out, x, y); });
    }
    unit.Store(dst, out);
  }
}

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
  // An A2 ignores the mask.
  VectorUnit unit(core, extent.counted ? extent : Extent(lanes, extent.repeats), size, 1);
  core.CheckOperand("dst", dst, Memory::kUb, kBlockBytes);
  unit.CheckSource("src0", a, b.is_scalar ? kUnaryStrides : kBinaryStrides);
  unit.CheckSource("src1", b, kBinaryStrides);
  Register x, y;
  uint8_t poison[kRepeatBytes];
  while (unit.Next()) {
    unit.Load(a, x, Sharing::kNothing);
    unit.Load(b, y, Sharing::kNothing);
    SpreadPoison(poison, x.poison, y.poison, kRepeatBytes, size);
    const Bytes bits = unit.WriteRun(dst, unit.repeat() * lanes / 8, lanes / 8);
    bits.Fill(lanes / 8, 0, 1);
    Dispatch<float, Half, int32_t>(type, [&](auto zero) {
      using T = decltype(zero);
      for (int i = 0; i < lanes; ++i) {
        bits.data[i / 8] |= Holds(mode, Element<T>(x.data, i), Element<T>(y.data, i)) << i % 8;
        bits.poison[i / 8] |= (poison[i * size] & 1) << i % 8;
      }
    });
  }
}

void SelectLanes(const Call& call, const Operand& dst, const Local& choice, const Operand& a,
                 const Operand& b, SELMODE mode, const Extent& extent) {
  Core& core = Enter(call);
  CheckType(dst.tensor.type, {Type::kHalf, Type::kFloat});
  CheckType(choice.type, {Type::kUint8, Type::kUint16, Type::kUint32, Type::kUint64});
  if (b.is_scalar != (mode == SELMODE::VSEL_TENSOR_SCALAR_MODE)) {
    Fail(Rule::kField, {"src1 is a scalar in VSEL_TENSOR_SCALAR_MODE and a tensor in the others"});
  }
  const bool reuses_bits = mode == SELMODE::VSEL_CMPMASK_SPR;
  if (!reuses_bits) core.allocator.ReserveSelectScratch();
  VectorUnit unit(core, extent, SizeOf(dst.tensor.type), 1);
  // CANN first loads the mask register, in modes 1 and 2 by way of the scratch space.
  unit.AddCycles((reuses_bits ? 1 : 2) * kInstructionCycles);
  unit.CheckDestination(dst, kBinaryStrides);
  core.CheckOperand("selMask", choice, Memory::kUb, kBlockBytes);
  unit.CheckSource("src0", a, kBinaryStrides);
  unit.CheckSource("src1", b, kBinaryStrides);
  Register x, y, out;
  while (unit.Next()) {
    const int64_t offset = reuses_bits ? 0 : unit.repeat() * unit.lanes() / 8;
    const Bytes bits = unit.ReadRun(choice, offset, CeilDiv(unit.used_lanes(), 8));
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

}  // namespace ascend_ops::sim
