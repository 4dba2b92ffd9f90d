// The cube core's part of a block: two products for the vector cores, and three from their results,
// which it adds to the gradients' sums. The three come a block late, so that neither side waits.
//
// A product is cut into jobs whose operands fit L1, and each job is loaded while the one before it
// is multiplied. All go through one loop, since each call is inlined and the code must stay small.
#pragma once

#include "attention/backward/operands.h"

namespace ascend_ops::attention::backward {

// In the order of a turn of the loop. The first two are of a block, and the last three of the block
// before it. The pause is a job without work, which keeps the wait for the vector cores from coming
// ahead of the products that they need next.
enum Product : uint32_t { kScores, kGradWeights, kPause, kGradKey, kGradQuery, kGradValue };

// The part of a block's product that starts at `row` and `col`.
struct Job {
  const Block* block;
  Product product;
  uint32_t row, col;
  Shape shape;
};

__aicore__ inline const Gradient& GradientOf(const Tiling& t, Product product) {
  return product == kGradKey ? t.grad_key : product == kGradQuery ? t.grad_query : t.grad_value;
}

// Where a job's rows go: a square in the slot, the queries' sums, or the keys' sums, page by page.
struct JobRows {
  const Tiling& tiling;
  const Job& job;

  __aicore__ inline RowRun<float> Locate(uint32_t row, uint32_t most) const {
    const Block& block = *job.block;
    if (job.product < kPause) {
      const Slot slot = SlotOf(tiling, AscendC::GetBlockIdx(), block.slot);
      const DeviceAddress square = job.product == kScores ? slot.scores : slot.grad_weights;
      return {ArrayAt<float>(square)[(job.row + row) * block.pitch + job.col], most, block.pitch};
    }
    const Sequence& sequence = block.sequence;
    const Gradient& gradient = GradientOf(tiling, job.product);
    const bool of_keys = job.product != kGradQuery;
    KeyRun run{sequence.query_batch, sequence.first_query + block.query + row, most};
    if (of_keys) run = LocateKeys(tiling.problem, sequence, block.key + row, most);
    // A table may name one page twice.
    if (tiling.page_uses && of_keys) AscendC::PipeBarrier<PIPE_FIX>();
    return {SumsOf(gradient, run.batch, of_keys ? block.key_head : block.head, run.token)[job.col],
            run.keys, gradient.pitch};
  }
};

template <typename T>
class CubeKernel {
 public:
  __aicore__ inline CubeKernel(const Tiling& tiling, AscendC::TPipe& pipe)
      : t_(tiling),
        p_(tiling.problem),
        pipe_(pipe),
        operands_(tiling, pipe),
        matmul_(pipe),
        loaded_(pipe.AllocEventID<HardEvent::MTE2_MTE1>()) {}

  __aicore__ inline void Run() {
    BlockWalk walk(t_, AscendC::GetBlockIdx());
    Block blocks[3];  // A job that is still to be multiplied may be of the third.
    const Block* block = nullptr;
    bool more = true;
    for (uint32_t at = 0; more || ready_.job.product != kPause; at = at == 2 ? 0 : at + 1) {
      const Block* earlier = block;
      more = more && walk.Next(blocks[at]);
      block = more ? &blocks[at] : nullptr;
      for (uint32_t product = kScores; product <= kGradValue; ++product) {
        CutIntoJobs(product < kPause ? block : earlier, static_cast<Product>(product));
      }
    }
    pipe_.ReleaseEventID<HardEvent::MTE2_MTE1>(loaded_);
    matmul_.Close(pipe_);
  }

 private:
  struct LoadedJob {
    Job job;
    L1Matrix<T> operands[2];
    Form form;
  };

  __aicore__ inline uint32_t WidthOf(Product product) const {
    return product == kGradWeights || product == kGradValue ? p_.value_width : p_.width;
  }

  // A square is cut by queries and keys, and a gradient by columns. No job splits the depth.
  __aicore__ inline void CutIntoJobs(const Block* block, Product product) {
    const uint32_t width = WidthOf(product);
    Shape whole{1, 1, 0};
    uint32_t most_rows = kSide, most_cols = kPieceCols;
    if (product != kPause && !block) return;
    if (product < kPause) {
      whole = {block->rows, block->keys, width};
      most_rows = RowsThatFit(kSmallElements, width);
      most_cols = RowsThatFit(kLargeElements, width);
    } else if (product == kGradQuery) {
      if (!block->to_queries) return;
      whole = {block->rows, width, block->keys};
    } else if (product != kPause) {
      if (!block->to_keys) return;
      whole = {block->keys, width, block->rows};
    }
    for (uint32_t col = 0; col < whole.n; col += most_cols) {
      for (uint32_t row = 0; row < whole.m; row += most_rows) {
        const Shape shape{Lesser(whole.m - row, most_rows), Lesser(whole.n - col, most_cols),
                          whole.k};
        Push({block, product, row, col, shape});
      }
    }
  }

  // Loads a job, and multiplies the one before it.
  __aicore__ inline void Push(const Job& job) {
    const bool after_pause = ready_.job.product == kPause;
    if (!after_pause) {
      AscendC::WaitFlag<HardEvent::MTE2_MTE1>(loaded_);
      Order<HardEvent::MTE1_MTE2>();  // All jobs before the ready one have left L1.
    } else if (job.product > kPause) {
      WeightsStored(job.block->slot).Wait();
      // Even one core's atomic additions may pass each other.
      if (t_.sharing != Sharing::kByBlock) AscendC::PipeBarrier<PIPE_FIX>();
    }
    LoadedJob next{job};
    if (job.product != kPause) {
      Load(next);
      AscendC::SetFlag<HardEvent::MTE2_MTE1>(loaded_);
    }
    if (!after_pause) Multiply(ready_, job.product == kPause);
    ready_ = next;
  }

  __aicore__ inline void Load(LoadedJob& next) {
    const Job& job = next.job;
    const Block& block = *job.block;
    const Shape& shape = job.shape;
    const bool square = job.product < kPause;
    Piece pieces[2];
    if (square) {
      const bool scores = job.product == kScores;
      pieces[0] = {scores ? Input::kQueries : Input::kGradOut, job.row, shape.m, 0, shape.k};
      pieces[1] = {scores ? Input::kKeys : Input::kValues, job.col, shape.n, 0, shape.k};
      next.form = IsTransposed(p_, pieces[1].input) ? Form::kAB : Form::kABt;
    } else {
      const Input factors = job.product == kGradValue ? Input::kGradOut
                            : job.product == kGradKey ? Input::kQueries
                            : NeedsFiniteKeys(block)  ? Input::kFiniteKeys
                                                      : Input::kKeys;
      pieces[0] = {job.product == kGradValue ? Input::kWeights : Input::kGradScores, 0, block.rows,
                   0, block.keys};
      pieces[1] = {factors, 0, shape.k, job.col, shape.n};
      next.form = job.product != kGradQuery ? Form::kAtB
                  : p_.key_transposed       ? Form::kABt
                                            : Form::kAB;
      next.job.shape.n = RoundUp(shape.n, kFractalCols);  // What is stored is added.
    }
    for (uint32_t i = 0; i < 2; ++i) {
      next.operands[i] = operands_.Fetch(block, pieces[i], square == (i == 1));
    }
  }

  __aicore__ inline void Multiply(const LoadedJob& ready, bool ends_squares) {
    const Job& job = ready.job;
    if (job.product > kPause) AscendC::SetAtomicAdd<float>();
    matmul_.StoreProduct(ready.form, JobRows{t_, job}, ready.operands[0], ready.operands[1],
                         job.shape);
    if (job.product > kPause) AscendC::SetAtomicNone();
    if (job.product < kPause && ends_squares)
      ProductsStored(job.block->slot).template Signal<PIPE_FIX>();
  }

  const Tiling& t_;
  const Problem& p_;
  AscendC::TPipe& pipe_;
  L1Operands<T> operands_;
  Matmul<T> matmul_;
  AscendC::TEventID loaded_;
  LoadedJob ready_{{nullptr, kPause}};
};

}  // namespace ascend_ops::attention::backward
