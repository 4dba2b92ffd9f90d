// Host side: an AttentionProgram as the vector cores run it, and the UB that its steps need.
#pragma once

#include "attention/operand.h"

namespace ascend_ops::attention {

// A step of api/attention_program.h, with two additions:
//   b == kUniform   the second source is the one element that operands[immediate] has for a head
//   kStepTanh       has the immediate 1 if an absolute error of 2^-23 does no harm
struct ProgramStep {
  uint8_t opcode, to, a, b;
  int32_t immediate;
};

constexpr uint8_t kUniform = 254;

// tanh by way of exp is off by about 2^-23. Past this multiplier, a series takes over near 0.
constexpr float kLargestPlainCap = 128;

struct StepList {
  uint32_t begin, end;
};

__host_aicore__ inline bool HasSteps(const StepList& list) { return list.begin < list.end; }

struct Program {
  StepList score, mask, gradient;
  uint32_t mask_register;
  // A register has a tile if it ever holds numbers, and a bit for each score if it ever holds truth
  // values. The caller lends the tiles of the scores and of their gradient.
  uint8_t tile_of[kMaxProgramRegisters], bits_of[kMaxProgramRegisters];
  uint32_t tiles, bit_tiles;
  uint32_t work_tiles;  // 0 to 2, for what a single step keeps.
  uint32_t has_distance, has_diagonal;
  uint32_t loads;        // Steps that copy from global memory.
  uint32_t dense_bytes;  // The widest element of the operands that fill a tile, or 0.
  ProgramStep steps[kMaxProgramSteps];
  Operand operands[kMaxProgramOperands];
};

__host_aicore__ inline float FloatFromBits(int32_t bits) {
  union {
    int32_t bits;
    float value;
  } both{bits};
  return both.value;
}

namespace detail {

inline bool Between(int opcode, int first, int last) { return opcode >= first && opcode <= last; }
inline bool IsLoad(const ProgramStep& s) { return Between(s.opcode, kStepLoad, kStepLoadDiagonal); }
inline bool Writes(const ProgramStep& s) { return s.opcode < kStepSum; }

inline bool TakesImmediate(const ProgramStep& s) {
  return Between(s.opcode, kStepAdd, kStepMaximum) || Between(s.opcode, kStepLess, kStepIntEqual);
}

inline bool GivesTruth(const ProgramStep& s) {
  return (IsLoad(s) && s.b == kBool) || Between(s.opcode, kStepLess, kStepGreater) ||
         Between(s.opcode, kStepIntLessEqual, kStepIntEqual) ||
         Between(s.opcode, kStepAnd, kStepNot);
}

// A bit for each register that the step reads.
inline uint32_t Sources(const ProgramStep& s) {
  if (s.opcode == kStepFill || s.opcode == kStepDistance || IsLoad(s)) return 0;
  const bool reads_b = TakesImmediate(s)
                           ? s.b < kMaxProgramRegisters
                           : Between(s.opcode, kStepAnd, kStepOr) ||
                                 Between(s.opcode, kStepSelect, kStepSelectOrConstant);
  return 1u << s.a | (reads_b ? 1u << s.b : 0) | (s.opcode == kStepSelect ? 1u << s.immediate : 0);
}

// Lets the readers of step `at` take its value as a scalar, if it is uniform and they all can. That
// saves a pass and a tile.
inline bool PassAsScalar(Program& program, uint32_t at) {
  const ProgramStep load = program.steps[at];
  if (load.opcode != kStepLoad || DtypeBytes(load.b) != 4) return false;
  const Operand& operand = program.operands[load.a];
  if (operand.token_stride != 0 || operand.column_stride != 0) return false;
  Program changed = program;
  bool overwritten = false;
  for (uint32_t i = at + 1; i < program.gradient.end && !overwritten; ++i) {
    ProgramStep& s = changed.steps[i];
    if (Sources(s) >> load.to & 1) {
      if (!TakesImmediate(s) || s.b >= kMaxProgramRegisters || s.a == s.b) return false;
      if (s.a == load.to) {
        if (s.opcode != kStepAdd && s.opcode != kStepMultiply) return false;
        s.a = s.b;
      }
      s.b = kUniform;
      s.immediate = load.a;
    }
    overwritten = Writes(s) && s.to == load.to;
  }
  const bool may_be_result =
      load.to == kScoreRegister || (load.to == kGradientRegister && HasSteps(program.gradient));
  if (may_be_result && !overwritten) return false;
  program = changed;
  return true;
}

inline void RemoveStep(Program& program, uint32_t at) {
  for (uint32_t i = at; i + 1 < program.gradient.end; ++i) program.steps[i] = program.steps[i + 1];
  StepList* const lists[] = {&program.score, &program.mask, &program.gradient};
  for (StepList* list : lists) {
    list->begin -= list->begin > at;
    list->end -= list->end > at;
  }
}

// Goes back through the score steps with a bound on how much an error in each register is
// multiplied on its way into the score.
inline void MarkPlainTanh(Program& program) {
  float gain[kMaxProgramRegisters] = {};
  gain[kScoreRegister] = 1;
  for (uint32_t i = program.score.end; i-- > 0;) {
    ProgramStep& s = program.steps[i];
    float factor = kInfinity;
    if (s.opcode == kStepCopy || Between(s.opcode, kStepAdd, kStepSubtract) ||
        Between(s.opcode, kStepMinimum, kStepAbs) || s.opcode >= kStepSelect) {
      factor = 1;
    } else if (Between(s.opcode, kStepMultiply, kStepDivide) && s.b == kImmediate) {
      const float size = __builtin_fabsf(FloatFromBits(s.immediate));
      factor = s.opcode == kStepMultiply ? size : 1 / size;
    }
    if (s.opcode == kStepTanh) s.immediate = gain[s.to] > 0 && gain[s.to] <= kLargestPlainCap;
    const float passed = gain[s.to] > 0 ? gain[s.to] * factor : 0;
    gain[s.to] = 0;
    for (uint32_t r = 0; r < kMaxProgramRegisters; ++r) {
      if (Sources(s) >> r & 1) gain[r] += passed;
    }
  }
}

inline uint32_t WorkTiles(const ProgramStep& s) {
  if (s.opcode == kStepGather) return 2;
  if (s.opcode == kStepTanh) return !s.immediate;
  return s.opcode == kStepIntLessEqual || (IsLoad(s) && DtypeBytes(s.b) < 4);
}

inline void CountNeeds(Program& program) {
  uint32_t numbers = 0, truths = 0;
  for (uint32_t i = 0; i < program.gradient.end; ++i) {
    const ProgramStep& s = program.steps[i];
    const bool lent =
        s.to == kScoreRegister || (s.to == kGradientRegister && i >= program.gradient.begin);
    if (GivesTruth(s)) {
      truths |= 1u << s.to;
    } else if (Writes(s) && !lent) {
      numbers |= 1u << s.to;
    }
    program.work_tiles = Greater(program.work_tiles, WorkTiles(s));
    program.has_distance |= s.opcode == kStepDistance;
    program.loads += IsLoad(s) || s.opcode == kStepGather;
    if (s.opcode == kStepGather) program.dense_bytes = 4;  // A window of the table is like a tile.
    if (!IsLoad(s) || program.operands[s.a].column_stride == 0) continue;
    if (s.opcode == kStepLoadDiagonal) {
      program.has_diagonal = 1;
    } else if (program.operands[s.a].token_stride != 0) {
      program.dense_bytes = Greater(program.dense_bytes, DtypeBytes(s.b));
    }
  }
  for (uint32_t r = 0; r < kMaxProgramRegisters; ++r) {
    if (numbers >> r & 1) program.tile_of[r] = program.tiles++;
    if (truths >> r & 1) program.bits_of[r] = program.bit_tiles++;
  }
}

}  // namespace detail

// Whatever this changes leaves the scores' bits the same with and without the gradient steps.
inline Program MakeProgram(const AttentionProgram& given, bool with_gradient_steps) {
  Program program{};
  const auto after = [](uint32_t begin, int64_t count) {
    return StepList{begin, begin + static_cast<uint32_t>(count)};
  };
  program.score = after(0, given.score_steps);
  program.mask = after(program.score.end, given.mask_steps);
  program.gradient = after(program.mask.end, with_gradient_steps ? given.gradient_steps : 0);
  program.mask_register = given.mask_register;
  for (uint32_t i = 0; i < program.gradient.end; ++i) {
    const uint64_t bits = given.steps[i];
    const auto byte = [bits](int index) { return static_cast<uint8_t>(bits >> 8 * index); };
    const int32_t immediate = byte(0) == kStepTanh ? 0 : static_cast<int32_t>(bits >> 32);
    program.steps[i] = {byte(0), byte(1), byte(2), byte(3), immediate};
  }
  for (uint32_t i = 0; i < kMaxProgramOperands; ++i) {
    program.operands[i] = MakeOperand(given.operands[i]);
  }
  detail::MarkPlainTanh(program);
  for (uint32_t i = program.gradient.end; i-- > 0;) {
    if (detail::PassAsScalar(program, i)) detail::RemoveStep(program, i);
  }
  detail::CountNeeds(program);
  return program;
}

}  // namespace ascend_ops::attention
