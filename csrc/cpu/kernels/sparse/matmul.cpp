// The 2:4 sparse int8 matmul, straight from the packed bytes.
//
// A task multiplies some tokens by some strips of the weight (see weight.h), a chunk of
// blocks at a time, and keeps its int32 sums in the cache.

#include "api/sparse.h"
#include "cpu/kernels/sparse/task.h"
#include "cpu/parallel.h"
#include "cpu/scratch.h"
#include "cpu/simd/amx_block.h"

#if defined(ASCEND_OPS_VNNI)
#define ASCEND_OPS_ONE_TOKEN
#include "cpu/kernels/sparse/one_token_vnni.h"
#elif defined(ASCEND_OPS_AVX2) && !defined(ASCEND_OPS_AVX512)
#define ASCEND_OPS_ONE_TOKEN
#include "cpu/kernels/sparse/one_token_avx2.h"
#endif

#if defined(ASCEND_OPS_VNNI) && defined(ASCEND_OPS_AMX)
#define ASCEND_OPS_MANY_TOKENS
#include "cpu/kernels/sparse/many_tokens_amx.h"
#endif

namespace ascend_ops::ASCEND_OPS_ISA {
namespace {

// Up to this many tokens, reading the weight is the cost, and it is used as it is decoded. Each
// block of a chunk is a stream from memory, and more streams than these slow each other down.
constexpr int kStreamTokens = 8;
constexpr int kStreamBlocks = 4;
constexpr int kStreamStripsAhead = kSparseBlockRows / kLanes;

// With more tokens, a chunk of a tile's strips is decoded once, into a panel that is half of L1.
constexpr int kPanelBlocks = Lesser<int>((16 << 10) / sizeof(Step[kBlockSteps][kTileStrips]), 16);
static_assert(kPanelBlocks * kBlockSteps <= 128, "see TotalExcess");
static_assert(kPanelBlocks >= kStreamBlocks, "a task's copy of x is sized for a panel");

// A task's sums and its chunk of x stay in L2.
constexpr int64_t kTaskTokens = 256;
constexpr int64_t kTaskSumBytes = 256 << 10;

constexpr int64_t kMinWorkPerThread = 2048;  // Blocks times tokens: about 10 us.
constexpr int64_t kDecodeCost = 4;           // Of a block, in tokens.

void CopyActivations(const SparseMatmulArgs& args, const Task& task, int64_t first_block,
                     int blocks) {
  for (int64_t t = 0; t < task.tokens; ++t) {
    for (int b = 0; b < blocks; ++b) {
      int8_t block[kSparseBlockCols];
      ReadBlock(args, task.first_token + t, first_block + b, block);
      Activation* to = task.x + (b * task.tokens + t) * kSparseBlockCols;
      for (int i = 0; i < kSparseBlockCols; i += kStepCols) Encode(to + i, block + i);
    }
  }
}

#ifdef ASCEND_OPS_ONE_TOKEN
// False, with nothing done, if the token is not one that DotStrip takes.
bool MultiplyOneToken(const SparseMatmulArgs& args, Task task, int64_t first_block, int blocks) {
  TokenBlock x[kStreamBlocks];
  for (int b = 0; b < blocks; ++b) {
    int8_t block[kSparseBlockCols];
    ReadBlock(args, task.first_token, first_block + b, block);
    if (!(x[b] = TokenBlock(block)).IsSupported()) return false;
  }
  const SparseWeight weight(args);
  for (int64_t strip = 0; strip < task.strips; ++strip) {
    task.sums[strip] += DotStrip(weight, task.first_strip + strip, first_block, blocks, x);
  }
  return true;
}
#endif

template <int kTokens = kStreamTokens>
void MultiplyStreaming(SparseWeight weight, Task task, int64_t first_block, int blocks) {
  if constexpr (kTokens > 1) {
    if (task.tokens < kTokens) {
      return MultiplyStreaming<kTokens - 1>(weight, task, first_block, blocks);
    }
  }
  for (int64_t strip = 0; strip < task.strips; ++strip) {
    Uints sums[kTokens] = {}, excess = {};
    for (int b = 0; b < blocks; ++b) {
      const Activation* x = task.x + b * kTokens * kSparseBlockCols;
      const auto use = [&](int s, const Step& step) ASCEND_OPS_INLINE_LAMBDA {
        excess = AddExcess(excess, step);
#pragma GCC unroll 8
        for (int t = 0; t < kTokens; ++t) {
          sums[t] = Dot(sums[t], step, x + t * kSparseBlockCols + s * kStepCols);
        }
      };
      weight.PrefetchBlock(task.first_strip + strip + kStreamStripsAhead, first_block + b);
      weight.ForEachStep(task.first_strip + strip, first_block + b, use);
    }
    excess = TotalExcess(excess);
    for (int t = 0; t < kTokens; ++t) task.sums[t * task.pitch() + strip] += sums[t] - excess;
  }
}

struct Panel {
  Step steps[kPanelBlocks][kBlockSteps][kTileStrips];
  Uints excess[kTileStrips];
  int64_t strip;  // Within the task.
  int64_t first_block;
  int blocks;
};

// Multiplies the tokens from `token` on: kTokens at a time, and the rest in smaller tiles.
template <int kTokens = kTileTokens>
void MultiplyPanel(SparseWeight weight, const Panel& panel, Task task, int64_t token = 0) {
  for (; token + kTokens <= task.tokens; token += kTokens) {
    Uints sums[kTokens][kTileStrips] = {};
    for (int b = 0; b < panel.blocks; ++b) {
      // The first tiles fetch the next panel, a little at a time so that they never wait for it.
      if (const int64_t tile = token / kTileTokens; tile < kTileStrips) {
        const int64_t next = task.first_strip + panel.strip + kTileStrips;
        weight.PrefetchBlock(next + tile, panel.first_block + b);
      }
      const Activation* x = task.x + (b * task.tokens + token) * kSparseBlockCols;
#pragma GCC unroll 1
      for (const auto& steps : panel.steps[b]) {
#pragma GCC unroll 8
        for (int t = 0; t < kTokens; ++t) {
#pragma GCC unroll 2
          for (int r = 0; r < kTileStrips; ++r) {
            sums[t][r] = Dot(sums[t][r], steps[r], x + t * kSparseBlockCols);
          }
        }
        x += kStepCols;
      }
    }
    Uints* total = task.sums + token * task.pitch() + panel.strip;
#pragma GCC unroll 8
    for (int t = 0; t < kTokens; ++t, total += task.pitch()) {
#pragma GCC unroll 2
      for (int r = 0; r < kTileStrips; ++r) total[r] += sums[t][r] - panel.excess[r];
    }
  }
  if constexpr (kTokens > 1) MultiplyPanel<kTokens / 2>(weight, panel, task, token);
}

void MultiplyByPanels(SparseWeight weight, Task task, int64_t first_block, int blocks) {
  Panel panel;
  panel.first_block = first_block;
  panel.blocks = blocks;
  for (panel.strip = 0; panel.strip < task.strips; panel.strip += kTileStrips) {
    for (int r = 0; r < kTileStrips; ++r) {
      const int64_t strip = task.first_strip + panel.strip + r;
      Uints excess = {};
      for (int b = 0; b < blocks; ++b) {
        weight.ForEachStep(strip, first_block + b,
                           [&](int s, const Step& step) ASCEND_OPS_INLINE_LAMBDA {
                             excess = AddExcess(excess, step);
                             panel.steps[b][s][r] = step;
                           });
      }
      panel.excess[r] = TotalExcess(excess);
    }
    MultiplyPanel(weight, panel, task);
  }
}

template <class Out>
void ScaleAndStore(const SparseMatmulArgs& args, const Task& task) {
  for (int64_t t = 0; t < task.tokens; ++t) {
    const int64_t token = task.first_token + t;
    const float x_scale = args.x_scale[token * args.x_scale_step];
    Out* out = static_cast<Out*>(args.out) + token * args.n;
    for (int64_t strip = 0; strip < task.strips; ++strip) {
      const int64_t col = (task.first_strip + strip) * kLanes;
      if (col >= args.n) break;
      const int lanes = Lesser<int64_t>(args.n - col, kLanes);
      const Floats product =
          __builtin_convertvector((Ints)task.sums[t * task.pitch() + strip], Floats);
      Floats y = product * Load(args.weight_scale + col, lanes) * x_scale;
      if (args.bias != nullptr) {
        y += WithFloatType(args.bias_dtype, [&](auto type) {
          return Load(static_cast<const decltype(type)*>(args.bias) + col, lanes);
        });
      }
      Store(out + col, y, lanes);
    }
  }
}

void Sum(const SparseMatmulArgs& args, const Task& task) {
#ifdef ASCEND_OPS_MANY_TOKENS
  if (UsesAmx(task.tokens) && SumOnAmx(args, task)) return;
#endif
  const bool streaming = task.tokens <= kStreamTokens;
  const int64_t chunk = streaming ? kStreamBlocks : kPanelBlocks;
  const int64_t all_blocks = CeilDiv(args.k, kSparseBlockCols);
  memset(task.sums, 0, task.tokens * task.pitch() * sizeof(Uints));
  for (int64_t first = 0; first < all_blocks; first += chunk) {
    const int blocks = Lesser(chunk, all_blocks - first);
#ifdef ASCEND_OPS_ONE_TOKEN
    if (task.tokens == 1 && MultiplyOneToken(args, task, first, blocks)) continue;
#endif
    CopyActivations(args, task, first, blocks);
    (streaming ? MultiplyStreaming<> : MultiplyByPanels)(SparseWeight(args), task, first, blocks);
  }
}

// The scratch memory of a task.
struct TaskBytes {
  explicit TaskBytes(int64_t tokens) {
    x = tokens * kPanelBlocks * kSparseBlockCols * sizeof(Activation);
#ifdef ASCEND_OPS_MANY_TOKENS
    if (UsesAmx(tokens)) {
      tokens = RoundUp(tokens, kAmxRows);
      x = Greater(x, AmxBytes(tokens));
    }
#endif
    band = tokens * sizeof(Uints[kTileStrips]);
  }

  int64_t x;
  int64_t band;  // For each band's sums. One more makes room for the pitch.
};

}  // namespace

int64_t SparseMatmul(const SparseMatmulArgs& args, const AscendOpsDevice& device) {
  const int64_t even_share = CeilDiv(args.m, CeilDiv(args.m, kTaskTokens));
  const int64_t task_tokens = Lesser(args.m, CeilDiv(even_share, kTileTokens) * kTileTokens);
  // Threads share out units: a task's tokens by a band of kTileStrips strips.
  const int64_t bands = CeilDiv(args.n, kTileStrips * kLanes);
  const int64_t units = CeilDiv(args.m, task_tokens) * bands;
  const int64_t unit_work = (task_tokens + kDecodeCost) * CeilDiv(args.k, kSparseBlockCols);
  const int64_t grain = CeilDiv(kMinWorkPerThread, unit_work);
  const int64_t workers = CountWorkers(device, units, grain);

  const TaskBytes bytes(task_tokens);
  const int64_t task_bands =
      Lesser(Lesser(bands, CeilDiv(units, workers)), kTaskSumBytes / bytes.band);
  const Scratch scratch(bytes.x + (task_bands + 1) * bytes.band, workers);

  ParallelFor(device, units, grain, [&](int64_t unit, int64_t end, int64_t worker) {
    Task task;
    task.x = scratch.Of<Activation>(worker);
    task.sums = reinterpret_cast<Uints*>(scratch.Of<char>(worker) + bytes.x);
    for (; unit < end; unit += task.strips / kTileStrips) {
      const int64_t band = unit % bands;
      task.first_token = unit / bands * task_tokens;
      task.tokens = Lesser(task_tokens, args.m - task.first_token);
      task.first_strip = band * kTileStrips;
      task.strips = Lesser(task_bands, Lesser(end - unit, bands - band)) * kTileStrips;
      Sum(args, task);
      WithFloatType(args.out_dtype, [&](auto type) { ScaleAndStore<decltype(type)>(args, task); });
    }
  });
  return kDone;
}

}  // namespace ascend_ops::ASCEND_OPS_ISA
