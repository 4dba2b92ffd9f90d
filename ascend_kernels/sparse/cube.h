// The cube core's part: global memory -> L1 -> L0A and L0B -> L0C -> the workspace, with every
// buffer doubled so that the four pipes overlap.
#pragma once

#include "common/copy.h"
#include "common/slots.h"
#include "sparse/tiling.h"

namespace ascend_ops::sparse {

class CubeKernel {
 public:
  __aicore__ inline CubeKernel(GM_ADDR x, GM_ADDR packed, GM_ADDR index, GM_ADDR workspace,
                               const Tiling& tiling, AscendC::TPipe& pipe)
      : t_(tiling),
        pipe_(pipe),
        x_(Global<int8_t>(x)),
        packed_(Global<int8_t>(packed)),
        index_(Global<uint8_t>(index)),
        workspace_(Global<int32_t>(workspace)),
        blocks_(DivideUp(tiling.k, kBlockCols)),
        first_block_(FirstBlock()),
        stage_x_bytes_(tiling.stage_blocks * tiling.tile_rows * kBlockCols),
        stage_weight_rows_(tiling.stage_blocks * tiling.tile_cols),
        l1_(pipe, 2),
        l0_(pipe, 2),
        l0c_(pipe, tiling.tile_rows * tiling.tile_cols <= kHalfL0C ? 2 : 1) {
    l1_x_ = Reserve<TPosition::A1, int8_t>(pipe, 2 * stage_x_bytes_);
    l1_values_ = Reserve<TPosition::B1, int8_t>(pipe, 2 * stage_weight_rows_ * kRowValues);
    l1_index_ = Reserve<TPosition::B1, uint8_t>(pipe, 2 * stage_weight_rows_ * kRowIndexBytes);
    l0_x_ = Reserve<TPosition::A2, int8_t>(pipe, kL0OperandBytes);
    l0_values_ = Reserve<TPosition::B2, int8_t>(pipe, kL0OperandBytes);
    l0_product_ = Reserve<TPosition::CO1, int32_t>(pipe, kL0ProductBytes);
    // A weight that is read once would only push other data out of L2.
    if (t_.row_tiles == 1) packed_.SetL2CacheHint(AscendC::CacheMode::CACHE_MODE_DISABLE);
  }

  __aicore__ inline void Run() {
    TileWalk walk(t_, AscendC::GetBlockIdx());
    Stage next{};
    bool more = Advance(walk, next);
    if (more) LoadStage(next);
    while (more) {
      // The next load is issued first, even across tiles, so that it never queues behind the rest.
      const Stage stage = next;
      more = Advance(walk, next);
      if (more) LoadStage(next);
      MultiplyStage(stage);
      if (stage.last) HandOver(stage.tile);
    }
    for (uint32_t slot = 0; slot < slots_used_; ++slot) SlotRead(slot).Wait();
    l1_.Close(pipe_);
    l0_.Close(pipe_);
    l0c_.Close(pipe_);
  }

 private:
  static constexpr uint32_t kHalfL0 = kL0OperandBytes / 2;
  static constexpr uint32_t kHalfL0C = kL0ProductBytes / 2 / sizeof(int32_t);
  static constexpr int64_t kMaxStride = 65535;  // Of the copy instructions, in their own units.
  // With fewer fractals of output, the hardware does not order chained multiplications itself.
  static constexpr uint32_t kMinChainedFractals = 10;

  // Blocks [begin, end) of K, for one tile.
  struct Stage {
    Tile tile;
    uint32_t begin, end;
    bool first, last = true;
  };

  // Cores that share a tile of the weight start at different stages and wrap around, so that each
  // fetches a part from HBM and finds the rest in L2. The sums are integers, so any order will do.
  __aicore__ inline uint32_t FirstBlock() const {
    if (t_.band_tiles == 1) return 0;
    const uint32_t core = AscendC::GetBlockIdx(), stages = DivideUp(blocks_, t_.stage_blocks);
    const uint32_t stage = core % t_.band_tiles * stages / t_.band_tiles + core / t_.band_tiles;
    return stage % stages * t_.stage_blocks;
  }

  __aicore__ inline bool Advance(TileWalk& walk, Stage& stage) const {
    stage.first = stage.last;
    stage.begin = stage.first ? first_block_ : stage.end % blocks_;
    stage.end = Lesser(stage.begin + t_.stage_blocks, blocks_);
    stage.last = stage.end % blocks_ == first_block_;
    return !stage.first || walk.Next(stage.tile);
  }

  __aicore__ inline void LoadStage(const Stage& stage) {
    const uint32_t slot = l1_.BeginFill(), rows = slot * stage_weight_rows_;
    LoadX(l1_x_[slot * stage_x_bytes_], stage);
    LoadWeight(l1_values_[rows * kRowValues], packed_, kRowValues, stage);
    LoadWeight(l1_index_[rows * kRowIndexBytes], index_, kRowIndexBytes, stage);
    l1_.EndFill();
  }

  // Into L1 as [columns / 32, padded_rows, 32]. The padding rows are never written, and only reach
  // rows of the product that are never stored.
  __aicore__ inline void LoadX(const LocalTensor<int8_t>& l1, const Stage& stage) const {
    const Tile& tile = stage.tile;
    const uint32_t first = stage.begin * kBlockCols, end = stage.end * kBlockCols;
    const bool pitch_fits = t_.x_pitch >= t_.k && t_.x_pitch <= kMaxStride;
    AscendC::Nd2NzParams copy;
    copy.ndNum = 1;
    copy.nValue = pitch_fits ? tile.rows : 1;
    copy.dValue = Lesser(end, t_.k) - first;
    copy.srcNdMatrixStride = 0;
    copy.srcDValue = pitch_fits ? t_.x_pitch : t_.k;
    copy.dstNzC0Stride = tile.padded_rows;
    copy.dstNzNStride = 1;
    copy.dstNzMatrixStride = 0;
    for (uint32_t row = 0; row < tile.rows; row += copy.nValue) {
      AscendC::DataCopy(l1[row * kBlockBytes], x_[(tile.row + row) * t_.x_pitch + first], copy);
    }
    // The cube unit is only given whole blocks of K. The copy pads with zeros to 32 columns.
    if (const uint32_t padded = RoundUp(t_.k, kBlockBytes); padded < end) {
      AscendC::InitConstValue(l1[(padded - first) * tile.padded_rows].ReinterpretCast<int16_t>(),
                              AscendC::InitConstValueParams<int16_t>(1, tile.padded_rows, 0, 0));
    }
  }

  // Into L1 as [blocks, padded_cols, row_bytes], which is the stored order.
  template <typename T>
  __aicore__ inline void LoadWeight(const LocalTensor<T>& l1, const GlobalTensor<T>& gm,
                                    uint32_t row_bytes, const Stage& stage) const {
    const int64_t pitch = RoundUp(t_.n, kFractalRows) * row_bytes;
    const uint32_t blocks = stage.end - stage.begin, bytes = stage.tile.padded_cols * row_bytes;
    const int64_t gap = (pitch - bytes) / kBlockBytes;
    const bool gap_fits = gap <= kMaxStride;
    const AscendC::DataCopyParams copy(gap_fits ? blocks : 1, bytes / kBlockBytes,
                                       gap_fits ? gap : 0, 0);
    for (uint32_t block = 0; block < blocks; block += copy.blockCount) {
      const int64_t offset = (stage.begin + block) * pitch + stage.tile.col * row_bytes;
      AscendC::DataCopy(l1[block * bytes], gm[offset], copy);
    }
  }

  __aicore__ inline void MultiplyStage(const Stage& stage) {
    const uint32_t slot = l1_.BeginUse();
    for (uint32_t block = stage.begin; block < stage.end; block += t_.step_blocks) {
      const uint32_t blocks = Lesser(t_.step_blocks, stage.end - block);
      Feed(stage.tile, slot, block - stage.begin, blocks);
      if (block + blocks == stage.end) l1_.EndUse();
      Multiply(stage.tile, blocks, stage.first && block == stage.begin);
    }
  }

  // From L1 to L0. L0A holds x with the fractals of 16 rows side by side, L0B the values in their
  // stored order, and a hidden buffer that mirrors L0B their index.
  __aicore__ inline void Feed(const Tile& tile, uint32_t l1_slot, uint32_t first, uint32_t blocks) {
    const uint32_t l0 = l0_.BeginFill() * kHalfL0, cols = blocks * kBlockCols;
    const uint32_t x = l1_slot * stage_x_bytes_ + first * kBlockCols * tile.padded_rows;
    AscendC::LoadData2DParams load_x;
    load_x.repeatTimes = cols / kBlockBytes;
    load_x.srcStride = tile.padded_rows / kFractalRows;
    for (uint32_t row = 0; row < tile.padded_rows; row += kFractalRows) {
      AscendC::LoadData(l0_x_[l0 + row * cols], l1_x_[x + row * kBlockBytes], load_x);
    }
    const uint32_t row = l1_slot * stage_weight_rows_ + first * tile.padded_cols;
    AscendC::LoadData2DParams load_weight;
    load_weight.repeatTimes = blocks * tile.padded_cols / kFractalRows;
    AscendC::LoadDataWithSparse(l0_values_[l0], l1_values_[row * kRowValues],
                                l1_index_[row * kRowIndexBytes], load_weight);
    l0_.EndFill();
  }

  __aicore__ inline void Multiply(const Tile& tile, uint32_t blocks, bool first) {
    if (first) product_slot_ = l0c_.BeginFill();
    const uint32_t l0 = l0_.BeginUse() * kHalfL0;
    AscendC::MmadParams mmad;
    mmad.m = tile.padded_rows;  // Never 1, which would select a mode that sparsity lacks.
    mmad.n = tile.padded_cols;
    mmad.k = blocks * kBlockCols;
    mmad.cmatrixInitVal = first;
    AscendC::MmadWithSparse(l0_product_[product_slot_ * kHalfL0C], l0_x_[l0], l0_values_[l0], mmad);
    if ((mmad.m / kFractalRows) * (mmad.n / kFractalRows) < kMinChainedFractals) {
      AscendC::PipeBarrier<PIPE_M>();
    }
    l0_.EndUse();
  }

  __aicore__ inline void HandOver(const Tile& tile) {
    l0c_.EndFill();
    if (slots_used_ == kWorkspaceSlots) {
      SlotRead(tile.slot).Wait();
    } else {
      ++slots_used_;
    }
    AscendC::FixpipeParamsV220 store;
    store.nSize = tile.padded_cols;
    store.mSize = tile.rows;
    store.srcStride = tile.padded_rows;
    store.dstStride = tile.padded_cols;
    const uint32_t slot = l0c_.BeginUse();
    AscendC::Fixpipe(workspace_[tile.workspace_offset], l0_product_[slot * kHalfL0C], store);
    l0c_.EndUse();
    SlotFilled(tile.slot).Signal<PIPE_FIX>();
  }

  const Tiling& t_;
  AscendC::TPipe& pipe_;
  GlobalTensor<int8_t> x_, packed_;
  GlobalTensor<uint8_t> index_;
  GlobalTensor<int32_t> workspace_;
  uint32_t blocks_, first_block_, stage_x_bytes_, stage_weight_rows_;

  Slots<HardEvent::MTE2_MTE1, HardEvent::MTE1_MTE2> l1_;
  Slots<HardEvent::MTE1_M, HardEvent::M_MTE1> l0_;
  Slots<HardEvent::M_FIX, HardEvent::FIX_M> l0c_;
  LocalTensor<int8_t> l1_x_, l1_values_, l0_x_, l0_values_;
  LocalTensor<uint8_t> l1_index_;
  LocalTensor<int32_t> l0_product_;
  uint32_t product_slot_ = 0, slots_used_ = 0;
};

}  // namespace ascend_ops::sparse
