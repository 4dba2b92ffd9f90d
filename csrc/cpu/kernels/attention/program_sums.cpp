#include "cpu/kernels/attention/program_sums.h"

namespace ascend_ops::ASCEND_OPS_ISA {

ProgramSums::ProgramSums(const AttentionBackwardArgs& args, int64_t rows, int64_t tile_keys,
                         int64_t most_keys, Arena& arena)
    : args_(args) {
  const AttentionProgram& program = args.problem.program;
  const int64_t heads = args.problem.heads / CountTeams(args.problem);
  const int64_t tokens = CeilDiv(rows, heads) + 1;
  for (int64_t i = 0; i < program.gradient_steps; ++i) {
    const Step step(program.steps[program.score_steps + program.mask_steps + i]);
    const bool by_diagonal = step.opcode == kStepSumDiagonal;
    if (step.opcode != kStepSum && !by_diagonal && step.opcode != kStepScatter) continue;
    const AttentionTensor& sum = args.sums[step.b];
    Part& part = parts_[step.b];
    if (part.columns != kUnused) continue;
    count_ = Greater<int64_t>(count_, step.b + 1);
    if (step.opcode == kStepScatter) {
      part = {kTable, false, false, step.immediate};
    } else {
      part = {kNothing, sum.head_stride != 0, !by_diagonal && sum.token_stride != 0, 1};
      if (sum.column_stride != 0) {
        part.columns = by_diagonal ? kDiagonals : kSlots;
        part.pitch = by_diagonal ? most_keys + tokens : tile_keys;
      }
    }
    const int64_t size = (part.by_head ? heads : 1) * (part.by_token ? tokens : 1) * part.pitch;
    if (part.columns == kSlots || part.columns == kDiagonals) {
      part.floats = arena.Take<float>(size);
    } else {
      part.doubles = arena.Take<double>(size);
    }
  }
  terms_ = {arena.Take<float>(count_ ? tile_keys * kLanes : 0), kLanes};
  upright_ = Matrix::Take(arena, count_ ? kLanes : 0, tile_keys);
}

void ProgramSums::Start(const Sequence& sequence, const Share& share, Range seen) {
  sequence_ = &sequence;
  share_ = share;
  seen_ = seen;
  Clear(/*in_tiles=*/false);
}

void ProgramSums::StartTile(Range tile) {
  tile_ = tile;
  Clear(/*in_tiles=*/true);
}

int64_t ProgramSums::Offset(const Part& part, Place query) const {
  const int64_t head = part.by_head ? query.head - share_.team * sequence_->team_size : 0;
  const int64_t token = part.by_token ? query.token - share_.tokens.begin : 0;
  return (head * Tokens(part) + token) * part.pitch;
}

int64_t ProgramSums::Width(const Part& part) const {
  if (part.columns == kSlots) return tile_.size();
  return part.columns == kDiagonals ? seen_.size() + share_.tokens.size() - 1 : part.pitch;
}

void ProgramSums::Clear(bool in_tiles) const {
  for (int64_t i = 0; i < count_; ++i) {
    const Part& part = parts_[i];
    if (part.columns == kUnused || (part.columns == kSlots) != in_tiles) continue;
    for (int64_t row = 0; row < Heads(part) * Tokens(part); ++row) {
      part.floats ? memset(part.floats + row * part.pitch, 0, Width(part) * sizeof(float))
                  : memset(part.doubles + row * part.pitch, 0, Width(part) * sizeof(double));
    }
  }
}

void ProgramSums::Add(int number, const Strip& strip, Numbers terms, Matrix probabilities) const {
  const Part& part = parts_[number];
  const int64_t keys = strip.keys.size();
  const auto term = [=](int64_t j) ASCEND_OPS_INLINE_LAMBDA {
    return VectorAt(probabilities[j]) == 0 ? Floats{} : terms[j];
  };
  if (part.columns == kNothing) {
    Floats total{};
    for (int64_t j = 0; j < keys; ++j) total += term(j);
    for (int i = 0; i < strip.rows; ++i) part.doubles[Offset(part, strip.queries[i])] += total[i];
    return;
  }
  const Matrix kept = terms_;
  for (int64_t j = 0; j < keys; ++j) VectorAt(kept[j]) = term(j);
  Transpose(kept, upright_, keys, kLanes);
  for (int i = 0; i < strip.rows; ++i) {
    const Place query = strip.queries[i];
    const int64_t first_key =
        part.columns == kSlots ? tile_.begin : seen_.begin - (share_.tokens.end - 1 - query.token);
    AddRow(upright_[i], part.floats + Offset(part, query) + (strip.keys.begin - first_key), keys);
  }
}

void ProgramSums::Scatter(int number, const Strip& strip, Numbers terms, Matrix probabilities,
                          Numbers indices) const {
  double* table = parts_[number].doubles;
  const int32_t last = parts_[number].pitch - 1;
  for (int64_t j = 0; j < strip.keys.size(); ++j) {
    const Floats term = terms[j];
    const Ints index = (Ints)indices[j];
    uint32_t lanes = LaneBits(VectorAt(probabilities[j]) != 0) & LowLanes(strip.rows);
    for (; lanes != 0; lanes &= lanes - 1) {
      const int i = __builtin_ctz(lanes);
      table[Lesser<int32_t>(Greater<int32_t>(index[i], 0), last)] += term[i];
    }
  }
}

bool ProgramSums::Collide(const Share& a, const Share& b, bool in_tiles) const {
  for (int64_t i = 0; i < count_; ++i) {
    const Part& part = parts_[i];
    if (part.columns == kUnused || (part.columns == kSlots) != in_tiles) continue;
    const bool by_sequence = part.columns != kTable && args_.sums[i].batch_stride != 0;
    if ((!by_sequence || a.sequence == b.sequence) && (!part.by_head || a.team == b.team) &&
        (!part.by_token || a.tokens.Meets(b.tokens))) {
      return true;
    }
  }
  return false;
}

void ProgramSums::Commit(bool in_tiles) const {
  for (int64_t i = 0; i < count_; ++i) {
    const Part& part = parts_[i];
    if (part.columns == kUnused || (part.columns == kSlots) != in_tiles) continue;
    int64_t column = 0;
    if (part.columns == kSlots) column = sequence_->slots.begin + tile_.begin;
    if (part.columns == kDiagonals) {
      column =
          sequence_->slots.begin + seen_.begin + args_.problem.query_tokens - share_.tokens.end;
    }
    const int64_t entry = part.columns == kTable ? 0 : share_.sequence, width = Width(part);
    for (int64_t head = 0; head < Heads(part); ++head) {
      for (int64_t token = 0; token < Tokens(part); ++token) {
        const Place at{entry, part.by_head ? share_.team * sequence_->team_size + head : 0,
                       part.by_token ? share_.tokens.begin + token : 0};
        float* sum = reinterpret_cast<float*>(Address(args_.sums[i], kFloat32, at)) + column;
        const int64_t offset = Offset(part, at);
        if (part.floats) {
          AddRow(part.floats + offset, sum, width);
        } else {
          for (int64_t j = 0; j < width; ++j) sum[j] += part.doubles[offset + j];
        }
      }
    }
  }
}

}  // namespace ascend_ops::ASCEND_OPS_ISA
