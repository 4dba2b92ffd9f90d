// Sort32 and MrgSort, on records of 8 bytes: a score, and from byte 4 its index.
#include <numeric>

#include "model/rearrange.h"
#include "sim/vector/unit.h"

namespace ascend_ops::sim {
namespace {

constexpr int kRecordBytes = 8;
constexpr double kRecordsPerCycle = 2;

float ScoreAt(Bytes score, Type type) {
  if (AnySet(score.poison, SizeOf(type)))
    FailUnlessWaived(Rule::kUninitialised, {"a score depends on undefined data"});
  const float value =
      type == Type::kHalf ? float{Element<Half>(score.data, 0)} : Element<float>(score.data, 0);
  if (value != value) Fail(Rule::kUndocumented, {"the vendor does not say where NaN sorts"});
  return value;
}

}  // namespace

void SortGroups(const Call& call, const Local& dst, const Local& scores, const Local& indices,
                int64_t repeats) {
  Core& core = Enter(call);
  constexpr int kGroup = 32;
  CheckType(scores.type, {Type::kHalf, Type::kFloat});
  CheckField("repeatTime", repeats, 0, UINT8_MAX);
  core.CheckOperand("dst", dst, Memory::kUb, kBlockBytes);
  core.CheckOperand("src0", scores, Memory::kUb, kBlockBytes);
  core.CheckOperand("src1", indices, Memory::kUb, kBlockBytes);
  const int size = SizeOf(scores.type);
  const int64_t count = repeats * kGroup;
  CheckApart(dst, count * kRecordBytes, scores, count * size);
  CheckApart(dst, count * kRecordBytes, indices, count * 4);
  IssueUnmasked(core, count / kRecordsPerCycle);
  const Bytes score = core.Read(scores, 0, count * size);
  const Bytes index = core.Read(indices, 0, count * 4);
  Bytes record = core.Write(dst, 0, count * kRecordBytes);
  for (int64_t first = 0; first < count; first += kGroup) {
    std::array<std::pair<float, int64_t>, kGroup> order;
    for (int i = 0; i < kGroup; ++i)
      order[i] = {-ScoreAt(score + (first + i) * size, scores.type), first + i};
    std::sort(order.begin(), order.end());
    for (const auto& [key, at] : order) {
      record.Fill(4, 0, 1);  // A half leaves two reserved bytes.
      record.CopyFrom(score + at * size, size);
      (record + 4).CopyFrom(index + at * 4, 4);
      record = record + kRecordBytes;
    }
  }
}

void MergeQueues(const Call& call, const Local& dst, const Local (&queues)[4],
                 const AscendC::MrgSort4Info& p) {
  Core& core = Enter(call);
  CheckType(dst.type, {Type::kHalf, Type::kFloat});
  CheckField("repeatTimes", p.repeatTimes, 0, UINT8_MAX);
  if (p.validBit != 3 && p.validBit != 7 && p.validBit != 15) {
    Fail(Rule::kField, {"validBit must be 3, 7 or 15, got ", p.validBit});
  }
  const int count = __builtin_popcount(p.validBit);
  const int64_t* lengths = p.elementLengths;
  const int64_t total = std::accumulate(lengths, lengths + count, int64_t{0}) * kRecordBytes;
  core.CheckOperand("dst", dst, Memory::kUb, kBlockBytes);
  bool regular = count == 4 && !p.ifExhaustedSuspension;
  for (int i = 0; i < count; ++i) {
    CheckField("an element length", lengths[i], 0, 4095);
    core.CheckOperand("src", queues[i], Memory::kUb, kRecordBytes);
    CheckApart(dst, p.repeatTimes * total, queues[i],
               (p.repeatTimes - 1) * total + lengths[i] * kRecordBytes);
    regular &= lengths[i] == lengths[0] && queues[i].address == queues[0].address + i * total / 4;
  }
  if (p.repeatTimes > 1 && !regular) {
    Fail(Rule::kField,
         {"repeats need four consecutive queues of one length, and no ifExhaustedSuspension"});
  }
  IssueUnmasked(core, p.repeatTimes * total / kRecordBytes / kRecordsPerCycle);
  core.vector.merged.reset();
  for (int64_t start = 0; start < p.repeatTimes * total; start += total) {
    Bytes heads[4];
    for (int i = 0; i < count; ++i)
      heads[i] = core.Read(queues[i], start, lengths[i] * kRecordBytes);
    std::array<uint16_t, 4> taken{};
    float previous = INFINITY;
    for (int64_t at = 0; at < total; at += kRecordBytes) {
      int best = -1;
      for (int i = 0; i < count; ++i) {
        if (taken[i] == lengths[i]) continue;
        if (best < 0 || ScoreAt(heads[i], dst.type) > ScoreAt(heads[best], dst.type)) best = i;
      }
      if (ScoreAt(heads[best], dst.type) > previous)
        Fail(Rule::kField, {"src", best + 1, " is not in descending order"});
      previous = ScoreAt(heads[best], dst.type);
      core.Write(dst, start + at, kRecordBytes).CopyFrom(heads[best], kRecordBytes);
      heads[best] = heads[best] + kRecordBytes;
      if (++taken[best] == lengths[best] && p.ifExhaustedSuspension) break;
    }
    if (p.ifExhaustedSuspension) core.vector.merged = taken;
  }
}

uint16_t MergedFrom(const Call& call, int queue) {
  const auto& merged = Enter(call).vector.merged;
  if (!merged) Fail(Rule::kUninitialised, {"the last MrgSort did not have ifExhaustedSuspension"});
  return (*merged)[queue];
}

}  // namespace ascend_ops::sim
