// What the host decides for the backward, and how the workspace is laid out.
#pragma once

#include "attention/sequence.h"
#include "common/handover.h"

namespace ascend_ops::attention::backward {

constexpr uint32_t kSide = 256;            // Queries and keys are cut into square blocks.
constexpr uint32_t kCoreRows = kSide / 2;  // The most that a vector core has of one block.

// Which blocks go to one core. Blocks add into the gradients' sums, whose bits repeat only if a
// single core makes each sum.
enum class Sharing : uint32_t {
  kByBlock,
  kByKeyHead,  // A sequence's key head, with its query heads.
  kByLine,     // Each block is done twice: in its column for the keys, in its row for the queries.
};

// A gradient, and the float sums that it is rounded from.
struct Gradient {
  Operand result;
  int64_t batch, heads, tokens;  // Of `result`, in which a cache's pages may be joined.
  DeviceAddress sums;            // Contiguous [batch, heads, tokens, pitch].
  int64_t batch_rows,
      head_rows;  // Of the sums, from one of the input's entries or heads to the next.
  uint32_t width;
  uint32_t pitch;  // The width, rounded up to what the cube stores.
};

// One of a program's sums. An axis of size 1 has stride 0.
struct ProgramSum {
  Operand to;
  uint32_t by_diagonal;
  uint32_t kept;  // If it sums over queries: its place among those that do, which are kept in UB.
};

struct Tiling {
  Problem problem;
  Operand out, grad_out;
  Operand dense_grad_out;  // In the workspace.
  DeviceAddress lse, grad_lse, weight_sums, delta;
  Gradient grad_query, grad_key, grad_value;  // Their sums are adjacent, in this order.
  int64_t sum_floats;                         // Of all three.
  DeviceAddress slots;
  uint32_t slot_square_floats, slot_key_floats;
  Sharing sharing;
  uint32_t turn_length;  // The consecutive blocks, lines or key heads that go to one core.
  // If not 0, an int32 for each page: 2 if it is used more than once. Such a page's keys go not to
  // the core that has their column, but to the one that has their region of the cache.
  DeviceAddress page_uses;
  uint32_t one_region;  // Whether a region is a key head's whole cache, or else kSide tokens.
  // If not 0, blocks are dealt out by weight. Each core gets a share in each of `rounds`.
  DeviceAddress row_weights;  // An int32 for each of the grid's `rows` that the band crosses.
  int64_t rows, rounds;
  uint32_t step_floats;  // Of each square, in one step of a vector core.
  uint32_t sum_count, kept_sums;
  ProgramSum sums[kMaxProgramSums];
};

__aicore__ inline int64_t OnGrid(int64_t index) { return index & -int64_t{kSide}; }

// The cells of the grid that a range of queries or keys lies in. It is not empty.
__host_aicore__ inline int64_t CellsOf(const Range& range) {
  return (range.end - 1) / kSide - range.begin / kSide + 1;
}

__aicore__ inline GlobalTensor<float> SumsOf(const Gradient& gradient, int64_t batch, int64_t head,
                                             int64_t token) {
  const int64_t row = batch * gradient.batch_rows + head * gradient.head_rows + token;
  return ArrayAt<float>(gradient.sums)[row * gradient.pitch];
}

// A cube core passes blocks to its vector cores through two slots, in turn. A slot has:
//   scores         q . k, and then p
//   grad_weights   grad_out . v, and then grad_score
//   keys           the block's keys with zeros for NaN and infinity, if it may hide any
// A vector core takes half of the rows, and packs its 16-bit results at the start of that half.
constexpr uint32_t kSlots = 2;

__aicore__ inline uint32_t UpperHalf(uint32_t rows) { return DivideUp(rows, 2); }

struct Slot {
  DeviceAddress scores, grad_weights, keys;
};

__host_aicore__ inline int64_t SlotFloats(const Tiling& t) {
  return 2 * int64_t{t.slot_square_floats} + t.slot_key_floats;
}

__aicore__ inline Slot SlotOf(const Tiling& t, int64_t cube_core, uint32_t slot) {
  const DeviceAddress start = t.slots + (cube_core * kSlots + slot) * SlotFloats(t) * sizeof(float);
  const uint32_t square_bytes = t.slot_square_floats * sizeof(float);
  return {start, start + square_bytes, start + 2 * square_bytes};
}

// No flag frees a slot: the cube core is the last to read it, and the first to write it again.
__aicore__ inline Handover ProductsStored(uint32_t slot) { return Handover(slot); }
__aicore__ inline Handover WeightsStored(uint32_t slot) { return Handover(kSlots + slot); }

}  // namespace ascend_ops::attention::backward
