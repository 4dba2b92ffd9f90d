// What the forward's cores agree on: the sizes of its tiles, and the layout of its workspace.
#pragma once

#include "attention/problem.h"
#include "common/handover.h"

namespace ascend_ops::attention::forward {

constexpr uint32_t kPanelRows = 128;
constexpr uint32_t kCoreRows = kPanelRows / 2;  // A vector core's half of a panel.
constexpr uint32_t kMaxPanels = 4;              // That share one load of keys and values.

// A step's second product comes up to this many steps after its first. The vector cores work in
// between.
constexpr uint32_t kMaxLag = 2;
constexpr uint32_t kSlots = kMaxLag + 1;

__aicore__ inline uint32_t NextSlot(uint32_t slot) { return slot + 1 == kSlots ? 0 : slot + 1; }

// What the forward can return for each row, in this order.
enum Statistic : uint32_t { kLse, kMaxScore, kWeightSum, kStatistics };

struct Tiling {
  Problem problem;
  Operand out;
  DeviceAddress statistics[kStatistics];
  uint32_t statistic_count;  // 1 or all.

  // A cube core has kSlots of each. A row of probabilities overwrites its own products.
  DeviceAddress products;  // [panel_rows, step_pitch] floats: a step's q . k
  DeviceAddress totals;    // [panels, panel_rows, value_pitch] floats: a task's running outputs
  // The results of splits, [splits, heads, queries] for one sequence after another.
  DeviceAddress partial_out;      // Rows of value_pitch floats.
  DeviceAddress partial_softmax;  // Every row's sum, and then every row's maximum.
  int64_t partial_rows;           // How many there is room for.

  uint32_t band_heads;  // Key heads that are worked on at one time, so as to stay in L2.
  uint32_t panels;      // Of a task.
  uint32_t panel_rows;  // The most that a panel has.
  uint32_t step_keys;
  uint32_t step_pitch;  // Those in whole repeats.
  uint32_t lag;
  uint32_t key_slots;  // In L1, for one part of a slab each.
  uint32_t probability_slots;
  uint32_t values_in_keys;  // Whether the values are the keys' first columns, and come with them.
  uint32_t value_pitch;
  uint32_t tile_floats;  // What a vector core takes at a time.
  uint32_t pass_floats;  // The part of that which a program takes at a time.
  uint32_t result_slots;
  uint32_t scratch_bytes;
};

// A slab's keys arrive in up to two parts, so that the first product need not wait for them all.
constexpr uint32_t kMaxKeyParts = 2;
constexpr uint32_t kMaxKeySlots = 3;

__host_aicore__ inline uint32_t PartKeys(const Tiling& t) {
  return t.step_keys > kPanelRows ? t.step_keys / kMaxKeyParts : t.step_keys;
}

// Whether a task has one panel, whose steps spans.h puts together.
__host_aicore__ inline bool UsesSpans(const Problem& p) {
  return p.blocks.queries || p.mask_blocks.queries ||
         (p.block_table && (p.key_transposed || p.value_transposed));
}

// The rows of `pitch` floats that a vector core takes at a time. Their statistics start on a block.
__host_aicore__ inline uint32_t ChunkRows(uint32_t tile_floats, uint32_t pitch) {
  return Lesser(tile_floats / pitch / kBlockFloats * kBlockFloats, kCoreRows);
}

__aicore__ inline GlobalTensor<float> ProductsAt(const Tiling& t, int64_t core, uint32_t slot) {
  return ArrayAt<float>(t.products)[(core * kSlots + slot) * t.panel_rows * t.step_pitch];
}

// Rows lie 2 * step_pitch apart.
template <typename T>
__aicore__ inline GlobalTensor<T> ProbabilitiesAt(const Tiling& t, int64_t core, uint32_t slot) {
  return ArrayAt<T>(t.products)[(core * kSlots + slot) * t.panel_rows * t.step_pitch * 2];
}

__aicore__ inline GlobalTensor<float> TotalsAt(const Tiling& t, int64_t core, uint32_t task_slot,
                                               uint32_t panel) {
  const int64_t number = (core * kSlots + task_slot) * t.panels + panel;
  return ArrayAt<float>(t.totals)[number * t.panel_rows * t.value_pitch];
}

// No flag frees a slot. Probabilities are ready only once the vector cores have read all that lies
// kSlots steps back, and the cube core has waited for them before it comes round again.
__aicore__ inline Handover ProductsReady(uint32_t slot) { return Handover(slot); }
__aicore__ inline Handover ProbabilitiesReady(uint32_t slot) { return Handover(kSlots + slot); }
__aicore__ inline Handover TotalsReady() { return Handover(2 * kSlots); }  // Counts the steps.
static_assert(2 * kSlots < Handover::kFlags);

}  // namespace ascend_ops::attention::forward
