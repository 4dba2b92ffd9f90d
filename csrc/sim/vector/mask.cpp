// The mask register and its two modes.
#include "sim/vector/unit.h"

namespace ascend_ops::sim {
namespace {

using AscendC::MaskMode;

void Write(MaskRegister& mask, uint64_t high, uint64_t low, std::optional<MaskMode> meant_for) {
  mask.words[0] = low;
  mask.words[1] = high;
  mask.meant_for = meant_for;
  mask.lost_in.reset();
}

void Reset(MaskRegister& mask) { Write(mask, UINT64_MAX, UINT64_MAX, MaskMode::NORMAL); }

// Each costs the next vector instruction a cycle.
MaskRegister& EnterWrite(const Call& call) {
  Core& core = Enter(call);
  core.scalar_cycles += kControlCycles;
  ++core.vector.mask.uncharged_writes;
  return core.vector.mask;
}

void CheckReadable(const MaskRegister& mask) {
  if (mask.lost_in) {
    FailUnlessWaived(Rule::kUndocumented,
                     {"isSetMask is false, but the vendor does not say what ",
                      Describe(*mask.lost_in), " leaves in the mask register"});
  }
  if (mask.meant_for == (mask.counter_mode ? MaskMode::NORMAL : MaskMode::COUNTER)) {
    Fail(Rule::kField,
         {mask.counter_mode ? "the core is in counter mode, but the mask register holds lanes"
                            : "the core is in normal mode, which every call with a count restores, "
                              "but the mask register holds a count"});
  }
}

}  // namespace

Extent MaskRegister::Resolve(const Extent& extent) {
  if (extent.use == MaskUse::kNone) return extent;
  if (extent.use == MaskUse::kPrivate) {
    if (counter_mode)
      FailUnlessWaived(Rule::kUndocumented, {"the call has no counter mode; call SetMaskNorm"});
    lost_in = RunningCore().call;
    return extent;
  }
  if (extent.use == MaskUse::kReads) {
    if (extent.counted && !counter_mode) {
      Fail(Rule::kField, {"with a count, isSetMask = false needs SetMaskCount"});
    }
    CheckReadable(*this);
    return counter_mode ? Counted(words[0]) : Extent(words, extent.repeats, false);
  }
  if (extent.counted) {
    counter_mode = false;
    Reset(*this);
    return extent;
  }
  const uint64_t* bits = extent.mask.bits;
  if (counter_mode) {
    Write(*this, 0, bits ? bits[0] : extent.mask.leading, MaskMode::COUNTER);
    return Counted(words[0]);
  }
  return extent;
}

void MaskRegister::Fill() { Reset(*this); }

void MaskRegister::Keep(const uint64_t (&lanes)[2]) {
  Write(*this, lanes[1], lanes[0], MaskMode::NORMAL);
}

void SetMaskMode(const Call& call, MaskMode mode) {
  EnterWrite(call).counter_mode = mode == MaskMode::COUNTER;
}

void SetMaskBits(const Call& call, MaskMode mode, int element_bytes, uint64_t high, uint64_t low) {
  MaskRegister& mask = EnterWrite(call);
  if ((high & low) == UINT64_MAX) return Reset(mask);  // It is what ResetMask writes.
  // The form for MaskMode::NORMAL serves both modes.
  const bool count = mode == MaskMode::COUNTER || (mask.counter_mode && !high);
  if (high && (count || element_bytes > 2)) {
    Fail(Rule::kField, {"maskHigh must be 0 for a count, and for elements of over 16 bits"});
  }
  Write(mask, high, low,
        count  ? MaskMode::COUNTER
        : high ? std::optional(MaskMode::NORMAL)
               : std::nullopt);
}

void SetMaskLength(const Call& call, MaskMode mode, int element_bytes, int64_t length) {
  MaskRegister& mask = EnterWrite(call);
  if (mode == MaskMode::COUNTER) {
    CheckField("len", length, 0, INT32_MAX);
    return Write(mask, 0, length, mode);
  }
  CheckField("len", length, 0, kRepeatBytes / std::max(element_bytes, 2));
  Write(mask, LowBits(length - 64), LowBits(length), mode);
}

void ResetMaskBits(const Call& call) { Reset(EnterWrite(call)); }

}  // namespace ascend_ops::sim
