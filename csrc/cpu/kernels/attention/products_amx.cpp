// bfloat16 products on Intel's matrix unit.
//
// Its tiles are always whole. So it reads the left factor's rows up to a multiple of 16, and the
// sums go through a buffer, from which only the wanted ones are taken. Along the depth nothing
// spare may be read, since 0 times NaN is NaN.

#include "cpu/kernels/attention/packing.h"
#include "cpu/kernels/attention/products.h"

#ifdef ASCEND_OPS_AMX

namespace ascend_ops::ASCEND_OPS_ISA {
namespace {

constexpr int64_t kStep = 2 * kAmxRows;  // The depth of one instruction.
constexpr int64_t kBlockColumns = 2 * kLanes;

// The unit reads a left factor only by rows, so this really transposes.
Factor TransposePairs(Matrix from, Matrix room, int64_t rows, int64_t columns) {
  const Matrix to{room.data, Matrix::Pitch(CeilDiv(rows, 2))};
  for (int64_t row = 0; row < rows; row += kStep) {
    for (int64_t column = 0; column < columns; column += kLanes) {
      Floats square[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) square[i] = PairRows(from, rows, row + 2 * i, column);
      TransposeLanes(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) VectorAt(to[column + i] + row / 2) = square[i];
    }
  }
  return AsItIs(to);
}

AmxTiles<const Floats> TilesAt(const float* first, int64_t pitch) {
  return {reinterpret_cast<const Floats*>(first), pitch / kLanes};
}

class Multiplier {
 public:
  Multiplier(const Product& product, bool add, const float* kept, Prefetcher& meanwhile)
      : p_(product), add_(add), kept_(kept), meanwhile_(meanwhile) {}

  // A strip of b stays in the L1 cache while a's rows go by.
  void Run() {
    for (int64_t strip = 0; strip < p_.shape.columns; strip += kProductColumns) {
      const int64_t end = Lesser(strip + kProductColumns, p_.shape.columns);
      if (p_.shape.depth % kStep) CopyLastStep(strip, end);
      for (int64_t row = 0; row < p_.shape.rows; row += kAmxBlockRows) {
        for (int64_t column = strip; column < end; column += kBlockColumns) {
          const bool is_wide = end - column > kLanes;
          if (p_.shape.rows - row > kAmxRows) {
            is_wide ? Multiply<2, 2>(row, column) : Multiply<2, 1>(row, column);
          } else {
            is_wide ? Multiply<1, 2>(row, column) : Multiply<1, 1>(row, column);
          }
        }
      }
    }
    Deliver();
  }

 private:
  // Fills b's rows up with zeros. Those of a have them already.
  void CopyLastStep(int64_t begin, int64_t end) {
    const int64_t first = p_.shape.depth / kStep * kStep;
    for (int64_t i = 0, row = first; i < kAmxRows; ++i, row += 2) {
      for (int64_t at = begin; at < end; at += kLanes) {
        VectorAt(last_step_[i] + at - begin) =
            row < p_.shape.depth ? VectorAt(p_.b[row] + at) : Floats{};
      }
    }
  }

  template <int kHigh, int kWide>
  void Multiply(int64_t row, int64_t column) {
    using Block = AmxBlock<kHigh, kWide>;
    const int64_t a_pitch = p_.a.row_stride, depth = p_.shape.depth;
    const float* a = p_.a.data + row * a_pitch;
    const Matrix b = p_.b.From(0, column);
    Block::Clear();
    int64_t at = 0;
    for (; at + kStep <= depth; at += kStep) {
      Block::AddProduct(TilesAt(a + at / 2, a_pitch), TilesAt(b[at], 2 * b.pitch));
    }
    if (at < depth) {
      Block::AddProduct(TilesAt(a + at / 2, a_pitch),
                        TilesAt(last_step_[0] + column % kProductColumns, kProductColumns));
    }
    // While the unit works on this block, vectors finish the one before.
    meanwhile_.Step();
    Deliver();
    Block::Store(AmxTiles<Floats>{sums_[0], 2});
    waiting_ = {row, column, Lesser<int64_t>(kAmxBlockRows, p_.shape.rows - row), kWide};
  }

  void Deliver() const {
    const Matrix c = p_.c.From(waiting_.row, waiting_.column);
    const float scale = p_.scale;
    for (int64_t v = 0; v < waiting_.vectors; ++v) {
      const auto update = [&, rows = waiting_.rows](const auto& with) ASCEND_OPS_INLINE_LAMBDA {
#pragma GCC unroll 4
        for (int64_t r = 0; r < rows; ++r) with(VectorAt(c[r] + v * kLanes), sums_[r][v] * scale);
      };
      if (add_) {
        const Floats kept = kept_ ? VectorAt(kept_ + waiting_.column + v * kLanes) : Splat(1.0f);
        update([=](Floats& to, Floats sum) { to = MulAdd(to, kept, sum); });
      } else {
        update([](Floats& to, Floats sum) { to = sum; });
      }
    }
  }

  const Product& p_;
  const bool add_;
  const float* kept_;
  Prefetcher& meanwhile_;
  struct {
    int64_t row, column, rows, vectors;
  } waiting_{};  // The block that is in sums_.
  Floats sums_[kAmxBlockRows][2];
  alignas(Floats) float last_step_[kAmxRows][kProductColumns];
};

void Run(const Product& product, bool add, const float* kept, Prefetcher& meanwhile) {
  Multiplier(product, add, kept, meanwhile).Run();
}

}  // namespace

const Products kAmxProducts{RoundRows, RoundColumns, TransposePairs, Run, /*rounds=*/true};

}  // namespace ascend_ops::ASCEND_OPS_ISA

#endif
