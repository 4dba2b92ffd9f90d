// Deals the forward out to threads, and turns the kernels' row states into out and lse.
//
// Which kernel a sequence gets, and where its keys are split, depend on that sequence alone. How
// rows and heads are bundled into items depends on the batch and the threads, and changes no bit.

#include "cpu/kernels/attention/forward.h"

#include "cpu/subnormals.h"

namespace ascend_ops::ASCEND_OPS_ISA {
namespace {

constexpr int64_t kMaxDecodedRows = 12;
constexpr int64_t kMaxDecodedTeams = 64;  // In one item.
constexpr int64_t kMaxSplitRows = 128;    // More rows give the threads enough to share.
constexpr int64_t kItemsPerThread = 4;    // So that the last item leaves little idle time.

// How the keys of one sequence are cut.
struct Splits {
  explicit Splits(const Sequence& sequence) : rows(sequence.rows().size()) {
    keys = sequence.SeenByAny(sequence.rows());
    // Splits grow with the rows, which keeps their states to a few percent of the keys' memory.
    length = decoded()               ? kMaxPatchKeys
             : rows <= kMaxSplitRows ? 24 * RoundUp(rows, 32)
                                     : kMaxAttentionTokens;
    count = Greater<int64_t>(CeilDiv(keys.size(), length), 1);
  }

  bool decoded() const { return rows <= kMaxDecodedRows; }

  int64_t rows;
  Range keys;
  int64_t length;
  int64_t count;
};

// The sizes of items, for a whole call.
struct Bundling {
  Bundling(const AttentionProblem& p, int64_t threads) {
    const int64_t teams = CountTeams(p);
    int64_t prefilled = 0, decoded = 0;  // For each team: rows times splits, and splits.
    for (int64_t n = 0; n < p.sequences; ++n) {
      const Splits splits(Sequence(p, n));
      if (splits.rows == 0) continue;
      if (splits.decoded()) {
        decoded += splits.count;
        decoded_rows = Greater(decoded_rows, splits.rows);
      } else {
        prefilled += splits.count * splits.rows;
        prefilled_rows = Greater(prefilled_rows, splits.rows);
      }
      // Reading a key takes about as long as four rows' arithmetic.
      products +=
          1.0 * teams * (splits.rows + 4) * (splits.keys.size() + 16) * (p.width + p.value_width);
    }

    // An item's queries and sums stay in the L2 cache. Quicker products need more rows to hide the
    // reading of a tile.
    const int64_t elements = Products::For(p.dtype).rounds ? 1 << 17 : 1 << 16;
    const int64_t cached = Lesser<int64_t>(512, elements / (p.width + p.value_width));
    const int64_t shared = prefilled * teams / (threads > 1 ? threads * kItemsPerThread : 1);
    prefilled_rows = RoundUp(Lesser(prefilled_rows, Greater<int64_t>(Lesser(cached, shared), 1)),
                             kProductColumns);

    // Heads that share a token's memory are read together. Each alone would be half as fast.
    const bool interleaved = p.key.head_stride < p.key.token_stride;
    const bool adjacent = p.key.column_stride == 1 && p.value.column_stride == 1;
    if (interleaved && adjacent && HeadsSeeTheSameKeys(p)) {
      const int64_t most = Lesser(kMaxDecodedTeams, decoded * teams / threads);
      decoded_teams = CeilDiv(teams, CeilDiv(teams, Greater<int64_t>(most, 1)));
    }
  }

  int64_t Teams(const Splits& splits) const { return splits.decoded() ? decoded_teams : 1; }
  int64_t Rows(const Splits& splits) const {
    return splits.decoded() ? kMaxDecodedRows : prefilled_rows;
  }

  int64_t prefilled_rows = 0;
  int64_t decoded_rows = 0;
  int64_t decoded_teams = 1;
  double products = 0;  // An estimate of the work.
};

// `total` is the sum of exp(score - max), with the sink's.
ASCEND_OPS_INLINE void WriteStatistics(const AttentionArgs& args, Place query, float max,
                                       float total) {
  const int64_t at = StatisticIndex(args.problem, query);
  const float lse = args.lse[at] = total == 0 ? -kInfinity : max + __builtin_logf(total);
  if (args.max_scores == nullptr) return;
  // The running maximum may have overlooked a NaN.
  args.max_scores[at] = lse > -kInfinity || max == kInfinity ? max : lse;
  args.weight_sums[at] = total == 0 ? 1 : total * __builtin_expf(max - lse);
}

// `max`, `sum` and `weighted` are a row's state over all its keys.
ASCEND_OPS_INLINE void Finish(const AttentionArgs& args, Place query, float max, float sum,
                              const float* weighted) {
  const AttentionProblem& p = args.problem;
  char* out = Address(args.out, p.dtype, query);
  float total = sum, divisor = sum;
  if (p.sinks) {
    const float sink = p.sinks[query.head], highest = Greater(max, sink);
    const float kept = __builtin_expf(max - highest);
    total = sum * kept + __builtin_expf(sink - highest);
    divisor = total / kept;
    max = highest;
  }
  WriteStatistics(args, query, max, total);
  if (sum == 0 && total == total) {
    memset(out, 0, p.value_width * ElementBytes(p.dtype));
  } else {
    Narrow(p.dtype, weighted, out, p.value_width, [=](Floats x) { return x / divisor; });
  }
}

// A waiting state is a row of a matrix: the weighted values, and in its last two places the rest.
void Merge(const AttentionArgs& args, Place query, Matrix states, int64_t splits) {
  const int64_t max_at = states.pitch - 2, sum_at = states.pitch - 1;
  float max = kLowestMax, sum = 0;
  for (int64_t i = 0; i < splits; ++i) max = Greater(max, states[i][max_at]);
  for (int64_t i = 0; i < splits; ++i) {
    const float weight = __builtin_expf(states[i][max_at] - max);
    sum += weight * states[i][sum_at];
    for (int64_t at = 0; at < args.problem.value_width; at += kLanes) {
      Floats& weighted = VectorAt(states[0] + at);
      weighted = MulAdd(VectorAt(states[i] + at), Splat(weight), i ? weighted : Floats{});
    }
  }
  Finish(args, query, max, sum, states[0]);
}

}  // namespace

void ForwardItem::Deliver(int64_t team, Range some, const RowStates& states) const {
  if (splits == 1) {
    return sequence.ForEachQuery(team, some, [&](int64_t i, Place query) {
      Finish(args, query, states.max[i], states.sum[i], states.weighted[i]);
    });
  }
  for (int64_t i = 0; i < some.size(); ++i) {
    float* state = waiting[(team * sequence.rows().size() + some.begin + i) * splits + split];
    memcpy(state, states.weighted[i], RoundUp(args.problem.value_width, kLanes) * sizeof(float));
    state[waiting.pitch - 2] = states.max[i];
    state[waiting.pitch - 1] = states.sum[i];
  }
}

int64_t Attention(const AttentionArgs& args, const AscendOpsDevice& device) {
  const AttentionProblem& p = args.problem;
  const int64_t teams = CountTeams(p);
  const Bundling bundling(p, device.cores);
  const ItemIndex items(p, [&](const Sequence& sequence) {
    const Splits splits(sequence);
    return CeilDiv(teams, bundling.Teams(splits)) * splits.count *
           CeilDiv(splits.rows, bundling.Rows(splits));
  });
  const ItemIndex waiting(p, [&](const Sequence& sequence) {
    const Splits splits(sequence);
    return splits.count > 1 ? teams * splits.rows * splits.count : 0;
  });

  const int64_t state_pitch = RoundUp(p.value_width, kLanes) + kLanes;
  const Scratch state_memory(waiting.size() * state_pitch * sizeof(float));
  const Matrix states{state_memory.Of<float>(), state_pitch};
  const MaskCache mask_cache(p);
  const int64_t grain = GrainFor(items.size(), bundling.products);
  const int64_t prefilled_rows =
      Greater(bundling.prefilled_rows, args.max_scores ? bundling.decoded_rows : 0);
  const Scratch scratch(Greater(prefilled_rows ? PrefillBytes(p, prefilled_rows) : 0,
                                DecodeBytes(p, bundling.decoded_teams, bundling.decoded_rows)),
                        CountWorkers(device, items.size(), grain));

  ParallelForEach(device, items.size(), grain, [&](int64_t number, int64_t worker) {
    [[maybe_unused]] const FlushSubnormals flush;
    const auto [n, index] = items.Find(number);
    const Sequence sequence(p, n);
    const Splits splits(sequence);
    const int64_t pieces = CeilDiv(splits.rows, bundling.Rows(splits));
    const int64_t split = index % splits.count, bundle = index / splits.count;
    // Under causality the last rows cost most, so they go first.
    const ForwardItem item{
        args,
        mask_cache,
        sequence,
        Range{0, teams}.Piece(bundle / pieces, bundling.Teams(splits)),
        sequence.rows().Piece(pieces - 1 - bundle % pieces, bundling.Rows(splits)),
        splits.keys.Piece(split, splits.length),
        splits.count,
        split,
        states.From(waiting.First(n))};
    void* memory = scratch.Of<void>(worker);
    if (!splits.decoded()) return Prefill(item, memory);
    for (uint64_t left = Decode(item, memory); left != 0; left &= left - 1) {
      ForwardItem one = item;
      one.teams = item.teams.Piece(__builtin_ctzll(left), 1);
      Prefill(one, memory);
    }
  });

  // A row is merged by the thread whose share holds its first state.
  const auto merge = [&](int64_t begin, int64_t end, int64_t) {
    [[maybe_unused]] const FlushSubnormals flush;
    while (begin < end) {
      const auto [n, index] = waiting.Find(begin);
      const Sequence sequence(p, n);
      const Splits splits(sequence);
      const int64_t row = index / splits.count, split = index % splits.count;
      if (split == 0) {
        Merge(args, sequence.Query(row / splits.rows, row % splits.rows), states.From(begin),
              splits.count);
      }
      begin += splits.count - split;
    }
  };
  ParallelFor(device, waiting.size(), RowGrain(p.value_width), merge);

  ForEachUnusedQuery(p, device, [&](Place query) {
    WriteStatistics(args, query, kLowestMax, 0);
    memset(Address(args.out, p.dtype, query), 0, p.value_width * ElementBytes(p.dtype));
  });
  return kDone;
}

}  // namespace ascend_ops::ASCEND_OPS_ISA
