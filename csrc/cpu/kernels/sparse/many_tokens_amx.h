// The sparse product of many tokens on the matrix unit, which takes only dense factors.
//
// A chunk of two strips is expanded into a panel. That stays in the L1 cache, while the tokens and
// their sums stream past it. One block of one strip makes one tile.
#pragma once

#include "cpu/kernels/sparse/task.h"
#include "cpu/simd/amx_block.h"

namespace ascend_ops::ASCEND_OPS_ISA {

// For each block of a strip, vectors take about 30 cycles and 8 more for each token. Expanding
// takes about 100, and the unit then 1 for each token.
inline bool UsesAmx(int64_t tokens) { return tokens >= 32 && HasAmx(); }

// Half of the L1 cache.
constexpr int kAmxPanelBlocks = 12;

// It lies in a task's `x`, before the chunk of the tokens.
struct DensePanel {
  static_assert(kTileStrips == 2, "a band of strips is as wide as an AmxBlock");

  // False if two values of a corrupt weight share a column, and their sum is no int8.
  bool Expand(SparseWeight weight, int64_t first_strip, int64_t first_block, int blocks) {
    Uints overflows = {};
    for (int b = 0; b < blocks; ++b) {
      for (int r = 0; r < kTileStrips; ++r) {
        const auto use = [&](int s, const Step& step) ASCEND_OPS_INLINE_LAMBDA {
#pragma GCC unroll 2
          for (int g = 0; g < 2; ++g) {
            const __m512i first = InItsColumn(step, 2 * g), second = InItsColumn(step, 2 * g + 1);
            const Uints group = groups[b][2 * s + g][r] = (Uints)_mm512_add_epi8(first, second);
            overflows |= group ^ (Uints)_mm512_adds_epi8(first, second);
            asm("" : "+v"(overflows));  // Keeps GCC from regrouping them into a tree, which spills.
          }
        };
        weight.ForEachStep(first_strip + r, first_block + b, use);
      }
    }
    return LaneBits(overflows != 0) == 0;
  }

  // Each lane's value i, alone in its group of four columns. A rotation counts modulo 32.
  static ASCEND_OPS_INLINE __m512i InItsColumn(const Step& step, int i) {
    const Uints value = PickBytes(step.values, ((Uints)LaneNumbers() & 3) * 4 + (0x80808000 + i));
    const Uints bits = i == 0 ? step.picks << 3 : step.picks >> (8 * i - 3);
    return _mm512_rolv_epi32((__m512i)value, (__m512i)bits);
  }

  Uints groups[kAmxPanelBlocks][kAmxRows][kTileStrips];
};

// What SumOnAmx needs of a task's `x`. Both that and its sums need room for whole tiles of tokens.
constexpr int64_t AmxBytes(int64_t tokens) {
  return sizeof(DensePanel) + kAmxPanelBlocks * tokens * kSparseBlockCols;
}

// The sums start at zero in the first chunk, and are otherwise added to.
template <int kHigh>
ASCEND_OPS_INLINE void MultiplyTokenTiles(const Uints* x, int64_t tokens, const DensePanel& panel,
                                          int blocks, bool is_first, AmxTiles<Uints> sums) {
  using Block = AmxBlock<kHigh, kTileStrips>;
  is_first ? Block::Clear() : Block::Load(sums);
  for (int b = 0; b < blocks; ++b) {
    Block::template AddProduct</*kStreamsA=*/true, Uints>({x + b * tokens, 1},
                                                          {panel.groups[b][0], kTileStrips});
  }
  Block::Store(sums);
}

// Fills the task's sums. False, with the sums spoilt, if the weight cannot be expanded.
inline bool SumOnAmx(const SparseMatmulArgs& args, const Task task) {
  const AmxScope scope;
  const SparseWeight weight(args);
  DensePanel& panel = *reinterpret_cast<DensePanel*>(task.x);
  Uints* const x = reinterpret_cast<Uints*>(&panel + 1);  // [blocks, tokens]
  const int64_t all_blocks = CeilDiv(args.k, kSparseBlockCols);
  const int64_t passes = CeilDiv(task.tokens, kAmxBlockRows);
  for (int64_t first = 0; first < all_blocks; first += kAmxPanelBlocks) {
    const int blocks = Lesser<int64_t>(kAmxPanelBlocks, all_blocks - first);
    for (int64_t t = 0; t < task.tokens; ++t) {
      for (int b = 0; b < blocks; ++b) {
        ReadBlock(args, task.first_token + t, first + b,
                  reinterpret_cast<int8_t*>(x + b * task.tokens + t));
      }
    }
    for (int64_t strip = 0; strip < task.strips; strip += kTileStrips) {
      if (!panel.Expand(weight, task.first_strip + strip, first, blocks)) return false;
      for (int64_t pass = 0; pass < passes; ++pass) {
        // Each pass fetches its share of the next panel.
        for (int64_t i = pass; i < blocks * kTileStrips; i += passes) {
          const int64_t next = task.first_strip + strip + kTileStrips;
          weight.PrefetchBlock(next + i % kTileStrips, first + i / kTileStrips);
        }
        const int64_t token = pass * kAmxBlockRows;
        const AmxTiles<Uints> sums{task.sums + token * task.pitch() + strip, task.pitch()};
        if (task.tokens - token > kAmxRows) {
          MultiplyTokenTiles<2>(x + token, task.tokens, panel, blocks, first == 0, sums);
        } else {
          MultiplyTokenTiles<1>(x + token, task.tokens, panel, blocks, first == 0, sums);
        }
      }
    }
  }
  return true;
}

}  // namespace ascend_ops::ASCEND_OPS_ISA
