#include "cpu/kernels/attention/scores.h"

#include "cpu/simd/math.h"

namespace ascend_ops::ASCEND_OPS_ISA {
namespace {

// The hash of api/attention.h, on a number or a vector.
template <class Bits>
ASCEND_OPS_INLINE Bits Mix(Bits x) {
  x = (x ^ x >> 16) * 0x9E3779B9u;
  x = (x ^ x >> 16) * 0xBB67AE85u;
  return x ^ x >> 16;
}

}  // namespace

void Cap(const AttentionProblem& problem, Matrix scores, int64_t vectors, Floats* slopes) {
  // Within the range in which neither it nor its inverse is subnormal. Scores cannot tell.
  const float softcap = Greater(Lesser(problem.softcap, 1e30), 1e-30), inverse = 1 / softcap;
  for (int64_t i = 0; i < vectors; ++i) {
    const Floats tanh = Tanh(VectorAt(scores[i]) * inverse);
    VectorAt(scores[i]) = softcap * tanh;
    if (slopes) slopes[i] = (1 - tanh) * (1 + tanh);
  }
}

void AddBias(Numbers bias, Matrix scores, int64_t vectors) {
  for (int64_t i = 0; i < vectors; ++i) {
    const Floats term = bias[i];
    VectorAt(scores[i]) = term == -kInfinity ? term : VectorAt(scores[i]) + term;
  }
}

Floats Highest(Matrix scores, int64_t rows, Floats least) {
  Floats max[kChains] = {least, least, least, least};
  int64_t row = 0;
  for (; row + kChains <= rows; row += kChains) {
#pragma GCC unroll 4
    for (int i = 0; i < kChains; ++i) max[i] = QuickMax(VectorAt(scores[row + i]), max[i]);
  }
  for (; row < rows; ++row) max[0] = QuickMax(VectorAt(scores[row]), max[0]);
  return QuickMax(QuickMax(max[0], max[1]), QuickMax(max[2], max[3]));
}

Floats Exponentiate(Matrix scores, int64_t rows, Floats max) {
  Floats sum{};
  int64_t row = 0;
  for (; row + kChains <= rows; row += kChains) {
    Floats weights[kChains];
#pragma GCC unroll 4
    for (int i = 0; i < kChains; ++i) weights[i] = QuickExp(VectorAt(scores[row + i]) - max);
#pragma GCC unroll 4
    for (int i = 0; i < kChains; ++i) VectorAt(scores[row + i]) = weights[i];
    sum += (weights[0] + weights[1]) + (weights[2] + weights[3]);
  }
  for (; row < rows; ++row) {
    sum += VectorAt(scores[row]) = QuickExp(VectorAt(scores[row]) - max);
  }
  return sum;
}

void Drop(const Strip& strip, Matrix weights, Floats* factors) {
  const AttentionProblem& p = strip.sequence.problem;
  const uint32_t seed = Mix<uint32_t>(p.dropout_seeds[strip.queries[0].entry]);
  const Uints base = Mix(seed + (Uints)strip.ForLanes([](Place at) { return at.head; }));
  const Uints of_rows = Mix(base + (Uints)strip.ForLanes([](Place at) { return at.token; })) | 1;
  Uints slots =
      Mix(base) + (Uints)strip.FirstKeys() + static_cast<uint32_t>(strip.sequence.slots.begin);
  const uint32_t step = strip.key_step();
  const int32_t threshold = p.dropout_threshold;
  const Floats scale = Splat(static_cast<float>(p.dropout_scale));
  for (int64_t i = 0, count = strip.vectors(); i < count; ++i, slots += step) {
    const Floats kept = (Ints)(of_rows * (Mix(slots) | 1)) >= threshold ? scale : Floats{};
    VectorAt(weights[i]) *= kept;
    if (factors) factors[i] = kept;
  }
}

}  // namespace ascend_ops::ASCEND_OPS_ISA
