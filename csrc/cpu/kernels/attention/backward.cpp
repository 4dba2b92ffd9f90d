// The backward, in five products for each panel and tile, as tiles.h lays them out.
//
// An item is a block of one key head's rows, and owns their gradients. The keys' gradients are
// shared, so blocks add to each tile of them in turn, from the last block to the first. Only that
// addition waits, so even one head keeps many threads busy, and no bit depends on their number.

#include <sched.h>

#include "cpu/kernels/attention/key_sums.h"
#include "cpu/kernels/attention/scores.h"
#include "cpu/kernels/attention/tiles.h"
#include "cpu/simd/math.h"
#include "cpu/subnormals.h"

namespace ascend_ops::ASCEND_OPS_ISA {
namespace {

constexpr int64_t kPanelRows = 64;  // Also the depth of the products for the keys' gradients.

// A block's five matrices stay in the L2 cache.
int64_t BlockRows(const AttentionProblem& p) {
  return p.width + p.value_width <= 128 ? 4 * kPanelRows : 2 * kPanelRows;
}

// The key before which a block has added all that it has to add.
using Progress = std::atomic<int64_t>;

struct BackwardItem {
  const Sequence& sequence;
  int64_t key_head;
  Range rows;
  const KeySums& key_sums;
  const KeySums& value_sums;
  Progress& progress;
  // Of the block that goes before, if any. The keys that blocks see move one way only, so one that
  // shares a tile with any earlier block shares it with this one.
  const Progress* progress_before;
  Range keys_before;
};

class Differentiator {
 public:
  Differentiator(const AttentionBackwardArgs& args, int64_t rows, Arena& arena)
      : args_(args),
        p_(args.problem),
        rules_(p_, rows, kTileKeys, arena),
        tile_(p_, arena),
        tile_grads_(p_, arena),
        finite_keys_(Matrix::Take(arena, kTileKeys, p_.width)),
        queries_(Matrix::Take(arena, rows, p_.width)),
        grad_out_(Matrix::Take(arena, rows, p_.value_width)),
        query_panels_(rows, kPanelRows, p_.width, arena),
        grad_out_panels_(rows, kPanelRows, p_.value_width, arena),
        grad_query_panels_(rows, kPanelRows, p_.width, arena),
        lse_(arena.Take<float>(RoundUp(rows, kLanes))),
        delta_(arena.Take<float>(RoundUp(rows, kLanes))),
        weights_(Matrix::Take(arena, kTileKeys, kPanelRows)),
        grad_scores_(Matrix::Take(arena, kTileKeys, kPanelRows)),
        upright_(Matrix::Take(arena, kPanelRows, Greater(p_.width, p_.value_width))) {}

  void Run(const BackwardItem& item) {
    const int64_t panels = CeilDiv(item.rows.size(), kPanelRows);
    rules_.Start(item.sequence, item.key_head, item.rows);
    for (int64_t panel = 0; panel < panels; ++panel) StartPanel(item, panel);

    const Range seen = item.sequence.SeenByAny(item.rows);
    ForEachTile({0, item.sequence.slots.size()}, seen, [&](Range whole_tile) {
      const Range tile = whole_tile.Within(seen);
      bool is_read = false;
      for (int64_t panel = 0; panel < panels; ++panel) {
        const Range rows = item.rows.Piece(panel, kPanelRows);
        const Sight sight = rules_.Look(rows, tile);
        if (sight.keys.empty()) continue;
        if (!std::exchange(is_read, true)) StartTile(item, tile, seen);
        Differentiate(panel, rows, sight, sight.keys.begin - tile.begin);
      }
      if (!whole_tile.Within(item.keys_before).empty()) {
        while (item.progress_before->load(std::memory_order_acquire) < whole_tile.end)
          sched_yield();
      }
      if (is_read) {
        const Place first = item.sequence.Slot(item.key_head, tile.begin);
        item.key_sums.Add(first, tile_grads_.keys, tile.size());
        item.value_sums.Add(first, tile_grads_.values, tile.size());
      }
      item.progress.store(whole_tile.end, std::memory_order_release);
    });

    for (int64_t panel = 0; panel < panels; ++panel) FinishPanel(item, panel);
  }

 private:
  void StartPanel(const BackwardItem& item, int64_t panel) const {
    const Range rows = item.rows.Piece(panel, kPanelRows);
    const int64_t first = panel * kPanelRows;
    const Matrix queries = queries_.From(first), grad_out = grad_out_.From(first);
    ReadRows(item.sequence, p_.query, item.key_head, rows, queries, p_.width, p_.scale);
    ReadRows(item.sequence, args_.grad_out, item.key_head, rows, grad_out, p_.value_width);
    ReadRows(item.sequence, args_.out, item.key_head, rows, upright_, p_.value_width);
    // An lse of +inf makes every weight 0.
    for (int64_t i = 0; i < RoundUp(rows.size(), kLanes); ++i) {
      lse_[first + i] = kInfinity;
      delta_[first + i] = 0;
    }
    item.sequence.ForEachQuery(item.key_head, rows, [&](int64_t i, Place query) {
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
      }
      args_.delta[at] = delta_[first + i];
    });
    Transpose(queries, query_panels_[panel], rows.size(), p_.width);
    Transpose(grad_out, grad_out_panels_[panel], rows.size(), p_.value_width);
    Clear(grad_query_panels_[panel], RoundUp(p_.width, kLanes), rows.size());
  }

  void StartTile(const BackwardItem& item, Range tile, Range seen) {
    tile_.Read(item.sequence, item.key_head, tile);
    const Place first = item.sequence.Slot(item.key_head, tile.begin);
    item.key_sums.Request(first, tile.size(), prefetcher_);
    item.value_sums.Request(first, tile.size(), prefetcher_);
    RequestNextTile(item.sequence, item.key_head, seen, tile, prefetcher_);
    Clear(tile_grads_.keys, tile.size(), p_.width);
    Clear(tile_grads_.values, tile.size(), p_.value_width);
    // A hidden key is multiplied by 0, which must give 0. One that is seen has spoilt its score.
    const Matrix keys = tile_.keys, finite = finite_keys_;
    for (int64_t j = 0, width = p_.width; j < tile.size(); ++j) {
      for (int64_t c = 0; c < width; c += kLanes) {
        const Floats key = VectorAt(keys[j] + c);
        VectorAt(finite[j] + c) = Abs(key) < kInfinity ? key : Floats{};
      }
    }
  }

  // The sight's keys start at row `first` of the tile.
  void Differentiate(int64_t panel, Range rows, const Sight& sight, int64_t first) {
    const int64_t keys = sight.keys.size(), count = rows.size(), row = panel * kPanelRows;
    Multiply(AsItIs(tile_.keys.From(first)), query_panels_[panel], weights_,
             {keys, count, p_.width}, prefetcher_);
    Multiply(AsItIs(tile_.values.From(first)), grad_out_panels_[panel], grad_scores_,
             {keys, count, p_.value_width}, prefetcher_);
    if (p_.softcap > 0) ThroughCap(keys, count, delta_ + row);
    rules_.ApplyToPanel(weights_, rows, sight);
    for (int64_t i = 0; i < count; i += kLanes) {
      ThroughSoftmax(weights_.From(0, i), grad_scores_.From(0, i), keys, VectorAt(lse_ + row + i),
                     p_.softcap > 0 ? Floats{} : VectorAt(delta_ + row + i));
    }
    MultiplyAdd(AsItIs(weights_), grad_out_.From(row), tile_grads_.values.From(first),
                {keys, p_.value_width, count}, prefetcher_);
    MultiplyAdd(AsItIs(grad_scores_), queries_.From(row), tile_grads_.keys.From(first),
                {keys, p_.width, count}, prefetcher_);
    MultiplyAdd(Transposed(finite_keys_.From(first)), grad_scores_, grad_query_panels_[panel],
                {p_.width, count, keys}, prefetcher_);
  }

  // Caps the scores. The cap's slope applies once delta is taken off, so that is done here too.
  void ThroughCap(int64_t keys, int64_t count, const float* delta) const {
    const float softcap = Softcap(p_);
    Cap(weights_, keys, count, softcap);
    for (int64_t j = 0; j < keys; ++j) {
      for (int64_t i = 0; i < count; i += kLanes) {
        const Floats tanh = VectorAt(weights_[j] + i) / softcap;
        Floats& grad = VectorAt(grad_scores_[j] + i);
        grad = (grad - VectorAt(delta + i)) * ((1 - tanh) * (1 + tanh));
      }
    }
  }

  // For a vector of rows: scores become weights, and the weights' gradients those of the scores.
  static void ThroughSoftmax(Matrix scores, Matrix grads, int64_t keys, Floats lse, Floats delta) {
    for (int64_t j = 0; j < keys; ++j) {
      // Decoding sums a score in another order, so this one may be a little above lse.
      const Floats weight = QuickExp(QuickMin(Floats{}, VectorAt(scores[j]) - lse));
      VectorAt(scores[j]) = weight;
      VectorAt(grads[j]) = weight == 0 ? Floats{} : weight * (VectorAt(grads[j]) - delta);
    }
  }

  void FinishPanel(const BackwardItem& item, int64_t panel) const {
    const Range rows = item.rows.Piece(panel, kPanelRows);
    Transpose(grad_query_panels_[panel], upright_, p_.width, rows.size());
    item.sequence.ForEachQuery(item.key_head, rows, [&](int64_t i, Place query) {
      Narrow(p_.dtype, upright_[i], Address(args_.grad_query, p_.dtype, query), p_.width,
             [scale = static_cast<float>(p_.scale)](Floats x) { return x * scale; });
    });
  }

  const AttentionBackwardArgs& args_;
  const AttentionProblem& p_;
  ScoreRules rules_;
  KeyTile tile_;
  KeyTile tile_grads_;
  Matrix finite_keys_;
  Matrix queries_;  // Times the scale, as are their panels.
  Matrix grad_out_;
  Panels query_panels_;
  Panels grad_out_panels_;
  Panels grad_query_panels_;
  float* lse_;
  float* delta_;
  Matrix weights_;
  Matrix grad_scores_;
  Matrix upright_;  // A panel on its way in or out.
  Prefetcher prefetcher_;
};

}  // namespace

int64_t AttentionBackward(const AttentionBackwardArgs& args, const AscendOpsDevice& device) {
  const AttentionProblem& p = args.problem;
  const int64_t block_rows = BlockRows(p);
  double products = 0;
  const ItemIndex items(p, [&](const Sequence& sequence) {
    const int64_t rows = sequence.rows().size();
    products += 2.5 * p.key_heads * rows * (sequence.slots.size() + 16) * (p.width + p.value_width);
    return p.key_heads * CeilDiv(rows, block_rows);
  });
  const int64_t grain = GrainFor(items.size(), products);
  Arena needed;
  Differentiator(args, block_rows, needed);
  const Scratch scratch(needed.bytes(), CountWorkers(device, items.size(), grain));
  const Scratch progress_memory(items.size() * sizeof(Progress));
  Progress* progress = progress_memory.Of<Progress>();
  for (int64_t i = 0; i < items.size(); ++i) new (progress + i) Progress(0);
  const KeySums key_sums(p, args.grad_key, p.width), value_sums(p, args.grad_value, p.value_width);

  key_sums.Start(device);
  value_sums.Start(device);
  ParallelForEach(device, items.size(), grain, [&](int64_t number, int64_t worker) {
    [[maybe_unused]] const FlushSubnormals flush;
    const auto [n, index] = items.Find(number);
    const Sequence sequence(p, n);
    // Heads alternate, so threads seldom wait while there are as many heads as threads.
    const int64_t turn = index / p.key_heads;
    const int64_t block = CeilDiv(sequence.rows().size(), block_rows) - 1 - turn;
    const Range rows = sequence.rows().Piece(block, block_rows);
    const Range before = sequence.rows().Piece(block + 1, block_rows);
    Arena arena(scratch.Of<void>(worker));
    Differentiator(args, rows.size(), arena)
        .Run({sequence, index % p.key_heads, rows, key_sums, value_sums, progress[number],
              turn ? progress + number - p.key_heads : nullptr,
              turn ? sequence.SeenByAny(before) : Range{}});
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
