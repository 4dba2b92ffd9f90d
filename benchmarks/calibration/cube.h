// The cube core's side of the calibration kernels, with L1, L0A and L0B double-buffered. It is kept
// apart from the library's own matmuls, so that tuning those cannot move the calibration.
#pragma once

#include "common/copy.h"
#include "common/slots.h"

using namespace AscendC;
using namespace ascend_ops;

// Two slots of L1, each for a matrix of halves with room for `rows` x `cols`.
class Panels : public Slots<HardEvent::MTE2_MTE1, HardEvent::MTE1_MTE2> {
 public:
  Panels(TPipe& pipe, uint32_t rows, uint32_t cols, uint32_t slots = 2)
      : Slots(pipe, slots),
        size_(RoundUp(rows, kFractalRows) * cols),
        data_(Reserve<TPosition::A1, half>(pipe, slots * size_ * sizeof(half))) {}

  void Load(const GlobalTensor<half>& from, uint32_t rows, uint32_t cols, uint32_t pitch) {
    DataCopy(data_[BeginFill() * size_], from,
             Nd2NzParams(1, rows, cols, 0, pitch, RoundUp(rows, kFractalRows), 1, 0));
    EndFill();
  }
  LocalTensor<half> Take() { return data_[BeginUse() * size_]; }

 private:
  uint32_t size_;
  LocalTensor<half> data_;
};

class Cube {
 public:
  Cube(TPipe& pipe, uint32_t product_slots)
      : operands_(pipe),
        products_(pipe, product_slots),
        a_(Reserve<TPosition::A2, half>(pipe, kL0OperandBytes)),
        b_(Reserve<TPosition::B2, half>(pipe, kL0OperandBytes)),
        c_(Reserve<TPosition::CO1, float>(pipe, kL0ProductBytes)) {}

  // m and n are multiples of 16.
  void Begin(uint32_t m, uint32_t n) {
    product_ = c_[products_.BeginFill() * m * n];
    shape_ = MmadParams(m, n, 0, 0, false, true);
  }

  // Adds the product of columns [from, from + k) of a [m, ...] and b [n, ...].
  void Multiply(const LocalTensor<half>& a, const LocalTensor<half>& b, uint32_t from, uint32_t k) {
    const uint32_t slot = operands_.BeginFill() * kL0OperandBytes / 2 / sizeof(half);
    const uint32_t m = shape_.m / kFractalRows, n = shape_.n / kFractalRows, depth = k / 16;
    // As many loads as PTO and the vendor's sample issue, since each takes a place in the queue.
    LoadData3DParamsV2<half> image;
    image.l1H = 1;
    image.l1W = image.mExtension = shape_.m;
    image.channelSize = image.kExtension = k;
    LoadData(a_[slot], a[from * shape_.m], image);
    for (uint32_t strip = 0; strip < depth; ++strip) {
      LoadData(b_[slot + strip * kFractalRows * shape_.n], b[from * shape_.n],
               LoadData2DParams(strip * n, n, 1, 0, 0, false, 0));
    }
    operands_.EndFill();
    operands_.BeginUse();
    shape_.k = k;
    Mmad(product_, a_[slot], b_[slot], shape_);
    if (m * n < 10) PipeBarrier<PIPE_M>();  // The cube orders only larger products by itself.
    operands_.EndUse();
    shape_.cmatrixInitVal = false;
  }

  void Store(const GlobalTensor<float>& to, uint32_t rows, uint32_t pitch) {
    products_.EndFill();
    products_.BeginUse();
    Fixpipe(to, product_, FixpipeParamsV220(shape_.n, rows, shape_.m, pitch, false));
    products_.EndUse();
  }

  void Close(TPipe& pipe) {
    operands_.Close(pipe);
    products_.Close(pipe);
  }

 private:
  Slots<HardEvent::MTE1_M, HardEvent::M_MTE1> operands_;
  Slots<HardEvent::M_FIX, HardEvent::FIX_M> products_;
  LocalTensor<half> a_, b_;
  LocalTensor<float> c_, product_;
  MmadParams shape_;
};
