// What the forward's cores agree on: the sizes of its tiles, and the layout of its workspace.
#pragma once

#include "attention/problem.h"
#include "common/handover.h"

namespace ascend_ops::attention::forward {

constexpr uint32_t kPanelRows = 128;
constexpr uint32_t kCoreRows = kPanelRows / 2;  // A vector core's half of a panel.
constexpr uint32_t kMaxPanels = 2;              // That share one load of keys and values.

// A step's second product comes this many steps after its first. The vector cores work in between.
constexpr uint32_t kLag = 2;
constexpr uint32_t kSlots = kLag + 1;

// A sequence of few queries has its keys split over the cores. Its queries times its splits are at
// most kMaxPartials.
constexpr int64_t kMaxPartials = 32;
constexpr int64_t kLeastSplitKeys = 1024;

// What the forward can return for each row, in this order.
enum Statistic : uint32_t { kLse, kMaxScore, kWeightSum, kStatistics };

struct Tiling {
  Problem problem;
  Operand out;
  DeviceAddress statistics[kStatistics];
  uint32_t statistic_count;  // 1 or all.

  // A cube core has kSlots of each. A row of probabilities overwrites its own products.
  DeviceAddress products;  // [panel_rows, step_keys] floats: q . k
  DeviceAddress outputs;   // [panel_rows, value_pitch] floats: probabilities times values
  // The results of splits, [splits, heads, queries] for one sequence after another.
  DeviceAddress partial_out;      // Rows of value_pitch floats.
  DeviceAddress partial_softmax;  // Every row's sum, and then every row's maximum.
  int64_t partials;               // How many there is room for, for each head.

  int64_t band_heads;   // Key heads that are worked on at one time, so as to stay in L2.
  uint32_t panels;      // Of a task.
  uint32_t panel_rows;  // The most that a panel has.
  uint32_t step_keys;
  uint32_t value_pitch;
  uint32_t tile_floats;  // What a vector core takes at a time.
  uint32_t pass_floats;  // The part of that which a program takes at a time.
  uint32_t output_buffers;
  uint32_t scratch_bytes;
};

__host__ __aicore__ inline int64_t PartialRows(const Tiling& t) {
  return t.partials * t.problem.heads;
}

// Whether a task has one panel, whose steps spans.h puts together.
__host__ __aicore__ inline bool UsesSpans(const Problem& p) {
  return p.blocks.queries || p.mask_blocks.queries ||
         (p.block_table && (p.key_transposed || p.value_transposed));
}

// The rows of `pitch` floats that a vector core takes at a time. Their statistics start on a block.
__host__ __aicore__ inline uint32_t ChunkRows(uint32_t tile_floats, uint32_t pitch) {
  return Lesser(tile_floats / pitch / kBlockFloats * kBlockFloats, kCoreRows);
}

__aicore__ inline GlobalTensor<float> ProductsAt(const Tiling& t, int64_t core, uint32_t slot) {
  return ArrayAt<float>(t.products)[(core * kSlots + slot) * t.panel_rows * t.step_keys];
}

// Rows lie 2 * step_keys apart.
template <typename T>
__aicore__ inline GlobalTensor<T> ProbabilitiesAt(const Tiling& t, int64_t core, uint32_t slot) {
  return ArrayAt<T>(t.products)[(core * kSlots + slot) * t.panel_rows * t.step_keys * 2];
}

__aicore__ inline GlobalTensor<float> OutputsAt(const Tiling& t, int64_t core, uint32_t slot) {
  return ArrayAt<float>(t.outputs)[(core * kSlots + slot) * t.panel_rows * t.value_pitch];
}

// No flag frees a slot. Probabilities are ready only once the vector cores have read all that lies
// kSlots steps back, and the cube core has waited for them before it comes round again.
__aicore__ inline Handover ProductsReady(uint32_t slot) { return Handover(slot); }
__aicore__ inline Handover ProbabilitiesReady(uint32_t slot) { return Handover(kSlots + slot); }
__aicore__ inline Handover OutputsReady(uint32_t slot) { return Handover(2 * kSlots + slot); }
static_assert(3 * kSlots <= Handover::kFlags);

}  // namespace ascend_ops::attention::forward
