// Runs one vector instruction repeat by repeat: masks, strides, bounds, overlap, races and cycles.
#pragma once

#include "model/vector_operands.h"
#include "sim/core.h"
#include "sim/lanes.h"

namespace ascend_ops::sim {

constexpr uint64_t LowBits(int64_t count) {
  return count <= 0 ? 0 : count >= 64 ? UINT64_MAX : (uint64_t{1} << count) - 1;
}

// For a call that the vendor does not tie to the mask register.
inline Extent Private(Extent extent) {
  extent.use = MaskUse::kPrivate;
  return extent;
}

// For a call that runs whole repeats in either mode, and leaves the register alone.
inline Extent Unmasked(Extent extent) {
  extent.use = MaskUse::kNone;
  return extent;
}

// One repeat of one operand. Gather's offsets for 16-bit elements take twice the usual bytes.
struct Register {
  Bytes bytes() { return {data, poison}; }

  alignas(64) uint8_t data[2 * kRepeatBytes] = {};
  alignas(64) uint8_t poison[2 * kRepeatBytes] = {};
};

// The largest block and repeat strides that an instruction can encode.
struct StrideLimits {
  int64_t block;
  int64_t repeat;
};
constexpr StrideLimits kUnaryStrides{UINT16_MAX, UINT8_MAX};
constexpr StrideLimits kBinaryStrides{UINT8_MAX, UINT8_MAX};
constexpr StrideLimits kWideStrides{UINT16_MAX, UINT16_MAX};

// Issues a vector instruction that takes no mask and is not laid out in repeats.
void IssueUnmasked(Core& core, double cycles);

// Refuses a call whose `dst_bytes` of dst meet its `src_bytes` of src.
void CheckApart(const Local& dst, int64_t dst_bytes, const Local& src, int64_t src_bytes);

class VectorUnit {
 public:
  // What a source may share with the destination.
  enum class Sharing {
    kInPlace,      // The same addresses within a repeat, and nothing that an earlier repeat wrote.
    kAccumulator,  // Also what an earlier repeat wrote.
    kFromAbove,    // As kInPlace, and also any part of this repeat's dst but its start.
    kNothing,
  };

  // `widest` is the size of the element that sets the number of lanes.
  VectorUnit(Core& core, const Extent& extent, int widest, double cycles_per_repeat,
             int64_t max_repeats = UINT8_MAX);

  // Checks an operand once, before the repeats.
  void CheckSource(const char* name, const Operand& source, StrideLimits limits) const;
  void CheckDestination(const Operand& dst, StrideLimits limits) const;

  // Moves to the next repeat, if there is one.
  bool Next();
  // Starts the repeats again, as part of the same instruction.
  void Rewind();

  // Move the active lanes of this repeat. Loading leaves the other lanes unspecified.
  void Load(const Operand& source, Register& lanes, Sharing sharing = Sharing::kInPlace);
  void Store(const Operand& dst, Register& lanes);

  // For operands that are not laid out in repeats. A run that is read may share nothing with dst.
  Bytes ReadRun(const Local& tensor, int64_t offset, int64_t bytes);
  Bytes WriteRun(const Local& tensor, int64_t offset, int64_t bytes);

  void AddCycles(double cycles) { core_.log.back().cycles += cycles; }
  bool IsActive(int lane) const { return active_[lane / 64] >> lane % 64 & 1; }
  int64_t repeats() const { return repeats_; }
  int64_t repeat() const { return repeat_; }
  int lanes() const { return lanes_; }
  // One past the last active lane.
  int used_lanes() const { return used_lanes_; }

 private:
  static constexpr int kMaxBlocks = 16;
  static constexpr int kBankGroups = 16;

  // The blocks of one operand in one repeat, and the bytes of each that are touched.
  struct Footprint {
    int64_t first;
    int64_t stride;
    int blocks;
    const uint32_t* masks;
    int element_bytes;
    Sharing sharing;
  };

  void Activate(uint64_t low, uint64_t high);
  void MakeMasks(uint32_t* masks, int blocks, int element_bits) const;
  Footprint Locate(const Operand& operand, Sharing sharing);
  void CheckOverlap(int64_t block, uint32_t mask, int64_t first, int64_t stride, int size) const;
  void CountBank(int64_t block, bool write);
  void ChargeRepeat();

  Core& core_;
  const bool dense_;  // The call has no strides.
  const Extent extent_;
  const int lanes_;
  const double cycles_per_repeat_;
  LocalMemory* ub_ = nullptr;
  int64_t repeats_;
  int64_t repeat_ = -1;
  uint64_t active_[2] = {};
  int used_lanes_ = 0;
  // The active bytes of each block, for elements of 4 to 64 bits; made when first needed.
  uint32_t masks_[5][kMaxBlocks];
  bool has_masks_[5] = {};
  Footprint sources_[3];
  int source_count_ = 0;
  std::vector<int64_t> blocks_of_runs_;  // Those that this repeat has read.

  // This repeat's accesses by bank group, and its banks as bits.
  std::array<uint8_t, kBankGroups> group_reads_{};
  std::array<uint8_t, kBankGroups> group_writes_{};
  uint64_t banks_read_ = 0;
  uint64_t banks_written_ = 0;
  uint64_t banks_written_before_ = 0;
};

}  // namespace ascend_ops::sim
