// Runs the programs of api/attention_program.h, one strip at a time. A step is a pass over a strip.
#pragma once

#include "cpu/kernels/attention/operands.h"

namespace ascend_ops::ASCEND_OPS_ISA {

struct Step {
  explicit Step(uint64_t bits)
      : opcode(bits), to(bits >> 8), a(bits >> 16), b(bits >> 24), immediate(bits >> 32) {}

  uint8_t opcode;
  uint8_t to;
  uint8_t a;
  uint8_t b;
  int32_t immediate;
};

// Whether the mask steps may give different results for different heads.
bool MaskStepsReadHeads(const AttentionProgram& program);

class ProgramSums;

class Interpreter {
 public:
  Interpreter(const AttentionProblem& p, Arena& arena)
      : program_(p.program),
        memory_(arena.Take<Register::Memory>(NeedsRegisters(p) ? p.program.registers + 1 : 0)),
        upright_(Matrix::Take(arena, NeedsRegisters(p) ? kLanes : 0, kMaxStripVectors)) {}

  // These two work in place. Gradients follow the scores of the same strip, with nothing between.
  void RunScoreSteps(const Strip& strip, Matrix scores);
  void RunGradientSteps(const Strip& strip, Matrix gradients, Matrix probabilities,
                        ProgramSums& sums);

  // The lanes that are visible in each vector, until the next run.
  const LaneSet* RunMaskSteps(const Strip& strip);

  // Reads numbers for the caller, and leaves the program's registers alone.
  Numbers Read(const Operand& operand);

 private:
  static bool NeedsRegisters(const AttentionProblem& p) {
    return p.program.registers > 0 || (p.mask.data && p.mask_dtype != kBool);
  }

  void Start(const Strip& strip);
  void Bind(int number, Matrix contents);
  void Settle(int number);  // Spreads a register over its home.
  void Run(Step step);

  template <class Function>
  void Map(int to, Numbers a, Numbers b, Function function);
  template <class Function>
  void Compare(int to, Numbers a, Numbers b, Function function);
  Numbers Constant(int32_t bits);
  void Gather(Step step);
  void Distance(Register& to) const;
  void Select(Step step);

  const AttentionProgram& program_;
  Register::Memory* memory_;  // One more than the program uses, for `spare_`.
  Matrix upright_;
  const Strip* strip_;
  int64_t vectors_;
  Register registers_[kMaxProgramRegisters];
  Register spare_;
};

}  // namespace ascend_ops::ASCEND_OPS_ISA
