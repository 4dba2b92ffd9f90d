// The backward, in five products for each panel and tile, as tiles.h lays them out.
//
// An item is some rows of one team, and owns their gradients. It shares the keys' gradients and the
// program's sums with other items, and adds to them in its turn.

#include "cpu/kernels/attention/key_sums.h"
#include "cpu/kernels/attention/program_sums.h"
#include "cpu/kernels/attention/scores.h"
#include "cpu/kernels/attention/tiles.h"
#include "cpu/simd/math.h"
#include "cpu/subnormals.h"

namespace ascend_ops::ASCEND_OPS_ISA {
namespace {

constexpr int64_t kPanelRows = 64;  // Also the depth of the products for the keys' gradients.

// An item's five matrices stay in the L2 cache. Four of them are packed.
int64_t ItemRows(const AttentionProblem& p) {
  const int64_t narrow = Products::For(p.dtype).rounds ? 256 : 128;
  return p.width + p.value_width <= narrow ? 4 * kPanelRows : 2 * kPanelRows;
}

// Copies a matrix with packed columns, with 0 for each infinity and NaN.
void KeepFinite(const Products& products, Matrix from, Matrix to, int64_t rows, int64_t columns) {
  using Halves = uint16_t __attribute__((vector_size(sizeof(Floats))));
  const auto copy = [=](int64_t floats, const auto& finite) {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t at = 0; at < floats; at += kLanes) {
        VectorAt(to[row] + at) = finite(VectorAt(from[row] + at));
      }
    }
  };
  if (products.rounds) {
    copy(CeilDiv(columns, 2),
         [](Floats x) { return (Floats)((Halves)x & (Halves)(((Halves)x & 0x7fff) < 0x7f80)); });
  } else {
    copy(columns, [](Floats x) { return Abs(x) < kInfinity ? x : Floats{}; });
  }
}

struct BackwardItem {
  int64_t number;
  Sequence sequence;
  int64_t team;
  Range rows;

  Share share() const {
    const int64_t first = sequence.Query(team, rows.begin).token;
    const int64_t last = sequence.Query(team, rows.end - 1).token;
    return {sequence.index, team, sequence.KeyHead(team), {first, last + 1}};
  }
};

// What all the items of a call have in common.
struct Common {
  const KeySums& key_sums;
  const KeySums& value_sums;
  const MaskCache& mask_cache;
  Turns& turns;
};

class Differentiator {
 public:
  Differentiator(const AttentionBackwardArgs& args, int64_t rows, int64_t most_keys, Arena& arena)
      : args_(args),
        p_(args.problem),
        products_(Products::For(p_.dtype)),
        rules_(p_, rows, PanelLimits(kPanelRows), arena),
        sums_(args, rows, kTileKeys, most_keys, arena),
        tile_(p_, arena),
        tile_grads_(p_, arena),
        finite_keys_(Matrix::Take(arena, kTileKeys, p_.width)),
        transposed_keys_(p_.width, arena),
        queries_(Matrix::Take(arena, rows, p_.width)),
        grad_out_(Matrix::Take(arena, rows, p_.value_width)),
        query_panels_(rows, kPanelRows, p_.width, arena),
        grad_out_panels_(rows, kPanelRows, p_.value_width, arena),
        grad_query_panels_(rows, kPanelRows, p_.width, arena),
        lse_(arena.Take<float>(RoundUp(rows, kLanes))),
        delta_(arena.Take<float>(RoundUp(rows, kLanes))),
        normalizers_(arena.Take<float>(RoundUp(rows, kLanes))),
        weights_(Matrix::Take(arena, kTileKeys, kPanelRows)),
        grad_scores_(Matrix::Take(arena, kTileKeys, kPanelRows)),
        cap_slopes_(arena.Take<Floats>(kTileKeys)),
        kept_(arena.Take<Floats>(kTileKeys)),
        upright_(Matrix::Take(arena, kPanelRows, Greater(p_.width, p_.value_width))) {}

  void Run(const BackwardItem& item, const Common& common) {
    const ProductScope scope(products_);
    const Sequence& sequence = item.sequence;
    const int64_t panels = CeilDiv(item.rows.size(), kPanelRows), first_slot = sequence.slots.begin;
    rules_.visibility.Start(sequence, item.team, item.rows, &common.mask_cache);
    Range seen = sequence.SeenByAny(item.rows);
    seen.begin = rules_.visibility.FirstUnblocked(seen);
    common.turns.Reach(item.number, seen.empty() ? Turns::kPastAllSlots : first_slot + seen.begin);
    sums_.Start(sequence, item.share(), seen);
    for (int64_t panel = 0; panel < panels; ++panel) StartPanel(item, panel);

    const Range all{0, sequence.slots.size()};
    ForEachTile(rules_.visibility, all, seen, [&](Range tile, Range next) {
      bool is_read = false;
      for (int64_t panel = 0; panel < panels; ++panel) {
        const Range rows = Range{0, item.rows.size()}.Piece(panel, kPanelRows);
        const Patches patches = rules_.visibility.Look(rows, tile);
        if (patches.empty()) continue;
        if (!std::exchange(is_read, true)) StartTile(item, common, tile, next);
        for (const Patch& patch : patches) Differentiate(patch, patch.keys.begin - tile.begin);
      }
      if (is_read) FinishTile(item, common, tile);
      common.turns.Reach(item.number,
                         next.empty() ? Turns::kPastAllSlots : first_slot + next.begin);
    });

    for (int64_t panel = 0; panel < panels; ++panel) FinishPanel(item, panel);
    if (!seen.empty() && p_.program.gradient_steps > 0) {
      common.turns.Await(item.number, Turns::kFinished, [&](const Share& a, const Share& b) {
        return sums_.Collide(a, b, /*in_tiles=*/false);
      });
      sums_.Commit(/*in_tiles=*/false);
    }
    common.turns.Reach(item.number, Turns::kFinished);
  }

 private:
  void StartPanel(const BackwardItem& item, int64_t panel) const {
    const Range rows = item.rows.Piece(panel, kPanelRows);
    const int64_t first = panel * kPanelRows;
    const Matrix queries = queries_.From(first), grad_out = grad_out_.From(first);
    ReadRows(item.sequence, p_.query, item.team, rows, queries, p_.width,
             products_.QueryScale(p_.scale));
    ReadRows(item.sequence, args_.grad_out, item.team, rows, grad_out, p_.value_width);
    ReadRows(item.sequence, args_.out, item.team, rows, upright_, p_.value_width);
    // An lse of +inf marks the rows whose weights are all 0.
    for (int64_t i = 0; i < RoundUp(rows.size(), kLanes); ++i) {
      lse_[first + i] = kInfinity;
      delta_[first + i] = normalizers_[first + i] = 0;
    }
    item.sequence.ForEachQuery(item.team, rows, [&](int64_t i, Place query) {
      const int64_t at = StatisticIndex(p_, query);
      if (args_.lse[at] == -kInfinity) {
        Clear(queries.From(i), 1, p_.width);
        Clear(grad_out.From(i), 1, p_.value_width);
      } else {
        Floats dot{};
        for (int64_t c = 0; c < p_.value_width; c += kLanes) {
          dot = MulAdd(VectorAt(grad_out[i] + c), VectorAt(upright_[i] + c), dot);
        }
        lse_[first + i] = args_.lse[at];
        delta_[first + i] = SumLanes(dot) - (args_.grad_lse ? args_.grad_lse[at] : 0);
        normalizers_[first + i] = args_.weight_sums ? 1 / args_.weight_sums[at] : 1;
      }
      args_.delta[at] = delta_[first + i] * normalizers_[first + i];
    });
    ToPanel(products_, queries, query_panels_[panel], rows.size(), p_.width);
    ToPanel(products_, grad_out, grad_out_panels_[panel], rows.size(), p_.value_width);
    products_.pack_rows(queries, queries, rows.size(), p_.width);
    products_.pack_rows(grad_out, grad_out, rows.size(), p_.value_width);
    Clear(grad_query_panels_[panel], RoundUp(p_.width, kLanes), rows.size());
  }

  void StartTile(const BackwardItem& item, const Common& common, Range tile, Range next) {
    tile_.Read(products_, item.sequence, item.team, tile);
    for (const KeySums* sums : {&common.key_sums, &common.value_sums}) {
      sums->Request(sums->From(item.sequence, item.team, tile.begin), tile.size(), prefetcher_);
    }
    RequestTile(item.sequence, item.team, next, prefetcher_);
    sums_.StartTile(tile);
    Clear(tile_grads_.keys, tile.size(), p_.width);
    Clear(tile_grads_.values, tile.size(), p_.value_width);
    // A hidden key is multiplied by 0, which must give 0. One that is seen has spoilt its score.
    KeepFinite(products_, tile_.keys, finite_keys_, tile.size(), p_.width);
  }

  void FinishTile(const BackwardItem& item, const Common& common, Range tile) const {
    const int64_t end = item.sequence.slots.begin + tile.end;
    common.turns.Await(item.number, end, [&](const Share& a, const Share& b) {
      return (a.sequence == b.sequence && a.key_head == b.key_head) ||
             sums_.Collide(a, b, /*in_tiles=*/true);
    });
    const auto add = [&](const KeySums& sums, Matrix terms) {
      sums.Add(sums.From(item.sequence, item.team, tile.begin), terms, tile.size());
    };
    add(common.key_sums, tile_grads_.keys);
    add(common.value_sums, tile_grads_.values);
    sums_.Commit(/*in_tiles=*/true);
  }

  // The patch's keys start at row `first` of the tile.
  void Differentiate(const Patch& patch, int64_t first) {
    const int64_t keys = patch.keys.size(), count = patch.rows.size(), row = patch.rows.begin;
    const int64_t panel = row / kPanelRows, column = row % kPanelRows;
    const float scale = products_.ProductScale(p_.scale);
    products_.Multiply({AsItIs(tile_.keys.From(first)),
                        query_panels_[panel].From(0, column),
                        weights_,
                        {keys, count, p_.width},
                        scale},
                       prefetcher_);
    products_.Multiply({AsItIs(tile_.values.From(first)),
                        grad_out_panels_[panel].From(0, column),
                        grad_scores_,
                        {keys, count, p_.value_width}},
                       prefetcher_);
    for (int64_t i = 0; i < count; i += kLanes) {
      DifferentiateStrip(rules_.visibility.StripOf(patch.rows, row + i, patch.keys), row + i,
                         weights_.From(0, i), grad_scores_.From(0, i));
    }
    const Matrix weights = products_.pack_columns(weights_, weights_, keys, count);
    products_.MultiplyAdd({AsItIs(weights),
                           grad_out_.From(row),
                           tile_grads_.values.From(first),
                           {keys, p_.value_width, count}},
                          prefetcher_);
    // The weights' memory is free from here on.
    const Matrix by_key = products_.pack_columns(grad_scores_, weights_, keys, count);
    products_.MultiplyAdd({AsItIs(by_key),
                           queries_.From(row),
                           tile_grads_.keys.From(first),
                           {keys, p_.width, count},
                           scale},
                          prefetcher_);
    const Matrix by_query = products_.pack_rows(grad_scores_, grad_scores_, keys, count);
    const Factor finite = transposed_keys_.Of(products_, finite_keys_.From(first), patch.keys);
    products_.MultiplyAdd(
        {finite, by_query, grad_query_panels_[panel].From(0, column), {p_.width, count, keys}},
        prefetcher_);
  }

  // The products q . k become the values' weights, and those weights' gradients become theirs.
  void DifferentiateStrip(const Strip& strip, int64_t row, Matrix scores, Matrix grads) {
    const int64_t keys = strip.keys.size();
    const Floats* slopes = p_.softcap > 0 ? cap_slopes_ : nullptr;
    const Floats* kept = p_.dropout_seeds ? kept_ : nullptr;
    rules_.Apply(strip, row, scores, cap_slopes_);
    if (kept) Drop(strip, grads, kept_);
    ThroughSoftmax(scores, grads, keys, row);
    const bool has_steps = p_.program.gradient_steps > 0;
    if (has_steps) rules_.interpreter.RunGradientSteps(strip, grads, scores, sums_);
    if (has_steps || slopes) {
      for (int64_t j = 0; j < keys; ++j) {
        const Floats grad = slopes ? VectorAt(grads[j]) * slopes[j] : VectorAt(grads[j]);
        VectorAt(grads[j]) = VectorAt(scores[j]) == 0 ? Floats{} : grad;
      }
    }
    for (int64_t j = 0; kept && j < keys; ++j) VectorAt(scores[j]) *= kept[j];
  }

  // Scores become probabilities, and the probabilities' gradients those of the scores.
  void ThroughSoftmax(Matrix scores, Matrix grads, int64_t keys, int64_t row) const {
    const Floats lse = VectorAt(lse_ + row), delta = VectorAt(delta_ + row);
    const Floats normalizer = VectorAt(normalizers_ + row);
    if (LaneBits(lse == kInfinity)) {  // A program may have made such a row's scores NaN.
      for (int64_t j = 0; j < keys; ++j) {
        VectorAt(scores[j]) = lse == kInfinity ? Floats{} : VectorAt(scores[j]);
      }
    }
    for (int64_t j = 0; j < keys; ++j) {
      // Decoding sums a score in another order, so this one may be a little above lse.
      const Floats weight = QuickExp(QuickMin(Floats{}, VectorAt(scores[j]) - lse)) * normalizer;
      VectorAt(scores[j]) = weight;
      VectorAt(grads[j]) = weight == 0 ? Floats{} : weight * (VectorAt(grads[j]) - delta);
    }
  }

  void FinishPanel(const BackwardItem& item, int64_t panel) const {
    const Range rows = item.rows.Piece(panel, kPanelRows);
    Transpose(grad_query_panels_[panel], upright_, p_.width, rows.size());
    item.sequence.ForEachQuery(item.team, rows, [&](int64_t i, Place query) {
      Narrow(p_.dtype, upright_[i], Address(args_.grad_query, p_.dtype, query), p_.width,
             [scale = static_cast<float>(p_.scale)](Floats x) { return x * scale; });
    });
  }

  const AttentionBackwardArgs& args_;
  const AttentionProblem& p_;
  const Products& products_;
  ScoreRules rules_;
  ProgramSums sums_;
  KeyTile tile_;
  KeyTile tile_grads_;
  Matrix finite_keys_;
  TransposedKeys transposed_keys_;
  Matrix queries_;  // Times the QueryScale, as are their panels.
  Matrix grad_out_;
  Panels query_panels_;
  Panels grad_out_panels_;
  Panels grad_query_panels_;
  float* lse_;
  float* delta_;
  float* normalizers_;  // The inverses of weight_sums. They go into the weights, not into delta_.
  Matrix weights_;
  Matrix grad_scores_;
  Floats* cap_slopes_;  // Of one strip, as are dropout's factors.
  Floats* kept_;
  Matrix upright_;  // A panel on its way in or out.
  Prefetcher prefetcher_;
};

}  // namespace

int64_t AttentionBackward(const AttentionBackwardArgs& args, const AscendOpsDevice& device) {
  const AttentionProblem& p = args.problem;
  const int64_t item_rows = ItemRows(p), teams = CountTeams(p);
  double products = 0;
  int64_t most_keys = 0;
  const ItemIndex items(p, [&](const Sequence& sequence) {
    const int64_t rows = sequence.rows().size();
    products += 2.5 * teams * rows * (sequence.slots.size() + 16) * (p.width + p.value_width);
    most_keys = Greater(most_keys, sequence.SeenByAny(sequence.rows()).size());
    return teams * CeilDiv(rows, item_rows);
  });
  // Under causality the last rows cost most, so they go first. Key heads alternate, so threads
  // seldom wait while there are as many of those as threads.
  const auto item_at = [&](int64_t number) {
    const auto [n, index] = items.Find(number);
    const Sequence sequence(p, n);
    const int64_t piece = CeilDiv(sequence.rows().size(), item_rows) - 1 - index / teams;
    const int64_t team = index % p.key_heads * (teams / p.key_heads) + index % teams / p.key_heads;
    return BackwardItem{number, sequence, team, sequence.rows().Piece(piece, item_rows)};
  };
  const int64_t grain = GrainFor(items.size(), products);
  Arena needed;
  Differentiator(args, item_rows, most_keys, needed);
  const Scratch scratch(needed.bytes(), CountWorkers(device, items.size(), grain));
  Turns turns(items.size(), [&](int64_t number) { return item_at(number).share(); });
  const MaskCache mask_cache(p);
  const KeySums key_sums(p, args.grad_key, p.width), value_sums(p, args.grad_value, p.value_width);

  key_sums.Start(device);
  value_sums.Start(device);
  ParallelForEach(device, items.size(), grain, [&](int64_t number, int64_t worker) {
    [[maybe_unused]] const FlushSubnormals flush;
    const BackwardItem item = item_at(number);
    Arena arena(scratch.Of<void>(worker));
    Differentiator(args, item.rows.size(), most_keys, arena)
        .Run(item, {key_sums, value_sums, mask_cache, turns});
  });
  key_sums.Finish(device);
  value_sums.Finish(device);

  ForEachUnusedQuery(p, device, [&](Place query) {
    args.delta[StatisticIndex(p, query)] = 0;
    memset(Address(args.grad_query, p.dtype, query), 0, p.width * ElementBytes(p.dtype));
  });
  return kDone;
}

}  // namespace ascend_ops::ASCEND_OPS_ISA
