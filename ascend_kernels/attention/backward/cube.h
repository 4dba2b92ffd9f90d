// The cube core's part of a block: two products for the vector cores, and three from their results,
// which it adds to the gradients' sums. The three come a block late, so that neither side waits.
// Products and loads are made in loops, since each call is inlined and the code must stay small.
#pragma once

#include "attention/backward/walk.h"
#include "attention/matmul.h"

namespace ascend_ops::attention::backward {

// Where a product's rows go: the sums of a block's queries, or those of its keys, page by page.
struct SumRows {
  const Tiling& tiling;
  const Block& block;
  const Gradient& gradient;
  bool of_keys;

  __aicore__ inline RowRun<float> Locate(uint32_t row, uint32_t most) const {
    const Sequence& sequence = block.sequence;
    KeyRun run{sequence.query_batch, sequence.first_query + block.query + row, most};
    if (of_keys) run = LocateKeys(tiling.problem, sequence, block.key + row, most);
    // A table may name one page twice.
    if (tiling.page_uses && of_keys) AscendC::PipeBarrier<PIPE_FIX>();
    return {SumsOf(gradient, run.batch, of_keys ? block.key_head : block.head, run.token), run.keys,
            gradient.pitch};
  }
};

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
    BlockWalk walk(t_, AscendC::GetBlockIdx());
    Block block, pending;
    for (bool more = true, any_pending = false; more; any_pending = true) {
      more = walk.Next(block);
      if (more) StoreProducts(block);
      if (any_pending) AddGradients(pending);
      if (more) pending = block;
    }
    operands_.Close(pipe_);
    squares_.Close(pipe_);
    matmul_.Close(pipe_);
  }

 private:
  static constexpr uint32_t kOperandSlots = 3, kSquareSlots = 2;
  static_assert((kOperandSlots * kOperandElements + kSquareSlots * kLongestSide * kLongestSide) *
                    sizeof(T) <=
                kL1Bytes);

  // In the order in which the two products for the vector cores take them.
  enum Input : uint32_t { kQueries, kKeys, kGradOut, kValues, kFiniteKeys };

  // Here and below, each load is issued as soon as a slot is sure to come free for it.
  __aicore__ inline void StoreProducts(const Block& block) {
    const Slot slot = SlotOf(t_, AscendC::GetBlockIdx(), block.slot);
    uint32_t loaded = 0;
    for (uint32_t product = 0; product < 2; ++product) {
      for (; loaded < kOperandSlots + product; ++loaded) Load(block, static_cast<Input>(loaded));
      const bool scores = product == 0,
                 transposed = scores ? p_.key_transposed : p_.value_transposed;
      const uint32_t width = scores ? p_.width : p_.value_width;
      const L1Matrix<T> rows = operands_.BeginUse(block.rows);
      const L1Matrix<T> keys = operands_.BeginUse(transposed ? width : block.keys);
      const EvenRows<float> to{ArrayAt<float>(scores ? slot.scores : slot.grad_weights),
                               block.pitch};
      matmul_.StoreProduct(transposed ? Form::kAB : Form::kABt, to, rows, keys,
                           {block.rows, block.keys, width});
      operands_.EndUse();
      operands_.EndUse();
    }
    ProductsStored(block.slot).template Signal<PIPE_FIX>();
  }

  // Product 0 is for grad_value, 1 for grad_key and 2 for grad_query.
  __aicore__ inline void AddGradients(const Block& block) {
    const uint32_t first = block.to_keys ? 0 : 2, end = block.to_queries ? 3 : 2;
    const Input keys = NeedsFiniteKeys(block) ? kFiniteKeys : kKeys;
    for (uint32_t product = first; product < end; ++product) {
      if (product == Greater(first, 1u)) LoadSquares(block);
      Load(block, product == 0 ? kGradOut : product == 1 ? kQueries : keys);
    }

    // Even one core's atomic additions may pass each other.
    if (t_.sharing != Sharing::kByBlock) AscendC::PipeBarrier<PIPE_FIX>();
    AscendC::SetAtomicAdd<float>();
    L1Matrix<T> square;
    for (uint32_t product = first; product < end; ++product) {
      const bool of_keys = product < 2, transposed = !of_keys && p_.key_transposed;
      const Gradient& gradient = product == 0 ? t_.grad_value
                                 : of_keys    ? t_.grad_key
                                              : t_.grad_query;
      const uint32_t depth = of_keys ? block.rows : block.keys;
      if (of_keys || product == first) square = squares_.BeginUse(block.rows);
      matmul_.StoreProduct(of_keys      ? Form::kAtB
                           : transposed ? Form::kABt
                                        : Form::kAB,
                           SumRows{t_, block, gradient, of_keys}, square,
                           operands_.BeginUse(transposed ? p_.width : depth),
                           {of_keys ? block.keys : block.rows, gradient.pitch, depth});
      operands_.EndUse();
      if (product == 0 || product + 1 == end) squares_.EndUse();
    }
    AscendC::SetAtomicNone();
  }

  // Transposed keys or values stay so in L1. The walk has made their runs start on strips.
  __aicore__ inline void Load(const Block& block, Input input) {
    const Sequence& sequence = block.sequence;
    const bool of_queries = input == kQueries || input == kGradOut;
    const uint32_t count = of_queries ? block.rows : block.keys;
    const uint32_t width = input == kGradOut || input == kValues ? p_.value_width : p_.width;
    const Operand from = input == kQueries   ? p_.query
                         : input == kKeys    ? p_.key
                         : input == kGradOut ? t_.dense_grad_out
                         : input == kValues  ? p_.value
                                             : FiniteKeysOf(t_, AscendC::GetBlockIdx(), block);
    const bool transposed =
        !of_queries && (input == kValues ? p_.value_transposed : p_.key_transposed);
    const L1Matrix<T> to = operands_.BeginFill(transposed ? width : count);
    for (uint32_t done = 0; done < count;) {
      KeyRun run{sequence.query_batch, of_queries ? sequence.first_query + block.query : 0, count};
      if (input == kKeys || input == kValues) {
        run = LocateKeys(p_, sequence, block.key + done, count - done);
      }
      LoadMatrix(transposed ? to.From(0, done) : to.From(done),
                 RowOf<T>(from, run.batch, of_queries ? block.head : block.key_head, run.token),
                 transposed ? width : run.keys, transposed ? run.keys : width,
                 transposed ? from.column_stride : from.token_stride);
      done += run.keys;
    }
    operands_.EndFill();
  }

  // Waits for the vector cores, and loads p if the block needs it, and grad_score.
  __aicore__ inline void LoadSquares(const Block& block) {
    const Slot slot = SlotOf(t_, AscendC::GetBlockIdx(), block.slot);
    const uint32_t upper = UpperHalf(block.rows);
    WeightsStored(block.slot).Wait();
    for (uint32_t square = block.to_keys ? 0 : 1; square < 2; ++square) {
      const GlobalTensor<T> from = ArrayAt<T>(square == 0 ? slot.scores : slot.grad_weights);
      const L1Matrix<T> to = squares_.BeginFill(block.rows);
      for (uint32_t row = 0; row < block.rows; row += upper) {
        LoadMatrix(to.From(row), from[2 * row * block.pitch], Lesser(block.rows - row, upper),
                   block.keys, block.pitch);
      }
      squares_.EndFill();
    }
  }

  const Tiling& t_;
  const Problem& p_;
  AscendC::TPipe& pipe_;
  L1Ring<T, kOperandSlots> operands_;
  L1Ring<T, kSquareSlots> squares_;
  Matmul<T> matmul_;
};

}  // namespace ascend_ops::attention::backward
