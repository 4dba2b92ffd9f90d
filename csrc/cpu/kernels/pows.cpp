// Every element to one power.

#include "api/pows.h"

#include "cpu/parallel.h"
#include "cpu/simd/math.h"

namespace ascend_ops::ASCEND_OPS_ISA {
namespace {

// The error of the vector paths grows with the exponent, and is within 2e-6 up to here.
constexpr float kMaxVectorExponent = 16;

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

// 2^(exponent * log2 |x|), with the signs, zeros and infinities of powf.
class GeneralPower {
 public:
  explicit GeneralPower(float exponent)
      : exponent_(exponent),
        high_(((Floats)((Uints)Splat(exponent) & 0xfffff000))[0]),
        low_(exponent - high_),
        of_zero_(exponent > 0 ? 0 : kInfinity),
        of_infinity_(exponent > 0 ? kInfinity : 0) {
    const int whole = static_cast<int>(exponent);
    sign_bit_ = whole == exponent && whole % 2 != 0 ? 0x80000000 : 0;
    undefined_below_ = whole == exponent ? -kInfinity : 0;
  }

  ASCEND_OPS_INLINE Floats operator()(Floats x) const {
    const Floats magnitude = (Floats)((Uints)x & 0x7fffffff);
    const auto [whole, fraction] = Log2(magnitude);
    // The product can reach 2400, so its integer part is taken out before anything is rounded:
    // `whole` has 8 bits and each part of the exponent 12, which makes their products exact.
    const Floats rest = MulAdd(fraction, Splat(exponent_), whole * low_);
    const Floats n = (MulAdd(whole, Splat(high_), rest) + kRounder) - kRounder;
    Floats y = Exp2(n, MulAdd(whole, Splat(high_), -n) + rest);
    y = x < undefined_below_ ? Splat(kNan) : y;
    y = magnitude == 0 ? Splat(of_zero_) : y;
    y = magnitude == kInfinity ? Splat(of_infinity_) : y;
    return x != x ? x : (Floats)((Uints)y | ((Uints)x & sign_bit_));
  }

 private:
  float exponent_, high_, low_;
  float of_zero_, of_infinity_;
  uint32_t sign_bit_;
  float undefined_below_;
};

struct LibraryPower {
  float exponent;

  Floats operator()(Floats x) const {
    for (int i = 0; i < kLanes; ++i) x[i] = __builtin_powf(x[i], exponent);
    return x;
  }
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
  if (!(__builtin_fabsf(exponent) <= kMaxVectorExponent)) return costly(LibraryPower{exponent});
  const int whole = static_cast<int>(exponent);
  if (whole > 0 && whole == exponent) return cheap(WholePower{whole});
  costly(GeneralPower(exponent));
}

}  // namespace

int64_t Pows(const PowsArgs& args, const AscendOpsDevice& device) {
  const float exponent = args.exponent_on_device ? *args.exponent_on_device : args.exponent;
  WithFloatType(args.dtype, [&](auto type) { PowsOf<decltype(type)>(args, exponent, device); });
  return kDone;
}

}  // namespace ascend_ops::ASCEND_OPS_ISA
