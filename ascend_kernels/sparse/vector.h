// The vector cores' part: each takes half the rows of its cube core's tiles from the workspace,
// scales them, adds the bias and rounds. It is a kernel for RunPipeline.
#pragma once

#include "common/copy.h"
#include "sparse/tiling.h"
#include "torch_ascend_ops/convert.h"
#include "torch_ascend_ops/detail/rows.h"

namespace ascend_ops::sparse {

template <typename Out>
class VectorKernel {
 public:
  // Rows [row, row + rows) of a tile. A core with no rows in a tile still takes part in its flags,
  // through one step that stores nothing.
  struct Step {
    Tile tile;
    uint32_t row, rows;
    bool first, last, stores;
  };

  __aicore__ inline VectorKernel(GM_ADDR workspace, GM_ADDR x_scale, GM_ADDR weight_scale,
                                 GM_ADDR bias, GM_ADDR out, const Tiling& tiling)
      : t_(tiling),
        walk_(tiling, AscendC::GetBlockIdx() / 2),
        workspace_(Global<int32_t>(workspace)),
        x_scale_(Global<float>(x_scale)),
        weight_scale_(Global<float>(weight_scale)),
        bias_(bias),
        out_(Global<Out>(out)) {}

  __aicore__ inline bool Next(Step& step) {
    step.first = row_ == end_;
    if (step.first) {
      if (!walk_.Next(tile_)) return false;
      const uint32_t share = DivideUp(tile_.rows, 2);
      row_ = AscendC::GetSubBlockIdx() * share;
      end_ = Lesser(row_ + share, tile_.rows);
    }
    step.tile = tile_;
    step.row = row_;
    step.rows = Lesser(t_.vector_rows, end_ - row_);
    row_ += step.rows;
    step.last = row_ == end_;
    step.stores = step.rows > 0;
    return true;
  }

  __aicore__ inline void CopyIn(const Step& step, const Buffer& in) {
    const Tile& tile = step.tile;
    if (step.first) SlotFilled(tile.slot).Wait();
    Load(At<int32_t>(in), workspace_[tile.workspace_offset + step.row * tile.padded_cols],
         Run(step.rows * tile.padded_cols));
    if (step.last) SlotRead(tile.slot).template Signal<PIPE_MTE2>();
    if (!step.stores) return;

    Load(At<float>(in, t_.vector.weight_scale), weight_scale_[tile.col], Run(tile.cols));
    Load(At<float>(in, t_.vector.x_scale), x_scale_[(tile.row + step.row) * t_.x_scale_step],
         Run(XScales(step)));
    if (t_.has_bias) {
      const uint32_t words = t_.bias_dtype == kFloat32 ? 2 : 1;
      Load(At<uint16_t>(in, t_.vector.bias), Global<uint16_t>(bias_)[tile.col * words],
           Run(tile.cols * words));
    }
  }

  __aicore__ inline void Compute(const Step& step, const Buffer& in, const Buffer& out,
                                 const Buffer& scratch) {
    if (!step.stores) return;
    const uint32_t rows = step.rows, cols = step.tile.cols, count = rows * step.tile.padded_cols;
    const Lines<> y{WideResult(At<Out>(out), At<float>(scratch)), step.tile.padded_cols};
    AscendC::Cast(y.data, At<int32_t>(in), AscendC::RoundMode::CAST_RINT, count);
    const LocalTensor<float> x_scale = At<float>(scratch, t_.vector.x_scale_blocks);
    SpreadOverBlocks(x_scale, At<float>(in, t_.vector.x_scale), XScales(step));

    Apply<Binary::kMul>(y, y, {At<float>(in, t_.vector.weight_scale), 0}, rows, cols);
    Apply<Binary::kMul>(y, y, {x_scale, t_.x_scale_step * kBlockFloats, 0}, rows, cols);
    if (t_.has_bias) Apply<Binary::kAdd>(y, y, {WideBias(in, scratch, cols), 0}, rows, cols);
    Narrow(At<Out>(out), y.data, count);
  }

  __aicore__ inline void CopyOut(const Step& step, const Buffer& out) {
    const Tile& tile = step.tile;
    Store(out_[(tile.row + step.row) * t_.n + tile.col], At<Out>(out),
          {step.rows, tile.cols, t_.n, tile.padded_cols});
  }

 private:
  __aicore__ inline uint32_t XScales(const Step& step) const {
    return t_.x_scale_step == 0 ? 1 : step.rows;
  }

  __aicore__ inline LocalTensor<float> WideBias(const Buffer& in, const Buffer& scratch,
                                                uint32_t cols) const {
    const uint32_t at = t_.vector.bias;
    const LocalTensor<float> work = At<float>(scratch, t_.vector.wide_bias);
    if (t_.bias_dtype == kFloat32) return At<float>(in, at);
    if (t_.bias_dtype == kFloat16) return Widen(At<half>(in, at), work, cols);
    return Widen(At<bfloat16_t>(in, at), work, cols);
  }

  const Tiling& t_;
  TileWalk walk_;
  GlobalTensor<int32_t> workspace_;
  GlobalTensor<float> x_scale_, weight_scale_;
  GM_ADDR bias_;
  GlobalTensor<Out> out_;
  Tile tile_{};
  uint32_t row_ = 0, end_ = 0;
};

}  // namespace ascend_ops::sparse
