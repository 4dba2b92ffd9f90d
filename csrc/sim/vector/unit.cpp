#include "sim/vector/unit.h"

#include <utility>

namespace ascend_ops::sim {
namespace {

void CopyMasked(Bytes to, Bytes from, uint32_t mask) {
  if (mask == UINT32_MAX) return to.CopyFrom(from, kBlockBytes);
  for (; mask; mask &= mask - 1) (to + __builtin_ctz(mask)).CopyFrom(from + __builtin_ctz(mask), 1);
}

}  // namespace

void IssueUnmasked(Core& core, double cycles) {
  VectorUnit(core, Private({0, 0}), 2, 0).AddCycles(cycles);
}

void CheckApart(const Local& dst, int64_t dst_bytes, const Local& src, int64_t src_bytes) {
  if (std::max(dst.address, src.address) <
      std::min(dst.address + dst_bytes, src.address + src_bytes)) {
    FailUnlessWaived(Rule::kOverlap, {"dst overlaps a source"});
  }
}

VectorUnit::VectorUnit(Core& core, const Extent& extent, int widest, double cycles_per_repeat,
                       int64_t max_repeats)
    : core_(core),
      dense_(extent.counted),
      extent_(core.vector.mask.Resolve(extent)),
      lanes_(kRepeatBytes / widest),
      cycles_per_repeat_(cycles_per_repeat),
      repeats_(extent_.counted ? CeilDiv(extent_.count, lanes_) : extent_.repeats) {
  core.Issue(PIPE_V, kInstructionCycles + std::exchange(core.vector.mask.uncharged_writes, 0));
  ub_ = &core.Use(Memory::kUb);
  if (extent_.counted) {
    CheckField("count", extent_.count, 0, INT32_MAX);
    Rewind();
    return;
  }
  CheckField("repeatTime", repeats_, 0, max_repeats);
  if (const uint64_t* bits = extent_.mask.bits) {
    if (extent.use != MaskUse::kReads && bits[0] & ~LowBits(lanes_))
      Fail(Rule::kField, {"the mask has bits past lane ", lanes_ - 1});
    Activate(bits[0] & LowBits(lanes_), lanes_ > 64 ? bits[1] : 0);
  } else {
    CheckField("mask", extent_.mask.leading, 0, lanes_);
    Activate(LowBits(extent_.mask.leading), LowBits(extent_.mask.leading - 64));
  }
  if (extent.use == MaskUse::kSets) core.vector.mask.Keep(active_);
  if (!used_lanes_) repeats_ = 0;
}

void VectorUnit::Rewind() {
  repeat_ = -1;
  if (extent_.counted) Activate(LowBits(lanes_), LowBits(lanes_ - 64));
}

void VectorUnit::Activate(uint64_t low, uint64_t high) {
  active_[0] = low;
  active_[1] = high;
  used_lanes_ = high ? 128 - __builtin_clzll(high) : low ? 64 - __builtin_clzll(low) : 0;
  std::fill_n(has_masks_, 5, false);
}

void VectorUnit::CheckSource(const char* name, const Operand& source, StrideLimits limits) const {
  if (source.is_scalar) return;
  core_.CheckOperand(name, source.tensor, Memory::kUb, kBlockBytes);
  CheckField("a block stride", source.block_stride, 0, limits.block);
  CheckField("a repeat stride", source.repeat_stride, 0, limits.repeat);
}

void VectorUnit::CheckDestination(const Operand& dst, StrideLimits limits) const {
  CheckSource("dst", dst, limits);
  CheckField("dst's block stride", dst.block_stride, 1, limits.block);
}

bool VectorUnit::Next() {
  if (repeat_ >= 0 && core_.chip.timed) ChargeRepeat();
  for (int64_t block : blocks_of_runs_) {
    if (ub_->Wrote(block, UINT32_MAX)) FailUnlessWaived(Rule::kOverlap, {"dst overlaps a source"});
  }
  blocks_of_runs_.clear();
  source_count_ = 0;
  if (++repeat_ >= repeats_) return false;
  const int64_t left = extent_.count - repeat_ * lanes_;
  if (extent_.counted && left < lanes_) Activate(LowBits(left), LowBits(left - 64));
  return true;
}

void VectorUnit::MakeMasks(uint32_t* masks, int blocks, int element_bits) const {
  const int per_block = 8 * kBlockBytes / element_bits;
  const int size = CeilDiv(element_bits, 8);
  for (int block = 0; block < blocks; ++block) {
    const int lane = block * per_block;
    uint64_t bits = active_[lane / 64] >> lane % 64 & LowBits(per_block);
    if (element_bits == 4 && (bits ^ bits >> 1) & UINT64_MAX / 3) {
      Fail(Rule::kField, {"the count or mask must cover both int4b_t of a byte, or neither"});
    }
    masks[block] = bits == LowBits(per_block) ? UINT32_MAX : 0;
    for (; bits && ~masks[block]; bits &= bits - 1) {
      masks[block] |= ByteMask(0, size) << __builtin_ctzll(bits) * element_bits / 8;
    }
  }
}

VectorUnit::Footprint VectorUnit::Locate(const Operand& operand, Sharing sharing) {
  const int size = SizeOf(operand.tensor.type);
  const int bits = BitsIn(operand.tensor.type);
  const int blocks = CeilDiv(used_lanes_ * bits, 8 * kBlockBytes);
  const int width = __builtin_ctz(bits / 4);
  uint32_t* masks = masks_[width];
  if (!std::exchange(has_masks_[width], true)) MakeMasks(masks, blocks, bits);
  const int64_t start =
      repeat_ * (dense_ ? lanes_ * bits / 8 / kBlockBytes : operand.repeat_stride);
  core_.CheckRange(operand.tensor, start * kBlockBytes,
                   (start + (blocks - 1) * operand.block_stride + 1) * kBlockBytes);
  return {operand.tensor.address / kBlockBytes + start,
          operand.block_stride,
          blocks,
          masks,
          size,
          sharing};
}

void VectorUnit::Load(const Operand& source, Register& lanes, Sharing sharing) {
  if (source.is_scalar) {
    if (repeat_ == 0) lanes.bytes().Fill(kRepeatBytes, source.scalar, SizeOf(source.tensor.type));
    return;
  }
  const Footprint& from = sources_[source_count_++] = Locate(source, sharing);
  for (int i = 0; i < from.blocks; ++i) {
    if (!from.masks[i]) continue;
    const int64_t block = from.first + i * from.stride;
    if (sharing != Sharing::kAccumulator && ub_->Wrote(block, from.masks[i])) {
      FailUnlessWaived(Rule::kOverlap, {"repeat ", repeat_, " reads what an earlier repeat wrote"});
    }
    ub_->Touch(block, from.masks[i], false);
    (lanes.bytes() + i * kBlockBytes).CopyFrom(ub_->At(block * kBlockBytes), kBlockBytes);
    if (core_.chip.timed && (i == 0 || from.stride)) CountBank(block, false);
  }
}

// Refuses a written block if a source of this repeat has it too, unless the call is in place.
inline void VectorUnit::CheckOverlap(int64_t block, uint32_t mask, int64_t first, int64_t stride,
                                     int size) const {
  for (int s = 0; s < source_count_; ++s) {
    const Footprint& source = sources_[s];
    if (block < source.first || block > source.first + (source.blocks - 1) * source.stride)
      continue;
    if (source.sharing == Sharing::kFromAbove && source.first > first) continue;
    const bool same_blocks =
        source.first == first && (source.stride == stride || source.blocks == 1);
    if (source.sharing != Sharing::kNothing && same_blocks && size <= source.element_bytes)
      continue;
    for (int i = 0; i < source.blocks; ++i) {
      if (source.first + i * source.stride == block && (source.masks[i] & mask)) {
        FailUnlessWaived(Rule::kOverlap, {source.sharing == Sharing::kNothing
                                              ? "dst overlaps a source"
                                              : "dst overlaps a source, but not exactly"});
      }
    }
  }
}

void VectorUnit::Store(const Operand& dst, Register& lanes) {
  const Footprint to = Locate(dst, Sharing::kInPlace);
  for (int i = 0; i < to.blocks; ++i) {
    if (!to.masks[i]) continue;
    const int64_t block = to.first + i * to.stride;
    CheckOverlap(block, to.masks[i], to.first, to.stride, to.element_bytes);
    ub_->Touch(block, to.masks[i], true);
    CopyMasked(ub_->At(block * kBlockBytes), lanes.bytes() + i * kBlockBytes, to.masks[i]);
    if (core_.chip.timed) CountBank(block, true);
  }
}

Bytes VectorUnit::ReadRun(const Local& tensor, int64_t offset, int64_t bytes) {
  const Bytes run = core_.Read(tensor, offset, bytes);
  const int64_t begin = tensor.address + offset;
  for (int64_t block = begin / kBlockBytes; block * kBlockBytes < begin + bytes; ++block) {
    blocks_of_runs_.push_back(block);
  }
  return run;
}

Bytes VectorUnit::WriteRun(const Local& tensor, int64_t offset, int64_t bytes) {
  const int64_t begin = tensor.address + offset;
  const int64_t end = begin + bytes;
  // A run is in place if it starts in its source's first block.
  const int64_t first = begin / kBlockBytes;
  for (int64_t at = first * kBlockBytes; at < end; at += kBlockBytes) {
    const uint32_t mask =
        ByteMask(std::max(begin, at) - at, std::min<int64_t>(end - at, kBlockBytes));
    CheckOverlap(at / kBlockBytes, mask, first, source_count_ ? sources_[0].stride : 1, 1);
  }
  return core_.Write(tensor, offset, bytes);
}

// Address bits 5 to 8 choose one of 16 bank groups, and bits 16 and 17 one of its three banks.
void VectorUnit::CountBank(int64_t block, bool write) {
  const int group = block % kBankGroups;
  ++(write ? group_writes_ : group_reads_)[group];
  (write ? banks_written_ : banks_read_) |= uint64_t{1} << (block >> 11) * kBankGroups << group;
}

// A group serves one read and one write a cycle, but a bank only one of the two. A repeat's writes
// happen beside the next repeat's reads.
void VectorUnit::ChargeRepeat() {
  int cycles = banks_read_ & banks_written_before_ ? 2 : 1;
  for (int group = 0; group < kBankGroups; ++group) {
    cycles = std::max<int>({cycles, group_reads_[group], group_writes_[group]});
  }
  AddCycles(std::max<double>(cycles, cycles_per_repeat_));
  core_.log.back().conflict_cycles += std::max(cycles - std::max(cycles_per_repeat_, 1.0), 0.0);
  group_reads_ = group_writes_ = {};
  banks_read_ = 0;
  banks_written_before_ = std::exchange(banks_written_, 0);
}

}  // namespace ascend_ops::sim
