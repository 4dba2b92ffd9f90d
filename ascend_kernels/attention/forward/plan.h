// Host side: the forward's tiles, cores and workspace, from shapes alone.
#pragma once

#include "attention/forward/vector.h"
#include "attention/mask_blocks.h"

namespace ascend_ops::attention::forward {

struct Plan {
  Tiling tiling;
  int64_t cube_cores;
  int64_t workspace_bytes;
};

// The most splits that a sequence can have.
inline int64_t MostSplits(const Problem& p) {
  if (!p.query_bounds && 2 * p.query_tokens > kMaxPartials) return 1;
  return Lesser(kMaxPartials, DivideUp(p.table_width * p.key_tokens, kLeastSplitKeys));
}

// The most that all sequences' queries times splits can come to.
inline int64_t MostPartials(const Problem& p) {
  const int64_t splits = MostSplits(p), queries = Lesser(p.query_tokens, kMaxPartials / 2);
  if (splits == 1) return 0;
  const int64_t sequences = p.query_bounds ? Lesser(p.sequences, p.query_tokens) : p.sequences;
  const int64_t most = sequences * Lesser(kMaxPartials, queries * splits);
  // Packed keys are shared out among the sequences, and only the last split of each is short.
  return p.key_bounds ? Lesser(most, 2 * (p.key_tokens / kLeastSplitKeys) * queries) : most;
}

// A guess at the number of tasks, which takes packed sequences to be equally long.
inline int64_t LikelyTasks(const Problem& p, int64_t panels) {
  const int64_t queries = p.query_bounds ? DivideUp(p.query_tokens, p.sequences) : p.query_tokens;
  const PanelGrid grid(p.group, queries);
  const int64_t splits = 2 * queries > kMaxPartials ? 1 : MostSplits(p);
  return p.sequences * p.key_heads * splits * DivideUp(grid.across * grid.down, panels);
}

// Two panels in a task save a ninth of the traffic, but fill the cores less evenly.
inline bool PairsPay(const Problem& p, int64_t cores) {
  return 2 * 8 * DivideUp(LikelyTasks(p, 2), cores) < 9 * DivideUp(LikelyTasks(p, 1), cores);
}

// In whole cycles of the bank groups, so that what follows stays half a cycle off the inputs.
inline uint32_t ScratchBytes(const Tiling& t) {
  uint32_t bytes = 2 * kSpreadFloats * sizeof(float);
  for (uint32_t pitch = kRepeatFloats; pitch <= t.step_keys; pitch += kRepeatFloats) {
    const TileShape tile{ChunkRows(t.tile_floats, pitch), pitch, pitch, TileLayout::kNd};
    bytes = Greater(bytes, SoftmaxScratchBytes(MakeSoftmaxTiling(tile, sizeof(float))));
  }
  return RoundUp(bytes, kBankCycleFloats * sizeof(float));
}

// Every instruction has a start-up, so large tiles and passes count for more than a second buffer
// for the outputs, or a second panel.
inline bool FitVectorCore(Tiling& t, int64_t ub_bytes) {
  const uint32_t most_panels = t.panels;
  for (t.pass_floats = kMaxTileFloats; t.pass_floats >= t.step_keys; t.pass_floats /= 2) {
    const uint32_t least_tile = Greater(t.pass_floats, kBlockFloats * t.step_keys);
    for (t.tile_floats = kMaxTileFloats; t.tile_floats >= least_tile; t.tile_floats /= 2) {
      t.scratch_bytes = ScratchBytes(t);
      for (t.panels = most_panels; t.panels > 0; --t.panels) {
        for (t.output_buffers = 2; t.output_buffers > 0; --t.output_buffers) {
          if (VectorCoreBytes(t) <= ub_bytes) return true;
        }
      }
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
  t.products = take(plan.cube_cores * kSlots * t.panel_rows * t.step_keys);
  t.outputs = take(plan.cube_cores * kSlots * t.panel_rows * t.value_pitch);
  t.partial_out = take(PartialRows(t) * t.value_pitch);
  t.partial_softmax = take(2 * PartialRows(t));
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
  t.partials = MostPartials(p);
  t.panel_rows = Lesser<int64_t>(kPanelRows, p.group * p.query_tokens);
  t.step_keys = Greater(p.width, p.value_width) <= 128 ? 512 : 256;  // 128 KiB of L1.
  t.value_pitch = RoundUp(p.value_width, kFractalCols);
  const int64_t head_bytes = p.table_width * p.key_tokens * (p.width + p.value_width) * 2;
  t.band_heads = Lesser(p.key_heads, Greater<int64_t>(device.l2_bytes / 4 / head_bytes, 1));

  t.panels = t.value_pitch <= 128 && !UsesSpans(p) && PairsPay(p, device.cube_cores) ? 2 : 1;
  if (!FitVectorCore(t, UsableUbBytes(device))) return false;
  plan.cube_cores =
      p.query_bounds ? device.cube_cores : Lesser(device.cube_cores, LikelyTasks(p, t.panels));
  LayOutWorkspace(plan, workspace);
  return true;
}

}  // namespace ascend_ops::attention::forward
