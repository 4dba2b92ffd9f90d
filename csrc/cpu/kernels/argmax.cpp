// argmax at the speed of a maximum: indices are worked out only where a block beats the best so
// far.

#include "api/argmax.h"

#include "cpu/kernels/axis.h"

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

template <class T>
void SearchRow(const Piece<T>& piece, const Winners<ScalarOf<T>>& winners) {
  const auto span = [&](int64_t begin) { return Lesser<int64_t>(kSpan, piece.length - begin); };
  auto best = Max::Identity(ScalarOf<T>{});
  int64_t at = 0;
  for (int64_t begin = 0; begin < piece.length && !__builtin_isnan(float(best)); begin += kSpan) {
    const VectorOf<T> max = CombineSpan<Max>(piece.data + begin, span(begin));
    if (LaneBits(max <= best) == kEveryLane) continue;
    best = FoldLanes(max, Max{});
    at = begin;
  }
  // Nothing before the winner is NaN or as large. Lanes past the end come after it.
  for (;; at += kLanes) {
    const VectorOf<T> values = Load(piece.data + at, int(Lesser<int64_t>(kLanes, span(at))));
    if (const uint32_t found = LaneBits((values == best) | IsNan(values))) {
      winners.indices[piece.result] = piece.first + at + __builtin_ctz(found);
      if (winners.values) winners.values[piece.result] = best;
      return;
    }
  }
}

template <class T>
void SearchColumns(const Piece<T>& piece, int64_t pitch, const Winners<ScalarOf<T>>& winners) {
  alignas(64) ScalarOf<T> best[kMaxStrip];
  alignas(64) int32_t best_row[kMaxStrip];
  for (int64_t at = 0; at < piece.width; at += kLanes) {
    Store(best + at, Splat(Max::Identity(ScalarOf<T>{})));
    Store(best_row + at, Ints{});
  }
  for (int32_t begin = 0; begin < piece.length; begin += kRowGroup) {
    const int32_t rows = Lesser<int64_t>(kRowGroup, piece.length - begin);
    const T* group = piece.data + begin * pitch;
    ForEachVector(piece.width, [&](int64_t at, auto lanes) ASCEND_OPS_INLINE_LAMBDA {
      const VectorOf<T> max = CombineRows<Max>(group + at, pitch, rows, lanes);
      const Ints beaten = Beats(max, Load(best + at));
      if (LaneBits(beaten) == 0) return;
      Ints row = Splat(rows - 1);
      for (int32_t i = rows - 2; i >= 0; --i) {
        const VectorOf<T> values = Load(group + i * pitch + at, lanes);
        row = (values == max) | IsNan(values) ? Splat(i) : row;
      }
      Store(best + at, beaten ? max : Load(best + at));
      Store(best_row + at, beaten ? row + begin : Load(best_row + at));
    });
  }
  for (int64_t i = 0; i < piece.width; ++i) {
    winners.indices[piece.result + i] = piece.first + best_row[i];
  }
  if (winners.values) memcpy(winners.values + piece.result, best, piece.width * sizeof(*best));
}

template <class T>
void SearchParts(const AxisView& x, int64_t parts, const Winners<ScalarOf<T>>& winners,
                 const AscendOpsDevice& device) {
  ForEachPiece<T>(x, parts, device, [&](const Piece<T>& piece) {
    x.inner == 1 ? SearchRow(piece, winners) : SearchColumns(piece, x.length_pitch, winners);
  });
}

template <class T>
void ArgmaxOf(const ArgmaxArgs& args, const AscendOpsDevice& device) {
  const AxisView& x = args.x;
  const int64_t parts = CountParts(x);
  if (parts == 1) return SearchParts<T>(x, 1, {args.out, nullptr}, device);
  int64_t indices[kMaxPartials];
  alignas(64) ScalarOf<T> values[kMaxPartials];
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
