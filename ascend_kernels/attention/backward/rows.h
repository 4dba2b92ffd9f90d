// The vector kernels before and after the blocks. They go through whole tensors, and need no
// lengths: outside the sequences lse is -inf, and the sums stay zero.
#pragma once

#include "attention/backward/select.h"
#include "attention/backward/tiling.h"
#include "common/pipeline.h"
#include "torch_ascend_ops/convert.h"
#include "torch_ascend_ops/detail/rows.h"

namespace ascend_ops::attention::backward {

constexpr uint32_t kTileFloats = 8192;
constexpr uint32_t kTileRows = 128;  // At most.

// Cuts this core's share of a gradient's rows into tiles, each within one head.
class RowTiles {
 public:
  struct Step {
    int64_t index;  // Among all rows.
    int64_t batch, head, token;
    uint32_t rows;
    bool stores;
  };

  __aicore__ inline RowTiles(const Gradient& shape, uint32_t most_rows)
      : shape_(shape),
        left_(ShareOfThisCore(shape.batch * shape.heads * shape.tokens)),
        tile_rows_(Lesser(most_rows, kTileRows)),
        batch_(left_.begin / shape.tokens / shape.heads),
        head_(left_.begin / shape.tokens % shape.heads),
        token_(left_.begin % shape.tokens) {}

  __aicore__ inline bool Next(Step& step) {
    if (left_.begin == left_.end) return false;
    const uint32_t rows = Lesser(Lesser(Length(left_), shape_.tokens - token_), tile_rows_);
    step = {left_.begin, batch_, head_, token_, rows, true};
    left_.begin += rows;
    token_ += rows;
    if (token_ == shape_.tokens) token_ = 0, ++head_;
    if (head_ == shape_.heads) head_ = 0, ++batch_;
    return true;
  }

 private:
  const Gradient& shape_;
  Range left_;
  int64_t tile_rows_, batch_, head_, token_;  // The last three are those of the next row.
};

// Zeroes this core's share of the sums, a tile at a time.
class Clearing {
 public:
  __aicore__ inline Clearing(const Tiling& tiling, AscendC::TPipe& pipe)
      : sums_(ArrayAt<float>(tiling.grad_query.sums)),
        zeros_(Reserve<TPosition::VECCALC, float>(pipe, kTileFloats * sizeof(float))),
        lines_(ShareOfThisCore(tiling.sum_floats / kLineFloats)) {
    AscendC::Duplicate(zeros_, 0.0f, kTileFloats);
    Order<HardEvent::V_MTE3>();
  }

  __aicore__ inline bool Done() const { return lines_.begin == lines_.end; }

  __aicore__ inline void ClearTile() {
    const uint32_t lines = Lesser<int64_t>(Length(lines_), kTileFloats / kLineFloats);
    Store(sums_[lines_.begin * kLineFloats], zeros_, Run(lines * kLineFloats));
    lines_.begin += lines;
  }

 private:
  static constexpr uint32_t kLineFloats = kLineBytes / sizeof(float);

  GlobalTensor<float> sums_;
  LocalTensor<float> zeros_;
  Range lines_;
};

// A kernel for RunPipeline: delta = grad_out . out - grad_lse, and a dense copy of grad_out. Both
// are zero where lse is -inf, since such a row's gradients may be NaN. Both gradients are divided
// by weight_sums first, and delta takes grad_out as rounded, which is how the cube will see it.
template <typename T>
class Delta : public RowTiles {
 public:
  __aicore__ inline static BufferSizes Buffers() {
    return {kWeightSums + kColumnBytes, kCopy + kTileBytes, kWork + 3 * kTileRows * kBlockBytes};
  }

  __aicore__ inline Delta(const Tiling& tiling, Clearing& clearing)
      : RowTiles(tiling.grad_query, kFloats / tiling.grad_value.pitch),
        t_(tiling),
        clearing_(clearing) {}

  __aicore__ inline void CopyIn(const Step& step, const Buffer& in) const {
    LoadRows(At<T>(in), t_.out, step);
    LoadRows(At<T>(in, kGradOut), t_.grad_out, step);
    Load(At<float>(in, kLse), ArrayAt<float>(t_.lse)[step.index], Run(step.rows));
    if (t_.grad_lse) {
      Load(At<float>(in, kGradLse), ArrayAt<float>(t_.grad_lse)[step.index], Run(step.rows));
    }
    if (t_.weight_sums) {
      Load(At<float>(in, kWeightSums), ArrayAt<float>(t_.weight_sums)[step.index], Run(step.rows));
    }
  }

  __aicore__ inline void Compute(const Step& step, const Buffer& in, const Buffer& out,
                                 const Buffer& scratch) const {
    const TileShape tile{step.rows, t_.grad_value.pitch, t_.grad_value.width, TileLayout::kNd};
    const uint32_t count = tile.rows * tile.cols;
    const LocalTensor<float> lse = At<float>(in, kLse), delta = At<float>(out);
    const LocalTensor<float> grad_lse = At<float>(in, kGradLse);
    const LocalTensor<float> terms = At<float>(scratch), work = At<float>(scratch, kWork);
    const LocalTensor<float> grad_out =
        Widen(At<T>(in, kGradOut), At<float>(scratch, kWideGradOut), count);

    const Lines<> lines{grad_out, tile.cols}, blocks{work, kBlockFloats, 0};
    if (t_.weight_sums) {
      const LocalTensor<float> factors = At<float>(in, kWeightSums);
      Invert(factors, work, step.rows);
      if (t_.grad_lse) AscendC::Mul(grad_lse, grad_lse, factors, step.rows);
      SpreadOverBlocks(work, factors, step.rows);
      Apply<Binary::kMul>(lines, lines, blocks, tile.rows, tile.cols);
    }
    // All bits of a row that sees a key are kept, and none of another.
    AscendC::Duplicate(At<int32_t>(scratch), -1, step.rows);
    ZeroWhereEqual(terms, lse, -kInfinity, work, step.rows);
    SpreadOverBlocks(work, terms, step.rows);
    Apply<Binary::kAnd>(lines, lines, blocks, tile.rows, tile.cols);
    Narrow(At<T>(out, kCopy), grad_out, count);
    if (t_.weight_sums) Widen(At<T>(out, kCopy), grad_out, count);

    AscendC::Mul(terms, Widen(At<T>(in), terms, count), grad_out, count);
    VectorBarrier();
    ReduceRows<Binary::kAdd>(delta, terms, work, tile);
    if (t_.grad_lse) {
      AscendC::Sub(delta, delta, grad_lse, step.rows);
      VectorBarrier();
    }
    ZeroWhereEqual(delta, lse, -kInfinity, work, step.rows);
  }

  __aicore__ inline void CopyOut(const Step& step, const Buffer& out) const {
    Store(ArrayAt<float>(t_.delta)[step.index], At<float>(out), Run(step.rows));
    Store(RowOf<T>(t_.dense_grad_out, step.batch, step.head, step.token), At<T>(out, kCopy),
          Run(step.rows * t_.grad_value.pitch));
    // This keeps memory busy during the next tile's arithmetic.
    for (uint32_t i = 0; i < 2; ++i) clearing_.ClearTile();
  }

 private:
  static constexpr uint32_t kFloats = 6144;  // Of a tile. This leaves UB for the zeros.
  static constexpr uint32_t kTileBytes = kFloats * sizeof(T);
  static constexpr uint32_t kColumnBytes = kTileRows * sizeof(float);
  // Offsets in bytes: in the input, the output and the scratch.
  static constexpr uint32_t kGradOut = kTileBytes, kLse = 2 * kTileBytes;
  static constexpr uint32_t kGradLse = kLse + kColumnBytes, kWeightSums = kGradLse + kColumnBytes;
  static constexpr uint32_t kCopy = kColumnBytes;
  static constexpr uint32_t kWideGradOut = (kFloats + kBankCycleFloats / 2) * sizeof(float);
  static constexpr uint32_t kWork = 2 * kWideGradOut;

  // x = 1 / x. A factor too near 1 to change grad_out becomes 1, so that it spares grad_lse too.
  __aicore__ inline void Invert(const LocalTensor<float>& x, const LocalTensor<float>& work,
                                uint32_t rows) const {
    constexpr float kNear = std::is_same_v<T, half> ? 1.0f / 4096 : 1.0f / 512;
    const LocalTensor<float> ones = work[kTileRows];
    const LocalTensor<uint8_t> near = work[2 * kTileRows].ReinterpretCast<uint8_t>();
    AscendC::Duplicate(ones, 1.0f, rows);
    AscendC::Adds(work, x, -1.0f, rows);
    VectorBarrier();
    AscendC::Abs(work, work, rows);
    AscendC::Div(x, ones, x, rows);
    VectorBarrier();
    AscendC::CompareScalar(near, work, kNear, AscendC::CMPMODE::LT, RoundUp(rows, kRepeatFloats));
    VectorBarrier();
    AscendC::Select(x, near, ones, x, AscendC::SELMODE::VSEL_TENSOR_TENSOR_MODE, rows);
    VectorBarrier();
  }

  __aicore__ inline void LoadRows(const LocalTensor<T>& to, const Operand& from,
                                  const Step& step) const {
    Load(to, RowOf<T>(from, step.batch, step.head, step.token),
         {step.rows, t_.grad_value.width, from.token_stride, t_.grad_value.pitch});
  }

  const Tiling& t_;
  Clearing& clearing_;
};

// A kernel for RunPipeline: scales a gradient's sums and rounds them.
template <typename T>
class Rounding : public RowTiles {
 public:
  __aicore__ inline static BufferSizes Buffers() {
    return {kLse + kTileRows * sizeof(float), kTileFloats * sizeof(T), kTileRows * kBlockBytes};
  }

  // With `lse`, a row whose lse is NaN becomes NaN. No block has added to a bad sequence's rows.
  __aicore__ inline Rounding(const Gradient& gradient, float scale, DeviceAddress lse = 0)
      : RowTiles(gradient, kTileFloats / gradient.pitch), g_(gradient), scale_(scale), lse_(lse) {}

  __aicore__ inline void CopyIn(const Step& step, const Buffer& in) const {
    Load(At<float>(in), ArrayAt<float>(g_.sums)[step.index * g_.pitch], Run(step.rows * g_.pitch));
    if (lse_) Load(At<float>(in, kLse), ArrayAt<float>(lse_)[step.index], Run(step.rows));
  }

  __aicore__ inline void Compute(const Step& step, const Buffer& in, const Buffer& out,
                                 const Buffer& scratch) const {
    const Lines<> sums{At<float>(in), g_.pitch};
    if (lse_) {
      const LocalTensor<float> factors = At<float>(in, kLse);
      const Lines<> blocks{At<float>(scratch), kBlockFloats, 0};
      AscendC::Maxs(factors, factors, scale_, step.rows);  // Both keep NaN.
      VectorBarrier();
      AscendC::Mins(factors, factors, scale_, step.rows);
      VectorBarrier();
      SpreadOverBlocks(blocks.data, factors, step.rows);
      Apply<Binary::kMul>(sums, sums, blocks, step.rows, g_.pitch);
    } else {
      AscendC::Muls(sums.data, sums.data, scale_, step.rows * g_.pitch);
      VectorBarrier();
    }
    Narrow(At<T>(out), sums.data, step.rows * g_.pitch);
  }

  __aicore__ inline void CopyOut(const Step& step, const Buffer& out) const {
    Store(RowOf<T>(g_.result, step.batch, step.head, step.token), At<T>(out),
          {step.rows, g_.width, g_.result.token_stride, g_.pitch});
  }

 private:
  static constexpr uint32_t kLse = kTileFloats * sizeof(float);  // In bytes.

  const Gradient& g_;
  float scale_;
  DeviceAddress lse_;
};

}  // namespace ascend_ops::attention::backward
