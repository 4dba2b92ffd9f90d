// The cube core's part of a block: two products for the vector cores, and three from their results,
// which it adds to the gradients' sums. The three come a block late, so that neither side waits.
#pragma once

#include "attention/backward/walk.h"
#include "attention/matmul.h"

namespace ascend_ops::attention::backward {

template <typename T>
class CubeKernel {
 public:
  __aicore__ inline CubeKernel(const Tiling& tiling, AscendC::TPipe& pipe)
      : t_(tiling),
        p_(tiling.problem),
        pipe_(pipe),
        operands_(pipe, kOperandElements),
        squares_(pipe, kLongestSide * kLongestSide),
        matmul_(pipe) {}

  __aicore__ inline void Run() {
    BlockWalk<CubeKernel>(t_, AscendC::GetBlockIdx(), *this).Run();
    if (pending_.rows) AddGradients(pending_);
    operands_.Close(pipe_);
    squares_.Close(pipe_);
    matmul_.Close(pipe_);
  }

  __aicore__ inline void Work(const Block& block) {
    StoreProducts(block);
    if (pending_.rows) AddGradients(pending_);
    pending_ = block;
  }

 private:
  static constexpr uint32_t kOperandSlots = 3, kSquareSlots = 2;
  static_assert((kOperandSlots * kOperandElements + kSquareSlots * kLongestSide * kLongestSide) *
                    sizeof(T) <=
                kL1Bytes);

  // Here and below, each load is issued as soon as a slot is sure to come free for it.
  __aicore__ inline void StoreProducts(const Block& block) {
    const Slot slot = SlotOf(t_, AscendC::GetBlockIdx(), block.slot);
    LoadQueryRows(block, p_.query, p_.width);
    LoadKeyRows(block, p_.key, p_.width);
    LoadQueryRows(block, t_.dense_grad_out, p_.value_width);
    StoreSquare(block, slot.scores, p_.width);
    LoadKeyRows(block, p_.value, p_.value_width);
    StoreSquare(block, slot.grad_weights, p_.value_width);
    ProductsStored(block.slot).template Signal<PIPE_FIX>();
  }

  __aicore__ inline void StoreSquare(const Block& block, DeviceAddress square, uint32_t width) {
    const L1Matrix<T> rows = operands_.BeginUse(block.rows), keys = operands_.BeginUse(block.keys);
    matmul_.template StoreProduct<Form::kABt>(ArrayAt<float>(square), block.pitch, rows, keys,
                                              {block.rows, block.keys, width});
    operands_.EndUse();
    operands_.EndUse();
  }

  __aicore__ inline void AddGradients(const Block& block) {
    const Slot slot = SlotOf(t_, AscendC::GetBlockIdx(), block.slot);
    if (block.to_keys) LoadQueryRows(block, t_.dense_grad_out, p_.value_width);
    WeightsStored(block.slot).Wait();
    if (block.to_keys) LoadSquare(block, slot.scores);
    LoadSquare(block, slot.grad_weights);
    if (block.to_keys) LoadQueryRows(block, p_.query, p_.width);
    if (NeedsFiniteKeys(block)) {
      LoadMatrix(operands_.BeginFill(block.keys), ArrayAt<T>(slot.keys), block.keys, p_.width,
                 t_.grad_key.pitch);
      operands_.EndFill();
    } else if (block.to_queries) {
      LoadKeyRows(block, p_.key, p_.width);
    }

    // Even one core's atomic additions may pass each other.
    if (t_.sharing != Sharing::kByBlock) AscendC::PipeBarrier<PIPE_FIX>();
    if (block.to_keys) {
      AddToKeyRows(block, t_.grad_value, squares_.BeginUse(block.rows));
      squares_.EndUse();
    }
    const L1Matrix<T> grad_scores = squares_.BeginUse(block.rows);
    if (block.to_keys) AddToKeyRows(block, t_.grad_key, grad_scores);
    if (block.to_queries) AddToQueryRows(block, grad_scores);
    squares_.EndUse();
  }

  __aicore__ inline void AddToKeyRows(const Block& block, const Gradient& gradient,
                                      const L1Matrix<T>& square) {
    const Sequence& sequence = block.sequence;
    const GlobalTensor<float> sums = SumsOf(gradient, p_.key_bounds ? 0 : sequence.index,
                                            block.key_head, sequence.first_slot + block.key);
    matmul_.template AddProduct<Form::kAtB>(sums, gradient.pitch, square,
                                            operands_.BeginUse(block.rows),
                                            {block.keys, gradient.pitch, block.rows});
    operands_.EndUse();
  }

  __aicore__ inline void AddToQueryRows(const Block& block, const L1Matrix<T>& grad_scores) {
    const Gradient& gradient = t_.grad_query;
    const GlobalTensor<float> sums = SumsOf(gradient, block.sequence.query_batch, block.head,
                                            block.sequence.first_query + block.query);
    matmul_.template AddProduct<Form::kAB>(sums, gradient.pitch, grad_scores,
                                           operands_.BeginUse(block.keys),
                                           {block.rows, gradient.pitch, block.keys});
    operands_.EndUse();
  }

  __aicore__ inline void LoadQueryRows(const Block& block, const Operand& operand, uint32_t width) {
    const GlobalTensor<T> first = RowOf<T>(operand, block.sequence.query_batch, block.head,
                                           block.sequence.first_query + block.query);
    LoadMatrix(operands_.BeginFill(block.rows), first, block.rows, width, operand.token_stride);
    operands_.EndFill();
  }

  __aicore__ inline void LoadKeyRows(const Block& block, const Operand& operand, uint32_t width) {
    const L1Matrix<T> to = operands_.BeginFill(block.keys);
    for (uint32_t row = 0; row < block.keys;) {
      const KeyRun run = LocateKeys(p_, block.sequence, block.key + row, block.keys - row);
      LoadMatrix(to.From(row), RowOf<T>(operand, run.batch, block.key_head, run.token), run.keys,
                 width, operand.token_stride);
      row += run.keys;
    }
    operands_.EndFill();
  }

  __aicore__ inline void LoadSquare(const Block& block, DeviceAddress square) {
    const L1Matrix<T> to = squares_.BeginFill(block.rows);
    const uint32_t upper = UpperHalf(block.rows);
    LoadMatrix(to, ArrayAt<T>(square), upper, block.keys, block.pitch);
    LoadMatrix(to.From(upper), ArrayAt<T>(square)[2 * upper * block.pitch], block.rows - upper,
               block.keys, block.pitch);
    squares_.EndFill();
  }

  const Tiling& t_;
  const Problem& p_;
  AscendC::TPipe& pipe_;
  L1Ring<T, kOperandSlots> operands_;
  L1Ring<T, kSquareSlots> squares_;
  Matmul<T> matmul_;
  Block pending_{};
};

}  // namespace ascend_ops::attention::backward
