// Products of 16-bit matrices on a cube core: global memory -> L1 -> L0A and L0B -> L0C -> global
// memory. The caller owns L1. The L0 buffers are doubled here, so that the four pipes overlap.
#pragma once

#include <type_traits>

#include "common/slots.h"

namespace ascend_ops::attention {

// A matrix in L1, as strips of 16 columns, each `height` rows tall. `height` is a multiple of 16.
template <typename T>
struct L1Matrix {
  LocalTensor<T> data;
  uint32_t height;

  // What lies below and to the right. `col` is a multiple of 16; for an operand, `row` is too.
  __aicore__ inline L1Matrix From(uint32_t row, uint32_t col = 0) const {
    return {data[col * height + row * kFractalCols], height};
  }
};

// Loads rows that lie `pitch` elements apart, with zeros up to a multiple of 16 columns. Row r
// becomes row r * spread of `to`.
template <typename T>
__aicore__ inline void LoadMatrix(const L1Matrix<T>& to, const GlobalTensor<T>& from, uint32_t rows,
                                  uint32_t cols, int64_t pitch, uint32_t spread = 1) {
  constexpr int64_t kMaxPitch = 65535;
  const bool pitch_fits = pitch >= cols && pitch <= kMaxPitch;
  AscendC::Nd2NzParams copy;
  copy.ndNum = 1;
  copy.nValue = pitch_fits ? rows : 1;
  copy.dValue = cols;
  copy.srcNdMatrixStride = 0;
  copy.srcDValue = pitch_fits ? pitch : cols;
  copy.dstNzC0Stride = to.height;
  copy.dstNzNStride = spread;
  copy.dstNzMatrixStride = 0;
  for (uint32_t row = 0; row < rows; row += copy.nValue) {
    AscendC::DataCopy(to.From(row * spread).data, from[row * pitch], copy);
  }
}

// A ring of equal slots in L1. Fill a slot with LoadMatrix, and multiply from it while in use.
template <typename T, uint32_t kSlots>
class L1Ring {
 public:
  __aicore__ inline L1Ring(AscendC::TPipe& pipe, uint32_t slot_elements, uint32_t slots = kSlots)
      : flags_(pipe, slots), slot_elements_(slot_elements) {
    if (slots) data_ = Reserve<TPosition::A1, T>(pipe, slots * slot_elements * sizeof(T));
  }

  __aicore__ inline L1Matrix<T> BeginFill(uint32_t rows) { return At(flags_.BeginFill(), rows); }
  __aicore__ inline void EndFill() { flags_.EndFill(); }
  __aicore__ inline L1Matrix<T> BeginUse(uint32_t rows) { return At(flags_.BeginUse(), rows); }
  __aicore__ inline void EndUse() { flags_.EndUse(); }
  __aicore__ inline void Close(AscendC::TPipe& pipe) { flags_.Close(pipe); }

 private:
  __aicore__ inline L1Matrix<T> At(uint32_t slot, uint32_t rows) const {
    return {data_[slot * slot_elements_], RoundUp(rows, kFractalRows)};
  }

  Slots<HardEvent::MTE2_MTE1, HardEvent::MTE1_MTE2, kSlots> flags_;
  LocalTensor<T> data_;
  uint32_t slot_elements_;
};

// How the operands of an [m, n] product lie in L1.
enum class Form {
  kAB,   // [m, k] and [k, n]
  kABt,  // [m, k] and [n, k]
  kAtB,  // [k, m] and [k, n]
};

// Any sizes from 1 up. What lies past them in an operand has no effect.
struct Shape {
  uint32_t m, n, k;
};

// Which part of a product's depth a call has. Only a result of one tile may come in several.
struct DepthPart {
  bool first = true, last = true;
};

// Rows of a result that lie `pitch` elements apart in global memory.
template <typename Out>
struct RowRun {
  GlobalTensor<Out> first;
  uint32_t rows, pitch;
};

// A result whose rows are all one run.
template <typename Out>
struct EvenRows {
  GlobalTensor<Out> first;
  uint32_t pitch;

  // The run that starts at `row`, of at most `most` rows.
  __aicore__ inline RowRun<Out> Locate(uint32_t row, uint32_t most) const {
    return {first[static_cast<uint64_t>(row) * pitch], most, pitch};
  }
};

// Results are stored by rows, as float or rounded to T. A row is written up to a multiple of 16
// columns, and what lies past n is undefined.
template <typename T>
class Matmul {
 public:
  static constexpr uint32_t kTileSide = 128;
  static constexpr uint32_t kTileElements = kTileSide * kTileSide;  // Half of each L0 buffer.

  __aicore__ inline explicit Matmul(AscendC::TPipe& pipe)
      : operands_(pipe),
        products_(pipe),
        a_(Reserve<TPosition::A2, T>(pipe, kL0OperandBytes)),
        b_(Reserve<TPosition::B2, T>(pipe, kL0OperandBytes)),
        c_(Reserve<TPosition::CO1, float>(pipe, kL0ProductBytes)) {}

  template <Form kForm, typename Out>
  __aicore__ inline void StoreProduct(const GlobalTensor<Out>& to, uint32_t pitch,
                                      const L1Matrix<T>& a, const L1Matrix<T>& b, Shape shape) {
    StoreProduct(kForm, EvenRows<Out>{to, pitch}, a, b, shape);
  }

  // `to` has Locate, like EvenRows. Each run of rows is stored by an instruction of its own.
  template <typename Rows>
  __aicore__ inline void StoreProduct(Form form, const Rows& to, const L1Matrix<T>& a,
                                      const L1Matrix<T>& b, Shape shape, DepthPart part = {}) {
    for (uint32_t row = 0; row < shape.m; row += kTileSide) {
      for (uint32_t col = 0; col < shape.n; col += kTileSide) {
        const Shape tile{Lesser(shape.m - row, kTileSide), Lesser(shape.n - col, kTileSide),
                         shape.k};
        if (part.first) product_slot_ = products_.BeginFill();
        const LocalTensor<float> product = c_[product_slot_ * kTileElements];
        MultiplyTile(form, product, form == Form::kAtB ? a.From(0, row) : a.From(row),
                     form == Form::kABt ? b.From(col) : b.From(0, col), tile, part.first);
        if (!part.last) return;
        products_.EndFill();
        products_.BeginUse();
        for (uint32_t done = 0; done < tile.m;) {
          const auto run = to.Locate(row + done, tile.m - done);
          StoreRun(run, col, product[done * kFractalCols], tile);
          done += run.rows;
        }
        products_.EndUse();
      }
    }
  }

  __aicore__ inline void Close(AscendC::TPipe& pipe) {
    operands_.Close(pipe);
    products_.Close(pipe);
  }

 private:
  static constexpr uint32_t kFractalElements = kFractalRows * kFractalCols;
  static constexpr uint32_t kTileFractals = kTileElements / kFractalElements;
  // With fewer fractals of output, the hardware does not order chained multiplications itself.
  static constexpr uint32_t kMinChainedFractals = 10;

  __aicore__ inline void MultiplyTile(Form form, const LocalTensor<float>& product,
                                      const L1Matrix<T>& a, const L1Matrix<T>& b, Shape tile,
                                      bool clears) {
    const uint32_t m_fractals = DivideUp(tile.m, kFractalRows);
    const uint32_t n_fractals = DivideUp(tile.n, kFractalRows);
    const uint32_t step = kTileFractals / Greater(m_fractals, n_fractals) * kFractalRows;
    const bool a_turned = form == Form::kAtB, b_turned = form == Form::kABt;
    for (uint32_t at = 0; at < tile.k; at += step) {
      const uint32_t depth = Lesser(tile.k - at, step), k_fractals = DivideUp(depth, kFractalRows);
      const uint32_t slot = operands_.BeginFill() * kTileElements;
      // L0A holds the fractals of [m, k] by rows. L0B holds those of [k, n] by rows, each of them
      // transposed.
      Feed(a_[slot], a_turned ? a.From(at) : a.From(0, at), m_fractals, k_fractals, a_turned,
           a_turned);
      Feed(b_[slot], b_turned ? b.From(0, at) : b.From(at), k_fractals, n_fractals, b_turned,
           !b_turned);
      operands_.EndFill();
      operands_.BeginUse();
      AscendC::MmadParams mmad;
      mmad.m = Greater<uint32_t>(tile.m, 2);  // With 1, the cube would read A as a flat vector.
      mmad.n = tile.n;
      mmad.k = depth;
      mmad.cmatrixInitVal = clears && at == 0;
      AscendC::Mmad(product, a_[slot], b_[slot], mmad);
      if ((tile.m / kFractalRows) * (tile.n / kFractalRows) < kMinChainedFractals) {
        AscendC::PipeBarrier<PIPE_M>();
      }
      operands_.EndUse();
    }
  }

  // Copies `lines` lines of `length` fractals, which run `down` the source's strips or across them.
  __aicore__ inline void Feed(const LocalTensor<T>& to, const L1Matrix<T>& from, uint32_t lines,
                              uint32_t length, bool down, bool transpose) const {
    const bool adjacent = down && length * kFractalRows == from.height;
    const uint32_t line_elements = kFractalRows * (down ? from.height : kFractalCols);
    AscendC::LoadData2DParams load;
    load.repeatTimes = adjacent ? lines * length : length;
    load.srcStride = down ? 1 : from.height / kFractalRows;
    load.ifTranspose = transpose;
    for (uint32_t line = 0; line < (adjacent ? 1 : lines); ++line) {
      AscendC::LoadData(to[line * length * kFractalElements], from.data[line * line_elements],
                        load);
    }
  }

  // Fixpipe's source may start at any multiple of 64 bytes, which is any row of a strip.
  template <typename Out>
  __aicore__ inline void StoreRun(const RowRun<Out>& to, uint32_t col,
                                  const LocalTensor<float>& first_row, Shape tile) const {
    AscendC::FixpipeParamsV220 store;
    store.nSize = RoundUp(tile.n, kFractalCols);
    store.mSize = to.rows;
    store.srcStride = RoundUp(tile.m, kFractalRows);
    store.dstStride = to.pitch;
    if constexpr (!std::is_same_v<Out, float>) {
      store.quantPre = std::is_same_v<Out, half> ? QuantMode_t::F322F16 : QuantMode_t::F322BF16;
    }
    AscendC::Fixpipe(to.first[col], first_row, store);
  }

  Slots<HardEvent::MTE1_M, HardEvent::M_MTE1> operands_;
  Slots<HardEvent::M_FIX, HardEvent::FIX_M> products_;
  LocalTensor<T> a_, b_;
  LocalTensor<float> c_;
  uint32_t product_slot_ = 0;
};

}  // namespace ascend_ops::attention
