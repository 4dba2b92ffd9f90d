// The operands of a block's products in L1. Each is a piece of a tensor, which stays until its
// buffer is needed for another. So a core that goes along a row of blocks loads its queries and
// grad_out only once, and grad_score serves two products.
#pragma once

#include "attention/backward/walk.h"
#include "attention/matmul.h"

namespace ascend_ops::attention::backward {

enum class Input : uint32_t {
  kQueries,
  kGradOut,
  kKeys,
  kValues,
  kFiniteKeys,  // This and the next two are in the block's slot.
  kWeights,
  kGradScores,
};

// Part of a block's input, as if that were not transposed. `row` and `col` are multiples of 64.
struct Piece {
  Input input;
  uint32_t row, rows, col, cols;
};

// L1 has two large buffers, for squares, keys and values, and a few small ones for the rest. A
// small one holds 64 rows of the widest input, or 128 columns of any. A large one holds twice that.
constexpr uint32_t kSmallElements = kSide / 4 * kMaxAscendKeyWidth;
constexpr uint32_t kLargeElements = 2 * kSmallElements;
constexpr uint32_t kPieceCols = 128;
static_assert(kSmallElements >= kSide * kPieceCols && kLargeElements >= kSide * kSide);
// Narrow inputs leave room for more small buffers, in which keys stay until grad_query needs them.
constexpr uint32_t kNarrowWidth = 96;

// The rows of a piece that has whole rows of `width`: a block's, or a half or a quarter of them.
__aicore__ inline uint32_t RowsThatFit(uint32_t elements, uint32_t width) {
  return width <= elements / kSide ? kSide : width <= 2 * elements / kSide ? kSide / 2 : kSide / 4;
}

__aicore__ inline bool IsTransposed(const Problem& p, Input input) {
  if (input == Input::kValues) return p.value_transposed;
  return (input == Input::kKeys || input == Input::kFiniteKeys) && p.key_transposed;
}

template <typename T>
class L1Operands {
 public:
  __aicore__ inline L1Operands(const Tiling& tiling, AscendC::TPipe& pipe)
      : t_(tiling),
        p_(tiling.problem),
        data_(Reserve<TPosition::A1, T>(pipe, kElements * sizeof(T))),
        narrow_(Greater(p_.width, p_.value_width) <= kNarrowWidth) {}

  // Loads the piece unless it is there. It replaces the piece that was fetched the longest ago, so
  // none of this product's or the last one's. The caller orders loads against multiplications.
  __aicore__ inline L1Matrix<T> Fetch(const Block& block, const Piece& piece, bool large) {
    if (narrow_ && piece.input == Input::kKeys) large = false;
    const uint32_t end = large ? kLargeBuffers : narrow_ ? kMostBuffers : kBuffers;
    const uint64_t name = NameOf(block, piece);
    uint32_t chosen = large ? 0 : kLargeBuffers;
    for (uint32_t i = chosen + 1; i < end; ++i) {
      if (names_[chosen] != name && (names_[i] == name || ages_[i] < ages_[chosen])) chosen = i;
    }
    ages_[chosen] = ++fetches_;
    const bool transposed = IsTransposed(p_, piece.input);
    const L1Matrix<T> to{data_[StartOf(chosen)],
                         RoundUp(transposed ? piece.cols : piece.rows, kFractalRows)};
    if (names_[chosen] != name) Load(to, block, piece, transposed);
    names_[chosen] = name;
    return to;
  }

 private:
  static constexpr uint32_t kLargeBuffers = 2, kBuffers = 5, kMostBuffers = 7;
  static constexpr uint32_t kElements = 2 * kLargeElements + 3 * kSmallElements;
  static_assert(kElements * sizeof(T) <= kL1Bytes);
  static_assert(2 * kSide * kSide + 5 * kSide * kNarrowWidth <= kElements);

  __aicore__ inline uint32_t StartOf(uint32_t buffer) const {
    const uint32_t large = Lesser(buffer, kLargeBuffers), small = buffer - large;
    return narrow_ ? kSide * (large * kSide + small * kNarrowWidth)
                   : large * kLargeElements + small * kSmallElements;
  }

  // Never 0. Two pieces with one name hold the same, since their columns decide their rows.
  __aicore__ inline static uint64_t NameOf(const Block& block, const Piece& piece) {
    const uint64_t version = piece.input <= Input::kGradOut ? block.rows_number : block.number;
    const uint32_t place = (piece.row / 64 << 4 | piece.col / 64) << 10 | piece.cols;
    return (version << 3 | static_cast<uint32_t>(piece.input)) << 16 | place;
  }

  // A square's batch entries are the halves that the two vector cores have packed.
  __aicore__ inline Operand SourceOf(const Block& block, Input input) const {
    if (input == Input::kFiniteKeys) return FiniteKeysOf(t_, AscendC::GetBlockIdx(), block);
    if (input < Input::kFiniteKeys) {
      return input == Input::kQueries   ? p_.query
             : input == Input::kGradOut ? t_.dense_grad_out
             : input == Input::kKeys    ? p_.key
                                        : p_.value;
    }
    const Slot slot = SlotOf(t_, AscendC::GetBlockIdx(), block.slot);
    return {input == Input::kWeights ? slot.scores : slot.grad_weights,
            2 * UpperHalf(block.rows) * block.pitch, 0, block.pitch, 1};
  }

  // The piece's rows from `done` on that lie evenly apart.
  __aicore__ inline KeyRun RunOf(const Block& block, const Piece& piece, uint32_t done) const {
    const Sequence& sequence = block.sequence;
    const uint32_t row = piece.row + done, left = piece.rows - done;
    if (piece.input <= Input::kGradOut) {
      return {sequence.query_batch, sequence.first_query + block.query + row, left};
    }
    if (piece.input <= Input::kValues) return LocateKeys(p_, sequence, block.key + row, left);
    if (piece.input == Input::kFiniteKeys) return {0, row, left};
    return {done > 0, 0, Lesser(left, UpperHalf(block.rows))};
  }

  // Transposed keys or values stay so in L1. The walk has made their runs start on strips.
  __aicore__ inline void Load(const L1Matrix<T>& to, const Block& block, const Piece& piece,
                              bool transposed) const {
    const Operand from = SourceOf(block, piece.input);
    const int64_t head = piece.input <= Input::kGradOut ? block.head : block.key_head;
    const int64_t first_col = transposed ? piece.col * from.column_stride : piece.col;
    for (uint32_t done = 0; done < piece.rows;) {
      const KeyRun run = RunOf(block, piece, done);
      LoadMatrix(transposed ? to.From(0, done) : to.From(done),
                 RowOf<T>(from, run.batch, head, run.token)[first_col],
                 transposed ? piece.cols : run.keys, transposed ? run.keys : piece.cols,
                 transposed ? from.column_stride : from.token_stride);
      done += run.keys;
    }
  }

  const Tiling& t_;
  const Problem& p_;
  LocalTensor<T> data_;
  bool narrow_;
  uint64_t names_[kMostBuffers] = {}, ages_[kMostBuffers] = {}, fetches_ = 0;
};

}  // namespace ascend_ops::attention::backward
