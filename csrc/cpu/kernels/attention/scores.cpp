#include "cpu/kernels/attention/scores.h"

#include "cpu/simd/math.h"

namespace ascend_ops::ASCEND_OPS_ISA {
namespace {

// No diagonal of a sequence lies this far from 0, and the difference of two such fits 32 bits.
int32_t NearDiagonal(int64_t diagonal) {
  return Greater<int64_t>(Lesser<int64_t>(diagonal, kMaxAttentionTokens), -kMaxAttentionTokens);
}

// Looks at the mask's bits: `hiding` hides a key, and `neutral` leaves its score alone.
template <class Bits>
Sight LookAtMask(const char* const* masks, int64_t rows, Range keys, Bits hiding, Bits neutral) {
  Bits seen[kMaxKeysInSight], changed[kMaxKeysInSight];
  const int64_t count = keys.size();
  memset(seen, 0, count * sizeof(Bits));
  memset(changed, 0, count * sizeof(Bits));
  for (int64_t i = 0; i < rows; ++i) {
    if (i > 0 && masks[i] == masks[i - 1]) continue;  // The mask is broadcast.
    const Bits* mask = reinterpret_cast<const Bits*>(masks[i]) + keys.begin;
    Prefetch(mask + count, kLineBytes);  // The next tile. Rows lie too far apart for the hardware.
    Prefetch(mask + count, 2 * kLineBytes);
    for (int64_t j = 0; j < count; ++j) {
      seen[j] |= mask[j] ^ hiding;
      changed[j] |= mask[j] ^ neutral;
    }
  }
  const auto any = [](const Bits* flags, int64_t begin, int64_t end) {
    Bits found = 0;
    for (int64_t j = begin; j < end; ++j) found |= flags[j];
    return found != 0;
  };
  if (!any(seen, 0, count)) return {};
  int64_t begin = 0, end = count;
  while (!seen[begin]) ++begin;
  while (!seen[end - 1]) --end;
  return {{keys.begin + begin, keys.begin + end}, any(changed, begin, end)};
}

void ReadBias(int64_t dtype, const char* mask, Range keys, Matrix to) {
  mask += keys.begin * ElementBytes(dtype);
  if (dtype != kBool) return Widen(dtype, mask, 0, to, 1, keys.size());
  float* __restrict bias = to.data;
  for (int64_t j = 0; j < keys.size(); ++j) bias[j] = mask[j] ? 0 : -kInfinity;
}

// Vectors of scores, one in each row of a matrix, along which the diagonals rise by `step`.
struct ScoreVectors {
  Matrix scores;
  Matrix bias;  // Its data is null if no mask applies.
  int64_t count;
  Ints diagonals;
  int32_t step;
  Floats slopes;
};

void Apply(const AttentionProblem& problem, const ScoreVectors& vectors) {
  auto [scores, bias, count, diagonals, step, slopes] = vectors;
  const int32_t lowest = NearDiagonal(problem.min_diagonal);
  const int32_t highest = NearDiagonal(problem.max_diagonal);
  const int32_t centre = NearDiagonal(problem.alibi_diagonal);
  const float beyond = problem.alibi_diagonal - centre;
  const bool has_alibi = problem.alibi_slopes != nullptr;
  for (int64_t i = 0; i < count; ++i, diagonals += step) {
    Floats score = VectorAt(scores[i]);
    Ints hidden = (diagonals < lowest) | (diagonals > highest);
    if (has_alibi) {
      const Ints distance = (Ints)((Uints)diagonals - centre);  // Spare lanes may wrap.
      score -= slopes * Abs(__builtin_convertvector(distance, Floats) - beyond);
    }
    if (bias.data) {
      score += VectorAt(bias[i]);
      hidden |= VectorAt(bias[i]) == -kInfinity;
    }
    VectorAt(scores[i]) = hidden ? Splat(-kInfinity) : score;
  }
}

}  // namespace

void Cap(Matrix scores, int64_t rows, int64_t columns, float softcap) {
  const float inverse = 1 / softcap;
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t at = 0; at < columns; at += kLanes) {
      Floats& score = VectorAt(scores[row] + at);
      score = softcap * Tanh(score * inverse);
    }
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

ScoreRules::ScoreRules(const AttentionProblem& problem, int64_t rows, int64_t panel_keys,
                       Arena& arena)
    : problem_(problem),
      positions_(arena.Take<int32_t>(rows)),
      slopes_(arena.Take<float>(rows)),
      masks_(arena.Take<const char*>(rows)),
      bias_(Matrix::Take(arena, problem.mask.data ? kLanes : 0, kMaxKeysInSight)),
      panel_bias_(Matrix::Take(arena, problem.mask.data ? panel_keys : 0, kLanes)) {}

void ScoreRules::Start(const Sequence& sequence, int64_t key_head, Range block) {
  const AttentionProblem& p = problem_;
  sequence_ = &sequence;
  first_row_ = block.begin;
  sequence.ForEachQuery(key_head, block, [&](int64_t i, Place query) {
    positions_[i] = sequence.Position(query.token - sequence.tokens.begin);
    slopes_[i] = p.alibi_slopes ? p.alibi_slopes[sequence.index * p.alibi_pitch + query.head] : 0;
    if (p.mask.data == nullptr) return;
    masks_[i] =
        Address(p.mask, p.mask_dtype, query) + sequence.slots.begin * ElementBytes(p.mask_dtype);
  });
}

Sight ScoreRules::Look(Range rows, Range keys) const {
  keys = keys.Within(Band(rows.begin, rows.end - 1));
  if (keys.empty() || problem_.mask.data == nullptr) return {keys, false};
  const char* const* masks = masks_ + (rows.begin - first_row_);
  if (problem_.mask_dtype == kBool) return LookAtMask<uint8_t>(masks, rows.size(), keys, 0, 1);
  if (problem_.mask_dtype == kFloat32) {
    return LookAtMask<uint32_t>(masks, rows.size(), keys, 0xff800000, 0);
  }
  const uint16_t minus_infinity = problem_.mask_dtype == kFloat16 ? 0xfc00 : 0xff80;
  return LookAtMask<uint16_t>(masks, rows.size(), keys, minus_infinity, 0);
}

void ScoreRules::ApplyToPanel(Matrix scores, Range rows, const Sight& sight) const {
  const Range keys = sight.keys;
  const bool everywhere = sight.masked || problem_.alibi_slopes;
  const Range plain = everywhere ? Range{} : keys.Within(Band(rows.end - 1, rows.begin));
  if (plain.size() == keys.size()) return;
  for (int64_t column = 0; column < rows.size(); column += kLanes) {
    const int64_t first = rows.begin - first_row_ + column;
    const int lanes = Lesser<int64_t>(kLanes, rows.size() - column);
    if (sight.masked) {
      for (int i = 0; i < lanes; ++i) {
        ReadBias(problem_.mask_dtype, masks_[first + i], keys, bias_.From(i));
      }
      Transpose(bias_, panel_bias_, lanes, keys.size());
    }
    const Ints positions = Load(positions_ + first, lanes);
    const Floats slopes = Load(slopes_ + first, lanes);
    const auto apply = [&](Range some) {
      Apply(problem_,
            {scores.From(some.begin - keys.begin, column), sight.masked ? panel_bias_ : Matrix{},
             some.size(), static_cast<int32_t>(some.begin) - positions, 1, slopes});
    };
    if (plain.empty()) {
      apply(keys);
    } else {
      apply({keys.begin, plain.begin});
      apply({plain.end, keys.end});
    }
  }
}

void ScoreRules::ApplyToRow(float* scores, int64_t row, const Sight& sight) const {
  const Range keys = sight.keys;
  const bool all_seen = keys.Within(Band(row, row)).size() == keys.size();
  if (all_seen && !sight.masked && !problem_.alibi_slopes) return;
  const int64_t i = row - first_row_;
  if (sight.masked) ReadBias(problem_.mask_dtype, masks_[i], keys, bias_);
  const Ints diagonals = LaneNumbers() + static_cast<int32_t>(keys.begin - positions_[i]);
  Apply(problem_, {{scores, kLanes},
                   {sight.masked ? bias_.data : nullptr, kLanes},
                   CeilDiv(keys.size(), kLanes),
                   diagonals,
                   kLanes,
                   Splat(slopes_[i])});
}

}  // namespace ascend_ops::ASCEND_OPS_ISA
