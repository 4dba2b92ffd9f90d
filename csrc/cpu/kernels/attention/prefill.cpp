// The forward for many rows: online softmax between two products, as tiles.h lays them out.

#include "cpu/kernels/attention/forward.h"
#include "cpu/kernels/attention/tiles.h"
#include "cpu/simd/math.h"

namespace ascend_ops::ASCEND_OPS_ISA {
namespace {

constexpr int64_t kPanelRows = kProductColumns;

// One step of online softmax for a vector of rows. The scores become exp(score - max), and the
// result is the factor by which the sums from before shrink.
ASCEND_OPS_INLINE Floats SoftmaxStep(Matrix scores, int64_t keys, Floats& max, Floats& sum) {
  const Floats new_max = Highest(scores, keys, max);
  const Floats kept = QuickExp(max - new_max);
  max = new_max;
  sum = MulAdd(sum, kept, Exponentiate(scores, keys, new_max));
  return kept;
}

class Prefiller {
 public:
  Prefiller(const AttentionProblem& p, int64_t rows, Arena& arena)
      : problem_(p),
        products_(Products::For(p.dtype)),
        rules_(p, rows, PanelLimits(kPanelRows), arena),
        tile_(p, arena),
        values_(p.value_width, arena),
        queries_(rows, kPanelRows, p.width, arena),
        weighted_(rows, kPanelRows, p.value_width, arena),
        max_(arena.Take<float>(RoundUp(rows, kLanes))),
        sum_(arena.Take<float>(RoundUp(rows, kLanes))),
        scores_(Matrix::Take(arena, kTileKeys, kPanelRows)),
        upright_(Matrix::Take(arena, kPanelRows, Greater(p.width, p.value_width))) {}

  void Run(const ForwardItem& item) {
    const ProductScope scope(products_);
    const Sequence& sequence = item.sequence;
    const int64_t team = item.teams.begin, panels = CeilDiv(item.rows.size(), kPanelRows);
    const Range seen = sequence.SeenByAny(item.rows).Within(item.keys);
    rules_.visibility.Start(sequence, team, item.rows, &item.mask_cache);
    RequestRows(sequence, problem_.query, team, item.rows, problem_.width, prefetcher_);

    // A panel starts when it is first needed, which gives its queries time to arrive.
    int64_t started = 0;
    ForEachTile(rules_.visibility, item.keys, seen, [&](Range tile, Range next) {
      bool is_read = false;
      for (int64_t panel = 0; panel < panels; ++panel) {
        const Range rows = Range{0, item.rows.size()}.Piece(panel, kPanelRows);
        const Patches patches = rules_.visibility.Look(rows, tile);
        if (patches.empty()) continue;
        if (!std::exchange(is_read, true)) {
          tile_.Read(products_, sequence, team, tile);
          RequestTile(sequence, team, next, prefetcher_);
          if (started == 0 && item.splits == 1) {
            RequestRows(sequence, item.args.out, team, item.rows, problem_.value_width,
                        prefetcher_);
          }
        }
        while (started <= panel) StartPanel(item, started++);
        for (const Patch& patch : patches) Attend(patch, patch.keys.begin - tile.begin);
      }
    });

    while (started < panels) StartPanel(item, started++);
    for (int64_t panel = 0; panel < panels; ++panel) {
      const Range rows = item.rows.Piece(panel, kPanelRows);
      const int64_t first = panel * kPanelRows;
      Transpose(weighted_[panel], upright_, problem_.value_width, rows.size());
      item.Deliver(team, rows, {max_ + first, sum_ + first, upright_});
    }
  }

 private:
  void StartPanel(const ForwardItem& item, int64_t panel) const {
    const AttentionProblem& p = problem_;
    const Range rows = item.rows.Piece(panel, kPanelRows);
    ReadRows(item.sequence, p.query, item.teams.begin, rows, upright_, p.width,
             products_.QueryScale(p.scale));
    ToPanel(products_, upright_, queries_[panel], rows.size(), p.width);
    Clear(weighted_[panel], RoundUp(p.value_width, kLanes), rows.size());
    for (int64_t i = 0; i < rows.size(); i += kLanes) {
      VectorAt(max_ + panel * kPanelRows + i) = Splat(kLowestMax);
      VectorAt(sum_ + panel * kPanelRows + i) = Floats{};
    }
  }

  // The patch's keys start at row `first` of the tile.
  void Attend(const Patch& patch, int64_t first) {
    const AttentionProblem& p = problem_;
    const int64_t keys = patch.keys.size(), columns = patch.rows.size();
    const int64_t panel = patch.rows.begin / kPanelRows, column = patch.rows.begin % kPanelRows;
    products_.Multiply({AsItIs(tile_.keys.From(first)),
                        queries_[panel].From(0, column),
                        scores_,
                        {keys, columns, p.width},
                        products_.ProductScale(p.scale)},
                       prefetcher_);
    alignas(Floats) float kept[kPanelRows];
    for (int64_t i = 0, row = patch.rows.begin; i < columns; i += kLanes, row += kLanes) {
      const Strip strip = rules_.visibility.StripOf(patch.rows, row, patch.keys);
      const Matrix scores = scores_.From(0, i);
      rules_.Apply(strip, row, scores);
      VectorAt(kept + i) = SoftmaxStep(scores, keys, VectorAt(max_ + row), VectorAt(sum_ + row));
      if (p.dropout_seeds) Drop(strip, scores);
    }
    const Factor values = values_.Of(products_, tile_.values.From(first), patch.keys);
    const Matrix weights = products_.pack_rows(scores_, scores_, keys, columns);
    products_.MultiplyAdd(
        {values, weights, weighted_[panel].From(0, column), {p.value_width, columns, keys}},
        prefetcher_, kept);
  }

  const AttentionProblem& problem_;
  const Products& products_;
  ScoreRules rules_;
  KeyTile tile_;
  TransposedKeys values_;
  Panels queries_;  // Times the QueryScale.
  Panels weighted_;
  float* max_;
  float* sum_;
  Matrix scores_;
  Matrix upright_;  // A panel on its way in or out.
  Prefetcher prefetcher_;
};

}  // namespace

int64_t PrefillBytes(const AttentionProblem& problem, int64_t rows) {
  Arena arena;
  Prefiller(problem, rows, arena);
  return arena.bytes();
}

void Prefill(const ForwardItem& item, void* scratch) {
  Arena arena(scratch);
  Prefiller(item.args.problem, item.rows.size(), arena).Run(item);
}

}  // namespace ascend_ops::ASCEND_OPS_ISA
