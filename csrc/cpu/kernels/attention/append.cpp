// Appends to a cache, with rotary embedding. One item of work is one token of one sequence.
#include "api/append.h"

#include "cpu/parallel.h"
#include "cpu/simd/vector.h"

namespace ascend_ops::ASCEND_OPS_ISA {
namespace {

constexpr int64_t kElementsPerWorker = 1 << 15;

// The heads of one token.
template <class T>
struct Heads {
  Heads(const AppendTensor& tensor, int64_t batch, int64_t token)
      : data(static_cast<T*>(tensor.data) + batch * tensor.batch_stride +
             token * tensor.token_stride),
        pitch(tensor.head_stride),
        step(tensor.column_stride) {}

  T* At(int64_t head, int64_t column) const { return data + head * pitch + column * step; }

  T* data;
  int64_t pitch, step;
};

template <class T>
void CopyColumns(const Heads<T>& to, const Heads<T>& from, int64_t heads, int64_t begin,
                 int64_t end) {
  for (int64_t head = 0; head < heads && begin < end; ++head) {
    if (to.step == 1) {
      memcpy(to.At(head, begin), from.At(head, begin), (end - begin) * sizeof(T));
    } else {
      for (int64_t i = begin; i < end; ++i) *to.At(head, i) = *from.At(head, i);
    }
  }
}

template <class T>
ASCEND_OPS_INLINE void Put(const Heads<T>& to, int64_t head, int64_t column, Floats x, int lanes) {
  if (to.step == 1) return Store(to.At(head, column), x, lanes);
  T rounded[kLanes];
  Store(rounded, x);
  for (int i = 0; i < lanes; ++i) *to.At(head, column + i) = rounded[i];
}

Floats LoadAngles(const AppendArgs& args, const void* table, int64_t offset, int lanes) {
  return WithFloatType(args.rotary_dtype, [&](auto element) {
    return Load(static_cast<const decltype(element)*>(table) + offset, lanes);
  });
}

template <class T>
void Turn(const AppendArgs& args, const Heads<T>& to, const Heads<T>& from, int64_t heads,
          int64_t place) {
  const int64_t pairs = args.pairs, most = args.interleaved ? kLanes / 2 : kLanes;
  for (int64_t pair = 0; pair < pairs; pair += most) {
    const int lanes = Lesser(pairs - pair, most);
    const Floats cos = LoadAngles(args, args.cos, place * args.cos_pitch + pair, lanes);
    const Floats sin = LoadAngles(args, args.sin, place * args.sin_pitch + pair, lanes);
    if (args.interleaved) {
      Floats own{}, other{};
      for (int i = 0; i < kLanes; ++i) {
        own[i] = cos[i / 2];
        other[i] = i % 2 ? sin[i / 2] : -sin[i / 2];
      }
      for (int64_t head = 0; head < heads; ++head) {
        const Floats x = Load(from.At(head, 2 * pair), 2 * lanes);
        Floats partners{};
        for (int i = 0; i < kLanes; ++i) partners[i] = x[i ^ 1];
        Put(to, head, 2 * pair, x * own + partners * other, 2 * lanes);
      }
    } else {
      for (int64_t head = 0; head < heads; ++head) {
        const Floats a = Load(from.At(head, pair), lanes);
        const Floats b = Load(from.At(head, pairs + pair), lanes);
        Put(to, head, pair, a * cos - b * sin, lanes);
        Put(to, head, pairs + pair, a * sin + b * cos, lanes);
      }
    }
  }
  CopyColumns(to, from, heads, 2 * pairs, args.width);
}

template <class T>
void AppendToken(const AppendArgs& args, int64_t sequence, int64_t token) {
  const int64_t length = args.lengths ? args.lengths[sequence] : args.length;
  if (token == 0) args.ends[sequence] = length + args.tokens;
  if (token < args.tokens) {
    const int64_t slot = length + token, offset = slot % args.page_size;
    const int64_t entry = sequence * args.table_width + slot / args.page_size;
    const int64_t page = args.block_table ? args.block_table[entry] : sequence;
    Turn<T>(args, {args.key_cache, page, offset}, {args.key, sequence, token}, args.key_heads,
            slot);
    if (args.value_cache.data) {
      CopyColumns<T>({args.value_cache, page, offset}, {args.value, sequence, token},
                     args.key_heads, 0, args.value_width);
    }
  }
  if (args.pairs && token < args.query_tokens) {
    Turn<T>(args, {args.turned_query, sequence, token}, {args.query, sequence, token}, args.heads,
            Lesser(length + token * args.query_step, args.places - 1));
  }
}

}  // namespace

int64_t Append(const AppendArgs& args, const AscendOpsDevice& device) {
  const int64_t tokens = Greater(args.tokens, args.pairs ? args.query_tokens : 0);
  const int64_t elements =
      args.key_heads * (args.width + args.value_width) + (args.pairs ? args.heads * args.width : 0);
  WithFloatType(args.dtype, [&](auto element) {
    ParallelFor(device, args.sequences * tokens, CeilDiv(kElementsPerWorker, elements),
                [&](int64_t begin, int64_t end, int64_t) {
                  for (int64_t item = begin; item < end; ++item) {
                    AppendToken<decltype(element)>(args, item / tokens, item % tokens);
                  }
                });
  });
  return kDone;
}

}  // namespace ascend_ops::ASCEND_OPS_ISA
