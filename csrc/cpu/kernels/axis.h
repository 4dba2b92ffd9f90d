// What argmax and the reductions share: cutting an AxisView into pieces for threads, and combining
// the vectors of a piece.
#pragma once

#include "api/axis.h"
#include "cpu/parallel.h"
#include "cpu/simd/vector.h"

namespace ascend_ops::ASCEND_OPS_ISA {

constexpr int kMaxStrip = 1024;     // Columns whose running results stay in the L1 cache.
constexpr int kMaxPartials = 8192;  // Results of parts, which wait on the stack for a second pass.
constexpr int kRowGroup = 8;        // Rows combined in registers, when inner > 1.
constexpr int kSpan = 32 * kLanes;  // Elements combined in registers, when inner is 1.

// Calls body(T{}) with the element type of any dtype.
template <class Body>
ASCEND_OPS_INLINE void WithElementType(int64_t dtype, const Body& body) {
  dtype == kInt32 ? body(int32_t{}) : WithFloatType(dtype, body);
}

// What elements of type T are computed in.
template <class T>
using ScalarOf = std::conditional_t<std::is_same_v<T, int32_t>, int32_t, float>;
template <class T>
using VectorOf = decltype(Splat(ScalarOf<T>{}));

struct Sum {
  static constexpr float Identity(float) { return 0; }
  static constexpr int32_t Identity(int32_t) { return 0; }
  Floats operator()(Floats a, Floats b) const { return a + b; }
  Ints operator()(Ints a, Ints b) const { return (Ints)((Uints)a + (Uints)b); }
};

struct Max {
  static constexpr float Identity(float) { return -kInfinity; }
  static constexpr int32_t Identity(int32_t) { return INT32_MIN; }
  Floats operator()(Floats a, Floats b) const { return Maximum(a, b); }
  Ints operator()(Ints a, Ints b) const { return a > b ? a : b; }
};

struct Min {
  static constexpr float Identity(float) { return kInfinity; }
  static constexpr int32_t Identity(int32_t) { return INT32_MAX; }
  Floats operator()(Floats a, Floats b) const { return Minimum(a, b); }
  Ints operator()(Ints a, Ints b) const { return a < b ? a : b; }
};

// Combines up to kSpan adjacent elements into one vector.
template <class Op, class T>
ASCEND_OPS_INLINE VectorOf<T> CombineSpan(const T* x, int64_t length) {
  constexpr Op op;
  constexpr auto kIdentity = Op::Identity(ScalarOf<T>{});
  if (length <= kLanes) return LoadOr(x, static_cast<int>(length), kIdentity);
  VectorOf<T> chains[kChains];
  for (auto& chain : chains) chain = Splat(kIdentity);
  ForEachVectorInChains(length, [&](int64_t at, int chain, auto lanes) ASCEND_OPS_INLINE_LAMBDA {
    chains[chain] = op(chains[chain], LoadOr(x + at, lanes, kIdentity));
  });
  return op(op(chains[0], chains[1]), op(chains[2], chains[3]));
}

// Combines one vector from each of up to kRowGroup rows.
template <class Op, class T, class Count>
ASCEND_OPS_INLINE VectorOf<T> CombineRows(const T* x, int64_t pitch, int64_t rows, Count lanes) {
  constexpr Op op;
  const auto row = [&](int64_t i) ASCEND_OPS_INLINE_LAMBDA { return Load(x + i * pitch, lanes); };
  if (rows == kRowGroup) {
    return op(op(op(row(0), row(1)), op(row(2), row(3))),
              op(op(row(4), row(5)), op(row(6), row(7))));
  }
  VectorOf<T> result = row(0);
  for (int64_t i = 1; i < rows; ++i) result = op(result, row(i));
  return result;
}

// Into how many parts to cut the reduced axis, when there are too few results to occupy many
// threads. It depends on the shape alone, so that a sum's bits do not depend on the thread count.
inline int64_t CountParts(const AxisView& x) {
  constexpr int64_t kEnoughPieces = 64, kMinPieceElements = 16384;
  const int64_t parts =
      Lesser(Lesser(CeilDiv(kEnoughPieces, x.outer), kMaxPartials / (x.outer * x.inner)),
             Lesser(x.length * x.inner / kMinPieceElements, x.length / (4 * kRowGroup)));
  return parts < 1 ? 1 : int64_t{1} << (63 - __builtin_clzll(parts));  // Even shares for threads.
}

// The results of every part, as the input of the second pass.
template <class Scalar>
AxisView ViewOfParts(const AxisView& x, int64_t parts, const Scalar* results) {
  const int64_t dtype = std::is_same_v<Scalar, float> ? kFloat32 : kInt32;
  return {results, dtype, x.outer, parts, x.inner, parts * x.inner, x.inner};
}

// `length` rows of `width` columns.
template <class T>
struct Piece {
  const T* data;
  int64_t first;  // The index of its first row along the reduced axis.
  int64_t length;
  int64_t width;
  int64_t result;  // Where its results start in [outer, parts, inner].
};

template <class T, class Body>
void ForEachPiece(const AxisView& x, int64_t parts, const AscendOpsDevice& device,
                  const Body& body) {
  constexpr int64_t kElementsPerThread = 32768;  // Less is not worth waking a thread.
  constexpr int64_t kPieceOverhead = 64;         // In the time of so many elements.
  constexpr int64_t kAlignment = 32;             // Keeps strips in whole cache lines.
  const int64_t strips_for_threads = CeilDiv(device.cores, x.outer * parts);
  const int64_t least_strips =
      CeilDiv(CeilDiv(x.inner, kMaxStrip), strips_for_threads) * strips_for_threads;
  const int64_t width = Lesser(CeilDiv(x.inner, least_strips * kAlignment) * kAlignment, x.inner);
  const int64_t strips = CeilDiv(x.inner, width);
  const int64_t length = x.length / parts;  // The last part takes the remainder too.
  const int64_t grain = CeilDiv(kElementsPerThread, length * width + kPieceOverhead);
  ParallelFor(device, x.outer * parts * strips, grain, [&](int64_t begin, int64_t end, int64_t) {
    int64_t outer = begin / strips / parts, part = begin / strips % parts;
    int64_t column = begin % strips * width;
    for (int64_t piece = begin; piece < end; ++piece) {
      const int64_t first = part * length;
      const int64_t offset = outer * x.outer_pitch + first * x.length_pitch + column;
      body(Piece<T>{static_cast<const T*>(x.data) + offset, first,
                    part + 1 < parts ? length : x.length - first, Lesser(width, x.inner - column),
                    (outer * parts + part) * x.inner + column});
      if ((column += width) < x.inner) continue;
      column = 0;
      if (++part == parts) part = 0, ++outer;
    }
  });
}

}  // namespace ascend_ops::ASCEND_OPS_ISA
