// One of a core's memories: its bytes, which of their bits are defined, and who touched them last.
#pragma once

#include <cstring>
#include <vector>

#include "sim/chip.h"
#include "sim/instruction.h"

namespace ascend_ops::sim {

// Bytes beside their poison, in which a set bit says that the same bit of the data is undefined.
struct Bytes {
  uint8_t* data;
  uint8_t* poison;

  Bytes operator+(int64_t offset) const { return {data + offset, poison + offset}; }
  void CopyFrom(Bytes source, int64_t count) const {
    std::memcpy(data, source.data, count);
    std::memcpy(poison, source.poison, count);
  }
  void Poison(int64_t count) const { std::memset(poison, 0xff, count); }
  // Repeats the low `size` bytes of `bits` over `count` bytes.
  void Fill(int64_t count, uint64_t bits, int size) const;
};

bool AnySet(const uint8_t* bytes, int64_t count);

// One bit for each of the bytes from `first` up to `last` of a block.
constexpr uint32_t ByteMask(int first, int last) {
  return (uint64_t{1} << last) - (uint64_t{1} << first);
}

class LocalMemory {
 public:
  explicit LocalMemory(Memory memory);

  // Prepares for another core's use: nothing is defined and nothing is in flight.
  void Reset();

  Bytes At(int64_t address) { return {data_.data() + address, poison_.data() + address}; }

  // Names the instruction behind the following touches.
  void Begin(pipe_t pipe, Sequence sequence, const Clock& after);

  // Records an access to the bytes `mask` of a block, and refuses it if it races an earlier one.
  void Touch(int64_t block, uint32_t mask, bool write) {
    History& history = history_[block];
    for (int lane = 0; lane < kLanes; ++lane) {
      if (history.writes[lane].stamp > finished_writes_[lane]) {
        Check(history.writes[lane], finished_writes_[lane], block, mask, write, "writing");
      }
      if (write && history.reads[lane].stamp > finished_reads_[lane] &&
          (history.reads[lane].stamp != stamp_ || ~history.reads[lane].mask)) {
        Check(history.reads[lane], finished_reads_[lane], block, mask, write, "reading");
      }
    }
    Access& last = write ? history.writes[write_lane_] : history.reads[read_lane_];
    if (last.stamp <= finished_on_own_pipe_) {
      last = {stamp_, mask, last.stamp};
    } else {
      last = {stamp_, last.mask | mask, last.other_bytes_stamp};
    }
  }

  // Whether the current instruction has already written any of these bytes.
  bool Wrote(int64_t block, uint32_t mask) const {
    const Access& last = history_[block].writes[write_lane_];
    return last.stamp == stamp_ && (last.mask & mask);
  }

 private:
  // At most three pipes read a memory and three write it. Each has a lane in a block's history.
  static constexpr int kLanes = 3;

  // A stamp is a sequence number plus `base_`, so that Reset need not clear the history.
  struct Access {
    uint32_t stamp;
    uint32_t mask;
    uint32_t other_bytes_stamp;
  };
  struct History {
    Access writes[kLanes];
    Access reads[kLanes];
  };

  void Check(const Access& earlier, const uint32_t& finished, int64_t block, uint32_t mask,
             bool write, const char* earlier_verb);

  Memory memory_;
  std::vector<uint8_t> data_;
  std::vector<uint8_t> poison_;
  std::vector<History> history_;
  uint32_t base_ = 0;
  uint32_t stamp_ = 0;
  uint32_t highest_stamp_ = 0;
  int write_lane_ = 0;
  int read_lane_ = 0;
  uint32_t finished_on_own_pipe_ = 0;
  uint32_t finished_writes_[kLanes] = {};
  uint32_t finished_reads_[kLanes] = {};
};

}  // namespace ascend_ops::sim
