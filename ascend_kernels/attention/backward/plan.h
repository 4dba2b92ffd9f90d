// Host side: the backward's tiling and workspace, from shapes alone.
#pragma once

#include "attention/backward/tiling.h"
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

  int64_t used() const { return used_; }

 private:
  DeviceAddress start_;
  int64_t used_ = 0;
};

inline Gradient MakeGradient(const AttentionTensor& result, int64_t batch, int64_t heads,
                             int64_t tokens, uint32_t width, Carver& workspace) {
  Gradient gradient{MakeOperand(result),         0, batch, heads, tokens, width,
                    RoundUp(width, kFractalCols)};
  gradient.sums = workspace.Take(Rows(gradient) * gradient.pitch);
  return gradient;
}

// Both deterministic ways give the same bits. By line takes half as long again, but can share out
// a few heads, and sequences whose lengths only the device knows.
inline Sharing ChooseSharing(const Problem& p, bool deterministic, int64_t cores) {
  if (!deterministic) return Sharing::kByBlock;
  const int64_t heads = p.sequences * p.key_heads;
  const bool even = 3 * heads >= 2 * RoundUp(heads, cores);
  return LengthsAreKnown(p) && even ? Sharing::kByKeyHead : Sharing::kByLine;
}

inline Plan MakePlan(const AttentionBackwardArgs& args, const AscendOpsDevice& device,
                     const void* workspace_start) {
  Tiling t{};
  const Problem& p = t.problem = MakeProblem(args.problem);
  t.out = MakeOperand(args.out);
  t.grad_out = MakeOperand(args.grad_out);
  t.lse = AddressOf(args.lse);
  t.grad_lse = AddressOf(args.grad_lse);
  t.delta = AddressOf(args.delta);
  const bool wide = Greater(p.width, p.value_width) * kLongestSide > kOperandElements;
  t.side = wide ? kLongestSide / 2 : kLongestSide;
  t.sharing = ChooseSharing(p, args.deterministic, device.cube_cores);

  Carver workspace(AddressOf(workspace_start));
  const int64_t query_batch = p.query_bounds ? 1 : p.sequences;
  const int64_t key_batch = p.block_table ? p.sequences : p.key_batch;
  const int64_t slots = p.table_width * p.key_tokens;
  t.grad_query =
      MakeGradient(args.grad_query, query_batch, p.heads, p.query_tokens, p.width, workspace);
  t.grad_key = MakeGradient(args.grad_key, key_batch, p.key_heads, slots, p.width, workspace);
  t.grad_value =
      MakeGradient(args.grad_value, key_batch, p.key_heads, slots, p.value_width, workspace);
  t.sum_floats = workspace.used() / sizeof(float);
  const int64_t pitch = t.grad_value.pitch;
  t.dense_grad_out = {workspace.Take(Rows(t.grad_query) * pitch / 2),
                      p.heads * p.query_tokens * pitch, p.query_tokens * pitch, pitch};

  // Each factor is capped, so that the product cannot overflow.
  const auto capped = [&](int64_t count) { return Lesser(count, device.cube_cores); };
  const int64_t cores =
      capped(capped(p.sequences) * capped(p.heads) * capped(DivideUp(p.query_tokens, t.side)) *
             capped(DivideUp(slots, t.side)));
  const int64_t rows = Lesser<int64_t>(t.side, p.query_tokens);
  const int64_t keys = RoundUp(Lesser<int64_t>(t.side, slots), kRepeatFloats);
  t.slot_square_floats = RoundUp(rows, 2) * keys;  // Whole lines.
  t.slot_key_floats = keys * t.grad_key.pitch / 2;
  t.slots = workspace.Take(cores * kSlots * SlotFloats(t));
  return {t, cores, workspace.used()};
}

}  // namespace ascend_ops::attention::backward
