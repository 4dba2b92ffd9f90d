// What happens to q . k on its way to being a weight, one strip at a time.
#pragma once

#include "cpu/kernels/attention/visibility.h"

namespace ascend_ops::ASCEND_OPS_ISA {

// In these, vector i of a strip is the first of row i of a matrix.

// score = softcap * tanh(score / softcap). The derivatives go to `slopes`, unless it is null.
void Cap(const AttentionProblem& problem, Matrix scores, int64_t vectors, Floats* slopes);

// A bias of -inf hides even a NaN.
void AddBias(Numbers bias, Matrix scores, int64_t vectors);

// The maximum of `least` and the vectors. It may overlook a NaN.
Floats Highest(Matrix scores, int64_t rows, Floats least);

// Replaces each vector with exp(score - max), and returns their sum.
Floats Exponentiate(Matrix scores, int64_t rows, Floats max);

// Multiplies by dropout's factors, which also go to `factors`, unless it is null.
void Drop(const Strip& strip, Matrix weights, Floats* factors = nullptr);

// The rules between the product and the softmax, for the rows of one item.
struct ScoreRules {
  ScoreRules(const AttentionProblem& p, int64_t rows, const Visibility::Limits& limits,
             Arena& arena)
      : interpreter(p, arena), visibility(p, rows, limits, interpreter, arena) {}

  // For a strip of a patch of the last look, which starts at this row of the item.
  ASCEND_OPS_INLINE void Apply(const Strip& strip, int64_t row, Matrix scores,
                               Floats* cap_slopes = nullptr) {
    const AttentionProblem& p = strip.sequence.problem;
    if (p.softcap > 0) Cap(p, scores, strip.vectors(), cap_slopes);
    if (p.program.score_steps > 0) interpreter.RunScoreSteps(strip, scores);
    if (visibility.biased()) {
      AddBias(interpreter.Read(Operand::OfMask(strip)), scores, strip.vectors());
    }
    if (visibility.hides()) visibility.Hide(strip, row, scores);
  }

  Interpreter interpreter;
  Visibility visibility;
};

}  // namespace ascend_ops::ASCEND_OPS_ISA
