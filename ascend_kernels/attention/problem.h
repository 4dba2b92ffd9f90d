// The cores' copy of an AttentionProblem: it has no double and no host pointer.
#pragma once

#include "api/attention.h"
#include "api/error.h"
#include "common/copy.h"

namespace ascend_ops::attention {

// An array in global memory, or 0.
using DeviceAddress = uint64_t;

inline DeviceAddress AddressOf(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

template <typename T>
__aicore__ inline GlobalTensor<T> ArrayAt(DeviceAddress address) {
  return Global<T>(reinterpret_cast<GM_ADDR>(address));
}

// [batch, heads, tokens, columns], with adjacent columns.
struct Operand {
  DeviceAddress address;
  int64_t batch_stride;
  int64_t head_stride;
  int64_t token_stride;
};

inline Operand MakeOperand(const AttentionTensor& tensor) {
  return {AddressOf(tensor.data), tensor.batch_stride, tensor.head_stride, tensor.token_stride};
}

template <typename T>
__aicore__ inline GlobalTensor<T> RowOf(const Operand& operand, int64_t batch, int64_t head,
                                        int64_t token) {
  return ArrayAt<T>(operand.address)[batch * operand.batch_stride + head * operand.head_stride +
                                     token * operand.token_stride];
}

// The fields mean what they mean in AttentionProblem.
struct Problem {
  int64_t sequences, heads, key_heads, query_tokens, key_batch, key_tokens, table_width;
  int64_t group;  // Query heads for each key head.
  int64_t min_diagonal, max_diagonal, alibi_diagonal, alibi_pitch;
  Operand query, key, value, mask;
  DeviceAddress query_bounds, key_bounds, key_begins, key_ends, block_table, alibi_slopes, sinks;
  uint32_t width, value_width;
  uint32_t mask_bytes;  // Of an element: 0 without a mask, 1 if boolean, else that of its type.
  uint32_t align_ends;
  float scale, softcap;
  float scale_over_cap;  // 0 without a soft cap.
};

inline int64_t CheckProblem(const AttentionProblem& problem) {
  if (problem.dtype != kFloat16 && problem.dtype != kBfloat16) {
    return Fail("attention on Ascend takes float16 or bfloat16");
  }
  if (Greater(problem.width, problem.value_width) > kMaxAscendAttentionWidth) {
    return Fail("attention on Ascend takes widths up to %d", kMaxAscendAttentionWidth);
  }
  return kDone;
}

inline Problem MakeProblem(const AttentionProblem& given) {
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
  p.alibi_pitch = given.alibi_pitch;
  p.query = MakeOperand(given.query);
  p.key = MakeOperand(given.key);
  p.value = MakeOperand(given.value);
  p.mask = MakeOperand(given.mask);
  p.query_bounds = AddressOf(given.query_bounds);
  p.key_bounds = AddressOf(given.key_bounds);
  p.key_begins = AddressOf(given.key_begins);
  p.key_ends = AddressOf(given.key_ends);
  p.block_table = AddressOf(given.block_table);
  p.alibi_slopes = AddressOf(given.alibi_slopes);
  p.sinks = AddressOf(given.sinks);
  p.width = static_cast<uint32_t>(given.width);
  p.value_width = static_cast<uint32_t>(given.value_width);
  if (given.mask.data) {
    p.mask_bytes = given.mask_dtype == kBool ? 1 : given.mask_dtype == kFloat32 ? 4 : 2;
  }
  p.align_ends = given.align_ends != 0;
  p.scale = static_cast<float>(given.scale);
  if (given.softcap > 0) {
    // Further out, a cap changes no probability but would leave float's range.
    const double softcap = Lesser(Greater(given.softcap, 1e-18), 1e18);
    p.softcap = static_cast<float>(softcap);
    p.scale_over_cap = static_cast<float>(given.scale / softcap);
  }
  return p;
}

}  // namespace ascend_ops::attention
