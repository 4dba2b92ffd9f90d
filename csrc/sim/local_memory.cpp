#include "sim/local_memory.h"

#include "sim/core.h"

namespace ascend_ops::sim {
namespace {

// The pipes that write and that read each memory, in the order of enum Memory. PIPE_S, which only
// touches UB, also fills the spare lanes.
using Lanes = std::array<pipe_t, 3>;
constexpr Lanes kWriters[kMemories] = {{PIPE_V, PIPE_MTE2},
                                       {PIPE_MTE2, PIPE_FIX},
                                       {PIPE_MTE1, PIPE_MTE2},
                                       {PIPE_MTE1, PIPE_MTE2},
                                       {PIPE_M},
                                       {PIPE_MTE1},
                                       {PIPE_MTE1},
                                       {PIPE_FIX}};
constexpr Lanes kReaders[kMemories] = {{PIPE_V, PIPE_MTE3},
                                       {PIPE_MTE1, PIPE_MTE3, PIPE_FIX},
                                       {PIPE_M},
                                       {PIPE_M},
                                       {PIPE_M, PIPE_FIX},
                                       {PIPE_M},
                                       {PIPE_M},
                                       {PIPE_FIX}};

void FailRace(Memory memory, int64_t block, bool write, const char* earlier_verb,
              Sequence sequence) {
  const Core& core = RunningCore();
  const Instruction& earlier = core.log[sequence - 1];
  const char* from = NameOf(earlier.pipe);
  const char* to = NameOf(core.log.back().pipe);
  FailUnlessWaived(
      Rule::kRace,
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
  if (highest_stamp_ > UINT32_MAX / 2) {
    history_.assign(history_.size(), {});
    highest_stamp_ = 0;
  }
  base_ = highest_stamp_;
}

void LocalMemory::Begin(pipe_t pipe, Sequence sequence, const Clock& after) {
  const Lanes& writers = kWriters[static_cast<int>(memory_)];
  const Lanes& readers = kReaders[static_cast<int>(memory_)];
  stamp_ = base_ + sequence;
  highest_stamp_ = std::max(highest_stamp_, stamp_);
  finished_on_own_pipe_ = base_ + after[pipe];
  for (int lane = 0; lane < kLanes; ++lane) {
    finished_writes_[lane] = base_ + after[writers[lane]];
    finished_reads_[lane] = base_ + after[readers[lane]];
    if (writers[lane] == pipe) write_lane_ = lane;
    if (readers[lane] == pipe) read_lane_ = lane;
  }
}

void LocalMemory::Check(const Access& earlier, const uint32_t& finished, int64_t block,
                        uint32_t mask, bool write, const char* earlier_verb) {
  const auto conflict = [&](uint32_t stamp) {
    Core& core = RunningCore();
    if (!core.InsertCompilerSync(stamp - base_))
      FailRace(memory_, block, write, earlier_verb, stamp - base_);
    core.Use(memory_);
  };
  if (earlier.stamp > finished && earlier.stamp != stamp_ && (earlier.mask & mask))
    conflict(earlier.stamp);
  if (earlier.other_bytes_stamp > finished && (~earlier.mask & mask))
    conflict(earlier.other_bytes_stamp);
}

}  // namespace ascend_ops::sim
