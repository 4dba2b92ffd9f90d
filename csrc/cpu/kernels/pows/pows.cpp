// Every element to one power.

#include "api/pows.h"

#include "cpu/parallel.h"
#include "cpu/simd/math.h"

namespace ascend_ops::ASCEND_OPS_ISA {
namespace {

// In float32 the error grows with the exponent, and is within 2e-6 up to here.
constexpr float kMaxModestExponent = 16;
// From here to infinity the results stay the same: 0, 1 or infinity.
constexpr float kSaturatingExponent = 0x1p31f;

// By repeated squaring, which keeps small integer results exact.
struct WholePower {
  int exponent;  // At least 1.

  ASCEND_OPS_INLINE Floats operator()(Floats x) const {
    Floats result = x;
    for (int bit = 30 - __builtin_clz(exponent); bit >= 0; --bit) {
      result *= result;
      if (exponent >> bit & 1) result *= x;
    }
    return result;
  }
};

// 2^(exponent * log2 x) for finite x > 0 and |exponent| <= kMaxModestExponent.
class ModestPower {
 public:
  explicit ModestPower(float exponent)
      : exponent_(exponent),
        high_(((Floats)((Uints)Splat(exponent) & 0xfffff000))[0]),
        low_(exponent - high_) {}

  ASCEND_OPS_INLINE Floats operator()(Floats x) const {
    const auto [whole, fraction] = Log2(x);
    // The product can reach 2400, so its integer part is taken out before anything is rounded:
    // `whole` has 8 bits and each part of the exponent 12, which makes their products exact.
    const Floats rest = MulAdd(fraction, Splat(exponent_), whole * low_);
    const Floats n = (MulAdd(whole, Splat(high_), rest) + kRounder) - kRounder;
    return Exp2(n, MulAdd(whole, Splat(high_), -n) + rest);
  }

 private:
  float exponent_, high_, low_;
};

// The same up to kSaturatingExponent. The logarithm is a double, so the error does not grow.
struct LargePower {
  double exponent;

  ASCEND_OPS_INLINE Floats operator()(Floats x) const {
    using Doubles = double __attribute__((vector_size(8 * kLanes)));
    constexpr double kDoubleRounder = 0x1.8p52, kTwoOverLn2 = 2.8853900817779268;
    const auto [whole, mantissa] = Decompose(x);
    // ln m = 2 atanh s. As |s| < 0.172, six terms of the series are good to 1e-10.
    const Doubles m = __builtin_convertvector(mantissa, Doubles), s = (m - 1) / (m + 1), t = s * s;
    const Doubles atanh =
        s * (1 + t * (1. / 3 + t * (1. / 5 + t * (1. / 7 + t * (1. / 9 + t * (1. / 11))))));
    const Doubles y = exponent * (__builtin_convertvector(whole, Doubles) + kTwoOverLn2 * atanh);
    const Doubles n = (y + kDoubleRounder) - kDoubleRounder;
    return Exp2(__builtin_convertvector(n, Floats), __builtin_convertvector(y - n, Floats));
  }
};

// Extends one of those two to every x, with the signs, zeros and infinities of powf.
template <class PositivePower>
class GeneralPower {
 public:
  explicit GeneralPower(float exponent)
      : power_{exponent},
        of_zero_(exponent > 0 ? 0 : kInfinity),
        of_infinity_(exponent > 0 ? kInfinity : 0) {
    const int64_t whole = static_cast<int64_t>(exponent);
    sign_bit_ = whole == exponent && whole % 2 != 0 ? 0x80000000 : 0;
    undefined_below_ = whole == exponent ? -kInfinity : 0;
  }

  ASCEND_OPS_INLINE Floats operator()(Floats x) const {
    const Floats magnitude = (Floats)((Uints)x & 0x7fffffff);
    Floats y = power_(magnitude);
    y = x < undefined_below_ ? Splat(kNan) : y;
    y = magnitude == 0 ? Splat(of_zero_) : y;
    y = magnitude == kInfinity ? Splat(of_infinity_) : y;
    return x != x ? x : (Floats)((Uints)y | ((Uints)x & sign_bit_));
  }

 private:
  PositivePower power_;
  float of_zero_, of_infinity_;
  uint32_t sign_bit_;
  float undefined_below_;
};

template <class T, class Power>
void Apply(const PowsArgs& args, const AscendOpsDevice& device, int64_t elements_per_thread,
           const Power& function) {
  constexpr int64_t kBlock = 1024;  // Threads share out blocks of columns, so also a single row.
  const int64_t blocks = CeilDiv(args.cols, kBlock);
  const int64_t grain = CeilDiv(elements_per_thread, Lesser(args.cols, kBlock));
  ParallelFor(device, args.rows * blocks, grain, [&](int64_t begin, int64_t end, int64_t) {
    const Power power = function;  // A copy, which no store can alias.
    for (int64_t row = begin / blocks, block = begin % blocks; begin < end; ++row, block = 0) {
      const int64_t taken = Lesser(blocks - block, end - begin), first = block * kBlock;
      const T* x = static_cast<const T*>(args.x) + row * args.x_pitch + first;
      T* y = static_cast<T*>(args.y) + row * args.cols + first;
      ForEachVector(Lesser(taken * kBlock, args.cols - first),
                    [&](int64_t at, auto lanes) ASCEND_OPS_INLINE_LAMBDA {
                      QuickStore(y + at, power(Load(x + at, lanes)), lanes);
                    });
      begin += taken;
    }
  });
}

template <class T>
void PowsOf(const PowsArgs& args, float exponent, const AscendOpsDevice& device) {
  // Fewer elements are not worth waking a thread.
  const auto cheap = [&](const auto& power) { Apply<T>(args, device, 16384, power); };
  const auto costly = [&](const auto& power) { Apply<T>(args, device, 4096, power); };
  if (exponent == 0) return cheap([](Floats) { return Splat(1.0f); });
  if (exponent == 2) return cheap([](Floats x) { return x * x; });
  if (exponent == 3) return cheap([](Floats x) { return x * x * x; });
  if (exponent == -1) return cheap([](Floats x) { return 1 / x; });
  if (exponent == -2) return cheap([](Floats x) { return 1 / (x * x); });
  if (exponent == 0.5f) return cheap([](Floats x) { return Sqrt(x); });
  if (exponent == -0.5f) return cheap([](Floats x) { return 1 / Sqrt(x); });
  if (exponent != exponent) return cheap([](Floats x) { return x == 1 ? x : Splat(kNan); });
  if (const float size = __builtin_fabsf(exponent); size > kMaxModestExponent) {
    return costly(
        GeneralPower<LargePower>(__builtin_copysignf(Lesser(size, kSaturatingExponent), exponent)));
  }
  const int whole = static_cast<int>(exponent);
  if (whole > 0 && whole == exponent) return cheap(WholePower{whole});
  costly(GeneralPower<ModestPower>(exponent));
}

}  // namespace

int64_t Pows(const PowsArgs& args, const AscendOpsDevice& device) {
  const float exponent = args.exponent_on_device ? *args.exponent_on_device : args.exponent;
  WithFloatType(args.dtype, [&](auto type) { PowsOf<decltype(type)>(args, exponent, device); });
  return kDone;
}

}  // namespace ascend_ops::ASCEND_OPS_ISA
