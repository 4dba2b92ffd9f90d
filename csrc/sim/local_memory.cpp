#include "sim/local_memory.h"

#include "sim/core.h"

namespace ascend_ops::sim {
namespace {

// The copy engines that fill and drain each memory, in the order of enum Memory.
constexpr pipe_t kFilledBy[kMemories] = {PIPE_MTE2, PIPE_MTE2, PIPE_MTE1,
                                         PIPE_MTE1, PIPE_MTE1, PIPE_MTE1};
constexpr pipe_t kDrainedBy[kMemories] = {PIPE_MTE3, PIPE_MTE1, PIPE_FIX,
                                          PIPE_FIX,  PIPE_FIX,  PIPE_FIX};

[[noreturn]] void FailRace(Memory memory, int64_t block, bool write, const char* earlier_verb,
                           Sequence sequence) {
  const Core& core = RunningCore();
  const Instruction& earlier = core.log[sequence - 1];
  const char* from = NameOf(earlier.pipe);
  const char* to = NameOf(core.log.back().pipe);
  Fail(Rule::kRace,
       {write ? "writes " : "reads ", NameOf(memory), " at ", block * kBlockBytes, " while ",
        Describe(earlier.call), " may still be ", earlier_verb, " it; order them with ",
        earlier.pipe == core.log.back().pipe ? Join({"PipeBarrier<PIPE_", to, ">"})
                                             : Join({"a ", from, "_", to, " flag"})});
}

}  // namespace

void Bytes::Fill(int64_t count, uint64_t bits, int size) const {
  for (int width = size; width < 8; width *= 2) bits |= bits << 8 * width;
  int64_t done = 0;
  for (; done + 8 <= count; done += 8) std::memcpy(data + done, &bits, 8);
  std::memcpy(data + done, &bits, count - done);
  std::memset(poison, 0, count);
}

bool AnySet(const uint8_t* bytes, int64_t count) {
  return count > 0 && (bytes[0] || std::memcmp(bytes, bytes + 1, count - 1));
}

LocalMemory::LocalMemory(Memory memory)
    : memory_(memory),
      data_(kCapacity[static_cast<int>(memory)]),
      poison_(data_.size()),
      history_(data_.size() / kBlockBytes) {}

void LocalMemory::Reset() {
  At(0).Poison(poison_.size());
  if (stamp_ > UINT32_MAX / 2) {
    history_.assign(history_.size(), {});
    stamp_ = 0;
  }
  base_ = stamp_;
}

void LocalMemory::Begin(pipe_t pipe, Sequence sequence, const Clock& after) {
  const pipe_t compute = memory_ == Memory::kUb ? PIPE_V : PIPE_M;
  stamp_ = base_ + sequence;
  lane_ = pipe == PIPE_S ? 0 : pipe == compute ? 1 : 2;
  finished_on_own_pipe_ = base_ + after[pipe];
  finished_writes_[0] = finished_reads_[0] = base_ + after[PIPE_S];
  finished_writes_[1] = finished_reads_[1] = base_ + after[compute];
  finished_writes_[2] = base_ + after[kFilledBy[static_cast<int>(memory_)]];
  finished_reads_[2] = base_ + after[kDrainedBy[static_cast<int>(memory_)]];
}

inline void LocalMemory::Check(const Access& earlier, uint32_t finished, int64_t block,
                               uint32_t mask, bool write, const char* earlier_verb) const {
  if (earlier.stamp <= finished) return;
  if (earlier.stamp != stamp_ && (earlier.mask & mask)) {
    FailRace(memory_, block, write, earlier_verb, earlier.stamp - base_);
  }
  if (earlier.other_bytes_stamp > finished && (~earlier.mask & mask)) {
    FailRace(memory_, block, write, earlier_verb, earlier.other_bytes_stamp - base_);
  }
}

void LocalMemory::Touch(int64_t block, uint32_t mask, bool write) {
  History& history = history_[block];
  for (int lane = 0; lane < kLanes; ++lane) {
    Check(history.writes[lane], finished_writes_[lane], block, mask, write, "writing");
    if (write) Check(history.reads[lane], finished_reads_[lane], block, mask, write, "reading");
  }
  Access& last = write ? history.writes[lane_] : history.reads[lane_];
  if (last.stamp <= finished_on_own_pipe_) {
    last = {stamp_, mask, last.stamp};
  } else {
    last = {stamp_, last.mask | mask, last.other_bytes_stamp};
  }
}

}  // namespace ascend_ops::sim
