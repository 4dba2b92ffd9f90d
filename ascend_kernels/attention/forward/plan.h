// Host side: the forward's tiles, cores and workspace, from shapes alone.
#pragma once

#include "attention/forward/cube.h"
#include "attention/forward/merge.h"
#include "attention/forward/vector.h"
#include "attention/mask_blocks.h"

namespace ascend_ops::attention::forward {

struct Plan {
  Tiling tiling;
  int64_t cube_cores;
  int64_t merge_cores;  // 0 if the shapes rule out a split.
  int64_t workspace_bytes;
};

// A guess at every sequence: packed ones are equally long, and all slots hold keys.
struct LikelySequence {
  explicit LikelySequence(const Tiling& t) {
    const Problem& p = t.problem;
    queries = DivideUp(p.query_tokens, p.query_bounds ? p.sequences : 1);
    keys = DivideUp(p.table_width * p.key_tokens, p.key_bounds ? p.sequences : 1);
    splits = DivideUp(keys, SplitKeys(t, queries, keys));
    panels = PanelGrid(p.group, queries).Panels();
  }

  int64_t queries, keys, splits, panels;
};

// As in MLA's cache of latents.
inline bool ValuesAreKeys(const Problem& p) {
  const Operand &key = p.key, &value = p.value;
  return key.address == value.address && p.value_width <= p.width && !p.key_transposed &&
         !p.value_transposed && key.token_stride == value.token_stride &&
         (p.key_heads == 1 || key.head_stride == value.head_stride) &&
         (p.key_batch == 1 || key.batch_stride == value.batch_stride);
}

// More panels in a task save traffic, but fill the cores less evenly.
inline uint32_t BestPanels(const Tiling& t, int64_t cores) {
  const Problem& p = t.problem;
  if (UsesSpans(p) || t.values_in_keys) return 1;
  const LikelySequence guess(t);
  const int64_t groups = p.sequences * p.key_heads * (LengthsAreKnown(p) ? guess.splits : 1);
  // Under a causal mask tasks differ in length, and only a round there and back evens them out.
  const bool uneven = p.max_diagonal < guess.keys && 2 * guess.queries > guess.keys &&
                      -2 * p.min_diagonal > guess.keys;
  const auto traffic = [&](int64_t panels) {
    const int64_t tasks = groups * DivideUp(guess.panels, panels);
    const int64_t rounds = RoundUp(DivideUp(tasks, cores), uneven ? 2 : 1);
    // For a key: each score is moved twice as float and twice in 16 bits.
    return rounds * (Lesser(panels, guess.panels) * t.panel_rows * 12 +
                     (p.width + p.value_width) * sizeof(half));
  };
  uint32_t best = 1;
  for (Tiling more = t; ++more.panels <= kMaxPanels && FitsL1(more);) {
    if (traffic(more.panels) < traffic(best)) best = more.panels;
  }
  return best;
}

// The step's length changes a sequence's bits, so it follows from the widths alone.
inline void FitCubeCore(Tiling& t, int64_t cores) {
  const Problem& p = t.problem;
  t.panel_rows = kPanelRows;
  t.panels = t.probability_slots = 1;
  t.key_slots = kMaxKeyParts;
  t.lag = kMaxLag;
  t.step_keys = Greater(p.width, p.value_width) <= 128 ? 512 : 256;
  const bool wide = !FitsL1(t);
  t.panel_rows = Lesser<int64_t>(kPanelRows, p.group * p.query_tokens);
  if (wide) {
    t.values_in_keys = ValuesAreKeys(p);
    // A slab of latents stays until its step has ended. Three of 96 keys fit beside the widest
    // queries, so that one can be on its way. Spans need whole granules.
    t.step_keys = t.values_in_keys && !UsesSpans(p) ? 96 : 128;
    if (t.values_in_keys) t.lag = 1;
    for (t.key_slots = t.values_in_keys ? kMaxKeySlots : 2; !FitsL1(t);) --t.key_slots;
  }
  t.step_pitch = RoundUp(t.step_keys, kRepeatFloats);
  t.panels = BestPanels(t, cores);
  t.probability_slots = 2;
  if (!FitsL1(t)) t.probability_slots = 1;
}

// Cores start one after another, so a short merge is quicker on a few. Half of them are
// enough for HBM's rate.
inline int64_t MergeCores(const Tiling& t, int64_t cores) {
  constexpr int64_t kFloatsInAStart = 2048;
  const LikelySequence guess(t);
  const int64_t rows = t.problem.sequences * t.problem.heads * guess.queries;
  const int64_t floats = rows * guess.splits * t.value_pitch;
  const auto pays = [&](int64_t n) { return n * (n - 1) * kFloatsInAStart <= 2 * floats; };
  return t.partial_rows ? LargestThatFits(cores, pays) : 0;
}

// In whole cycles of the bank groups, so that what follows stays half a cycle off the inputs.
inline uint32_t ScratchBytes(const Tiling& t) {
  uint32_t bytes = 2 * kSpreadFloats * sizeof(float);
  for (uint32_t pitch = kRepeatFloats; pitch <= t.step_pitch; pitch += kRepeatFloats) {
    const TileShape tile{ChunkRows(t.tile_floats, pitch), pitch, pitch, TileLayout::kNd};
    bytes = Greater(bytes, RowScratchFloats(tile) * uint32_t{sizeof(float)});
  }
  return RoundUp(bytes, kBankCycleFloats * sizeof(float));
}

// With these, a vector core's half of a full step is three chunks instead of four.
constexpr uint32_t kLargeTileFloats = 24 * kMaxTilePitch;

// Every instruction has a start-up, so large tiles and passes count for more than a second slot
// for the results.
inline bool FitVectorCore(Tiling& t, int64_t ub_bytes) {
  const auto fits = [&](uint32_t tile_floats, uint32_t result_slots) {
    t.tile_floats = tile_floats;
    t.result_slots = result_slots;
    t.scratch_bytes = ScratchBytes(t);
    return VectorCoreBytes(t) <= ub_bytes;
  };
  t.pass_floats = kMaxTileFloats;
  if (t.problem.program.gradient.end == 0 && fits(kLargeTileFloats, 2)) return true;
  for (; t.pass_floats >= t.step_pitch; t.pass_floats /= 2) {
    const uint32_t least_tile = Greater(t.pass_floats, kBlockFloats * t.step_pitch);
    for (uint32_t tile = kMaxTileFloats; tile >= least_tile; tile /= 2) {
      if (fits(tile, 2) || fits(tile, 1)) return true;
    }
  }
  return false;
}

// Each part is whole lines, as torch_npu's allocations are.
inline void LayOutWorkspace(Plan& plan, DeviceAddress workspace) {
  Tiling& t = plan.tiling;
  DeviceAddress next = workspace + plan.workspace_bytes;
  const auto take = [&next](int64_t floats) {
    const DeviceAddress part = next;
    next += RoundUp(floats * sizeof(float), kLineBytes);
    return part;
  };
  t.products = take(plan.cube_cores * kSlots * t.panel_rows * t.step_pitch);
  t.totals = take(plan.cube_cores * kSlots * t.panels * t.panel_rows * t.value_pitch);
  t.partial_out = take(t.partial_rows * t.value_pitch);
  t.partial_softmax = take(2 * t.partial_rows);
  plan.workspace_bytes = next - workspace;
}

// Returns whether UB is large enough. The workspace's size does not depend on its address.
inline bool MakePlan(const AttentionArgs& args, const AscendOpsDevice& device,
                     DeviceAddress workspace, Plan& plan) {
  Tiling& t = plan.tiling;
  t.problem = MakeProblem(args.problem, /*with_gradient_steps=*/false);
  plan.workspace_bytes = PlanMaskBlocks(t.problem, workspace);
  const Problem& p = t.problem;
  t.out = MakeOperand(args.out);
  t.statistics[kLse] = AddressOf(args.lse);
  t.statistics[kMaxScore] = AddressOf(args.max_scores);
  t.statistics[kWeightSum] = AddressOf(args.weight_sums);
  t.statistic_count = args.max_scores ? uint32_t{kStatistics} : 1;
  t.value_pitch = RoundUp(p.value_width, kFractalCols);
  t.partial_rows = MostPartialRows(t);
  const int64_t head_bytes = p.table_width * p.key_tokens * (p.width + p.value_width) * 2;
  t.band_heads = Lesser(p.key_heads, Greater<int64_t>(device.l2_bytes / 4 / head_bytes, 1));
  FitCubeCore(t, device.cube_cores);
  if (!FitVectorCore(t, UsableUbBytes(device))) return false;
  const LikelySequence guess(t);
  // Fewer keys than there are slots can make more splits.
  const int64_t splits = LengthsAreKnown(p) || !t.partial_rows
                             ? guess.splits
                             : DivideUp(p.table_width * p.key_tokens, kShortKeys);
  const int64_t tasks = p.sequences * p.key_heads * splits * DivideUp(guess.panels, t.panels);
  plan.cube_cores = p.query_bounds ? device.cube_cores : Lesser(device.cube_cores, tasks);
  plan.merge_cores = MergeCores(t, device.cube_cores);
  LayOutWorkspace(plan, workspace);
  return true;
}

}  // namespace ascend_ops::attention::forward
