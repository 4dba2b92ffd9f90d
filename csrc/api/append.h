// Appends keys and values to a cache, and applies rotary embedding to the new keys and the queries.
#pragma once

#include "api/entry.h"

enum AppendLimits { kMaxAscendAppendWidth = 1024 };

// [batch or pages, tokens, heads, columns]
typedef struct {
  void* data;
  int64_t batch_stride;
  int64_t token_stride;
  int64_t head_stride;
  int64_t column_stride;
} AppendTensor;

// Token t of sequence n goes to slot s = length + t, where length is lengths[n]. That is token
// s % page_size of page block_table[n][s / page_size]. Without a table, the page is n.
//
// A sequence is bad unless 0 <= begins[n] <= length <= limit - tokens, and the pages of its new
// tokens are in [0, pages). Nothing is appended for it. On cpu the caller has refused such a call.
// A slot that two sequences name may get a mixture of both.
//
// Rotary embedding turns the first `pairs` pairs (a, b) of a row's columns. Pair i is the columns
// 2 * i and 2 * i + 1 if interleaved, and else i and pairs + i. In float32, step by step:
//
//   a, b = a * cos[place][i] - b * sin[place][i], a * sin[place][i] + b * cos[place][i]
//
// A key's place is its slot. Query t's is length + t * query_step, clamped to the tables.
typedef struct {
  int64_t dtype;  // One of the three float types.
  // Every size is at least 1.
  int64_t sequences;
  int64_t tokens;
  int64_t key_heads;
  int64_t width;  // Both are at most kMaxAscendAppendWidth on sim and npu.
  int64_t value_width;
  int64_t pages;
  int64_t page_size;

  AppendTensor key_cache;    // The caches may have any strides with which nothing overlaps.
  AppendTensor value_cache;  // With null data, no values are written.
  AppendTensor key;          // In all other tensors, columns are adjacent.
  AppendTensor value;

  // Contiguous, or null.
  const int32_t* lengths;      // [sequences]
  const int32_t* begins;       // [sequences]
  const int32_t* block_table;  // [sequences, table_width]
  int64_t table_width;
  int64_t length;  // Of every sequence, if lengths is null. It is from -1 to 2^31.
  int64_t limit;   // At most the slots of a sequence, and the places.
  int32_t* ends;   // [sequences]: length + tokens, or -1 for a bad sequence.

  int64_t pairs;  // With 0, none of the following is read.
  int64_t interleaved;
  int64_t places;
  int64_t rotary_dtype;  // One of the three float types.
  const void* cos;       // [places, pairs]
  int64_t cos_pitch;
  const void* sin;
  int64_t sin_pitch;
  int64_t heads;
  int64_t query_tokens;
  int64_t query_step;  // 0 or 1.
  AppendTensor query;  // [sequences, query_tokens, heads, width]
  AppendTensor turned_query;
} AppendArgs;

ASCEND_OPS_ENTRY(append, AppendArgs);
