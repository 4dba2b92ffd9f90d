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
  __aicore__ inline L1Ring(AscendC::TPipe& pipe, uint32_t slot_elements)
      : flags_(pipe),
        data_(Reserve<TPosition::A1, T>(pipe, kSlots * slot_elements * sizeof(T))),
        slot_elements_(slot_elements) {}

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

// Results are stored by rows, `pitch` elements apart, as float or rounded to T. A row is written up
// to a multiple of 16 columns, and what lies past n is undefined.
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
    for (uint32_t row = 0; row < shape.m; row += kTileSide) {
      const uint32_t m = Lesser(shape.m - row, kTileSide);
      for (uint32_t col = 0; col < shape.n; col += kTileSide) {
        BeginTile(m, Lesser(shape.n - col, kTileSide));
        Accumulate<kForm>(kForm == Form::kAtB ? a.From(0, row) : a.From(row),
                          kForm == Form::kABt ? b.From(col) : b.From(0, col), shape.k);
        StoreTile(to[static_cast<uint64_t>(row) * pitch + col], pitch);
      }
    }
  }

  // Adds atomically. Only a PipeBarrier<PIPE_FIX> fixes the order of one core's additions.
  template <Form kForm>
  __aicore__ inline void AddProduct(const GlobalTensor<float>& to, uint32_t pitch,
                                    const L1Matrix<T>& a, const L1Matrix<T>& b, Shape shape) {
    AscendC::SetAtomicAdd<float>();
    StoreProduct<kForm>(to, pitch, a, b, shape);
    AscendC::SetAtomicNone();
  }

  // One tile in steps, for operands that arrive in parts: BeginTile, Accumulate once or more, then
  // StoreTile. With m and n rounded up to 16, the tile has at most kTileElements.
  __aicore__ inline void BeginTile(uint32_t m, uint32_t n) {
    tile_ = c_[products_.BeginFill() * kTileElements];
    m_ = m;
    n_ = n;
    tile_is_empty_ = true;
  }

  template <Form kForm>
  __aicore__ inline void Accumulate(const L1Matrix<T>& a, const L1Matrix<T>& b, uint32_t k) {
    const uint32_t m_fractals = DivideUp(m_, kFractalRows), n_fractals = DivideUp(n_, kFractalRows);
    const uint32_t step = kTileFractals / Greater(m_fractals, n_fractals) * kFractalRows;
    for (uint32_t at = 0; at < k; at += step) {
      const uint32_t depth = Lesser(k - at, step), k_fractals = DivideUp(depth, kFractalRows);
      const uint32_t slot = operands_.BeginFill() * kTileElements;
      // L0A holds the fractals of [m, k] by rows. L0B holds those of [k, n] by rows, each of them
      // transposed.
      if constexpr (kForm == Form::kAtB) {
        Feed<true>(a_[slot], a.From(at), m_fractals, k_fractals, true);
      } else {
        Feed<false>(a_[slot], a.From(0, at), m_fractals, k_fractals, false);
      }
      if constexpr (kForm == Form::kABt) {
        Feed<true>(b_[slot], b.From(0, at), k_fractals, n_fractals, false);
      } else {
        Feed<false>(b_[slot], b.From(at), k_fractals, n_fractals, true);
      }
      operands_.EndFill();
      Multiply(depth);
    }
  }

  template <typename Out>
  __aicore__ inline void StoreTile(const GlobalTensor<Out>& to, uint32_t pitch) {
    products_.EndFill();
    AscendC::FixpipeParamsV220 store;
    store.nSize = RoundUp(n_, kFractalCols);
    store.mSize = m_;
    store.srcStride = RoundUp(m_, kFractalRows);
    store.dstStride = pitch;
    if constexpr (!std::is_same_v<Out, float>) {
      store.quantPre = std::is_same_v<Out, half> ? QuantMode_t::F322F16 : QuantMode_t::F322BF16;
    }
    products_.BeginUse();
    AscendC::Fixpipe(to, tile_, store);
    products_.EndUse();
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

  // Copies `lines` lines of `length` fractals, which run down the source's strips or across them.
  template <bool kDown>
  __aicore__ inline void Feed(const LocalTensor<T>& to, const L1Matrix<T>& from, uint32_t lines,
                              uint32_t length, bool transpose) const {
    const bool adjacent = kDown && length * kFractalRows == from.height;
    AscendC::LoadData2DParams load;
    load.repeatTimes = adjacent ? lines * length : length;
    load.srcStride = kDown ? 1 : from.height / kFractalRows;
    load.ifTranspose = transpose;
    for (uint32_t line = 0; line < (adjacent ? 1 : lines); ++line) {
      const uint32_t at = line * kFractalRows;
      AscendC::LoadData(to[line * length * kFractalElements],
                        (kDown ? from.From(0, at) : from.From(at)).data, load);
    }
  }

  __aicore__ inline void Multiply(uint32_t depth) {
    const uint32_t slot = operands_.BeginUse() * kTileElements;
    AscendC::MmadParams mmad;
    mmad.m = Greater<uint32_t>(m_, 2);  // With 1, the cube would read A as a flat vector.
    mmad.n = n_;
    mmad.k = depth;
    mmad.cmatrixInitVal = tile_is_empty_;
    AscendC::Mmad(tile_, a_[slot], b_[slot], mmad);
    if ((m_ / kFractalRows) * (n_ / kFractalRows) < kMinChainedFractals) {
      AscendC::PipeBarrier<PIPE_M>();
    }
    operands_.EndUse();
    tile_is_empty_ = false;
  }

  Slots<HardEvent::MTE1_M, HardEvent::M_MTE1> operands_;
  Slots<HardEvent::M_FIX, HardEvent::FIX_M> products_;
  LocalTensor<T> a_, b_;
  LocalTensor<float> c_, tile_;
  uint32_t m_ = 0, n_ = 0;
  bool tile_is_empty_ = true;
};

}  // namespace ascend_ops::attention
