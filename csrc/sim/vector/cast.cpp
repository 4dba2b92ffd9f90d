// Cast: the pairs of types that an A2 has, and its rounding modes.
#include <limits>

#include "model/scalar.h"
#include "sim/vector/unit.h"

namespace ascend_ops::sim {
namespace {

using AscendC::RoundMode;

// Sets of rounding modes, a bit for each.
constexpr int kNone = 1 << static_cast<int>(RoundMode::CAST_NONE);
constexpr int kOdd = 1 << static_cast<int>(RoundMode::CAST_ODD);
constexpr int kExplicit = kOdd - 1 - kNone;

// Holds every value of From exactly.
template <typename From>
using Exact = std::conditional_t<sizeof(From) == 8, long double, double>;

double RoundToInteger(double value, RoundMode mode) {
  if (mode == RoundMode::CAST_FLOOR) return std::floor(value);
  if (mode == RoundMode::CAST_CEIL) return std::ceil(value);
  if (mode == RoundMode::CAST_ROUND) return std::round(value);
  return mode == RoundMode::CAST_TRUNC ? std::trunc(value) : std::rint(value);
}

template <typename To, typename From>
To RoundToFloat(From from, RoundMode mode) {
  const To nearest = static_cast<float>(from);
  if (mode == RoundMode::CAST_NONE || mode == RoundMode::CAST_RINT) return nearest;
  const auto magnitude = [](uint64_t bits) -> Exact<From> {
    return std::fabs(static_cast<float>(FromBits<To>(bits)));
  };
  const Exact<From> value = from;
  const Exact<From> size = std::fabs(value);
  if (value != value || magnitude(BitsOf(nearest)) == size) return nearest;
  // The bits of the two neighbours, towards zero and away from it, differ by one.
  const uint64_t inner = BitsOf(nearest) - (magnitude(BitsOf(nearest)) > size);
  if (mode == RoundMode::CAST_ROUND) {
    const bool tie = size - magnitude(inner) == magnitude(inner + 1) - size;
    return tie ? FromBits<To>(inner + 1) : nearest;
  }
  if (mode == RoundMode::CAST_ODD) return FromBits<To>(inner | 1);
  const bool outwards = mode == (value < 0 ? RoundMode::CAST_FLOOR : RoundMode::CAST_CEIL);
  return FromBits<To>(inner + outwards);
}

template <typename To, typename From>
To ConvertOne(From from, RoundMode mode) {
  if constexpr (std::is_same_v<To, From>) {
    return RoundToInteger(from, mode) + 0.0;  // An A2 loses the sign of zero.
  } else if constexpr (!std::is_integral_v<To>) {
    return RoundToFloat<To>(from, mode);
  } else {
    using Limits = std::numeric_limits<To>;
    const double value = RoundToInteger(from, mode);
    if (value != value) return 0;
    if (value >= static_cast<double>(Limits::max())) return Limits::max();
    return value <= Limits::min() ? Limits::min() : static_cast<To>(value);
  }
}

template <typename To, typename From>
void ConvertLanes(Register& out, const Register& in, size_t lanes, RoundMode mode) {
  for (size_t i = 0; i < lanes; ++i) {
    SetElement(out.data, i, ConvertOne<To>(Element<From>(in.data, i), mode));
  }
  const bool poisoned = AnySet(in.poison, lanes * sizeof(From));
  std::memset(out.poison, 0, lanes * sizeof(To));
  for (size_t i = 0; poisoned && i < lanes; ++i) {
    if (AnySet(in.poison + i * sizeof(From), sizeof(From))) {
      (out.bytes() + i * sizeof(To)).Poison(sizeof(To));
    }
  }
}

void PackInt4(Register& out, const Register& in, size_t lanes, RoundMode mode) {
  Register wide;
  ConvertLanes<int8_t, Half>(wide, in, lanes, mode);
  const auto nibble = [&](size_t i) {
    return std::clamp<int>(Element<int8_t>(wide.data, i), -8, 7) & 15;
  };
  for (size_t i = 0; i < lanes; i += 2) {
    out.data[i / 2] = nibble(i) | nibble(i + 1) << 4;
    out.poison[i / 2] = (wide.poison[i] & 15) | wide.poison[i + 1] << 4;
  }
}

void UnpackInt4(Register& out, const Register& in, size_t lanes, RoundMode) {
  for (size_t i = 0; i < lanes; ++i) {
    SetElement<Half>(out.data, i, int{Int4(NibbleAt(in.data, i))});
    SetElement<uint16_t>(out.poison, i, NibbleAt(in.poison, i) ? UINT16_MAX : 0);
  }
}

void Dequantise(Register& out, const Register& in, size_t lanes, RoundMode) {
  const std::optional<Half> scale = RunningCore().vector.dequant_scale;
  if (!scale) Fail(Rule::kUninitialised, {"a cast from int32_t to half needs SetDeqScale"});
  for (size_t i = 0; i < lanes; ++i) {
    SetElement<Half>(out.data, i, Element<int32_t>(in.data, i) * *scale);
    SetElement<uint16_t>(out.poison, i, Element<uint32_t>(in.poison, i) ? UINT16_MAX : 0);
  }
}

struct Conversion {
  Type from;
  Type to;
  int modes;
  void (*run)(Register& out, const Register& in, size_t lanes, RoundMode mode);
};

template <typename From, typename To>
constexpr Conversion Pair(int modes) {
  return {TypeOf<From>(), TypeOf<To>(), modes, ConvertLanes<To, From>};
}

constexpr Conversion kConversions[] = {
    {Type::kInt4, Type::kHalf, kNone, UnpackInt4},
    {Type::kHalf, Type::kInt4, kNone | kExplicit, PackInt4},
    {Type::kInt32, Type::kHalf, kNone | kExplicit | kOdd, Dequantise},
    Pair<int8_t, Half>(kNone),
    Pair<uint8_t, Half>(kNone),
    Pair<int16_t, Half>(kNone | kExplicit),
    Pair<int16_t, float>(kNone),
    Pair<Half, int8_t>(kNone | kExplicit),
    Pair<Half, uint8_t>(kNone | kExplicit),
    Pair<Half, int16_t>(kExplicit),
    Pair<Half, int32_t>(kExplicit),
    Pair<Half, float>(kNone),
    Pair<Bfloat, int32_t>(kExplicit),
    Pair<Bfloat, float>(kNone),
    Pair<int32_t, int16_t>(kNone),
    Pair<int32_t, float>(kNone | kExplicit),
    Pair<int32_t, int64_t>(kNone),
    Pair<float, int16_t>(kExplicit),
    Pair<float, Half>(kNone | kExplicit | kOdd),
    Pair<float, Bfloat>(kExplicit),
    Pair<float, int32_t>(kExplicit),
    Pair<float, float>(kExplicit),
    Pair<float, int64_t>(kExplicit),
    Pair<int64_t, int32_t>(kNone),
    Pair<int64_t, float>(kExplicit),
};

const Conversion& FindConversion(Type from, Type to, RoundMode mode) {
  constexpr const char* kModes[] = {"NONE", "RINT", "FLOOR", "CEIL", "ROUND", "TRUNC", "ODD"};
  for (const Conversion& each : kConversions) {
    if (each.from == from && each.to == to && (each.modes >> static_cast<int>(mode) & 1))
      return each;
  }
  Fail(Rule::kType, {"an A2 does not cast ", NameOf(from), " to ", NameOf(to), " with CAST_",
                     kModes[static_cast<int>(mode)]});
}

}  // namespace

uint64_t ConvertScalar(const Call& call, float value, Type to, RoundMode mode) {
  Enter(call);
  if (to == Type::kHalf && mode == RoundMode::CAST_ODD)
    return BitsOf(ConvertOne<Half>(value, mode));
  if (to != Type::kInt32 || mode < RoundMode::CAST_RINT || mode > RoundMode::CAST_ROUND) {
    Fail(Rule::kType, {"the scalar unit casts to half with CAST_ODD, and to int32_t with "
                       "CAST_RINT, FLOOR, CEIL or ROUND"});
  }
  return BitsOf(ConvertOne<int32_t>(value, mode));
}

void ComputeAndConvert(const Call& call, Op op, const Operand& dst, const Operand& a,
                       const Operand& b, const Extent& extent) {
  Core& core = Enter(call);
  const Type from = a.tensor.type;
  const bool product = op == Op::kMul;
  product ? CheckType(from, {Type::kHalf})
          : CheckType(from, {Type::kHalf, Type::kInt16, Type::kFloat});
  const Type usual = from == Type::kFloat ? Type::kHalf : Type::kInt8;
  CheckType(dst.tensor.type, {usual, product ? Type::kUint8 : usual});
  VectorUnit unit(core, extent, SizeOf(from), 1);
  unit.CheckDestination(dst, kBinaryStrides);
  unit.CheckSource("src0", a, kBinaryStrides);
  unit.CheckSource("src1", b, kBinaryStrides);
  Register x, y, exact, out;
  while (unit.Next()) {
    unit.Load(a, x);
    unit.Load(b, y);
    Dispatch<Half, int16_t, float>(from, [&](auto zero) {
      using T = decltype(zero);
      for (int i = 0; i < unit.lanes(); ++i) {
        const float u = Element<T>(x.data, i), v = Element<T>(y.data, i);
        SetElement(exact.data, i,
                   product ? u * v : Larger(op == Op::kAddRelu ? u + v : u - v, 0.0f));
        const bool poisoned = AnySet(x.poison + i * sizeof(T), sizeof(T)) ||
                              AnySet(y.poison + i * sizeof(T), sizeof(T));
        SetElement<uint32_t>(exact.poison, i, poisoned);
      }
    });
    Dispatch<Half, int8_t, uint8_t>(dst.tensor.type, [&](auto zero) {
      ConvertLanes<decltype(zero), float>(out, exact, unit.used_lanes(), RoundMode::CAST_RINT);
    });
    unit.Store(dst, out);
  }
}

void SetDequantScale(const Call& call, Half scale) { Enter(call).vector.dequant_scale = scale; }

void Convert(const Call& call, const Operand& dst, const Operand& src, RoundMode mode,
             const Extent& extent) {
  Core& core = Enter(call);
  const Conversion& conversion = FindConversion(src.tensor.type, dst.tensor.type, mode);
  VectorUnit unit(core, extent, std::max(SizeOf(conversion.from), SizeOf(conversion.to)), 1);
  unit.CheckDestination(dst, kUnaryStrides);
  unit.CheckSource("src", src, kUnaryStrides);
  // The vendor's operators widen the upper half of a buffer into the whole of it.
  const bool widens =
      core.chip.grid.compiler_sync && SizeOf(conversion.to) > SizeOf(conversion.from);
  Register in, out;
  while (unit.Next()) {
    unit.Load(src, in, widens ? VectorUnit::Sharing::kFromAbove : VectorUnit::Sharing::kInPlace);
    conversion.run(out, in, unit.used_lanes(), mode);
    unit.Store(dst, out);
  }
}

}  // namespace ascend_ops::sim
