// Host side: the backward's tiling and workspace, from shapes alone.
#pragma once

#include "attention/backward/vector.h"
#include "attention/mask_blocks.h"
#include "attention/roofline.h"

namespace ascend_ops::attention::backward {

struct Plan {
  Tiling tiling;
  int64_t cube_cores;
  int64_t workspace_bytes;
};

inline int64_t Rows(const Gradient& gradient) {
  return gradient.batch * gradient.heads * gradient.tokens;
}

// Hands out a workspace in whole lines.
class Carver {
 public:
  explicit Carver(DeviceAddress start) : start_(start) {}

  DeviceAddress Take(int64_t floats) {
    const DeviceAddress taken = start_ + used_;
    used_ += RoundUp<int64_t>(floats * sizeof(float), kLineBytes);
    return taken;
  }

  DeviceAddress next() const { return start_ + used_; }
  int64_t used() const { return used_; }

 private:
  DeviceAddress start_;
  int64_t used_ = 0;
};

inline Gradient MakeGradient(const AttentionTensor& result, int64_t batch, int64_t heads,
                             int64_t tokens, uint32_t width, Carver& workspace) {
  const uint32_t pitch = RoundUp(width, kFractalCols);
  const DeviceAddress sums = workspace.Take(batch * heads * tokens * pitch);
  return {MakeOperand(result), batch, heads, tokens, sums, heads * tokens, tokens, width, pitch};
}

// A tile of the rounding ends with its head's tokens. So where the result's strides allow, a cache
// becomes one batch entry, and small pages still fill the tiles.
inline void JoinPages(Gradient& g) {
  Operand& result = g.result;
  if (g.tokens == 1) result.token_stride = result.batch_stride;
  const int64_t page_stride = g.tokens * result.token_stride;
  if (result.batch_stride == page_stride) {
    g.batch_rows = g.tokens;
    g.head_rows = g.tokens *= g.batch;
    g.batch = 1;
  } else if (result.head_stride == page_stride && result.batch_stride == g.heads * page_stride) {
    g.tokens = Rows(g);
    g.batch = g.heads = 1;
  }
}

// Both deterministic ways give the same bits. By line takes half as long again, but can share out
// a few heads, and sequences whose lengths only the device knows.
inline Sharing ChooseSharing(const Problem& p, bool deterministic, int64_t cores) {
  if (!deterministic) return Sharing::kByBlock;
  const int64_t heads = p.sequences * p.key_heads;
  const bool even = 3 * heads >= 2 * RoundUp(heads, cores);
  return LengthsAreKnown(p) && even ? Sharing::kByKeyHead : Sharing::kByLine;
}

// A region's edge ends a block. With scattered pages so small that such blocks would waste more
// than the further cores bring, each key head's whole cache is one region.
inline bool HasSmallPages(const Problem& p, int64_t cores) {
  return p.key_tokens * cores < kRepeatFloats * p.key_heads;
}

// The queries of a dense problem that the band shows any key to, and the keys that it shows them.
inline Range DenseQueries(const Problem& p) {
  if (p.min_diagonal > p.max_diagonal) return {0, 0};
  const int64_t shift = p.align_ends ? p.key_tokens - p.query_tokens : 0;
  return {Greater<int64_t>(-shift - p.max_diagonal, 0),
          Lesser(p.key_tokens - shift - p.min_diagonal, p.query_tokens)};
}

inline Range DenseKeys(const Problem& p, const Range& queries) {
  const int64_t shift = p.align_ends ? p.key_tokens - p.query_tokens : 0;
  return {Greater<int64_t>(queries.begin + shift + p.min_diagonal, 0),
          Lesser(queries.end + shift + p.max_diagonal, p.key_tokens)};
}

// The blocks of a turn mostly share their queries, so turns are long, unless that leaves some cores
// with 3% more blocks than they need have.
inline uint32_t ChooseTurnLength(const Problem& p, int64_t cores) {
  constexpr int64_t kLongestTurn = 32;
  if (!LengthsAreKnown(p)) {
    const int64_t rows = (p.query_bounds ? 1 : p.sequences) * p.heads * (p.query_tokens / kSide);
    return Lesser(rows / cores / 32 + 1, kLongestTurn);
  }
  int64_t cells = 0;
  for (Range left = DenseQueries(p); left.begin < left.end;) {
    const int64_t end = Lesser(RoundUp(left.begin + 1, kSide), left.end);
    cells += CellsOf(DenseKeys(p, {left.begin, end}));
    left.begin = end;
  }
  const int64_t each = DivideUp(p.sequences * p.heads * cells, cores);
  // Blocks on a band's edge take longer, and lie close together where the rows are short.
  const bool banded = cells < DivideUp(p.query_tokens, kSide) * DivideUp(p.key_tokens, kSide);
  int64_t length = Lesser(banded ? each / 3 : each, kLongestTurn);
  while (length > 1 && RoundUp(each, length) > each + each / 32) --length;
  return Greater<int64_t>(length, 1);
}

inline void PlanProgramSums(const AttentionBackwardArgs& args, Tiling& t) {
  const Problem& p = t.problem;
  for (uint32_t i = p.program.gradient.begin; i < p.program.gradient.end; ++i) {
    const ProgramStep& step = p.program.steps[i];
    if (step.opcode < kStepSum || t.sums[step.b].to.address) continue;
    ProgramSum& sum = t.sums[step.b];
    sum.to = MakeOperand(args.sums[step.b]);
    if (step.opcode == kStepSumDiagonal || p.query_tokens == 1) sum.to.token_stride = 0;
    sum.to.column_stride = sum.to.column_stride != 0;
    sum.by_diagonal = step.opcode == kStepSumDiagonal && sum.to.column_stride;
    if (sum.to.token_stride == 0) sum.kept = t.kept_sums++;
    t.sum_count = Greater<uint32_t>(t.sum_count, step.b + 1);
  }
}

// The longest step that UB has room for. The shortest holds one row, and any problem fits with it.
inline void PlanSteps(const AscendOpsDevice& device, Tiling& t) {
  constexpr uint32_t kMostFloats = 4096;
  t.step_floats = kMostFloats;
  while (t.step_floats > kSide && VectorBytes(t) > UsableUbBytes(device)) t.step_floats /= 2;
}

// A problem with a BlockMap is dense, so the host can count its rows. Within a round, the cores
// work on heads whose tensors and sums stay in L2 together.
inline void PlanCensus(const AscendOpsDevice& device, Tiling& t, Carver& workspace) {
  const Problem& p = t.problem;
  const Range queries = DenseQueries(p);
  if (queries.begin >= queries.end) return;
  t.rows = p.sequences * p.heads * CellsOf(queries);
  t.row_weights = workspace.Take(t.rows);
  t.rounds = DivideUp(t.sum_floats * int64_t{sizeof(float)}, device.l2_bytes / 4);
}

inline Plan MakePlan(const AttentionBackwardArgs& args, const AscendOpsDevice& device,
                     const void* workspace_start) {
  Tiling t{};
  Problem& p = t.problem = MakeProblem(args.problem);
  t.out = MakeOperand(args.out);
  t.grad_out = MakeOperand(args.grad_out);
  t.lse = AddressOf(args.lse);
  t.grad_lse = AddressOf(args.grad_lse);
  t.weight_sums = AddressOf(args.weight_sums);
  t.delta = AddressOf(args.delta);
  t.sharing = ChooseSharing(p, args.deterministic, device.cube_cores);
  t.turn_length = t.sharing == Sharing::kByBlock ? ChooseTurnLength(p, device.cube_cores) : 1;

  Carver workspace(AddressOf(workspace_start));
  const int64_t query_batch = p.query_bounds ? 1 : p.sequences;
  const int64_t slots = p.table_width * p.key_tokens;
  t.grad_query =
      MakeGradient(args.grad_query, query_batch, p.heads, p.query_tokens, p.width, workspace);
  t.grad_key =
      MakeGradient(args.grad_key, p.key_batch, p.key_heads, p.key_tokens, p.width, workspace);
  t.grad_value = MakeGradient(args.grad_value, p.key_batch, p.key_heads, p.key_tokens,
                              p.value_width, workspace);
  if (p.block_table) {
    JoinPages(t.grad_key);
    JoinPages(t.grad_value);
  }
  t.sum_floats = workspace.used() / sizeof(float);
  const int64_t pitch = t.grad_value.pitch;
  t.dense_grad_out = {workspace.Take(Rows(t.grad_query) * pitch / 2),
                      p.heads * p.query_tokens * pitch, p.query_tokens * pitch, pitch, 1};

  workspace.Take(PlanMaskBlocks(p, workspace.next()) / sizeof(float));
  if (HasBlockMap(p) && t.sharing == Sharing::kByBlock) PlanCensus(device, t, workspace);
  if (args.deterministic && p.block_table) {
    t.page_uses = workspace.Take(p.key_batch);
    t.one_region = HasSmallPages(p, device.cube_cores);
  }
  PlanProgramSums(args, t);
  PlanSteps(device, t);

  // Each factor is capped, so that the product cannot overflow.
  const auto capped = [&](int64_t count) { return Lesser(count, device.cube_cores); };
  const int64_t cores =
      capped(capped(p.sequences) * capped(p.heads) * capped(DivideUp(p.query_tokens, kSide)) *
             capped(DivideUp(slots, kSide)));
  const int64_t rows = Lesser<int64_t>(kSide, p.query_tokens);
  const int64_t keys = RoundUp(Lesser<int64_t>(kSide, slots), kRepeatFloats);
  t.slot_square_floats = RoundUp(rows, 2) * keys;  // Whole lines.
  t.slot_key_floats = keys * t.grad_key.pitch / 2;
  t.slots = workspace.Take(cores * kSlots * SlotFloats(t));
  return {t, cores, workspace.used()};
}

}  // namespace ascend_ops::attention::backward
