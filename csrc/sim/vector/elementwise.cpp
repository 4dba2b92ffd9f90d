// Arithmetic and logic.
#include "sim/vector/unit.h"

namespace ascend_ops::sim {
namespace {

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
    case Op::kAddRelu:
    case Op::kSubRelu:
      return CheckType(type, {Type::kHalf, Type::kFloat, Type::kInt16});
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
  if (op == Op::kAddRelu) return map([](Wide x, Wide y) { return Larger<T>(x + y, 0); });
  if (op == Op::kSubRelu) return map([](Wide x, Wide y) { return Larger<T>(x - y, 0); });
  if constexpr (!std::is_integral_v<T>) {
    if (op == Op::kLeakyRelu) return map([](float x, float y) { return x < 0 ? x * y : x; });
    if (op == Op::kReciprocal) return map([](float x, float) { return 1 / x; });
    if (op == Op::kRsqrt) return map([](float x, float) { return 1 / std::sqrt(x); });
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

template <typename T, typename U>
void Fuse(Fusion fusion, Register& out, const Register& a, const Register& b) {
  using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;
  using SourceBits = std::conditional_t<sizeof(U) == 2, uint16_t, uint32_t>;
  for (int i = 0; i < kRepeatBytes / int{sizeof(T)}; ++i) {
    const double x = Element<U>(a.data, i), y = Element<U>(b.data, i), z = Element<T>(out.data, i);
    const T result = fusion == Fusion::kIntoDst ? x * y + z : x * z + y;
    SetElement<T>(out.data, i, fusion == Fusion::kTimesDstRelu ? Larger<T>(result, 0) : result);
    const bool poisoned = Element<SourceBits>(a.poison, i) | Element<SourceBits>(b.poison, i) |
                          Element<Bits>(out.poison, i);
    SetElement<Bits>(out.poison, i, -poisoned);
  }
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
      op <= Op::kMin && !slow && type != Type::kInt16 && !(dst.repeat_stride && b.repeat_stride);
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

// The vendor does not say whether the product is rounded. Here it is not.
void MultiplyAdd(const Call& call, Fusion fusion, const Operand& dst, const Operand& a,
                 const Operand& b, const Extent& extent) {
  Core& core = Enter(call);
  const Type type = dst.tensor.type;
  CheckType(type, {Type::kHalf, Type::kFloat});
  CheckType(a.tensor.type, {Type::kHalf, type});
  // Three different operands cannot be read in one cycle.
  const int64_t at = dst.tensor.address;
  const bool three = !b.is_scalar && a.tensor.address != at && b.tensor.address != at &&
                     a.tensor.address != b.tensor.address;
  VectorUnit unit(core, extent, SizeOf(type), three ? 2 : 1);
  const StrideLimits limits = b.is_scalar ? kUnaryStrides : kBinaryStrides;
  unit.CheckDestination(dst, limits);
  unit.CheckSource(b.is_scalar ? "src" : "src0", a, limits);
  unit.CheckSource("src1", b, limits);
  const Sharing sharing = a.tensor.type == type ? Sharing::kInPlace : Sharing::kNothing;
  Register x, y, out;
  while (unit.Next()) {
    unit.Load(a, x, sharing);
    unit.Load(b, y, sharing);
    unit.Load(dst, out, dst.repeat_stride ? Sharing::kInPlace : Sharing::kAccumulator);
    if (type == Type::kHalf) {
      Fuse<Half, Half>(fusion, out, x, y);
    } else if (a.tensor.type == Type::kHalf) {
      Fuse<float, Half>(fusion, out, x, y);
    } else {
      Fuse<float, float>(fusion, out, x, y);
    }
    unit.Store(dst, out);
  }
}

}  // namespace ascend_ops::sim
