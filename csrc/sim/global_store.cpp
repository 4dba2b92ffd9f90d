// How copies land in global memory: plainly, or by an atomic operation.
#include "sim/global_memory.h"
#include "sim/lanes.h"

namespace ascend_ops::sim {
namespace {

template <typename T>
void CombineInto(Atomic operation, uint8_t* results, const uint8_t* terms, int64_t bytes) {
  const auto each = [&](auto combine) {
    for (int64_t i = 0; i < bytes / int64_t{sizeof(T)}; ++i) {
      SetElement<T>(results, i, combine(Element<T>(results, i), Element<T>(terms, i)));
    }
  };
  if (operation == Atomic::kAdd) return each([](T a, T b) { return Sum(a, b); });
  each(operation == Atomic::kMax ? Larger<T> : Smaller<T>);
}

}  // namespace

void StoreBursts(Core& core, const Global& dst, const Bursts& bursts, Bytes src,
                 int64_t src_pitch) {
  using Kind = GlobalMemory::Kind;
  const std::optional<Atomic> atomic = core.atomic.operation;
  if (atomic && core.atomic.type != dst.type) {
    Fail(Rule::kType,
         {"stores ", NameOf(dst.type), " under an atomic operation on ", NameOf(core.atomic.type)});
  }
  const Bytes global =
      core.chip.global.Copy(core, dst, bursts, atomic ? Kind::kAtomic : Kind::kWrite);
  for (int64_t burst = 0; burst < bursts.count; ++burst) {
    const Bytes from = src + burst * src_pitch;
    const int64_t offset = burst * bursts.pitch;
    const bool lost_poison = !global.poison && AnySet(from.poison, bursts.bytes);
    const Region* region = lost_poison ? core.chip.global.RegionAt(dst.address) : nullptr;
    if (region && !region->takes_undefined) {
      const auto* bad =
          std::find_if(from.poison, from.poison + bursts.bytes, [](int b) { return b; });
      FailUnlessWaived(Rule::kUninitialised, {"element ", (bad - from.poison) / SizeOf(dst.type),
                                              " of burst ", burst, " depends on undefined data"});
    }
    if (atomic) {
      Dispatch<int8_t, int16_t, int32_t, Half, Bfloat, float>(dst.type, [&](auto zero) {
        CombineInto<decltype(zero)>(*atomic, global.data + offset, from.data, bursts.bytes);
      });
      if (global.poison)
        SpreadPoison(global.poison + offset, global.poison + offset, from.poison, bursts.bytes,
                     SizeOf(dst.type));
    } else {
      std::memcpy(global.data + offset, from.data, bursts.bytes);
      if (global.poison) std::memcpy(global.poison + offset, from.poison, bursts.bytes);
    }
    // Undefined bits become ones, which make NaN, so that no check passes on them by luck.
    for (int64_t i = 0; lost_poison && i < bursts.bytes; ++i)
      global.data[offset + i] |= from.poison[i];
  }
  core.chip.global.Commit(dst, bursts, global);
}

}  // namespace ascend_ops::sim
