// The cores' copy of an AttentionProblem: it has no double and no host pointer.
#pragma once

#include "api/error.h"
#include "attention/program/plan.h"

namespace ascend_ops::attention {

// An AttentionBlockState byte for each block of `queries` x `keys` scores.
struct BlockMap {
  Operand states;  // Without an address, every block is partial.
  uint32_t queries, keys;
};

// The fields mean what they mean in AttentionProblem.
struct Problem {
  int64_t sequences, heads, key_heads, query_tokens, key_batch, key_tokens, table_width;
  int64_t group;  // Query heads for each key head.
  int64_t min_diagonal, max_diagonal, alibi_diagonal;
  Operand query, key, value, mask;
  DeviceAddress query_bounds, key_bounds, key_begins, key_ends, block_table, sinks;
  uint32_t width, value_width;
  uint32_t mask_bytes;  // Of an element: 0 without a mask, 1 if boolean, else that of its type.
  uint32_t mask_keys;
  uint32_t align_ends;
  float scale, softcap;
  float scale_over_cap;                       // 0 without a soft cap.
  uint32_t key_transposed, value_transposed;  // Whether tokens are adjacent instead of columns.
  BlockMap blocks;
  BlockMap mask_blocks;  // What the mask does to each block, if mask_blocks.h has been run.
  DeviceAddress dropout_seeds;
  float dropout_threshold;
  float dropout_scale;  // 1 without dropout.
  Program program;
};

inline int64_t CheckProblem(const AttentionProblem& problem) {
  if (problem.dtype != kFloat16 && problem.dtype != kBfloat16) {
    return Fail("attention on Ascend takes float16 or bfloat16");
  }
  if (problem.width > kMaxAscendKeyWidth || problem.value_width > kMaxAscendValueWidth) {
    return Fail("attention on Ascend takes keys up to %d wide, and values up to %d",
                kMaxAscendKeyWidth, kMaxAscendValueWidth);
  }
  return kDone;
}

// The forward leaves the program's gradient steps out.
inline Problem MakeProblem(const AttentionProblem& given, bool with_gradient_steps = true) {
  Problem p{};
  p.sequences = given.sequences;
  p.heads = given.heads;
  p.key_heads = given.key_heads;
  p.query_tokens = given.query_tokens;
  p.key_batch = given.key_batch;
  p.key_tokens = given.key_tokens;
  p.table_width = given.table_width;
  p.group = given.heads / given.key_heads;
  p.min_diagonal = given.min_diagonal;
  p.max_diagonal = given.max_diagonal;
  p.alibi_diagonal = given.alibi_diagonal;
  p.query = MakeOperand(given.query);
  p.key = MakeOperand(given.key);
  p.value = MakeOperand(given.value);
  p.mask = MakeOperand(given.mask);
  p.query_bounds = AddressOf(given.query_bounds);
  p.key_bounds = AddressOf(given.key_bounds);
  p.key_begins = AddressOf(given.key_begins);
  p.key_ends = AddressOf(given.key_ends);
  p.block_table = AddressOf(given.block_table);
  p.sinks = AddressOf(given.sinks);
  p.width = static_cast<uint32_t>(given.width);
  p.value_width = static_cast<uint32_t>(given.value_width);
  if (given.mask.data) p.mask_bytes = DtypeBytes(given.mask_dtype);
  p.mask_keys = static_cast<uint32_t>(given.mask_keys);
  p.align_ends = given.align_ends != 0;
  p.scale = static_cast<float>(given.scale);
  if (given.softcap > 0) {
    // Further out, a cap changes no probability but would leave float's range.
    const double softcap = Lesser(Greater(given.softcap, 1e-18), 1e18);
    p.softcap = static_cast<float>(softcap);
    p.scale_over_cap = static_cast<float>(given.scale / softcap);
  }
  p.key_transposed = given.width > 1 && given.key.column_stride != 1;
  p.value_transposed = given.value_width > 1 && given.value.column_stride != 1;
  if (given.blocks.data) {
    p.blocks = {MakeOperand(given.blocks), static_cast<uint32_t>(given.block_queries),
                static_cast<uint32_t>(given.block_keys)};
  }
  p.dropout_seeds = AddressOf(given.dropout_seeds);
  p.dropout_threshold = static_cast<float>(given.dropout_threshold);
  p.dropout_scale = given.dropout_seeds ? static_cast<float>(given.dropout_scale) : 1.0f;
  p.program = MakeProgram(given.program, with_gradient_steps);
  return p;
}

}  // namespace ascend_ops::attention
