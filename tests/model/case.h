// What the test kernels share. CASE defines a kernel, which conftest.py launches.
#pragma once

#include "kernel_operator.h"

using namespace AscendC;

struct Arguments {
  GM_ADDR in;
  GM_ADDR out;
  GM_ADDR workspace;
  int64_t option;
};

template <typename T>
__aicore__ inline GlobalTensor<T> Gm(GM_ADDR address) {
  GlobalTensor<T> tensor;
  tensor.SetGlobalBuffer(reinterpret_cast<__gm__ T*>(address));
  return tensor;
}

template <HardEvent kEvent>
__aicore__ inline void Order() {
  SetFlag<kEvent>(EVENT_ID4);
  WaitFlag<kEvent>(EVENT_ID4);
}

// Three buffers of 4096 bytes in UB, of which x and y start as the first bytes of the input.
template <typename T = float>
struct Bench {
  static constexpr int kCount = 4096 / sizeof(T);

  __aicore__ explicit Bench(const Arguments& arguments)
      : in(Gm<T>(arguments.in)), out(Gm<T>(arguments.out)) {
    for (auto& buffer : buffers) pipe.InitBuffer(buffer, 4096);
    x = buffers[0].template Get<T>();
    y = buffers[1].template Get<T>();
    z = buffers[2].template Get<T>();
    DataCopy(x, in, kCount);
    DataCopy(y, in[kCount], kCount);
    PipeBarrier<PIPE_ALL>();
  }

  TPipe pipe;
  TBuf<> buffers[3];
  GlobalTensor<T> in, out;
  LocalTensor<T> x, y, z;
};

// Stores the first `bytes` of z.
template <typename T>
__aicore__ void Emit(Bench<T>& t, int bytes) {
  PipeBarrier<PIPE_ALL>();
  DataCopyPad(t.out.template ReinterpretCast<uint8_t>(), t.z.template ReinterpretCast<uint8_t>(),
              {1, bytes, 0, 0, 0});
}

// A cube core's memories. L1 starts as the first 16 KiB of the input.
template <typename T = int8_t, typename Sum = int32_t>
struct CubeBench {
  __aicore__ explicit CubeBench(const Arguments& arguments)
      : in(Gm<T>(arguments.in)), out(Gm<Sum>(arguments.out)) {
    InitSocState();
    l1 = {TPosition::A1, 0, 65536 / sizeof(T)};
    a = {TPosition::A2, 0, 65536 / sizeof(T)};
    b = {TPosition::B2, 0, 65536 / sizeof(T)};
    c = {TPosition::CO1, 0, 8192};
    DataCopy(l1, in, 16384 * 8 / sim::BitsIn(sim::TypeOf<T>()));
    PipeBarrier<PIPE_ALL>();
  }
  __aicore__ ~CubeBench() { PipeBarrier<PIPE_ALL>(); }

  GlobalTensor<T> in;
  GlobalTensor<Sum> out;
  LocalTensor<T> l1, a, b;
  LocalTensor<Sum> c;
};

__aicore__ inline LoadData2DParams Fractals(int64_t count) { return {0, count, 1, 0, 0, false, 0}; }

// `blocks` may depend on `fault` and on the chip's vector `cores`.
#define CASE_AS(Name, marker, blocks)                                                       \
  extern "C" __attribute__((visibility("default"))) int64_t ascend_ops_blocks_of_##Name(    \
      bool fault, int cores) {                                                              \
    return blocks;                                                                          \
  }                                                                                         \
  __aicore__ inline void Name##Body(Arguments arguments, bool fault);                       \
  __global__ marker void Name(GM_ADDR in, GM_ADDR out, GM_ADDR workspace, int64_t option) { \
    Name##Body({in, out, workspace, option}, option);                                       \
  }                                                                                         \
  __aicore__ inline void Name##Body(Arguments arguments, bool fault)

#define CASE(Name) CASE_AS(Name, __vector__, 1)
#define TWO_CORE_CASE(Name) CASE_AS(Name, __vector__, 2)
#define CUBE_CASE(Name) CASE_AS(Name, __cube__, 1)
#define MIXED_CASE(Name) CASE_AS(Name, __mix__(1, 2), 2)
