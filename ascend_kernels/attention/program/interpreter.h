// Runs a program's steps on a vector core. Each step is one pass or a few over whole registers.
#pragma once

#include "attention/program/gather.h"
#include "attention/program/loads.h"

namespace ascend_ops::attention {

// Each register starts half a cycle of the bank groups after the one before it.
constexpr uint32_t kRegisterGap = kBankCycleFloats / 2;

// Beside the TileScratch, for registers of `floats`.
__host_aicore__ inline uint32_t InterpreterBytes(const Program& program, uint32_t floats) {
  if (program.gradient.end == 0) return 0;
  return (program.tiles * (floats + kRegisterGap) + kBlockFloats) * sizeof(float) +
         (program.bit_tiles + 1) * BitsBytes(floats);
}

// For the lists that have no kStepSum or kStepSumDiagonal.
struct NoSums {
  __aicore__ inline void operator()(const ProgramStep&, const LocalTensor<float>&) const {}
};

class Interpreter {
 public:
  __aicore__ inline Interpreter(const Problem& problem, AscendC::TPipe& pipe, TileScratch& scratch,
                                uint32_t floats)
      : p_(problem), program_(problem.program), scratch_(scratch), floats_(floats) {
    if (program_.gradient.end == 0) return;
    tiles_ = Reserve<TPosition::VECCALC, float>(pipe, InterpreterBytes(program_, floats));
    constant_ = tiles_[program_.tiles * (floats + kRegisterGap)];
    choice_ = constant_[kBlockFloats].ReinterpretCast<uint8_t>();
  }

  // Runs one of the program's lists on a tile that fits the registers. `lent` stands for
  // kGradientRegister in the gradient steps, and for kScoreRegister in the others. For kStepSum and
  // kStepSumDiagonal it calls sums(step, register a), which must leave that register as it is.
  //
  // This is a lot of code, so a kernel should call it in few places.
  template <typename Sums>
  __aicore__ inline void Run(const StepList& list, const LocalTensor<float>& lent,
                             const Sequence& sequence, const ScoreTile& tile, Sums& sums) {
    lent_ = lent;
    lent_register_ = list.begin < program_.gradient.begin ? kScoreRegister : kGradientRegister;
    count_ = tile.Floats();
    Loads loads(p_, scratch_, floats_, sequence, tile);
    for (uint32_t i = list.begin; i < list.end; ++i) {
      ProgramStep step = program_.steps[i];
      if (step.b == kUniform) step.immediate = loads.Uniform(step.immediate);
      if (step.opcode >= kStepSum) {
        sums(step, Floats(step.a));
      } else if (step.opcode >= kStepAnd) {
        OnTruths(step);
      } else if (step.opcode >= kStepIntAdd) {
        OnIntegers(step);
      } else if (step.opcode >= kStepAdd) {
        OnFloats(step);
      } else {
        Fill(step, loads, tile);
      }
      VectorBarrier();
    }
  }

  // What the mask steps have left.
  __aicore__ inline Bits Visible() const { return Truths(program_.mask_register); }

 private:
  using CMPMODE = AscendC::CMPMODE;

  // A step's second source: a register, or one block that every lane reads.
  struct Source {
    LocalTensor<float> data;
    AscendC::BinaryRepeatParams strides;
  };

  static constexpr uint64_t kLanes = kRepeatFloats;

  __aicore__ inline LocalTensor<float> Floats(uint32_t r) const {
    return r == lent_register_ ? lent_ : tiles_[program_.tile_of[r] * (floats_ + kRegisterGap)];
  }

  __aicore__ inline LocalTensor<int32_t> Integers(uint32_t r) const {
    return Floats(r).ReinterpretCast<int32_t>();
  }

  __aicore__ inline Bits Truths(uint32_t r) const {
    return choice_[(program_.bits_of[r] + 1) * BitsBytes(floats_)];
  }

  __aicore__ inline uint8_t Repeats() const { return count_ / kRepeatFloats; }

  __aicore__ inline Source Constant(int32_t bits) const {
    AscendC::Duplicate(constant_.ReinterpretCast<int32_t>(), bits, kBlockFloats);
    VectorBarrier();
    return {constant_, AscendC::BinaryRepeatParams(1, 1, 0, kRepeatBlocks, kRepeatBlocks, 0)};
  }

  __aicore__ inline Source SourceOf(uint32_t r, int32_t immediate) const {
    return r < kMaxProgramRegisters ? Source{Floats(r), AscendC::BinaryRepeatParams()}
                                    : Constant(immediate);
  }

  __aicore__ inline void Fill(const ProgramStep& step, Loads& loads, const ScoreTile& tile) const {
    const LocalTensor<float> to = Floats(step.to);
    switch (step.opcode) {
      case kStepFill:
        return AscendC::Duplicate(to.ReinterpretCast<int32_t>(), step.immediate, count_);
      case kStepCopy:
        return CopyLines<float>({to, 0}, {Floats(step.a), 0}, 1, count_);
      case kStepGather:
        return TableReader(scratch_, floats_, tile)
            .Gather(to, program_.operands[step.b], step.immediate, Integers(step.a), choice_);
      case kStepDistance:
        return loads.Distance(to);
      default:
        return loads.Load(step, to, step.b == kBool ? Truths(step.to) : choice_);
    }
  }

  __aicore__ inline void OnFloats(const ProgramStep& step) const {
    const LocalTensor<float> to = Floats(step.to), a = Floats(step.a);
    switch (step.opcode) {
      case kStepAbs:
        return AscendC::Abs(to, a, count_);
      case kStepExp:
        return AscendC::Exp(to, a, count_);
      case kStepLog:
        return AscendC::Ln(to, a, count_);
      case kStepSqrt:
        return AscendC::Sqrt(to, a, count_);
      case kStepTanh:
        return Tanh(to, a, step.immediate != 0);
      case kStepFloor:
        return AscendC::Cast(to, a, AscendC::RoundMode::CAST_FLOOR, count_);
    }
    if (step.b >= kMaxProgramRegisters && step.opcode <= kStepMultiply) {
      const float b = FloatFromBits(step.immediate);
      if (step.opcode == kStepMultiply) return AscendC::Muls(to, a, b, count_);
      return AscendC::Adds(to, a, step.opcode == kStepAdd ? b : -b, count_);
    }
    const Source b = SourceOf(step.b, step.immediate);
    switch (step.opcode) {
      case kStepAdd:
        return AscendC::Add(to, a, b.data, kLanes, Repeats(), b.strides);
      case kStepSubtract:
        return AscendC::Sub(to, a, b.data, kLanes, Repeats(), b.strides);
      case kStepMultiply:
        return AscendC::Mul(to, a, b.data, kLanes, Repeats(), b.strides);
      case kStepDivide:
        return AscendC::Div(to, a, b.data, kLanes, Repeats(), b.strides);
      case kStepMinimum:
        return AscendC::Min(to, a, b.data, kLanes, Repeats(), b.strides);
      case kStepMaximum:
        return AscendC::Max(to, a, b.data, kLanes, Repeats(), b.strides);
    }
    const CMPMODE mode = step.opcode == kStepLess           ? CMPMODE::LT
                         : step.opcode == kStepLessEqual    ? CMPMODE::LE
                         : step.opcode == kStepEqual        ? CMPMODE::EQ
                         : step.opcode == kStepGreaterEqual ? CMPMODE::GE
                                                            : CMPMODE::GT;
    AscendC::Compare(Truths(step.to), a, b.data, mode, kLanes, Repeats(), b.strides);
  }

  // 1 - 2 / (exp(2 a) + 1), or unless `plain`, a - a^3 / 3 where |a| < 1 / 16. The pair is good to
  // 2e-6 of the result.
  __aicore__ inline void Tanh(const LocalTensor<float>& to, const LocalTensor<float>& a,
                              bool plain) const {
    constexpr int32_t kMinusTwo = static_cast<int32_t>(0xC0000000u);
    const LocalTensor<float>& series = scratch_.work;
    if (!plain) {
      AscendC::Mul(series, a, a, count_);
      VectorBarrier();
      AscendC::CompareScalar(choice_, series, 1.0f / 256, CMPMODE::LT, count_);
      VectorBarrier();
      AscendC::Muls(series, series, -1.0f / 3, count_);
      VectorBarrier();
      AscendC::Adds(series, series, 1.0f, count_);
      VectorBarrier();
      AscendC::Mul(series, series, a, count_);
      VectorBarrier();
    }
    AscendC::Muls(to, a, 2.0f, count_);
    VectorBarrier();
    AscendC::Exp(to, to, count_);
    VectorBarrier();
    AscendC::Adds(to, to, 1.0f, count_);
    AscendC::Div(to, Constant(kMinusTwo).data, to, kLanes, Repeats(),
                 AscendC::BinaryRepeatParams(1, 0, 1, kRepeatBlocks, 0, kRepeatBlocks));
    VectorBarrier();
    AscendC::Adds(to, to, 1.0f, count_);
    if (plain) return;
    VectorBarrier();
    AscendC::Select(to, choice_, series, to, AscendC::SELMODE::VSEL_TENSOR_TENSOR_MODE, count_);
  }

  __aicore__ inline void OnIntegers(const ProgramStep& step) const {
    const LocalTensor<int32_t> to = Integers(step.to), a = Integers(step.a);
    if (step.opcode == kStepIntToFloat) {
      return AscendC::Cast(Floats(step.to), a, AscendC::RoundMode::CAST_RINT, count_);
    }
    if (step.opcode == kStepFloorToInt) {
      return AscendC::Cast(to, Floats(step.a), AscendC::RoundMode::CAST_FLOOR, count_);
    }
    const Source source = SourceOf(step.b, step.immediate);
    const LocalTensor<int32_t> b = source.data.ReinterpretCast<int32_t>();
    switch (step.opcode) {
      case kStepIntAdd:
        return AscendC::Add(to, a, b, kLanes, Repeats(), source.strides);
      case kStepIntSubtract:
        return AscendC::Sub(to, a, b, kLanes, Repeats(), source.strides);
      case kStepIntMultiply:
        return AscendC::Mul(to, a, b, kLanes, Repeats(), source.strides);
      case kStepIntMinimum:
        return AscendC::Min(to, a, b, kLanes, Repeats(), source.strides);
      case kStepIntMaximum:
        return AscendC::Max(to, a, b, kLanes, Repeats(), source.strides);
      case kStepIntAnd:
        return Issue<Binary::kAnd>(to, a, b, kLanes, Repeats(), source.strides);
      case kStepIntEqual:
        return AscendC::Compare(Truths(step.to), a, b, CMPMODE::EQ, kLanes, Repeats(),
                                source.strides);
    }
    // An A2 compares integers only for equality, and a <= b where min(a, b) == a.
    const LocalTensor<int32_t> least = scratch_.work.ReinterpretCast<int32_t>();
    AscendC::Min(least, a, b, kLanes, Repeats(), source.strides);
    VectorBarrier();
    AscendC::Compare(Truths(step.to), least, a, CMPMODE::EQ, count_);
  }

  __aicore__ inline void OnTruths(const ProgramStep& step) const {
    const Bits a = Truths(step.a);
    const int32_t words = count_ / kWordBits;
    switch (step.opcode) {
      case kStepAnd:
        return AscendC::And(Words(Truths(step.to)), Words(a), Words(Truths(step.b)), words);
      case kStepOr:
        return AscendC::Or(Words(Truths(step.to)), Words(a), Words(Truths(step.b)), words);
      case kStepNot:
        return AscendC::Not(Words(Truths(step.to)), Words(a), words);
    }
    const Source other =
        SourceOf(step.opcode == kStepSelect ? step.immediate : kImmediate, step.immediate);
    AscendC::Select(Floats(step.to), a, Floats(step.b), other.data,
                    AscendC::SELMODE::VSEL_TENSOR_TENSOR_MODE, kLanes, Repeats(), other.strides);
  }

  const Problem& p_;
  const Program& program_;
  TileScratch& scratch_;
  uint32_t floats_;
  LocalTensor<float> tiles_, constant_;
  Bits choice_;  // For a single step. The registers' bits follow it.
  LocalTensor<float> lent_;
  uint32_t lent_register_ = kScoreRegister;
  int32_t count_ = 0;
};

}  // namespace ascend_ops::attention
