// Sum, mean, maximum and minimum along an axis. Above a few terms, results combine as a binary
// tree.

#include "api/reduce.h"

#include "cpu/kernels/reduce/axis.h"

namespace ascend_ops::ASCEND_OPS_ISA {
namespace {

constexpr int kSpan = 64 * kLanes;  // Elements of a row that are combined in registers.
constexpr int kStripVectors = kMaxStrip / kLanes;

// The largest power of two below `length`: where a tree over that many items forks.
int64_t Fork(int64_t length) { return int64_t{1} << (63 - __builtin_clzll(length - 1)); }

// Spans combine as a binary counter carries.
template <class Op, class T>
ASCEND_OPS_INLINE VectorOf<T> ReduceRow(const T* x, int64_t length) {
  VectorOf<T> subtrees[64];
  int depth = 0;
  for (uint64_t spans = 1;; ++spans, x += kSpan, length -= kSpan) {
    VectorOf<T> result = CombineSpan<Op>(x, Lesser<int64_t>(kSpan, length));
    const bool last = length <= kSpan;
    for (int carries = last ? depth : __builtin_ctzll(spans); carries; --carries) {
      result = Op{}(subtrees[--depth], result);
    }
    if (last) return result;
    subtrees[depth++] = result;
  }
}

// Leaves each column's result in `results`, combined with what is there if `merge`. `spare` has a
// strip for each level of the tree.
template <class Op, class T>
void ReduceColumns(const T* x, int64_t pitch, int64_t length, int64_t width, VectorOf<T>* results,
                   bool merge, VectorOf<T>* spare) {
  const auto put = [&](int64_t at, VectorOf<T> value) ASCEND_OPS_INLINE_LAMBDA {
    VectorOf<T>& result = results[static_cast<uint64_t>(at) / kLanes];
    result = merge ? Op{}(result, value) : value;
  };
  if (length <= kRowGroup) {
    return ForEachVector(width, [&](int64_t at, auto lanes) ASCEND_OPS_INLINE_LAMBDA {
      put(at, CombineRows<Op>(x + at, pitch, length, lanes));
    });
  }
  VectorOf<T>* subtree = merge ? spare : results;
  if (merge) spare += kStripVectors;
  const int64_t fork = Fork(length);
  ReduceColumns<Op>(x, pitch, fork, width, subtree, false, spare);
  ReduceColumns<Op>(x + fork * pitch, pitch, length - fork, width, subtree, true, spare);
  if (!merge) return;
  for (int64_t at = 0; at < width; at += kLanes) put(at, subtree[at / kLanes]);
}

// Dense rows narrower than a vector are first taken kFold at a time, as if they were one wide row.
constexpr int kNarrow = 16, kFold = kMaxStrip / kNarrow;

template <class Op, class T>
void ReduceNarrowColumns(const T* x, int64_t length, int64_t width, VectorOf<T>* results,
                         VectorOf<T>* spare) {
  VectorOf<T> folded[kStripVectors];
  ReduceColumns<Op>(x, kFold * width, length / kFold, kFold * width, folded, false, spare);
  ReduceColumns<Op>(reinterpret_cast<const ScalarOf<T>*>(folded), width, kFold, width, results,
                    false, spare);
  if (const int64_t rest = length % kFold) {
    ReduceColumns<Op>(x + (length - rest) * width, width, rest, width, results, true, spare);
  }
}

template <class Count>
ASCEND_OPS_INLINE void Finish(const ReduceArgs& args, int64_t at, Ints results, Count lanes) {
  Store(static_cast<int32_t*>(args.out) + at, results, lanes);
}

template <class Count>
ASCEND_OPS_INLINE void Finish(const ReduceArgs& args, int64_t at, Floats results, Count lanes) {
  if (args.reduction == kReduceSum) results += 0.0f;  // Like torch's, a sum is never -0.
  if (args.divisor != 1) results /= static_cast<float>(args.divisor);
  WithFloatType(args.out_dtype, [&](auto type) ASCEND_OPS_INLINE_LAMBDA {
    Store(static_cast<decltype(type)*>(args.out) + at, results, lanes);
  });
}

// args.out is [outer, parts, inner].
template <class Op, class T>
void ReduceParts(const ReduceArgs& args, int64_t parts, const AscendOpsDevice& device) {
  const AxisView& x = args.x;
  const Pieces<T> pieces(x, parts);
  if (HasAdjacentRows(x)) {
    return pieces.ForEachRange(device, [&](int64_t begin, int64_t end) {
      VectorOf<T> rows[kLanes] = {};
      for (; begin < end; begin += kLanes) {
        const int count = Lesser<int64_t>(kLanes, end - begin);
        for (int i = 0; i < count; ++i) {
          const Piece<T> piece = pieces[begin + i];
          rows[i] = ReduceRow<Op>(piece.data, piece.length);
        }
        Finish(args, begin, FoldEach(rows, Op{}), count);
      }
    });
  }
  const int64_t levels = 64 - __builtin_clzll(x.length);
  const Scratch scratch(levels * sizeof(VectorOf<T>[kStripVectors]), device.cores);
  pieces.ForEachStrip(
      device, [&](const Piece<T>& piece, int64_t width, int64_t result, int64_t worker) {
        VectorOf<T>* spare = scratch.Of<VectorOf<T>>(worker);
        VectorOf<T> results[kStripVectors];
        if (x.inner < kNarrow && x.length_pitch == x.inner && piece.length >= 4 * kFold) {
          ReduceNarrowColumns<Op>(piece.data, piece.length, width, results, spare);
        } else {
          ReduceColumns<Op>(piece.data, x.length_pitch, piece.length, width, results, false, spare);
        }
        ForEachVector(width, [&](int64_t at, auto lanes) ASCEND_OPS_INLINE_LAMBDA {
          Finish(args, result + at, results[at / kLanes], lanes);
        });
      });
}

template <class Op, class T>
void ReduceWith(const ReduceArgs& args, const AscendOpsDevice& device) {
  const int64_t parts = CountParts(args.x);
  if (parts == 1) return ReduceParts<Op, T>(args, 1, device);
  const Scratch scratch(args.x.outer * parts * args.x.inner * sizeof(ScalarOf<T>));
  auto* partials = scratch.Of<ScalarOf<T>>();
  ReduceArgs second = args;
  second.x = ViewOfParts(args.x, parts, partials);
  ReduceParts<Op, T>({args.x, args.reduction, 1, partials, second.x.dtype}, parts, device);
  ReduceParts<Op, ScalarOf<T>>(second, 1, device);
}

}  // namespace

int64_t Reduce(const ReduceArgs& args, const AscendOpsDevice& device) {
  WithElementType(args.x.dtype, [&](auto type) {
    using T = decltype(type);
    if (args.reduction == kReduceSum) ReduceWith<Sum, T>(args, device);
    if (args.reduction == kReduceMax) ReduceWith<Max, T>(args, device);
    if (args.reduction == kReduceMin) ReduceWith<Min, T>(args, device);
  });
  return kDone;
}

}  // namespace ascend_ops::ASCEND_OPS_ISA
