// The gradient of a softmax step, in one pass over each row. It recomputes y, which is both more
// accurate than a rounded y and less to read. The names are those of api/softmax.h.

#include "cpu/kernels/softmax/rows.h"

namespace ascend_ops::ASCEND_OPS_ISA {
namespace {

template <class T>
struct Row {
  const T* x;
  const T* grad_y;  // May be null.
  T* grad_x;
  float max;
  float tile_max;
  float grad_sum;

  template <class Count>
  ASCEND_OPS_INLINE Floats ThroughY(int64_t at, Count lanes) const {
    const Floats grad = grad_y ? Load(grad_y + at, lanes) + grad_sum : Splat(grad_sum);
    return FirstLanes(grad * ExpNonPositive(LoadOr(x + at, lanes, max) - max), lanes, Floats{});
  }

  template <class Count>
  ASCEND_OPS_INLINE Ints IsTie(int64_t at, Count lanes) const {
    return LoadOr(x + at, lanes, kNan) == tile_max;
  }
};

struct RowTotals {
  double through_y = 0;
  int64_t ties = 0;
  int64_t tie_offset = 0;  // Of a vector that holds one.
};

// Writes through_y to grad_x.
template <class T>
ASCEND_OPS_INLINE RowTotals WriteThroughY(const RowLayout& layout, const Row<T> row, int64_t cols) {
  RowTotals totals;
  for (int64_t begin = 0; begin < cols; begin += kSumSpan) {
    Floats sum[kChains] = {};
    const auto compute = [&](int64_t at, auto lanes) ASCEND_OPS_INLINE_LAMBDA {
      if (const uint32_t ties = LaneBits(row.IsTie(at, lanes))) {
        totals.ties += __builtin_popcount(ties);
        totals.tie_offset = at;
      }
      return row.ThroughY(at, lanes);
    };
    const auto write = [&](Floats values, int64_t at, int chain, auto lanes)
                           ASCEND_OPS_INLINE_LAMBDA {
                             QuickStore(row.grad_x + at, values, lanes);
                             sum[chain] += values;
                           };
    layout.ForEachVector(begin, Lesser(begin + kSumSpan, cols), compute, write);
    totals.through_y += SumLanes((sum[0] + sum[1]) + (sum[2] + sum[3]));
  }
  return totals;
}

// Shares `gradient` among the row's maxima. They are computed afresh, so as to be rounded once.
template <class T>
void AddToTies(const RowLayout& layout, const Row<T> row, int64_t cols, const RowTotals& totals,
               float gradient) {
  const float each = gradient / totals.ties;
  const auto add = [&](int64_t at, int, auto lanes) ASCEND_OPS_INLINE_LAMBDA {
    const Ints is_tie = row.IsTie(at, lanes);
    if (LaneBits(is_tie) == 0) return;
    const Floats through_y = row.ThroughY(at, lanes);
    Store(row.grad_x + at, is_tie ? through_y + each : through_y, lanes);
  };
  if (totals.ties > 1) return layout.ForEachVector(0, cols, add);
  const int64_t last = (cols - 1) / kLanes * kLanes;
  add(totals.tie_offset, 0, int(totals.tie_offset == layout.Offset(last) ? cols - last : kLanes));
}

template <class T>
void BackwardBlock(const SoftmaxBackwardArgs& args, int64_t first, int rows) {
  const RowLayout layout(args.shape);
  const int64_t cols = args.shape.valid_cols;
  const auto load = [&](const float* from, float otherwise) {
    return from ? Load(from + first, rows) : Splat(otherwise);
  };
  const Floats tile_max = Load(args.tile_max + first, rows);
  const Floats in_max = load(args.in_max, -kInfinity);
  const Floats grad_sum = PlainNan(load(args.grad_sum, 0)), grad_max = load(args.grad_max, 0);
  const Floats grad_tile_max = load(args.grad_tile_max, 0);
  const Floats max = PlainNan(Maximum(tile_max, in_max));
  const Floats exp_max = ExpNonPositive(in_max - max);
  const Floats through_exp =
      (load(args.grad_exp_max, 0) + grad_sum * load(args.in_sum, 0)) * exp_max;

  float to_in_max[kLanes] = {};
  for (int i = 0; i < rows; ++i) {
    const auto start = [&](int64_t pitch) { return layout.RowStart(first + i, pitch); };
    const T* grad_y = static_cast<const T*>(args.grad_y);
    const Row<T> row{static_cast<const T*>(args.x) + start(args.x_pitch),
                     grad_y ? grad_y + start(args.grad_y_pitch) : nullptr,
                     static_cast<T*>(args.grad_x) + start(args.shape.cols),
                     max[i],
                     tile_max[i],
                     grad_sum[i]};
    const int64_t live_cols = row.max == -kInfinity ? 0 : cols;
    const RowTotals totals = WriteThroughY(layout, row, live_cols);
    const float to_max = grad_max[i] - totals.through_y - through_exp[i];
    const float shared = row.tile_max == in_max[i] ? to_max / 2 : to_max;
    to_in_max[i] = row.tile_max > in_max[i] ? 0 : shared;
    const float to_ties = grad_tile_max[i] + (row.tile_max < in_max[i] ? 0 : shared);
    if (totals.ties > 0 && to_ties != 0) AddToTies(layout, row, cols, totals, to_ties);
    if (live_cols < args.shape.cols) layout.Fill(row.grad_x, live_cols, args.shape.cols, 0);
  }

  if (args.in_max == nullptr) return;
  const Ints masked = max == -kInfinity;
  Store(args.grad_in_sum + first, masked ? Floats{} : grad_sum * exp_max, rows);
  Store(args.grad_in_max + first, masked ? Floats{} : through_exp + Load(to_in_max), rows);
}

}  // namespace

int64_t SoftmaxBackward(const SoftmaxBackwardArgs& args, const AscendOpsDevice& device) {
  WithFloatType(args.shape.dtype, [&](auto type) {
    ForEachRowBlock(args.shape, device, [&](int64_t first, int rows) {
      BackwardBlock<decltype(type)>(args, first, rows);
    });
  });
  return kDone;
}

}  // namespace ascend_ops::ASCEND_OPS_ISA
