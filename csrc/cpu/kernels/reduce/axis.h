// What argmax and the reductions share: cutting an AxisView into pieces for threads, and combining
// the vectors of a piece.
#pragma once

#include "api/axis.h"
#include "cpu/parallel.h"
#include "cpu/scratch.h"
#include "cpu/simd/vector.h"

namespace ascend_ops::ASCEND_OPS_ISA {

constexpr int kMaxStrip = 1024;     // Columns whose running results stay in the L1 cache.
constexpr int kMaxPartials = 8192;  // Results of parts, which wait for a second pass.
constexpr int kRowGroup = 8;        // Rows combined in registers, down columns.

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

// The maxima of whole vectors of 16-bit floats, taken without widening them. As
// integers, the largest float is the largest signed value if that is not negative, and otherwise
// the smallest unsigned one. Only a negative NaN is above -inf's bits.
template <class T>
ASCEND_OPS_INLINE Floats MaxOfNarrow(const T* x, int64_t length) {
  using Signed = int16_t __attribute__((vector_size(sizeof(Floats))));
  using Unsigned = uint16_t __attribute__((vector_size(sizeof(Floats))));
  constexpr uint16_t kLowest = std::is_same_v<T, Float16> ? 0xfc00 : 0xff80;
  Unsigned least = LoadBits<Unsigned>(x, AllLanes{}), most = least;
  Signed highest = (Signed)least;
#pragma GCC unroll 4
  for (int64_t at = 0; at < length; at += 2 * kLanes) {
    const auto bits = LoadBits<Unsigned>(x + at, AllLanes{});
    least = bits < least ? bits : least;
    most = bits > most ? bits : most;
    highest = (Signed)bits > highest ? (Signed)bits : highest;
  }
  T best[2 * kLanes];
  StoreBits(best, most > kLowest ? most : highest < 0 ? least : (Unsigned)highest, AllLanes{});
  return Maximum(Load(best), Load(best + kLanes));
}

// Combines adjacent elements into one vector.
template <class Op, class T>
ASCEND_OPS_INLINE VectorOf<T> CombineSpan(const T* x, int64_t length) {
  constexpr Op op;
  constexpr auto kIdentity = Op::Identity(ScalarOf<T>{});
  if (length <= kLanes) return LoadOr(x, static_cast<int>(length), kIdentity);
  if (length == kChains * kLanes) {
    return op(op(Load(x), Load(x + kLanes)), op(Load(x + 2 * kLanes), Load(x + 3 * kLanes)));
  }
  if constexpr (std::is_same_v<Op, Max> && sizeof(T) == 2) {
    if (length % (8 * kLanes) == 0) return MaxOfNarrow(x, length);
  }
  const VectorOf<T> identity = Splat(kIdentity);
  VectorOf<T> chains[kChains] = {identity, identity, identity, identity};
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
  while (--rows > 0) result = op(result, Load(x += pitch, lanes));
  return result;
}

// Whether each result comes from adjacent elements. Otherwise the kernels work down columns.
inline bool HasAdjacentRows(const AxisView& x) { return x.inner == 1 && x.length_pitch == 1; }

// Into how many parts to cut the reduced axis, when there are too few results to occupy many
// threads. It depends on the shape alone, so that a sum's bits do not depend on the thread count.
inline int64_t CountParts(const AxisView& x) {
  constexpr int64_t kEnoughPieces = 64, kMinPieceElements = 16384;
  const int64_t parts =
      Lesser(Lesser(CeilDiv(kEnoughPieces, x.outer), kMaxPartials / (x.outer * x.inner)),
             Lesser(x.length * x.inner / kMinPieceElements, x.length / (4 * kRowGroup)));
  return parts < 1 ? 1 : int64_t{1} << (63 - __builtin_clzll(parts));
}

// The results of every part, as the input of the second pass.
template <class Scalar>
AxisView ViewOfParts(const AxisView& x, int64_t parts, const Scalar* results) {
  const int64_t dtype = std::is_same_v<Scalar, float> ? kFloat32 : kInt32;
  return {results, dtype, x.outer, parts, x.inner, parts * x.inner, x.inner};
}

constexpr int64_t kElementsPerThread = 32768;  // Less is not worth waking a thread.
constexpr int64_t kPieceOverhead = 64;         // In the time of so many elements.

// One part of the reduced axis, at one outer position.
template <class T>
struct Piece {
  const T* data;
  int64_t first;  // Its first index along the reduced axis.
  int64_t length;
};

// Numbered as [outer, parts]. The last part also takes what is left over.
template <class T>
class Pieces {
 public:
  Pieces(const AxisView& x, int64_t parts) : x_(x), parts_(parts), length_(x.length / parts) {}

  ASCEND_OPS_INLINE Piece<T> operator[](int64_t number) const {
    const int64_t outer = number >> __builtin_ctzll(parts_), part = number & (parts_ - 1);
    const int64_t first = part * length_;
    return {static_cast<const T*>(x_.data) + outer * x_.outer_pitch + first * x_.length_pitch,
            first, part + 1 < parts_ ? length_ : x_.length - first};
  }

  // With adjacent rows: calls body(begin, end) for ranges of piece numbers.
  template <class Body>
  void ForEachRange(const AscendOpsDevice& device, const Body& body) const {
    ParallelFor(device, x_.outer * parts_, CeilDiv(kElementsPerThread, length_ + kPieceOverhead),
                [&](int64_t begin, int64_t end, int64_t) { body(begin, end); });
  }

  // Otherwise: calls body(piece, width, result, worker) for strips of up to kMaxStrip columns,
  // whose results start at index `result` of [outer, parts, inner].
  template <class Body>
  void ForEachStrip(const AscendOpsDevice& device, const Body& body) const {
    constexpr int64_t kAlignment = 32;  // Keeps strips in whole cache lines.
    const int64_t inner = x_.inner, pieces = x_.outer * parts_;
    const int64_t threads_each = CeilDiv(device.cores, pieces);
    const int64_t wanted = CeilDiv(inner, kMaxStrip * threads_each) * threads_each;
    const int64_t width = Lesser(CeilDiv(inner, wanted * kAlignment) * kAlignment, inner);
    const int64_t strips = CeilDiv(inner, width);
    const int64_t grain = CeilDiv(kElementsPerThread, length_ * width + kPieceOverhead);
    ParallelFor(device, pieces * strips, grain, [&](int64_t begin, int64_t end, int64_t worker) {
      int64_t number = begin / strips, column = begin % strips * width;
      for (int64_t strip = begin; strip < end; ++strip) {
        Piece<T> piece = (*this)[number];
        piece.data += column;
        body(piece, Lesser(width, inner - column), number * inner + column, worker);
        if ((column += width) >= inner) column = 0, ++number;
      }
    });
  }

 private:
  AxisView x_;
  int64_t parts_;  // A power of two.
  int64_t length_;
};

}  // namespace ascend_ops::ASCEND_OPS_ISA
