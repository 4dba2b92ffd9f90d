#include "cpu/kernels/attention/interpreter.h"

#include "cpu/kernels/attention/program_sums.h"
#include "cpu/simd/math.h"

namespace ascend_ops::ASCEND_OPS_ISA {
namespace {

ASCEND_OPS_INLINE Ints IntMinimum(Ints a, Ints b) { return a < b ? a : b; }
ASCEND_OPS_INLINE Ints IntMaximum(Ints a, Ints b) { return a < b ? b : a; }

// A source as the vectors that a result of this variation is computed from.
Numbers AsStored(Numbers source, Variation result, int64_t vectors) {
  if (result != kByDiagonal || source.variation == kConstant) return source;
  return {source.data + source.pitch * (vectors - 1), kLanes, kByDiagonal};
}

int64_t CountStored(Variation variation, const Strip& strip) {
  if (variation == kByScore) return strip.vectors();
  if (variation != kByDiagonal) return 1;
  return CeilDiv((strip.keys.size() - 1) * strip.sequence.team_size, kLanes) + 1;
}

}  // namespace

bool MaskStepsReadHeads(const AttentionProgram& program) {
  for (int64_t i = 0; i < program.mask_steps; ++i) {
    const Step step(program.steps[program.score_steps + i]);
    const bool loads = step.opcode == kStepLoad || step.opcode == kStepLoadDiagonal;
    if (loads && program.operands[step.a].head_stride != 0) return true;
  }
  return false;
}

void Interpreter::RunScoreSteps(const Strip& strip, Matrix scores) {
  Start(strip);
  Bind(kScoreRegister, scores);
  for (int64_t i = 0; i < program_.score_steps; ++i) Run(Step(program_.steps[i]));
  Settle(kScoreRegister);
}

const LaneSet* Interpreter::RunMaskSteps(const Strip& strip) {
  Start(strip);
  const int64_t* steps = program_.steps + program_.score_steps;
  for (int64_t i = 0; i < program_.mask_steps; ++i) Run(Step(steps[i]));
  return memory_[program_.mask_register].truths;
}

void Interpreter::RunGradientSteps(const Strip& strip, Matrix gradients, Matrix probabilities,
                                   ProgramSums& sums) {
  Start(strip);
  Bind(kGradientRegister, gradients);
  const int64_t* steps = program_.steps + program_.score_steps + program_.mask_steps;
  for (int64_t i = 0; i < program_.gradient_steps; ++i) {
    const Step step(steps[i]);
    if (step.opcode == kStepScatter) {
      sums.Scatter(step.b, strip, registers_[step.a].numbers, probabilities,
                   registers_[step.to].numbers);
    } else if (step.opcode == kStepSum || step.opcode == kStepSumDiagonal) {
      sums.Add(step.b, strip, registers_[step.a].numbers, probabilities);
    } else {
      Run(step);
    }
  }
  Settle(kGradientRegister);
}

Numbers Interpreter::Read(const Operand& operand) {
  spare_.Attach(memory_ + program_.registers);
  operand.ReadNumbers(spare_, upright_);
  return spare_.numbers;
}

void Interpreter::Start(const Strip& strip) {
  strip_ = &strip;
  vectors_ = strip.vectors();
  for (int64_t i = 0; i < program_.registers; ++i) registers_[i].Attach(memory_ + i);
}

void Interpreter::Bind(int number, Matrix contents) {
  registers_[number].home = contents;
  registers_[number].Become(kByScore, *strip_);
}

void Interpreter::Settle(int number) {
  const Numbers numbers = registers_[number].numbers;
  if (numbers.variation == kByScore) return;
  const Matrix home = registers_[number].home;
  for (int64_t i = 0, count = vectors_; i < count; ++i) VectorAt(home[i]) = numbers[i];
}

template <class Function>
void Interpreter::Map(int to, Numbers a, Numbers b, Function function) {
  const auto variation = static_cast<Variation>(a.variation | b.variation);
  a = AsStored(a, variation, vectors_);
  b = AsStored(b, variation, vectors_);
  const Matrix out = registers_[to].Become(variation, *strip_);
  const int64_t count = CountStored(variation, *strip_);
#pragma GCC unroll 2
  for (int64_t i = 0; i < count; ++i) {
    VectorAt(out[i]) = (Floats)function(a[i], b[i]);
  }
}

template <class Function>
void Interpreter::Compare(int to, Numbers a, Numbers b, Function function) {
  LaneSet* truths = memory_[to].truths;
  for (int64_t i = 0, count = vectors_; i < count; ++i) truths[i] = LaneBits(function(a[i], b[i]));
}

Numbers Interpreter::Constant(int32_t bits) {
  Floats& vector = memory_[program_.registers].vector;
  vector = (Floats)Splat(bits);
  return {reinterpret_cast<const float*>(&vector), 0, kConstant};
}

void Interpreter::Gather(Step step) {
  const auto* table = static_cast<const int32_t*>(program_.operands[step.b].data);
  const Ints last = Splat(step.immediate - 1);
  const Numbers indices = registers_[step.a].numbers;
  Map(step.to, indices, indices, [=](Floats index, Floats) {
    return GatherLanes(table, IntMinimum(IntMaximum((Ints)index, Ints{}), last));
  });
}

void Interpreter::Distance(Register& to) const {
  const Strip& strip = *strip_;
  const int64_t origin = strip.sequence.problem.alibi_diagonal;
  const int32_t centre = NearDiagonal(origin);
  const float beyond = origin - centre;
  const Variation variation = CanShareDiagonals(strip) ? kByDiagonal : kByScore;
  Uints diagonals;  // Unsigned, because spare lanes may wrap.
  uint32_t step = strip.key_step();
  if (variation == kByDiagonal) {
    const int shift = __builtin_ctz(strip.sequence.team_size);
    const uint32_t highest = strip.keys.end - 1 - strip.sequence.PositionOf(strip.queries[0]);
    diagonals = highest - (Uints)(LaneNumbers() >> shift);
    step = -(kLanes >> shift);
  } else {
    diagonals = (Uints)strip.FirstKeys() - (Uints)strip.Positions();
  }
  diagonals -= static_cast<uint32_t>(centre);
  const Matrix out = to.Become(variation, *strip_);
  for (int64_t i = 0, count = CountStored(variation, *strip_); i < count; ++i, diagonals += step) {
    VectorAt(out[i]) = Abs(__builtin_convertvector((Ints)diagonals, Floats) - beyond);
  }
}

void Interpreter::Select(Step step) {
  const LaneSet* truths = memory_[step.a].truths;
  const Numbers chosen = registers_[step.b].numbers;
  const Numbers otherwise =
      step.opcode == kStepSelect ? registers_[step.immediate].numbers : Constant(step.immediate);
  const Matrix out = registers_[step.to].Become(kByScore, *strip_);
  for (int64_t i = 0, count = vectors_; i < count; ++i) {
    VectorAt(out[i]) = Choose(truths[i], chosen[i], otherwise[i]);
  }
}

void Interpreter::Run(Step step) {
  const auto second = [&] {
    return step.b == kImmediate ? Constant(step.immediate) : registers_[step.b].numbers;
  };
  const auto unary = [&](auto function) {
    const Numbers a = registers_[step.a].numbers;
    Map(step.to, a, a, [=](Floats x, Floats) { return function(x); });
  };
  const auto binary = [&](auto function) {
    Map(step.to, registers_[step.a].numbers, second(), function);
  };
  const auto compare = [&](auto function) {
    Compare(step.to, registers_[step.a].numbers, second(), function);
  };
  const auto logic = [&](int b, auto function) {
    for (int64_t i = 0; i < vectors_; i += kLanes) {
      const auto sets = [&](int r) { return LoadBits<Shorts>(memory_[r].truths + i, AllLanes{}); };
      StoreBits(memory_[step.to].truths + i, function(sets(step.a), sets(b)), AllLanes{});
    }
  };
  using F = Floats;

  switch (step.opcode) {
    case kStepFill:
      VectorAt(registers_[step.to].Become(kConstant, *strip_).data) = (F)Splat(step.immediate);
      return;
    case kStepLoad:
    case kStepLoadDiagonal: {
      const Operand operand(*strip_, program_.operands[step.a], step.b, strip_->sequence.index,
                            step.opcode == kStepLoadDiagonal);
      if (step.b == kBool) return operand.ReadTruths(memory_[step.to].truths);
      return operand.ReadNumbers(registers_[step.to], upright_);
    }
      // clang-format off
    case kStepCopy: return unary([](F a) { return a; });
    case kStepGather: return Gather(step);
    case kStepDistance: return Distance(registers_[step.to]);

    case kStepAdd: return binary([](F a, F b) { return a + b; });
    case kStepSubtract: return binary([](F a, F b) { return a - b; });
    case kStepMultiply: return binary([](F a, F b) { return a * b; });
    case kStepDivide: return binary([](F a, F b) { return a / b; });
    case kStepMinimum: return binary([](F a, F b) { return Minimum(a, b); });
    case kStepMaximum: return binary([](F a, F b) { return Maximum(a, b); });
    case kStepAbs: return unary([](F a) { return Abs(a); });
    case kStepExp: return unary([](F a) { return Exp(a); });
    case kStepLog: return unary([](F a) { return Log(a); });
    case kStepSqrt: return unary([](F a) { return Sqrt(a); });
    case kStepTanh: return unary([](F a) { return Tanh(a); });
    case kStepFloor: return unary([](F a) { return Floor(a); });

    case kStepLess: return compare([](F a, F b) { return a < b; });
    case kStepLessEqual: return compare([](F a, F b) { return a <= b; });
    case kStepEqual: return compare([](F a, F b) { return a == b; });
    case kStepGreaterEqual: return compare([](F a, F b) { return a >= b; });
    case kStepGreater: return compare([](F a, F b) { return a > b; });

    case kStepIntAdd: return binary([](F a, F b) { return (Uints)a + (Uints)b; });
    case kStepIntSubtract: return binary([](F a, F b) { return (Uints)a - (Uints)b; });
    case kStepIntMultiply: return binary([](F a, F b) { return (Uints)a * (Uints)b; });
    case kStepIntMinimum: return binary([](F a, F b) { return IntMinimum((Ints)a, (Ints)b); });
    case kStepIntMaximum: return binary([](F a, F b) { return IntMaximum((Ints)a, (Ints)b); });
    case kStepIntAnd: return binary([](F a, F b) { return (Ints)a & (Ints)b; });
    case kStepIntLessEqual: return compare([](F a, F b) { return (Ints)a <= (Ints)b; });
    case kStepIntEqual: return compare([](F a, F b) { return (Ints)a == (Ints)b; });
    case kStepIntToFloat: return unary([](F a) { return __builtin_convertvector((Ints)a, F); });
    case kStepFloorToInt: return unary([](F a) { return __builtin_convertvector(Floor(a), Ints); });

    case kStepAnd: return logic(step.b, [](Shorts a, Shorts b) { return a & b; });
    case kStepOr: return logic(step.b, [](Shorts a, Shorts b) { return a | b; });
    case kStepNot: return logic(step.a, [](Shorts a, Shorts) { return ~a; });
    case kStepSelect:
    case kStepSelectOrConstant: return Select(step);
      // clang-format on
  }
}

}  // namespace ascend_ops::ASCEND_OPS_ISA
