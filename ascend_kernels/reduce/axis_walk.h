// The kernel that argmax and the reductions share. It moves and arranges tiles as axis_tiling.h
// plans, and leaves the arithmetic to a reducer.
#pragma once

#include "common/copy.h"
#include "common/launch.h"
#include "reduce/axis_tiling.h"
#include "torch_ascend_ops/convert.h"
#include "torch_ascend_ops/detail/columns.h"

namespace ascend_ops {

// A reducer has `Value`, float or int32_t, `kPlanes` and `kWidens`. Its partial results are rows of
// tiling.results elements; `plane` further on lies the same row of the next plane.
//
//   Prepare(scratch)                                 once, before the first tile
//   Reduce(row, plane, tile, shape, start, scratch)  may overwrite the tile, whose first element
//                                                    is at `start` along the axis
//   Merge(rows, plane, count, scratch)               into the first of the rows
//   Settle(row, scratch)                             unless kWidens: returns the results in order
//   Finish(out, row, plane, scratch)                 in the output's dtype
//   ResultBytes()
template <typename Reducer>
class AxisWalk {
 public:
  using Value = typename Reducer::Value;

  struct Step {
    int64_t outer, start, inner, split;  // Where the tile lies.
    uint32_t outers, length, inners;
    int64_t number;  // Within its group and split, from 1.
    bool stores;
    bool prepares;  // Such a step has no tile, and runs while the first is being loaded.
  };

  __aicore__ inline AxisWalk(const Reducer& reducer, GM_ADDR x, GM_ADDR workspace, GM_ADDR out,
                             const AxisTiling& tiling)
      : reducer_(reducer),
        x_(Global<uint16_t>(x)),
        out_(Global<uint16_t>(out)),
        workspace_(workspace),
        t_(tiling),
        words_(ElementBytes(tiling.dtype) / sizeof(uint16_t)),
        units_(ShareOfThisCore(AxisGroups(tiling) * tiling.splits)) {}

  __aicore__ inline bool Next(Step& step) {
    step.prepares = !t_.merges && !prepared_;
    prepared_ = true;
    if (step.prepares) return true;
    if (next_ == end_) {
      if (units_.begin == units_.end) return false;
      StartUnit(step, units_.begin++);
    }
    step.start = next_;
    step.length = Lesser<int64_t>(end_ - next_, t_.tile_length);
    next_ += step.length;
    ++step.number;
    step.stores = next_ == end_;
    return true;
  }

  __aicore__ inline void CopyIn(const Step& step, const Buffer& in) const {
    if (step.prepares) return;
    if (t_.merges) {
      for (uint32_t plane = 0; plane < Reducer::kPlanes; ++plane) {
        Load(At<Value>(in)[plane * t_.stack_plane], Partials(plane * t_.length, step),
             {step.length, step.inners, t_.partial_pitch, t_.results});
      }
    } else if (t_.gathers) {
      const uint32_t count = step.outers * step.length * step.inners;
      LoadInput(in, 0, step, 0, Run(count));
    } else if (t_.by_rows) {
      LoadInput(in, 0, step, 0, {step.outers, step.length, t_.outer_pitch, t_.tile.cols});
    } else if (step.outers <= step.length) {  // Slabs go side by side, in the fewer instructions.
      for (uint32_t outer = 0; outer < step.outers; ++outer) {
        LoadInput(in, outer * t_.result_pitch, step, outer * t_.outer_pitch,
                  {step.length, step.inners, t_.length_pitch, t_.tile.cols});
      }
    } else {
      for (uint32_t row = 0; row < step.length; ++row) {
        LoadInput(in, row * t_.tile.cols, step, row * t_.length_pitch,
                  {step.outers, step.inners, t_.outer_pitch, t_.result_pitch});
      }
    }
  }

  __aicore__ inline void Compute(const Step& step, const Buffer& in, const Buffer& out,
                                 const Buffer& buffer) {
    const LocalTensor<float> scratch = At<float>(buffer);
    if (step.prepares) {
      reducer_.Prepare(scratch[t_.reducer]);
      if (t_.gathers) MakeOffsets(scratch);
      return;
    }
    LocalTensor<Value> stack = t_.merges ? At<Value>(in) : At<Value>(buffer)[t_.stack];
    if (t_.merges) {
      height_ = step.length;
    } else {
      Push(stack, step, in, scratch);
    }
    if (!step.stores) return;

    if (height_ > 1) reducer_.Merge(stack, t_.stack_plane, height_, scratch[t_.reducer]);
    height_ = 0;
    if constexpr (!Reducer::kWidens) {
      if (!t_.merges) stack = reducer_.Settle(stack, scratch[t_.reducer]);
    }
    if (t_.splits == 1) {
      reducer_.Finish(out, stack, t_.stack_plane, scratch[t_.reducer]);
      return;
    }
    for (uint32_t plane = 0; plane < Reducer::kPlanes; ++plane) {
      CopyElements(At<Value>(out)[plane * t_.results], stack[plane * t_.stack_plane], t_.results);
    }
  }

  __aicore__ inline void CopyOut(const Step& step, const Buffer& out) const {
    const Rectangle area{step.outers, step.inners, t_.inner, t_.result_pitch};
    if (t_.splits == 1) {
      const uint32_t words = reducer_.ResultBytes() / sizeof(uint16_t);
      Store(out_[(step.outer * t_.inner + step.inner) * words], At<uint16_t>(out),
            InWords(area, words));
      return;
    }
    for (uint32_t plane = 0; plane < Reducer::kPlanes; ++plane) {
      Store(Partials(plane * t_.splits + step.split, step), At<Value>(out)[plane * t_.results],
            area);
    }
  }

 private:
  // A unit is one split of one group. Neighbouring cores get neighbouring memory.
  __aicore__ inline void StartUnit(Step& step, int64_t unit) {
    const int64_t across = DivideUp(t_.inner, t_.tile_inner);
    step.inner = unit % across * t_.tile_inner;
    step.split = unit / across % t_.splits;
    step.outer = unit / across / t_.splits * t_.tile_outer;
    step.outers = Lesser<int64_t>(t_.outer - step.outer, t_.tile_outer);
    step.inners = Lesser<int64_t>(t_.inner - step.inner, t_.tile_inner);
    step.number = 0;
    next_ = step.split * t_.split_length;
    end_ = Lesser(next_ + t_.split_length, t_.length);
  }

  __aicore__ inline void Push(const LocalTensor<Value>& stack, const Step& step, const Buffer& in,
                              const LocalTensor<float>& scratch) {
    const LocalTensor<float> work = scratch[t_.reducer];
    const TileShape shape =
        t_.by_rows
            ? TileShape{step.outers * step.inners, t_.tile.cols, step.length, TileLayout::kNd}
            : TileShape{step.length, t_.tile.cols, t_.tile.cols, TileLayout::kNd};
    reducer_.Reduce(stack[height_++ * t_.results], t_.stack_plane,
                    Arrange(in, scratch, shape.rows * shape.cols), shape, step.start, work);
    for (int64_t n = step.number; n % kMergeFanIn == 0 && !step.stores; n /= kMergeFanIn) {
      height_ -= kMergeFanIn - 1;
      reducer_.Merge(stack[(height_ - 1) * t_.results], t_.stack_plane, kMergeFanIn, work);
    }
  }

  // The loaded tile in 32 bits and in its planned form.
  __aicore__ inline LocalTensor<Value> Arrange(const Buffer& in, const LocalTensor<float>& scratch,
                                               uint32_t count) const {
    if (!Reducer::kWidens) return At<Value>(in);
    const LocalTensor<float> wide = t_.dtype == kFloat16 ? Widen(At<half>(in), scratch, count)
                                    : t_.dtype == kBfloat16
                                        ? Widen(At<bfloat16_t>(in), scratch, count)
                                        : At<float>(in);
    if (!t_.gathers) return wide.ReinterpretCast<Value>();
    const LocalTensor<Value> gathered = scratch[t_.gathered].ReinterpretCast<Value>();
    AscendC::Gather(gathered, wide.ReinterpretCast<Value>(),
                    scratch[t_.offsets].ReinterpretCast<uint32_t>(), 0, count);
    VectorBarrier();
    return gathered;
  }

  // For each element of the planned tile, its byte offset in the dense [outer, length, inner] one.
  __aicore__ inline void MakeOffsets(const LocalTensor<float>& scratch) const {
    const LocalTensor<int32_t> offsets = scratch[t_.offsets].ReinterpretCast<int32_t>();
    const uint32_t cols = t_.tile.cols, count = t_.tile.rows * cols;
    const int32_t inner = t_.inner, element = sizeof(Value);
    const int32_t slab = Lesser<int64_t>(t_.length, t_.tile_length) * inner;
    if (t_.by_rows) {
      Ramp(offsets, cols, inner * element);
      ExtendRows(offsets, inner * cols, cols, element);
      ExtendRows(offsets, count, inner * cols, slab * element);
    } else {
      // Result j starts at element j + (j / inner) * (slab - inner). A2 divides only floats.
      const LocalTensor<float> quotients = scratch[t_.gathered];
      const LocalTensor<int32_t> skipped = quotients.ReinterpretCast<int32_t>();
      Ramp(quotients, cols, 1.0f);
      AscendC::Adds(quotients, quotients, 0.5f, cols);
      VectorBarrier();
      AscendC::Muls(quotients, quotients, 1.0f / ToFloat(inner), cols);
      VectorBarrier();
      AscendC::Cast(skipped, quotients, AscendC::RoundMode::CAST_FLOOR, cols);
      VectorBarrier();
      AscendC::Muls(skipped, skipped, (slab - inner) * element, cols);
      Ramp(offsets, cols, element);
      AscendC::Add(offsets, offsets, skipped, cols);
      VectorBarrier();
      ExtendRows(offsets, count, cols, inner * element);
    }
    // The padding must not point past the tile.
    AscendC::Mins(offsets, offsets, static_cast<int32_t>(count - 1) * element, count);
    VectorBarrier();
  }

  // Data of any dtype travels as 16-bit words.
  __aicore__ static inline Rectangle InWords(const Rectangle& area, uint32_t words) {
    return {area.rows, area.cols * words, area.gm_pitch * words, area.ub_pitch * words};
  }

  // `to` and `from` count elements from the start of the tile.
  __aicore__ inline void LoadInput(const Buffer& in, uint32_t to, const Step& step, int64_t from,
                                   const Rectangle& area) const {
    from += step.outer * t_.outer_pitch + step.start * t_.length_pitch + step.inner;
    Load(At<uint16_t>(in)[to * words_], x_[from * words_], InWords(area, words_));
  }

  __aicore__ inline GlobalTensor<Value> Partials(int64_t row, const Step& step) const {
    return Global<Value>(workspace_)[row * t_.partial_pitch + step.outer * t_.inner + step.inner];
  }

  const Reducer& reducer_;
  GlobalTensor<uint16_t> x_, out_;
  GM_ADDR workspace_;
  const AxisTiling& t_;
  uint32_t words_;  // In an element of x.
  Range units_;
  int64_t next_ = 0, end_ = 0;  // What is left of the current unit's length.
  uint32_t height_ = 0;         // Rows on the stack.
  bool prepared_ = false;
};

inline int64_t AxisWorkspaceBytes(const AxisTiling& tiling, const AxisOperation& op) {
  return tiling.splits == 1 ? 0 : op.planes * tiling.splits * tiling.partial_pitch * 4;
}

// Calls `start(launch, tiling)` for each of the plan's one or two launches.
template <typename Start>
int64_t RunAlongAxis(const AxisView& x, const AxisOperation& op, const AxisTiling& tiling,
                     const AscendOpsDevice* device, Start start) {
  if (UbBytes(tiling.buffers) > UsableUbBytes(*device)) {
    return Fail("an axis of %lld elements needs more than %lld bytes of UB",
                static_cast<long long>(x.length), static_cast<long long>(device->ub_bytes));
  }

  const int64_t outputs = x.outer * x.inner, element_bytes = ElementBytes(x.dtype);
  Launch launch(op.name, Lesser(AxisGroups(tiling) * tiling.splits, device->cores), device);
  launch.min_gm_bytes = outputs * (x.length * element_bytes + op.result_bytes);
  launch.min_vector_cycles =
      (op.cycles_per_repeat + (element_bytes == 2 ? 1 : 0)) * outputs * x.length / kRepeatFloats;
  const int64_t status = start(launch, tiling);
  if (status != kDone || tiling.splits == 1) return status;

  const AxisTiling merge = PlanMerge(tiling, op);
  Launch second(op.name, Lesser(AxisGroups(merge), device->cores), device);
  second.min_gm_bytes = outputs * (op.planes * tiling.splits * 4 + op.result_bytes);
  return start(second, merge);
}

}  // namespace ascend_ops
