// argmax without data-dependent branches: each lane keeps its best value and where it met it.

#include "api/argmax.h"

#include "cpu/kernels/reduce/axis.h"

namespace ascend_ops::ASCEND_OPS_ISA {
namespace {

// Where a later value takes the lead: it is larger, or it is the first NaN.
template <class V>
ASCEND_OPS_INLINE Ints Beats(V later, V best) {
  return ~((later <= best) | IsNan(best));
}

// Contiguous [outer, parts, inner].
template <class Scalar>
struct Winners {
  int64_t* indices;
  Scalar* values;  // May be null.
};

// The lanes that hold `best`, among values of which it is the maximum.
template <class V>
ASCEND_OPS_INLINE Ints Holds(V values, V best) {
  return (values == best) | IsNan(values);
}

// Narrows [x, x + length) to the first step of kStep elements that holds its maximum, and returns
// that maximum.
template <int kStep, class T>
ASCEND_OPS_INLINE VectorOf<T> Narrow(const T*& x, int64_t& length) {
  VectorOf<T> lane_best = CombineSpan<Max>(x, Lesser<int64_t>(kStep, length));
  if (length <= kStep) return Splat(FoldLanes(lane_best, Max{}));
  Ints lane_step{};
  const auto advance = [&](int32_t begin, int64_t count) ASCEND_OPS_INLINE_LAMBDA {
    const VectorOf<T> max = CombineSpan<Max>(x + begin, count);
    lane_step = Beats(max, lane_best) ? Splat(begin) : lane_step;
    lane_best = Max{}(lane_best, max);
  };
  int32_t begin = kStep;
  for (; begin + kStep <= length; begin += kStep) advance(begin, kStep);
  if (begin < length) advance(begin, length - begin);
  const VectorOf<T> best = Splat(FoldLanes(lane_best, Max{}));
  const int32_t step = FoldLanes(Holds(lane_best, best) ? lane_step : Splat(INT32_MAX), Min{});
  x += step;
  length = Lesser<int64_t>(kStep, length - step);
  return best;
}

template <class T>
ASCEND_OPS_INLINE void SearchRow(const Piece<T>& piece, const Winners<ScalarOf<T>>& winners,
                                 int64_t result) {
  constexpr int kFine = kChains * kLanes, kCoarse = 4 * kFine;
  const T* x = piece.data;
  int64_t length = piece.length;
  if (sizeof(T) == 2 && length > 64 * kCoarse) Narrow<8 * kCoarse>(x, length);
  if (length > 8 * kCoarse) Narrow<kCoarse>(x, length);
  const VectorOf<T> best = Narrow<kFine>(x, length);
  uint64_t found = 0;  // Lanes past the end may be set, but only after the winner.
  ForEachVector(length, [&](int64_t at, auto lanes) ASCEND_OPS_INLINE_LAMBDA {
    found |= uint64_t{LaneBits(Holds(Load(x + at, lanes), best))} << at;
  });
  winners.indices[result] = piece.first + (x - piece.data) + __builtin_ctzll(found);
  if (winners.values) winners.values[result] = best[0];
}

template <class T>
void SearchColumns(const Piece<T>& piece, int64_t width, int64_t pitch,
                   const Winners<ScalarOf<T>>& winners, int64_t result) {
  alignas(64) ScalarOf<T> best[kMaxStrip];
  alignas(64) int32_t best_row[kMaxStrip];
  for (int64_t at = 0; at < width; at += kLanes) {
    Store(best + at, Splat(Max::Identity(ScalarOf<T>{})));
    Store(best_row + at, Ints{});
  }
  const auto advance = [&](int32_t begin, int32_t rows) ASCEND_OPS_INLINE_LAMBDA {
    const T* group = piece.data + begin * pitch;
    ForEachVector(width, [&](int64_t at, auto lanes) ASCEND_OPS_INLINE_LAMBDA {
      const VectorOf<T> max = CombineRows<Max>(group + at, pitch, rows, lanes);
      const auto find_row = [&](const auto& holds) ASCEND_OPS_INLINE_LAMBDA {
        Ints row = Splat(rows - 1);
        for (int32_t i = rows - 2; i >= 0; --i) {
          row = holds(Load(group + i * pitch + at, lanes)) ? Splat(i) : row;
        }
        return row + begin;
      };
      const Ints row = __builtin_expect(LaneBits(IsNan(max)), 0)
                           ? find_row([&](auto values) { return Holds(values, max); })
                           : find_row([&](auto values) { return values == max; });
      const Ints beaten = Beats(max, Load(best + at));
      Store(best + at, beaten ? max : Load(best + at));
      Store(best_row + at, beaten ? row : Load(best_row + at));
    });
  };
  int32_t begin = 0;
  for (; begin + kRowGroup <= piece.length; begin += kRowGroup) advance(begin, kRowGroup);
  if (begin < piece.length) advance(begin, piece.length - begin);
  int64_t* indices = winners.indices + result;
  for (int64_t i = 0, first = piece.first; i < width; ++i) indices[i] = first + best_row[i];
  if (winners.values) memcpy(winners.values + result, best, width * sizeof(*best));
}

template <class T>
void SearchParts(const AxisView& x, int64_t parts, const Winners<ScalarOf<T>>& winners,
                 const AscendOpsDevice& device) {
  const Pieces<T> pieces(x, parts);
  if (HasAdjacentRows(x)) {
    return pieces.ForEachRange(device, [&](int64_t begin, int64_t end) {
      for (int64_t number = begin; number < end; ++number)
        SearchRow(pieces[number], winners, number);
    });
  }
  pieces.ForEachStrip(device, [&](const Piece<T>& piece, int64_t width, int64_t result, int64_t) {
    SearchColumns(piece, width, x.length_pitch, winners, result);
  });
}

template <class T>
void ArgmaxOf(const ArgmaxArgs& args, const AscendOpsDevice& device) {
  const AxisView& x = args.x;
  const int64_t parts = CountParts(x);
  if (parts == 1) return SearchParts<T>(x, 1, {args.out, nullptr}, device);
  const int64_t partials = x.outer * parts * x.inner;
  const Scratch scratch(partials * (sizeof(int64_t) + sizeof(ScalarOf<T>)));
  int64_t* indices = scratch.Of<int64_t>();
  auto* values = reinterpret_cast<ScalarOf<T>*>(indices + partials);
  SearchParts<T>(x, parts, {indices, values}, device);
  SearchParts<ScalarOf<T>>(ViewOfParts(x, parts, values), 1, {args.out, nullptr}, device);
  for (int64_t outer = 0; outer < x.outer; ++outer) {
    int64_t* out = args.out + outer * x.inner;  // Holds the winning parts by now.
    for (int64_t i = 0; i < x.inner; ++i) out[i] = indices[(outer * parts + out[i]) * x.inner + i];
  }
}

}  // namespace

int64_t Argmax(const ArgmaxArgs& args, const AscendOpsDevice& device) {
  WithElementType(args.x.dtype, [&](auto type) { ArgmaxOf<decltype(type)>(args, device); });
  return kDone;
}

}  // namespace ascend_ops::ASCEND_OPS_ISA
