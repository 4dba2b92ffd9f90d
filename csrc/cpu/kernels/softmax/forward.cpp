// One step of online softmax: two passes over each row, the second of them from the cache.

#include "cpu/kernels/softmax/rows.h"

namespace ascend_ops::ASCEND_OPS_ISA {
namespace {

// Element 0 of each of `rows` rows of statistics.
Floats LoadState(const SoftmaxArgs& args, const void* state, int64_t first, int rows) {
  return WithFloatType(args.state_dtype, [&](auto type) {
    const auto* from = static_cast<const decltype(type)*>(state) + first * args.state_width;
    if (args.state_width == 1) return Load(from, rows);
    decltype(type) gathered[kLanes] = {};
    for (int i = 0; i < rows; ++i) gathered[i] = from[i * args.state_width];
    return Load(gathered);
  });
}

void StoreState(const SoftmaxArgs& args, void* state, int64_t first, int rows, Floats values) {
  WithFloatType(args.state_dtype, [&](auto type) {
    auto* to = static_cast<decltype(type)*>(state) + first * args.state_width;
    if (args.state_width == 1) return Store(to, values, rows);
    constexpr int kWidth = 32 / sizeof(type);
    decltype(type) rounded[kLanes];
    Store(rounded, values);
    for (int i = 0; i < rows; ++i) {
      for (int j = 0; j < kWidth; ++j) to[i * kWidth + j] = rounded[i];
    }
  });
}

// May overlook a NaN.
ASCEND_OPS_INLINE float QuickRowMax(const RowLayout& layout, const float* x, int64_t cols) {
  Floats max[kChains];
  for (Floats& chain : max) chain = Splat(-kInfinity);
  layout.ForEachVector(0, cols, [&](int64_t at, int chain, auto lanes) ASCEND_OPS_INLINE_LAMBDA {
    max[chain] = QuickMax(LoadOr(x + at, lanes, -kInfinity), max[chain]);
  });
  return FoldLanes(QuickMax(QuickMax(max[0], max[1]), QuickMax(max[2], max[3])),
                   [](Floats a, Floats b) { return QuickMax(a, b); });
}

// The same without widening. As integers, the largest float is the largest signed value if that is
// not negative, and otherwise the smallest unsigned one.
template <class T>
ASCEND_OPS_INLINE float QuickRowMax(const RowLayout& layout, const T* x, int64_t cols) {
  using Signed = int16_t __attribute__((vector_size(sizeof(Shorts))));
  constexpr uint16_t kLowest = std::is_same_v<T, Float16> ? 0xfc00 : 0xff80;  // -inf
  const Shorts lowest = Shorts{} + kLowest;
  Signed highest[2] = {(Signed)lowest, (Signed)lowest};
  Shorts least[2] = {lowest, lowest};
  Floats tail = Splat(-kInfinity);
  layout.ForEachVector(0, cols, [&](int64_t at, int chain, auto lanes) ASCEND_OPS_INLINE_LAMBDA {
    if constexpr (std::is_same_v<decltype(lanes), int>) {
      tail = LoadOr(x + at, lanes, -kInfinity);
    } else {
      const Shorts bits = LoadBits<Shorts>(x + at, lanes);
      Signed& high = highest[chain % 2];
      Shorts& low = least[chain % 2];
      high = (Signed)bits > high ? (Signed)bits : high;
      low = bits < low ? bits : low;
    }
  });
  const Signed high = highest[0] > highest[1] ? highest[0] : highest[1];
  const Shorts low = least[0] < least[1] ? least[0] : least[1];
  T best[kLanes];
  StoreBits(best, high < 0 ? low : (Shorts)high, AllLanes{});
  return FoldLanes(QuickMax(Load(best), tail), [](Floats a, Floats b) { return QuickMax(a, b); });
}

template <class T>
bool HasNan(const RowLayout& layout, const T* x, int64_t cols) {
  Ints found{};
  layout.ForEachVector(0, cols, [&](int64_t at, int, auto lanes) ASCEND_OPS_INLINE_LAMBDA {
    found |= IsNan(Load(x + at, lanes));
  });
  return LaneBits(found) != 0;
}

// Writes y = exp(x - max) and returns its sum. Meanwhile it fetches the row `ahead` bytes on, so
// that memory works while the arithmetic does.
template <class T>
ASCEND_OPS_INLINE float Exponentiate(const RowLayout& layout, const T* x, T* y, int64_t cols,
                                     float max, int64_t ahead) {
  double total = 0;
  for (int64_t begin = 0; begin < cols; begin += kSumSpan) {
    Floats sum[kChains] = {};
    const auto exp = [&](int64_t at, auto lanes) ASCEND_OPS_INLINE_LAMBDA {
      return ExpNonPositive(LoadOr(x + at, lanes, -kInfinity) - max);
    };
    const auto write = [&](Floats values, int64_t at, int chain, auto lanes)
                           ASCEND_OPS_INLINE_LAMBDA {
                             if (chain * kLanes * sizeof(T) % 64 == 0) Prefetch(x + at, ahead);
                             QuickStore(y + at, values, lanes);
                             sum[chain] += values;
                           };
    layout.ForEachVector(begin, Lesser(begin + kSumSpan, cols), exp, write);
    total += SumLanes((sum[0] + sum[1]) + (sum[2] + sum[3]));
  }
  return total;
}

template <class T>
void SoftmaxBlock(const SoftmaxArgs& args, int64_t first, int rows) {
  const RowLayout layout(args.shape);
  const int64_t cols = args.shape.valid_cols;
  const auto x_row = [&](int i) {
    return static_cast<const T*>(args.x) + layout.RowStart(first + i, args.x_pitch);
  };
  const bool has_state = args.in_max != nullptr;
  const Floats in_sum = has_state ? LoadState(args, args.in_sum, first, rows) : Floats{};
  const Floats in_max =
      has_state ? PlainNan(LoadState(args, args.in_max, first, rows)) : Splat(-kInfinity);

  // Short rows take each pass in groups, which lets the processor overlap their serial ends.
  constexpr int64_t kGroupBytes = 8192;
  const int64_t row_bytes = cols * sizeof(T);
  const int group = row_bytes * kLanes <= kGroupBytes ? kLanes : CeilDiv(kGroupBytes, row_bytes);
  const int64_t ahead = layout.RowStart(group, args.x_pitch) * sizeof(T);
  float tile_max[kLanes] = {}, tile_sum[kLanes] = {};
  for (int begin = 0; begin < rows; begin += group) {
    const int end = Lesser(begin + group, rows);
    for (int i = begin; i < end; ++i) tile_max[i] = QuickRowMax(layout, x_row(i), cols);
    for (int i = begin; i < end; ++i) {
      const T* x = x_row(i);
      T* y = static_cast<T*>(args.y) + layout.RowStart(first + i, args.y_pitch);
      float max = QuickMax(Splat(tile_max[i]), Splat(in_max[i]))[0];
      // Beside a finite max, only a NaN in x makes the sum NaN, so such rows need no search.
      const bool finite = __builtin_isfinite(max);
      bool nan = !finite && HasNan(layout, x, cols);
      if (!nan) {
        if (max == -kInfinity) max = 0;
        tile_sum[i] = Exponentiate(layout, x, y, cols, max, ahead);
        nan = finite && tile_sum[i] != tile_sum[i];
      }
      if (nan) {
        tile_max[i] = tile_sum[i] = kNan;
        layout.Fill(y, 0, cols, kNan);
      }
      if (cols < args.shape.cols) layout.Fill(y, cols, args.shape.cols, 0);
    }
  }

  const Floats max = Maximum(Load(tile_max), in_max);
  const Ints masked = max == -kInfinity;
  const Floats exp_max = masked ? Floats{} : ExpNonPositive(in_max - max);
  StoreState(args, args.sum, first, rows, masked ? Floats{} : exp_max * in_sum + Load(tile_sum));
  StoreState(args, args.max, first, rows, max);
  StoreState(args, args.exp_max, first, rows, exp_max);
  if (args.tile_max) StoreState(args, args.tile_max, first, rows, Load(tile_max));
}

}  // namespace

int64_t Softmax(const SoftmaxArgs& args, const AscendOpsDevice& device) {
  WithFloatType(args.shape.dtype, [&](auto type) {
    ForEachRowBlock(args.shape, device, [&](int64_t first, int rows) {
      SoftmaxBlock<decltype(type)>(args, first, rows);
    });
  });
  return kDone;
}

}  // namespace ascend_ops::ASCEND_OPS_ISA
