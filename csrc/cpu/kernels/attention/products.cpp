#include "cpu/kernels/attention/products.h"

#include "cpu/kernels/attention/packing.h"

namespace ascend_ops::ASCEND_OPS_ISA {
namespace {

// Each step broadcasts a column of a over a row of b.
template <int kRows, int kVectors, class AddProduct>
ASCEND_OPS_INLINE void SumOuterProducts(Factor a, Matrix b, int64_t steps,
                                        Floats (&sums)[kRows][kVectors],
                                        const AddProduct& add_product) {
#pragma GCC unroll 2
  for (; steps > 0; --steps) {
    Floats right[kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) right[v] = VectorAt(b.data + v * kLanes);
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r) {
      const Floats left = Splat(a.data[r * a.row_stride]);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) add_product(sums[r][v], left, right[v]);
      if (r == 2) KeepOrder();
    }
    a.data += a.depth_stride;
    b.data += b.pitch;
  }
}

// A format says how factors are packed, and sums a block of their product in registers.
struct Float32Format {
  static constexpr bool kRounds = false;

  static Matrix PackRows(Matrix from, Matrix, int64_t, int64_t) { return from; }
  static Matrix PackColumns(Matrix from, Matrix, int64_t, int64_t) { return from; }
  static Factor Transposed(Matrix from, Matrix, int64_t, int64_t) {
    return {from.data, 1, from.pitch};
  }

  template <int kRows, int kVectors>
  static ASCEND_OPS_INLINE void Sum(Factor a, Matrix b, int64_t depth,
                                    Floats (&sums)[kRows][kVectors]) {
    SumOuterProducts(a, b, depth, sums,
                     [](Floats& sum, Floats x, Floats y)
                         ASCEND_OPS_INLINE_LAMBDA { sum = MulAdd(x, y, sum); });
  }
};

#ifdef ASCEND_OPS_BFLOAT16
struct Bfloat16Format {
  static constexpr bool kRounds = true;

  static constexpr Products::Pack PackRows = RoundRows, PackColumns = RoundColumns;
  static Factor Transposed(Matrix from, Matrix to, int64_t rows, int64_t columns) {
    for (int64_t row = 0; row < RoundUp(rows, kBfloat16Step); row += 2) {
      for (int64_t at = 0; at < columns; at += kLanes) {
        VectorAt(to[row] + at) = PairRows(from, rows, row, at);
      }
    }
    return {to.data, 1, to.pitch};
  }

  template <int kRows, int kVectors>
  static ASCEND_OPS_INLINE void Sum(Factor a, Matrix b, int64_t depth,
                                    Floats (&sums)[kRows][kVectors]) {
    // From here on, the strides lead from one pair to the next.
    if (a.row_stride == 1) a.depth_stride *= 2;
    b.pitch *= 2;
#ifdef ASCEND_OPS_NEON
    SumSquares(a, b, CeilDiv(depth, kBfloat16Step), sums);
#else
    SumOuterProducts(a, b, CeilDiv(depth, kBfloat16Step), sums,
                     [](Floats& sum, Floats x, Floats y)
                         ASCEND_OPS_INLINE_LAMBDA { AddPairProducts(sum, x, y); });
#endif
  }

#ifdef ASCEND_OPS_NEON
  // Two pairs of each of two rows of a. An odd last row stands in for its missing partner.
  static ASCEND_OPS_INLINE Floats TwoRows(Factor a, int row, bool has_partner) {
    const float* first = a.data + row * a.row_stride;
    if (a.row_stride != 1) {
      return vcombine_f32(vld1_f32(first), vld1_f32(first + has_partner * a.row_stride));
    }
    const auto half = [](const float* at) { return vcombine_f32(vld1_f32(at), float32x2_t{}); };
    return vzip1q_f32(half(first), half(first + a.depth_stride));
  }

  // The sums are squares of two rows by two columns until the end.
  template <int kRows, int kVectors>
  static ASCEND_OPS_INLINE void SumSquares(Factor a, Matrix b, int64_t steps,
                                           Floats (&sums)[kRows][kVectors]) {
    constexpr int kRowPairs = (kRows + 1) / 2;
    Floats squares[kRowPairs][kVectors][2] = {};
    for (; steps > 0; --steps) {
      Floats left[kRowPairs];
#pragma GCC unroll 3
      for (int r = 0; r < kRowPairs; ++r) left[r] = TwoRows(a, 2 * r, 2 * r + 1 < kRows);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        const Floats first = VectorAt(b[0] + v * kLanes), second = VectorAt(b[1] + v * kLanes);
        const Floats low = vzip1q_f32(first, second), high = vzip2q_f32(first, second);
#pragma GCC unroll 3
        for (int r = 0; r < kRowPairs; ++r) {
          AddSquareProducts(squares[r][v][0], left[r], low);
          AddSquareProducts(squares[r][v][1], left[r], high);
        }
        KeepOrder();
      }
      a.data += 2 * a.depth_stride;
      b.data += 2 * b.pitch;
    }
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        const auto low = (float64x2_t)squares[r / 2][v][0];
        const auto high = (float64x2_t)squares[r / 2][v][1];
        sums[r][v] = (Floats)(r % 2 ? vzip2q_f64(low, high) : vzip1q_f64(low, high));
      }
    }
  }
#endif
};
#endif

struct Task : Product {
  bool add;
  const float* kept;
  Prefetcher& meanwhile;
};

// kRows x kVectors sums stay in registers.
template <class Format, int kRows, int kVectors>
ASCEND_OPS_INLINE void MultiplyBlock(const Task& p, int64_t row, int64_t column) {
  Floats sums[kRows][kVectors] = {};
  Format::Sum({p.a.data + row * p.a.row_stride, p.a.row_stride, p.a.depth_stride},
              p.b.From(0, column), p.shape.depth, sums);
  const Matrix c = p.c.From(row, column);
  const auto for_each_sum = [&](const auto& body) ASCEND_OPS_INLINE_LAMBDA {
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) body(sums[r][v], VectorAt(c[r] + v * kLanes), v * kLanes);
    }
  };
  if (const float scale = p.scale; Format::kRounds && scale != 1) {
    for_each_sum([=](Floats& sum, Floats&, int) ASCEND_OPS_INLINE_LAMBDA { sum *= scale; });
  }
  if (const float* kept = p.kept) {
    for_each_sum([=](Floats& sum, Floats& old, int at) ASCEND_OPS_INLINE_LAMBDA {
      sum = MulAdd(old, VectorAt(kept + column + at), sum);
    });
  } else if (p.add) {
    for_each_sum([](Floats& sum, Floats& old, int) ASCEND_OPS_INLINE_LAMBDA { sum += old; });
  }
  for_each_sum([](Floats& sum, Floats& to, int) ASCEND_OPS_INLINE_LAMBDA { to = sum; });
}

// Six rows at a time and then fewer. Eight go as four and four, since two cannot hide the latency.
template <class Format, int kVectors, int kRows = 6>
__attribute__((noinline)) void MultiplyStrip(const Task& p, int64_t column, int64_t row = 0) {
  for (int64_t left; left = p.shape.rows - row, left >= kRows && (kRows != 6 || left != 8);
       row += kRows) {
    p.meanwhile.Step();
    MultiplyBlock<Format, kRows, kVectors>(p, row, column);
  }
  if constexpr (kRows > 1) {
    if (row < p.shape.rows) MultiplyStrip<Format, kVectors, Greater(kRows - 2, 1)>(p, column, row);
  }
}

template <class Format, int kVectors = kProductColumns / kLanes>
void MultiplyStrips(const Task& p, int64_t column = 0) {
  for (; column + (kVectors - 1) * kLanes < p.shape.columns; column += kVectors * kLanes) {
    MultiplyStrip<Format, kVectors>(p, column);
  }
  if constexpr (kVectors > 1) MultiplyStrips<Format, kVectors / 2>(p, column);
}

template <class Format>
void Run(const Product& product, bool add, const float* kept, Prefetcher& meanwhile) {
  MultiplyStrips<Format>({product, add, kept, meanwhile});
}

template <class Format>
constexpr Products kProducts{Format::PackRows, Format::PackColumns, Format::Transposed, Run<Format>,
                             Format::kRounds};

}  // namespace

const Products& Products::For([[maybe_unused]] int64_t dtype) {
#ifdef ASCEND_OPS_AMX
  if (dtype == kBfloat16 && HasAmx()) return kAmxProducts;
#endif
#ifdef ASCEND_OPS_BFLOAT16
  if (dtype == kBfloat16 && HasBfloat16Products()) return kProducts<Bfloat16Format>;
#endif
  return kProducts<Float32Format>;
}

}  // namespace ascend_ops::ASCEND_OPS_ISA
