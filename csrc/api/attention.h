// Fused attention and its gradient, over dense, packed and paged sequences.
#pragma once

#include "api/attention_program.h"

enum AttentionLimits {
  kMaxAttentionTokens = 1 << 30,  // Of query_tokens, and of a batch entry's or a table row's slots.
  kMaxAscendKeyWidth = 576,
  kMaxAscendValueWidth = 512,
};

enum AttentionBlockState { kHiddenBlock = 0, kPartialBlock = 1, kFullBlock = 2 };

// Sequence n's queries:
//   dense    all query_tokens of batch entry n
//   packed   tokens [query_bounds[n], query_bounds[n + 1]) of batch entry 0
//
// Its keys and values are the slots [begin, end) of one row of slots:
//   dense    batch entry n, whose key_tokens are the slots
//   paged    slot s is token s % key_tokens of batch entry block_table[n][s / key_tokens]
//            In both, begin is key_begins[n], or 0, and end is key_ends[n], or the row's end.
//   packed   batch entry 0, from key_bounds[n] to key_bounds[n + 1]; no begins, ends or table
//
// Any form of queries goes with any form of keys. A sequence may have no queries, or no keys. What
// lies outside every sequence (tokens, slots, table entries) has no effect, whatever it holds.
//
// Columns are adjacent in every tensor, with these exceptions. On cpu, key, value and mask may have
// any column stride. On sim and npu, key and value may each have adjacent tokens instead.
//
// Bounds, begins, ends and the table are in device memory. For CPU tensors the caller has checked
// them, except for the entries of pages that lie wholly outside the diagonals of every query.
// On a card nobody has: a sequence whose range is reversed or out of bounds, or that has a
// visible key in a page outside [0, key_batch), causes no access out of bounds, and its queries get
// NaN.
//
// Query i and key j count from their sequence's first. With shift = keys - queries of the sequence
// if align_ends, and else 0, they lie on the diagonal d = j - i - shift. Query head h uses key head
// h / (heads / key_heads).
//
//   score = scale * q . k
//   score = softcap * tanh(score / softcap)                  if softcap > 0
//   score = the program's score steps, applied to score
//   score = score + mask                                     if the mask is of a float type
//   score = -inf, even if NaN, unless the key is visible
//   lse   = log(exp(sinks[h]) + sum of exp(score))
//   out   = sum of exp(score - lse) * kept * v
//
// A key is visible if min_diagonal <= d <= max_diagonal, a kBool mask is set, and its block is
// either full, or partial and the program's mask steps give true. Without blocks, all are partial.
//
// Without dropout `kept` is 1. With it, in unsigned 32-bit arithmetic:
//
//   fold(x) = x ^ (x >> 16)
//   mix(x)  = fold(fold(fold(x) * 0x9E3779B9) * 0xBB67AE85)
//   base    = mix(mix(dropout_seeds[query's batch entry]) + h)
//   draw    = (mix(base + query's token) | 1) * (mix(mix(base) + key's slot) | 1)
//   kept    = dropout_scale if draw, as a signed number, is at least dropout_threshold, and else 0
//
// So a score costs one multiplication, and only rows and columns need xor, which an A2 lacks.
//
// A row whose lse is -inf gives out = 0. So do packed queries outside every sequence, whose lse is
// -inf even with sinks. A NaN or +inf score makes its row's out and lse NaN. A sequence's bits
// depend neither on the other sequences nor on the number of threads or cores.
typedef struct {
  int64_t dtype;  // cpu: the three float types. sim and npu: kFloat16 or kBfloat16.
  // Every size is at least 1.
  int64_t sequences;
  int64_t heads;
  int64_t key_heads;
  int64_t query_tokens;
  int64_t key_batch;
  int64_t key_tokens;
  int64_t width;        // At most kMaxAscendKeyWidth on sim and npu.
  int64_t value_width;  // At most kMaxAscendValueWidth there.

  AttentionTensor query;  // [sequences, or 1 if packed, heads, query_tokens, width]
  AttentionTensor key;    // [key_batch, key_heads, key_tokens, width]
  AttentionTensor value;  // [key_batch, key_heads, key_tokens, value_width]

  // Contiguous, or null.
  const int32_t* query_bounds;  // [sequences + 1]
  const int32_t* key_bounds;    // [sequences + 1]
  const int32_t* key_begins;    // [sequences]
  const int32_t* key_ends;      // [sequences]
  const int32_t* block_table;   // [sequences, table_width]
  int64_t table_width;          // 1 without a table, so a row always has table_width * key_tokens.

  double scale;
  double softcap;
  int64_t align_ends;
  int64_t min_diagonal;  // These three are within 2^40 of 0, which leaves a side open.
  int64_t max_diagonal;
  int64_t alibi_diagonal;
  const float* sinks;  // Null or [heads]. One may be -inf.
  // Null data, or indexed by the query's batch entry, head and token, and the key's slot.
  AttentionTensor mask;
  int64_t mask_dtype;  // kBool, which is a byte, or kFloat32 or dtype.
  // 0, or the number of the mask's columns if they stand for each sequence's last keys instead of
  // the slots. It then hides no earlier key. Only the forward on sim and npu takes such a mask,
  // which is kBool, has its rows one after another, and comes without blocks.
  int64_t mask_keys;

  // Null data, or an AttentionBlockState byte for each block of block_queries x block_keys scores,
  // indexed like the mask. Any other byte means partial. There are no bounds, begins, ends or
  // table.
  AttentionTensor blocks;
  int64_t block_queries;  // Each is from 1 to kMaxAttentionTokens.
  int64_t block_keys;

  const int32_t* dropout_seeds;  // Null, or [query's batch].
  int64_t dropout_threshold;  // A multiple of 256 within the range of int32, so exact as a float.
  double dropout_scale;

  AttentionProgram program;
} AttentionProblem;

// The kernel writes every element of its outputs.
typedef struct {
  AttentionProblem problem;
  AttentionTensor out;  // Of dtype, with query's shape but value_width columns.
  float* lse;           // Contiguous [query's batch, heads, query_tokens].
  // Both null, or both like lse. With them, a large score has the bits that the backward will find.
  float* max_scores;   // The row's largest score or sink. -inf where lse is.
  float* weight_sums;  // Of exp(score - lse) and the sink's. It is 1 where lse is -inf, and about 1
                       // elsewhere, unless lse is so large that rounding it has lost log(sum).
} AttentionArgs;

ASCEND_OPS_ENTRY(attention, AttentionArgs);

// First, each row of grad_out and grad_lse is divided by its weight_sums. Then:
//
//   p          = exp(score - lse), or 0 in a row whose lse is -inf
//   delta      = grad_out . out - grad_lse, or 0 in such a row, whatever its gradients hold
//   grad_score = p * (kept * grad_out . v - delta)
//
// The program's gradient steps take grad_score back to the capped score, and add to the sums.
// The caller gets the sinks' gradient from delta: it is the sum of -exp(sink - lse) * delta.
// A score whose p is 0 adds nothing to any gradient, even if its key or the program gives NaN.
//
// The kernel writes every element of the three gradients and delta, with zeros outside the
// sequences. Each gradient has its input's shape, so a shared page gets the sum of its uses.
typedef struct {
  AttentionProblem problem;
  AttentionTensor out;
  const float* lse;
  AttentionTensor grad_out;
  const float* grad_lse;     // Null, or like lse.
  const float* weight_sums;  // Null for ones, or like lse.
  int64_t deterministic;     // Whether the bits must repeat from run to run. On cpu they always do.
  AttentionTensor grad_query;
  AttentionTensor grad_key;
  AttentionTensor grad_value;
  float* delta;  // Like lse.
  // Floats, which the caller has cleared. On sim and npu there are none if `deterministic` is set.
  AttentionTensor sums[kMaxProgramSums];
} AttentionBackwardArgs;

ASCEND_OPS_ENTRY(attention_backward, AttentionBackwardArgs);
