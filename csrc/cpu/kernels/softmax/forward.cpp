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

// AVX-512's exponential handles underflow for free. The others are quicker if they know of none.
constexpr bool kWantsMin = kLanes < 16;

// Either may overlook a NaN. `min` may be too low.
struct Extremes {
  float max, min;
};

ASCEND_OPS_INLINE Extremes Fold(Floats max, Floats min) {
  return {
      FoldLanes(max, [](Floats a, Floats b) { return QuickMax(a, b); }),
      kWantsMin ? FoldLanes(min, [](Floats a, Floats b) { return QuickMin(a, b); }) : -kInfinity};
}

template <class T>
ASCEND_OPS_INLINE Extremes WideExtremes(const RowLayout& layout, const T* x, int64_t begin,
                                        int64_t end, Floats first_max, Floats first_min) {
  Floats max[kChains] = {first_max, first_max, first_max, first_max};
  Floats min[kChains] = {first_min, first_min, first_min, first_min};
  layout.ForEachVector(begin, end, [&](int64_t at, int chain, auto lanes) ASCEND_OPS_INLINE_LAMBDA {
    const Floats values = LoadOr(x + at, lanes, -kInfinity);
    max[chain] = QuickMax(values, max[chain]);
    min[chain] = QuickMin(values, min[chain]);
  });
  return Fold(QuickMax(QuickMax(max[0], max[1]), QuickMax(max[2], max[3])),
              QuickMin(QuickMin(min[0], min[1]), QuickMin(min[2], min[3])));
}

ASCEND_OPS_INLINE Extremes RowExtremes(const RowLayout& layout, const float* x, int64_t cols) {
  return WideExtremes(layout, x, 0, cols, Splat(-kInfinity), Splat(kInfinity));
}

// Whole runs are not widened. As integers, the largest float is the largest signed value if that is
// not negative, and otherwise the smallest unsigned one. The lowest is the largest unsigned one.
template <class T>
ASCEND_OPS_INLINE Extremes RowExtremes(const RowLayout& layout, const T* x, int64_t cols) {
  constexpr int kWidth = Lesser(2 * kLanes, 16);
  using Signed = int16_t __attribute__((vector_size(2 * kWidth)));
  using Unsigned = uint16_t __attribute__((vector_size(2 * kWidth)));
  constexpr uint16_t kLowest = std::is_same_v<T, Float16> ? 0xfc00 : 0xff80;  // -inf
  struct Bits {
    Signed highest;
    Unsigned least, most;
  };
  const auto joined = [](Bits a, Bits b) ASCEND_OPS_INLINE_LAMBDA {
    return Bits{a.highest > b.highest ? a.highest : b.highest,
                a.least < b.least ? a.least : b.least, a.most > b.most ? a.most : b.most};
  };
  const auto of = [&](int64_t at) ASCEND_OPS_INLINE_LAMBDA {
    const auto bits = LoadBits<Unsigned>(x + at, AllLanes{});
    return Bits{(Signed)bits, bits, bits};
  };
  Bits found{(Signed)(Unsigned{} + kLowest), Unsigned{} + kLowest, Unsigned{} + 0x8000};
  const int64_t whole = cols & -16;
  int64_t col = 0;
  // A tree hides the comparisons' latency.
  for (int64_t at = 0; col + 4 * kWidth <= whole;
       col += 4 * kWidth, at += layout.Offset(4 * kWidth)) {
    const auto part = [&](int i)
                          ASCEND_OPS_INLINE_LAMBDA { return of(at + layout.Offset(i * kWidth)); };
    found = joined(found, joined(joined(part(0), part(1)), joined(part(2), part(3))));
  }
  for (; col < whole; col += kWidth) found = joined(found, of(layout.Offset(col)));
  const auto [highest, least, most] = found;
  T max[kWidth], min[kWidth];
  StoreBits(max, highest < 0 ? least : (Unsigned)highest, AllLanes{});
  StoreBits(min, most, AllLanes{});
  constexpr int kLast = kWidth - kLanes;
  return WideExtremes(layout, x, whole, cols, QuickMax(Load(max), Load(max + kLast)),
                      QuickMin(Load(min), Load(min + kLast)));
}

template <class T>
bool HasNan(const RowLayout& layout, const T* x, int64_t cols) {
  Ints found{};
  layout.ForEachVector(0, cols, [&](int64_t at, int, auto lanes) ASCEND_OPS_INLINE_LAMBDA {
    found |= IsNan(Load(x + at, lanes));
  });
  return LaneBits(found) != 0;
}

// Rounds as ToBfloat16 does, to the low and the high half of each lane.
ASCEND_OPS_INLINE Uints ToBfloat16Pairs(Floats low, Floats high) {
  using Halves = uint16_t __attribute__((vector_size(sizeof(Uints))));
  const auto kept = (Halves)((Uints)low >> 16 | ((Uints)high & 0xffff0000));
  const auto dropped = (Halves)((Uints)high << 16 | ((Uints)low & 0xffff));
  return (Uints)(kept - (Halves)((dropped | (kept & 1)) > 0x8000));
}

// Writes y = exp(x) and returns its sum. Meanwhile it fetches the row `ahead` bytes on, so
// that memory works while the arithmetic does.
template <class T, class Exp>
ASCEND_OPS_INLINE float Exponentiate(const RowLayout& layout, const T* x, T* y, int64_t cols,
                                     int64_t ahead, const Exp& exp) {
  double total = 0;
  for (int64_t begin = 0, end; begin < cols; begin = end) {
    end = Lesser(begin + kSumSpan, cols);
    Floats sum[kChains] = {};
    if constexpr (std::is_same_v<T, Bfloat16> && kLanes == 8) {
      // A lane holds two neighbours, which come apart and go together again without a shuffle.
      for (; begin + 32 <= end; begin += 32) {
        const int64_t at[2] = {layout.Offset(begin), layout.Offset(begin + 16)};
        Prefetch(x + at[0], ahead);
        Floats values[4];
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) {
          const auto pairs = LoadBits<Uints>(x + at[i / 2], AllLanes{});
          sum[i] += values[i] = exp((Floats)(i % 2 ? pairs & 0xffff0000 : pairs << 16));
        }
#pragma GCC unroll 2
        for (int i = 0; i < 2; ++i)
          StoreBits(y + at[i], ToBfloat16Pairs(values[2 * i], values[2 * i + 1]), AllLanes{});
      }
    }
    const auto read = [&](int64_t at, auto lanes) ASCEND_OPS_INLINE_LAMBDA {
      return FirstLanes(exp(Load(x + at, lanes)), lanes, Floats{});
    };
    const auto write = [&](Floats values, int64_t at, int chain, auto lanes)
                           ASCEND_OPS_INLINE_LAMBDA {
                             if (chain * kLanes * sizeof(T) % 64 == 0) Prefetch(x + at, ahead);
                             QuickStore(y + at, values, lanes);
                             sum[chain] += values;
                           };
    layout.ForEachVector(begin, end, read, write);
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
  float tile_max[kLanes] = {}, tile_min[kLanes], tile_sum[kLanes] = {};
  for (int begin = 0; begin < rows; begin += group) {
    const int end = Lesser(begin + group, rows);
    for (int i = begin; i < end; ++i) {
      const Extremes extremes = RowExtremes(layout, x_row(i), cols);
      tile_max[i] = extremes.max;
      tile_min[i] = extremes.min;
    }
    for (int i = begin; i < end; ++i) {
      const T* x = x_row(i);
      T* y = static_cast<T*>(args.y) + layout.RowStart(first + i, args.y_pitch);
      float max = QuickMax(Splat(tile_max[i]), Splat(in_max[i]))[0];
      // Beside a finite max, only a NaN in x makes the sum NaN, so such rows need no search.
      const bool finite = __builtin_isfinite(max);
      bool nan = !finite && HasNan(layout, x, cols);
      if (!nan) {
        if (max == -kInfinity) max = 0;
        const auto any = [max](Floats x)
                             ASCEND_OPS_INLINE_LAMBDA { return ExpNonPositive(x - max); };
        const auto normal = [max](Floats x)
                                ASCEND_OPS_INLINE_LAMBDA { return ExpToNormal(x - max); };
        tile_sum[i] = kWantsMin && tile_min[i] - max >= kLeastNormalLog
                          ? Exponentiate(layout, x, y, cols, ahead, normal)
                          : Exponentiate(layout, x, y, cols, ahead, any);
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
