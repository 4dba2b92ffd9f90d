// Rounds each row of a float input to int8, and hands the result to the sparse matmul.

#include "api/sparse.h"
#include "cpu/parallel.h"
#include "cpu/scratch.h"
#include "cpu/simd/math.h"

namespace ascend_ops::ASCEND_OPS_ISA {

int64_t SparseMatmul(const SparseMatmulArgs& args, const AscendOpsDevice& device);

namespace {

// Returns the scale. `to` has room for whole vectors.
template <class T>
float QuantiseRow(const T* row, int64_t count, int8_t* to) {
  using Bytes = int8_t __attribute__((vector_size(kLanes)));
  Ints top{};  // As integers, magnitudes keep their order and NaN is the largest.
  ForEachVector(count, [&](int64_t at, auto lanes) ASCEND_OPS_INLINE_LAMBDA {
    const Ints magnitude = (Ints)Abs(Load(row + at, lanes));
    top = magnitude > top ? magnitude : top;
  });
  top = Splat(FoldLanes(top, [](Ints a, Ints b) { return a > b ? a : b; }));
  const float scale = Greater(((Floats)top)[0] / 127, 0x1p-126f);
  ForEachVector(count, [&](int64_t at, auto lanes) ASCEND_OPS_INLINE_LAMBDA {
    const Floats rounded = Load(row + at, lanes) / scale + kRounder;
    const Ints values = IsNan(rounded) ? Ints{} : (Ints)rounded;
    StoreBits(to + at, __builtin_convertvector(values, Bytes), AllLanes{});
  });
  return scale;
}

}  // namespace

int64_t SparseLinear(const SparseLinearArgs& args, const AscendOpsDevice& device) {
  constexpr int64_t kElementsPerThread = 16384;
  SparseMatmulArgs matmul = args.matmul;
  const int64_t pitch = RoundUp(matmul.k, kLanes);
  const Scratch x(matmul.m * pitch), scales(matmul.m * sizeof(float));
  ParallelFor(
      device, matmul.m, CeilDiv(kElementsPerThread, pitch), [&](int64_t row, int64_t end, int64_t) {
        WithFloatType(args.input_dtype, [&](auto type) {
          for (; row < end; ++row) {
            const auto* from =
                static_cast<const decltype(type)*>(args.input) + row * args.matmul.x_pitch;
            scales.Of<float>()[row] = QuantiseRow(from, matmul.k, x.Of<int8_t>() + row * pitch);
          }
        });
      });
  matmul.x = x.Of<int8_t>();
  matmul.x_pitch = pitch;
  matmul.x_scale = scales.Of<float>();
  matmul.x_scale_step = 1;
  return SparseMatmul(matmul, device);
}

}  // namespace ascend_ops::ASCEND_OPS_ISA
