// Host side: the forward's tiles, cores and workspace, from shapes alone.
#pragma once

#include "attention/forward/vector.h"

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

// Takes the largest tile that fits beside the rest.
inline bool FitVectorCore(Tiling& t, int64_t ub_bytes) {
  for (t.tile_floats = 8192; t.tile_floats >= kBlockFloats * t.block_keys; t.tile_floats /= 2) {
    t.scratch_bytes = 2 * kSpreadFloats * sizeof(float);
    for (uint32_t pitch = kRepeatFloats; pitch <= t.block_keys; pitch += kRepeatFloats) {
      const TileShape tile{ChunkRows(t.tile_floats, pitch), pitch, pitch, TileLayout::kNd};
      t.scratch_bytes =
          Greater(t.scratch_bytes, SoftmaxScratchBytes(MakeSoftmaxTiling(tile, sizeof(float))));
    }
    if (VectorCoreBytes(t) <= ub_bytes) return true;
  }
  return false;
}

// Each part is whole lines, as torch_npu's allocations are.
inline void LayOutWorkspace(Plan& plan, DeviceAddress workspace) {
  Tiling& t = plan.tiling;
  DeviceAddress next = workspace;
  const auto take = [&next](int64_t floats) {
    const DeviceAddress part = next;
    next += RoundUp(floats * sizeof(float), kLineBytes);
    return part;
  };
  t.products = take(plan.cube_cores * kSlots * t.panel_rows * t.block_keys);
  t.outputs = take(plan.cube_cores * kSlots * t.panel_rows * t.value_pitch);
  t.partial_out = take(t.partials * t.problem.heads * t.value_pitch);
  t.partial_lse = take(t.partials * t.problem.heads);
  plan.workspace_bytes = next - workspace;
}

// Returns whether UB is large enough. The workspace's size does not depend on its address.
inline bool MakePlan(const AttentionArgs& args, const AscendOpsDevice& device,
                     DeviceAddress workspace, Plan& plan) {
  Tiling& t = plan.tiling;
  t.problem = MakeProblem(args.problem);
  const Problem& p = t.problem;
  t.out = MakeOperand(args.out);
  t.lse = AddressOf(args.lse);
  t.partials = MostPartials(p);
  t.panel_rows = Lesser<int64_t>(kPanelRows, p.group * p.query_tokens);
  t.block_keys = Greater(p.width, p.value_width) <= 128 ? 512 : 256;  // 128 KiB of L1.
  t.value_pitch = RoundUp(p.value_width, kFractalCols);
  const int64_t head_bytes = p.table_width * p.key_tokens * (p.width + p.value_width) * 2;
  t.band_heads = Lesser(p.key_heads, Greater<int64_t>(device.l2_bytes / 4 / head_bytes, 1));

  t.panels = t.value_pitch <= 128 && PairsPay(p, device.cube_cores) ? 2 : 1;
  plan.cube_cores =
      p.query_bounds ? device.cube_cores : Lesser(device.cube_cores, LikelyTasks(p, t.panels));
  LayOutWorkspace(plan, workspace);
  return FitVectorCore(t, UsableUbBytes(device));
}

}  // namespace ascend_ops::attention::forward
