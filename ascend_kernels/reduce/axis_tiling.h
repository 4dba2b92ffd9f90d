// How argmax and the reductions cut [outer, length, inner] into tiles and deal them to the cores.
//
// A group is the outputs that one tile contributes to. A core walks a group's length tile by tile.
// Where groups are too few, the length is split over cores, and a second launch merges the parts.
#pragma once

#include "api/axis.h"
#include "common/pipeline.h"
#include "common/tiling.h"
#include "torch_ascend_ops/detail/rows.h"

namespace ascend_ops {

// The results of tiles wait on a stack, whose top rows are merged whenever this many are of equal
// weight. Sums thereby form a binary tree, however many tiles there are.
constexpr uint32_t kMergeFanIn = 8;

struct AxisTiling {
  int64_t outer, length, inner, outer_pitch, length_pitch;
  uint32_t dtype;  // Of x.

  // In UB a tile is `tile`: [results, length] if by_rows, otherwise [length, results]. Where bursts
  // of its rows would be too short, it is loaded as it lies and then gathered into that form.
  bool by_rows, gathers;
  uint32_t tile_outer, tile_length, tile_inner;
  TileShape tile;
  uint32_t result_pitch;  // From one outer index to the next among a tile's results.
  uint32_t results;       // Room for a tile's results.

  // The workspace is [planes, splits, partial_pitch]. argmax has two planes: values and indices.
  int64_t splits, split_length, partial_pitch;
  bool merges;  // Whether this is the second launch.

  // Parts of the scratch, which may start with a 16-bit tile widened. They count 32-bit elements.
  uint32_t offsets, gathered, stack, stack_plane, reducer;
  BufferSizes buffers;
};

// What the planner has to know of an operation.
struct AxisOperation {
  const char* name;
  uint32_t planes;
  uint32_t result_bytes;
  double cycles_per_repeat;  // The least that it takes for 64 elements of 32 bits.
  // Its scratch for a tile, and for merging a stack, in 32-bit elements.
  uint32_t (*scratch)(const AxisTiling& tiling, const TileShape& stack);
  bool widens = true;  // Whether it takes 16-bit data as float32.
};

__host_aicore__ inline int64_t AxisGroups(const AxisTiling& tiling) {
  return DivideUp(tiling.outer, tiling.tile_outer) * DivideUp(tiling.inner, tiling.tile_inner);
}

namespace detail {

constexpr int64_t kNarrow = 32;  // Elements in a burst below which Gather is the faster way in.
constexpr uint32_t kWordsPerBlock = 16;  // Pitches of a multiple of this suit every dtype.
constexpr int64_t kLeastSplit = 64;      // Keeps the workspace far smaller than the input.
// What a second launch costs, as the elements that one core could have read in that time.
constexpr int64_t kMergeCost = 16384;

// The length of a split with which the busiest core reads least. `width` is a tile's results.
inline int64_t SplitLength(const AxisTiling& t, int64_t width, int64_t unit, int64_t cores) {
  const int64_t groups = AxisGroups(t);
  const int64_t shortest = Greater(kLeastSplit, kLeastTileElements / width);
  int64_t best = t.length, least_cost = DivideUp(groups, cores) * t.length * width;
  for (int64_t splits = 2; splits <= Lesser(cores, t.length / shortest); ++splits) {
    const int64_t length = RoundUp(DivideUp(t.length, splits), unit);
    const int64_t rounds = DivideUp(groups * DivideUp(t.length, length), cores);
    const int64_t cost = rounds * (length * width + kLeastTileElements) + kMergeCost;
    if (cost < least_cost) {
      best = length;
      least_cost = cost;
    }
  }
  return best;
}

// Chooses the extents of a tile of at most `elements`, in which one outer index takes `width`
// results and the length is padded to a multiple of `unit`.
inline void FitTile(AxisTiling& t, int64_t elements, int64_t width, int64_t unit, int64_t cores) {
  const int64_t slab = RoundUp(t.length, unit) * width;
  t.tile_outer = 1;
  t.split_length = t.length;
  if (slab > elements) {
    t.split_length = SplitLength(t, width, unit, cores);
  } else if (t.tile_inner == t.inner) {
    t.tile_outer = EvenTile(t.outer, kLeastTileElements / slab, elements / slab, 1, cores);
  }
  t.splits = DivideUp(t.length, t.split_length);
  t.tile_length = EvenTile(t.split_length, 1, elements / width / unit * unit, unit, 1);
}

inline void ShapeTile(AxisTiling& t, int64_t elements, int64_t cores) {
  const uint32_t element_bytes = ElementBytes(t.dtype);
  const bool dense = t.length_pitch == t.inner && t.outer_pitch == t.length * t.inner;
  // Long, aligned columns are a tile as they lie, however narrow.
  const bool lies_well = t.inner % kWordsPerBlock == 0 && t.length * t.inner >= elements;
  t.gathers = dense && (t.inner == 1 ? t.length <= kNarrow : t.inner < kNarrow && !lies_well);
  t.by_rows = t.gathers ? t.length * kNarrow > elements : t.inner == 1;

  if (t.by_rows) {
    // ReduceRows is quickest on whole repeats, and a load on rows without gaps.
    const int64_t unit = t.length > 4 * kRepeatFloats ? kRepeatFloats : kBlockBytes / element_bytes;
    t.result_pitch = t.tile_inner = t.inner;
    FitTile(t, elements, t.inner, unit, cores);
    t.tile = {t.tile_outer * t.tile_inner, t.tile_length, t.tile_length, TileLayout::kNd};
    t.results = RoundUp(t.tile.rows, kBlockFloats);
    return;
  }
  if (t.gathers) {
    t.result_pitch = t.tile_inner = t.inner;
  } else {
    const int64_t line = kLineBytes / element_bytes;
    const int64_t widest = Greater(line, elements / t.length / line * line);
    t.result_pitch = EvenTile(t.inner, 1, widest, kWordsPerBlock, 1);
    t.tile_inner = Lesser<int64_t>(t.inner, t.result_pitch);
  }
  FitTile(t, elements, t.result_pitch, 1, cores);
  t.results = RoundUp(t.tile_outer * t.result_pitch, kBlockFloats);
  t.tile = {t.tile_length, t.results, t.results, TileLayout::kNd};
}

inline void PlaceBuffers(AxisTiling& t, const AxisOperation& op, uint32_t in_bytes,
                         uint32_t tile_elements, uint32_t stack_rows) {
  const uint32_t reducer = op.scratch(t, {stack_rows, t.results, t.results, TileLayout::kNd});
  t.offsets = ElementBytes(t.dtype) == 2 && op.widens ? tile_elements : 0;
  t.gathered = t.offsets + (t.gathers ? tile_elements : 0);
  t.stack = t.gathered + (t.gathers ? tile_elements : 0);
  t.stack_plane = RoundUp(stack_rows * t.results, kRepeatFloats);
  // Tiles start on a cycle of the banks and the reducer half a cycle on, so that it can read a tile
  // and its own work at once.
  t.reducer = RoundUp(t.stack + op.planes * t.stack_plane, kBankCycleFloats) + kRepeatFloats;
  const uint32_t out_words = Greater(op.planes, op.result_bytes / 4) * t.results;
  t.buffers = {in_bytes, RoundUp(out_words, kRepeatFloats) * 4, (t.reducer + reducer) * 4};
}

inline AxisTiling PlanWithTilesOf(int64_t elements, const AxisView& x, const AxisOperation& op,
                                  int64_t cores) {
  AxisTiling t{x.outer,       x.length,       x.inner,
               x.outer_pitch, x.length_pitch, static_cast<uint32_t>(x.dtype)};
  ShapeTile(t, elements, cores);
  t.partial_pitch = RoundUp(x.outer * x.inner, kLineBytes / 4);
  const int64_t steps = DivideUp(t.split_length, t.tile_length);
  int64_t stack_rows = 1;
  for (int64_t left = steps - 1; left > 0; left /= kMergeFanIn) stack_rows += kMergeFanIn - 1;
  const uint32_t tile_elements = RoundUp(t.tile.rows * t.tile.cols, kBankCycleFloats);
  PlaceBuffers(t, op, tile_elements * ElementBytes(x.dtype), tile_elements,
               Lesser(stack_rows, steps));
  return t;
}

}  // namespace detail

// The plan with the largest tiles that UB has room for.
inline AxisTiling PlanAxis(const AxisView& x, const AxisOperation& op,
                           const AscendOpsDevice& device) {
  constexpr int64_t kUnit = 512, kSmallest = detail::kNarrow * kRepeatFloats;
  int64_t elements = kTileBytes / ElementBytes(x.dtype);
  AxisTiling tiling;
  do {
    tiling = detail::PlanWithTilesOf(elements, x, op, device.cores);
    elements -= kUnit;
  } while (UbBytes(tiling.buffers) > UsableUbBytes(device) && elements >= kSmallest);
  return tiling;
}

// The second launch sees the workspace as [1, splits, outputs], and merges each tile where it
// lands.
inline AxisTiling PlanMerge(const AxisTiling& first, const AxisOperation& op) {
  AxisTiling t{1, first.splits, first.outer * first.inner, 0, first.partial_pitch, kFloat32};
  t.merges = true;
  t.splits = t.tile_outer = 1;
  t.split_length = t.tile_length = first.splits;
  t.result_pitch = t.results = RoundUp(Lesser<int64_t>(t.inner, kRepeatFloats), kBlockFloats);
  t.tile_inner = Lesser<int64_t>(t.inner, t.results);
  t.tile = {t.tile_length, t.results, t.results, TileLayout::kNd};
  t.partial_pitch = first.partial_pitch;
  const uint32_t plane = RoundUp(t.tile_length * t.results, kRepeatFloats);
  detail::PlaceBuffers(t, op, op.planes * plane * 4, 0, t.tile_length);
  return t;
}

}  // namespace ascend_ops
