// The double-buffered loop of a vector kernel: while one step is computed, the next is loaded and
// the previous one stored.
#pragma once

#include "torch_ascend_ops/hardware.h"

namespace ascend_ops {

using Buffer = LocalTensor<uint8_t>;

// In bytes, each a positive multiple of 32.
struct BufferSizes {
  uint32_t in;
  uint32_t out;
  uint32_t scratch;
};

inline int64_t UbBytes(const BufferSizes& sizes) {
  return 2 * (int64_t{sizes.in} + sizes.out) + sizes.scratch;
}

// The part of a buffer that starts `offset` bytes in.
template <typename T>
__aicore__ inline LocalTensor<T> At(const Buffer& buffer, uint32_t offset = 0) {
  return buffer[offset].template ReinterpretCast<T>();
}

// Several runs may use them, one after another.
struct PipelineBuffers {
  __aicore__ inline PipelineBuffers(AscendC::TPipe& pipe, const BufferSizes& sizes) {
    pipe.InitBuffer(inputs, 2, sizes.in);
    pipe.InitBuffer(outputs, 2, sizes.out);
    pipe.InitBuffer(scratch, sizes.scratch);
  }

  AscendC::TQue<AscendC::TPosition::VECIN, 2> inputs;
  AscendC::TQue<AscendC::TPosition::VECOUT, 1> outputs;
  AscendC::TBuf<AscendC::TPosition::VECCALC> scratch;
};

// A kernel supplies:
//   Step                     what one step works on, with `bool stores`
//   bool Next(Step&)         yields this core's steps in order, then false
//   CopyIn(step, in)
//   Compute(step, in, out, scratch)   `out` is valid only if step.stores; `in` may be overwritten
//   CopyOut(step, out)                only if step.stores
// The scratch keeps its contents from step to step.
template <typename Kernel>
__aicore__ inline void RunPipeline(Kernel& kernel, PipelineBuffers& buffers) {
  auto& inputs = buffers.inputs;
  auto& outputs = buffers.outputs;
  typename Kernel::Step step{}, next{};
  bool loaded = false;
  for (bool more = kernel.Next(next); more || loaded; more = more && kernel.Next(next)) {
    // The next load is issued first, so that it does not queue behind this step's arithmetic.
    if (more) {
      Buffer in = inputs.AllocTensor<uint8_t>();
      kernel.CopyIn(next, in);
      inputs.EnQue(in);
    }
    if (loaded) {
      Buffer in = inputs.DeQue<uint8_t>(), out;
      if (step.stores) out = outputs.AllocTensor<uint8_t>();
      kernel.Compute(step, in, out, buffers.scratch.Get<uint8_t>());
      inputs.FreeTensor(in);
      if (step.stores) {
        outputs.EnQue(out);
        out = outputs.DeQue<uint8_t>();
        kernel.CopyOut(step, out);
        outputs.FreeTensor(out);
      }
    }
    step = next;
    loaded = more;
  }
}

// For a kernel that needs no other buffers.
template <typename Kernel>
__aicore__ inline void RunPipeline(Kernel& kernel, const BufferSizes& sizes) {
  AscendC::TPipe pipe;
  PipelineBuffers buffers(pipe, sizes);
  RunPipeline(kernel, buffers);
}

}  // namespace ascend_ops
