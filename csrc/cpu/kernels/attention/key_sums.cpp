#include "cpu/kernels/attention/key_sums.h"

namespace ascend_ops::ASCEND_OPS_ISA {
namespace {

Range Seen(const Sequence& sequence) { return sequence.SeenByAny(sequence.rows()); }

// Some tokens of a page, as one sequence uses them.
struct PageUse {
  Range tokens;
  int64_t first_sum;  // The token of the sums that belongs to the first.
};

}  // namespace

KeySums::KeySums(const AttentionProblem& p, const AttentionTensor& gradient, int64_t columns)
    : problem_(p),
      gradient_(gradient),
      columns_(columns),
      paged_keys_(p, [&](const Sequence& each) { return p.block_table ? Seen(each).size() : 0; }),
      in_place_(p.dtype == kFloat32 && p.block_table == nullptr),
      sums_(gradient),
      entries_(p.block_table ? 1 : p.key_batch),
      tokens_(p.block_table ? paged_keys_.size() : p.key_tokens),
      memory_(in_place_ ? 0 : entries_ * p.key_heads * tokens_ * columns * sizeof(float)) {
  if (in_place_) return;
  sums_ = {memory_.Of<void>(), p.key_heads * tokens_ * columns, tokens_ * columns, columns, 1};
}

// Calls body(place) for each row of the sums.
template <class Body>
void KeySums::ForEachRow(const AscendOpsDevice& device, const Body& body) const {
  const int64_t heads = problem_.key_heads;
  const auto visit = [&](int64_t begin, int64_t end, int64_t) {
    for (int64_t i = begin; i < end;) {
      Place at{i / tokens_ / heads, i / tokens_ % heads, i % tokens_};
      for (; i < end && at.token < tokens_; ++i, ++at.token) body(at);
    }
  };
  ParallelFor(device, entries_ * heads * tokens_, RowGrain(columns_), visit);
}

void KeySums::Start(const AscendOpsDevice& device) const {
  ForEachRow(device, [&](Place at) { memset(Row(at), 0, columns_ * sizeof(float)); });
}

Matrix KeySums::From(const Sequence& sequence, int64_t team, int64_t key) const {
  if (problem_.block_table == nullptr) return {Row(sequence.Slot(team, key)), sums_.token_stride};
  const int64_t token = paged_keys_.First(sequence.index) + key - Seen(sequence).begin;
  return {Row({0, sequence.KeyHead(team), token}), sums_.token_stride};
}

void KeySums::Finish(const AscendOpsDevice& device) const {
  if (problem_.block_table) return FinishPages(device);
  if (in_place_) return;
  const int64_t dtype = problem_.dtype;
  ForEachRow(device, [&](Place at) {
    Narrow(dtype, Row(at), Address(gradient_, dtype, at), columns_, [](Floats x) { return x; });
  });
}

void KeySums::FinishPages(const AscendOpsDevice& device) const {
  const AttentionProblem& p = problem_;
  const auto for_each_use = [&](const auto& body) {
    for (int64_t n = 0; n < p.sequences; ++n) {
      const Sequence sequence(p, n);
      const Range seen = Seen(sequence);
      if (seen.empty()) continue;
      sequence.ForEachRun(0, seen, [&](Place at, Range run) {
        body(at.entry, PageUse{{at.token, at.token + run.size()},
                               paged_keys_.First(n) + run.begin - seen.begin});
      });
    }
  };

  // A counting sort, after which page i has the uses from firsts[i] on, in the sequences' order.
  const Scratch first_memory((p.key_batch + 2) * sizeof(int64_t));
  int64_t* firsts = first_memory.Of<int64_t>();
  std::fill_n(firsts, p.key_batch + 2, 0);
  for_each_use([&](int64_t page, PageUse) { ++firsts[page + 2]; });
  for (int64_t i = 2; i < p.key_batch + 2; ++i) firsts[i] += firsts[i - 1];
  const Scratch use_memory(firsts[p.key_batch + 1] * sizeof(PageUse));
  PageUse* uses = use_memory.Of<PageUse>();
  for_each_use([&](int64_t page, PageUse use) { uses[firsts[page + 1]++] = use; });

  const auto finish = [&](int64_t begin, int64_t end, int64_t) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t page = i / p.key_heads, head = i % p.key_heads;
      for (int64_t token = 0; token < p.key_tokens; ++token) {
        float* total = nullptr;  // The first use's row, to which the others are added.
        for (const PageUse* use = uses + firsts[page]; use < uses + firsts[page + 1]; ++use) {
          if (!use->tokens.Meets({token, token + 1})) continue;
          float* row = Row({0, head, use->first_sum + token - use->tokens.begin});
          if (total) AddRow(row, total, columns_);
          total = total ? total : row;
        }
        char* to = Address(gradient_, p.dtype, {page, head, token});
        if (total) {
          Narrow(p.dtype, total, to, columns_, [](Floats x) { return x; });
        } else {
          memset(to, 0, columns_ * ElementBytes(p.dtype));
        }
      }
    }
  };
  ParallelFor(device, p.key_batch * p.key_heads, RowGrain(p.key_tokens * columns_), finish);
}

}  // namespace ascend_ops::ASCEND_OPS_ISA
