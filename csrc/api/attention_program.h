// An attention variant as the kernels take it: short lists of elementwise steps over tiles.
// python/ops/_attention/program/steps.py writes them, and the kernels trust what it writes.
#pragma once

#include "api/entry.h"

// Element (b, h, t, c) of [batch, heads, tokens, columns]. An input's strides may be anything from
// 0 up. An axis of size 1 may have any stride, which is not to be used.
typedef struct {
  void* data;
  int64_t batch_stride;
  int64_t head_stride;
  int64_t token_stride;
  int64_t column_stride;
} AttentionTensor;

enum AttentionProgramLimits {
  kMaxProgramSteps = 128,  // Of the three lists together.
  kMaxProgramRegisters = 12,
  kMaxProgramOperands = 16,
  kMaxProgramSums = 8,
  kMaxScatteredTable = 1 << 16,  // Elements.
};

// A register holds a float, an int32 or a truth value for each score of a tile. How it holds truth
// values is the kernel's choice, and no step treats them as numbers.
enum AttentionRegisters {
  kScoreRegister = 0,
  kGradientRegister = 1,  // Only in the backward. The forward uses it like any other.
  kImmediate = 255,       // As `b` of a step with two sources: the step's immediate.
};

// A step is an int64_t. From its lowest byte up, it has an opcode and the registers `to`, `a` and
// `b`. Its upper half is the immediate: the bits of a float, or an int32. `to` may be one of the
// sources only if that source has the result's type and is not a truth value or a gather's index.
//
// An operand or a sum is indexed by the sequence, the query's head and token, and the key's slot.
// It has stride 0 along each axis on which it does not depend, and its column stride is 0 or 1. One
// that is "by diagonal" has token stride 0, and its column is slot - token + query_tokens - 1.
enum AttentionOpcode {
  kStepFill = 0,  // The immediate's 32 bits.
  kStepCopy = 1,  // a, which is no truth value.
  // operands[a], whose AscendOpsDtype is b. The float types give floats, and kBool truth values.
  kStepLoad = 2,
  kStepLoadDiagonal = 3,
  // Element a of operands[b], which is `immediate` adjacent 32-bit elements. The index is clamped.
  kStepGather = 4,
  kStepDistance = 5,  // |d - alibi_diagonal| as a float, with the d of api/attention.h.

  // On floats, with the special values of IEEE 754. Minimum and maximum keep NaN.
  kStepAdd = 6,
  kStepSubtract = 7,
  kStepMultiply = 8,
  kStepDivide = 9,
  kStepMinimum = 10,
  kStepMaximum = 11,
  kStepAbs = 12,
  kStepExp = 13,
  kStepLog = 14,
  kStepSqrt = 15,
  kStepTanh = 16,
  kStepFloor = 17,

  // From floats to truth values. Each is false on NaN.
  kStepLess = 18,
  kStepLessEqual = 19,
  kStepEqual = 20,
  kStepGreaterEqual = 21,
  kStepGreater = 22,

  // On int32, wrapping round.
  kStepIntAdd = 23,
  kStepIntSubtract = 24,
  kStepIntMultiply = 25,
  kStepIntMinimum = 26,
  kStepIntMaximum = 27,
  kStepIntAnd = 28,
  kStepIntLessEqual = 29,  // These two give truth values.
  kStepIntEqual = 30,
  kStepIntToFloat = 31,  // Rounds to nearest.
  kStepFloorToInt = 32,  // Gives any value for a float that is out of range.

  // On truth values. b is never the immediate.
  kStepAnd = 33,
  kStepOr = 34,
  kStepNot = 35,
  // The 32 bits of register b where a is true, and elsewhere those of:
  kStepSelect = 36,            // the register whose number is the immediate
  kStepSelectOrConstant = 37,  // the immediate

  // Only among the gradient steps. These write no register, and add register a to sums[b]. They
  // leave out each score whose probability is 0, whatever a holds there.
  kStepSum = 38,
  kStepSumDiagonal = 39,
  // The same for a table of up to kMaxScatteredTable floats, at the clamped index in register `to`.
  // The immediate is the table's size. Only the cpu library has this step.
  kStepScatter = 40,
};

// `steps` is three lists, one after another. A kernel runs them in this order on each tile, and the
// registers keep their contents from one list to the next.
//
//   score     Finds the capped scores in kScoreRegister, and leaves the modified ones there.
//   mask      Leaves in `mask_register` whether each score is visible. It shares no value with the
//             other two lists and spoils none of theirs, so a kernel may leave it out, or run it at
//             any time before the gradient steps that is not during the score steps.
//   gradient  Finds grad_score in kGradientRegister, and leaves the capped scores' gradient there.
//             It never reads or writes kScoreRegister, in which the kernel may keep probabilities.
//
// An empty list changes nothing, and hides nothing.
typedef struct {
  int64_t score_steps;
  int64_t mask_steps;
  int64_t gradient_steps;
  int64_t registers;  // How many are used, those with a name included. 0 without any step.
  int64_t mask_register;
  int64_t steps[kMaxProgramSteps];
  AttentionTensor operands[kMaxProgramOperands];
} AttentionProgram;
