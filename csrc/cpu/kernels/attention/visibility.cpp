#include "cpu/kernels/attention/visibility.h"

namespace ascend_ops::ASCEND_OPS_ISA {
namespace {

struct MaskedKeys {
  Range keys;    // Without those at either end that the mask hides from every row.
  bool changed;  // Whether the mask changes any score in between.
};

// Looks at the mask's bits: `hiding` hides a key, and `neutral` leaves its score alone.
template <class Bits>
MaskedKeys LookAtMask(const Sequence& sequence, const Place* queries, int64_t rows, Range keys,
                      Bits hiding, Bits neutral) {
  const AttentionTensor tensor = sequence.problem.mask;
  const int64_t count = keys.size(), stride = tensor.column_stride;
  const Bits* first = static_cast<const Bits*>(tensor.data) +
                      queries[0].entry * tensor.batch_stride +
                      (sequence.slots.begin + keys.begin) * stride;
  Bits seen[kMaxPatchKeys], changed[kMaxPatchKeys];
  memset(seen, 0, count * sizeof(Bits));
  memset(changed, 0, count * sizeof(Bits));
  const auto include = [&](int64_t j, Bits bits) ASCEND_OPS_INLINE_LAMBDA {
    seen[j] |= bits ^ hiding;
    changed[j] |= bits ^ neutral;
  };
  const auto row = [&](int64_t i) ASCEND_OPS_INLINE_LAMBDA {
    return first + queries[i].head * tensor.head_stride + queries[i].token * tensor.token_stride;
  };
  if (stride != 1 && tensor.token_stride == 1 && sequence.team_size == 1) {
    for (int64_t j = 0; j < count; ++j) {
      const Bits* mask = row(0) + j * stride;
      for (int64_t i = 0; i < rows; ++i) include(j, mask[i]);
    }
  } else {
    const Bits* before = nullptr;
    for (int64_t i = 0; i < rows; ++i) {
      const Bits* mask = row(i);
      if (std::exchange(before, mask) == mask) continue;  // The mask is broadcast.
      if (stride == 1) {
        // The next tile. Rows lie too far apart for the hardware.
        Prefetch(mask + count, kLineBytes);
        Prefetch(mask + count, 2 * kLineBytes);
        for (int64_t j = 0; j < count; ++j) include(j, mask[j]);
      } else {
        for (int64_t j = 0; j < count; ++j) include(j, mask[j * stride]);
      }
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

MaskedKeys LookAtMask(const Sequence& sequence, const Place* queries, int64_t rows, Range keys) {
  const int64_t dtype = sequence.problem.mask_dtype;
  if (dtype == kBool) return LookAtMask<uint8_t>(sequence, queries, rows, keys, 0, 1);
  if (dtype == kFloat32) return LookAtMask<uint32_t>(sequence, queries, rows, keys, 0xff800000, 0);
  const uint16_t minus_infinity = dtype == kFloat16 ? 0xfc00 : 0xff80;
  return LookAtMask<uint16_t>(sequence, queries, rows, keys, minus_infinity, 0);
}

// Removes the lanes whose diagonals do not reach each of some keys.
void KeepWithinDiagonals(const AttentionProblem& p, Ints positions, Range keys, LaneSet* lanes) {
  const int32_t lowest = NearDiagonal(p.min_diagonal), highest = NearDiagonal(p.max_diagonal);
  Ints diagonals = static_cast<int32_t>(keys.begin) - positions;
  for (int64_t j = 0; j < keys.size(); ++j, diagonals += 1) {
    lanes[j] &= LaneBits((diagonals >= lowest) & (diagonals <= highest));
  }
}

}  // namespace

void Visibility::Start(const Sequence& sequence, int64_t team, Range item_rows,
                       const MaskCache* cache) {
  sequence_ = &sequence;
  item_rows_ = item_rows;
  cache_ = cache;
  sequence.ForEachQuery(team, item_rows, [&](int64_t i, Place query) { queries_[i] = query; });
  if (problem_.blocks.data) blocks_.Start(queries_, item_rows.size());
}

Patches Visibility::Look(Range rows, Range keys) {
  const AttentionProblem& p = problem_;
  keys = keys.Within(Band(rows.begin, rows.end - 1));
  // So it makes no difference where the item's other rows let the tile begin.
  if (p.blocks.data) keys.begin = blocks_.FirstUnblocked(rows, keys);
  if (keys.empty()) return {};
  const Blocks::States states =
      p.blocks.data ? blocks_.Look(rows, keys) : Blocks::States{false, true, false};
  MaskedKeys masked{keys, false};
  if (p.mask.data) masked = LookAtMask(*sequence_, queries_ + rows.begin, rows.size(), keys);
  if (masked.keys.empty()) return {};

  rows_ = rows;
  keys_ = masked.keys;
  biased_ = masked.changed && p.mask_dtype != kBool;
  const bool by_mask = masked.changed && p.mask_dtype == kBool;
  const bool by_steps = states.partial && p.program.mask_steps > 0;
  const bool by_blocks = states.hidden || (by_steps && states.full);
  const bool by_diagonals = keys_.Within(Band(rows.end - 1, rows.begin)).size() < keys_.size();
  hides_ = by_mask || by_steps || by_blocks || by_diagonals;
  // Diagonals leave no gaps, and hide too little of two vectors to part them.
  const int64_t vectors = CeilDiv(rows.size(), kLanes);
  const bool cuts =
      by_mask || by_steps || by_blocks || (by_diagonals && limits_.cuts_rows && vectors > 2);
  for (int64_t row = rows.begin; hides_ && row < rows.end; row += kLanes) {
    LaneSet* lanes = VisibleLanes(row, keys_.begin);
    const auto mark = [&] { Mark(row, by_blocks, by_steps, by_mask); };
    if (by_steps && cache_) {
      cache_->Fill(sequence_->index, item_rows_.begin + row, keys_.begin / limits_.keys, keys_,
                   lanes, mark);
    } else {
      mark();
    }
    if (cuts) new (seen_ + (row - rows.begin) / kLanes) KeySet(lanes, keys_.size());
  }
  count_ = 0;
  if (cuts) {
    Cut({0, vectors});
  } else {
    patches_[count_++] = {rows_, keys_};
  }
  return {patches_, count_};
}

// Finds the visible lanes of each key, for one vector of rows.
void Visibility::Mark(int64_t first_row, bool by_blocks, bool by_steps, bool by_mask) {
  const Range rows = rows_.Within({first_row, first_row + kLanes});
  const Range keys = keys_.Within(Band(rows.begin, rows.end - 1));
  const auto lanes_from = [&](int64_t key) { return VisibleLanes(first_row, key); };
  if (keys.size() < keys_.size()) std::fill_n(lanes_from(keys_.begin), keys_.size(), 0);

  if (keys.empty()) return;
  const Strip strip = StripOf(rows, first_row, keys);
  LaneSet* lanes = lanes_from(keys.begin);
  Range partial = keys;
  if (by_blocks) {
    partial = blocks_.Mark(rows, keys, lanes, spare_);
  } else {
    std::fill_n(lanes, keys.size(), LowLanes(rows.size()));
    if (by_steps) std::fill_n(spare_, keys.size(), 0);
  }
  for (int64_t key = partial.begin; by_steps && key < partial.end; key += kMaxStripVectors) {
    const Range some = partial.Within({key, key + kMaxStripVectors});
    const LaneSet* __restrict passed = interpreter_.RunMaskSteps(StripOf(rows, first_row, some));
    const LaneSet* __restrict full = spare_ + (key - keys.begin);
    LaneSet* __restrict open = lanes_from(key);
    for (int64_t j = 0; j < some.size(); ++j) open[j] &= passed[j] | full[j];
  }
  if (by_mask) {
    Operand::OfMask(strip).ReadTruths(spare_);
    for (int64_t j = 0; j < keys.size(); ++j) lanes[j] &= spare_[j];
  }
  Range inner = keys.Within(Band(rows.end - 1, rows.begin));
  if (inner.size() < keys.size()) {
    if (inner.empty()) inner = {keys.end, keys.end};
    const Ints positions = strip.Positions();
    KeepWithinDiagonals(problem_, positions, {keys.begin, inner.begin}, lanes);
    KeepWithinDiagonals(problem_, positions, {inner.end, keys.end}, lanes_from(inner.end));
  }
}

// Appends the cheapest patches for some vectors of rows, which go together or by halves, and
// returns an estimate of their cost.
int64_t Visibility::Cut(Range vectors) {
  KeySet seen = seen_[vectors.begin];
  for (int64_t i = vectors.begin + 1; i < vectors.end; ++i) seen.Include(seen_[i]);
  // A patch costs as much as a gap. Narrow products cost more for each row, and those of one vector
  // cannot keep two multipliers busy.
  int64_t cost = 0;
  seen.ForEachRun(limits_.least_gap, [&](Range run) {
    cost += (run.size() + limits_.least_gap) * Greater<int64_t>(5 * vectors.size() + 1, 7);
  });
  if (limits_.cuts_rows && vectors.size() > 1 && cost > 0) {
    const int64_t before = count_, middle = vectors.begin + CeilDiv(vectors.size(), 2);
    const int64_t first_half = Cut({vectors.begin, middle});
    const int64_t halves = first_half + Cut({middle, vectors.end});
    if (halves < cost) return halves;
    count_ = before;
  }
  const Range rows =
      rows_.Within({rows_.begin + vectors.begin * kLanes, rows_.begin + vectors.end * kLanes});
  seen.ForEachRun(limits_.least_gap, [&](Range run) {
    patches_[count_++] = {rows, {keys_.begin + run.begin, keys_.begin + run.end}};
  });
  return cost;
}

void Visibility::Hide(const Strip& strip, int64_t row, Matrix scores) const {
  const LaneSet* lanes = VisibleLanes(row, strip.keys.begin);
  const Floats hidden = Splat(-kInfinity);
  if (strip.keys_across) {
    const uint32_t own = 0x10000u << (row - rows_.begin) % kLanes;
    return ForEachVector(strip.keys.size(), [=](int64_t at, auto keys) ASCEND_OPS_INLINE_LAMBDA {
      const Uints sets = ToUpperHalves(LoadBits<Shorts>(lanes + at, keys));
      VectorAt(scores.data + at) = (sets & own) != 0 ? VectorAt(scores.data + at) : hidden;
    });
  }
  int64_t begin = 0, end = strip.keys.size();
  const LaneSet all = LowLanes(strip.rows);
  while (begin < end && lanes[begin] == all) ++begin;
  while (begin < end && lanes[end - 1] == all) --end;
  for (int64_t j = begin; j < end; ++j) {
    VectorAt(scores[j]) = Choose(lanes[j], VectorAt(scores[j]), hidden);
  }
}

}  // namespace ascend_ops::ASCEND_OPS_ISA
