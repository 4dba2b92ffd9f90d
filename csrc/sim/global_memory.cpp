#include "sim/global_memory.h"

#include "sim/core.h"
#include "sim/lanes.h"

namespace ascend_ops::sim {
namespace {

Bytes BytesAt(Region& region, uintptr_t address) {
  auto* data = reinterpret_cast<uint8_t*>(address);
  if (!region.is_workspace) return {data, nullptr};
  region.poison.resize(region.run_bytes, 0xff);
  return {data, region.poison.data() + (address - region.start)};
}

uintptr_t CacheLineOf(const Region& region, uintptr_t address) {
  return address - (address - region.allocation) % kDataCacheLineBytes;
}

template <typename T>
void AddInto(uint8_t* sums, const uint8_t* terms, int64_t bytes) {
  for (int64_t i = 0; i < bytes / int64_t{sizeof(T)}; ++i) {
    SetElement<T>(sums, i, Sum(Element<T>(sums, i), Element<T>(terms, i)));
  }
}

}  // namespace

bool Region::Contains(uintptr_t address, int64_t bytes) const {
  int64_t offset = address - start;
  if (offset < 0) return false;
  for (const Axis& axis : axes)
    offset -= std::min(offset / axis.pitch, axis.count - 1) * axis.pitch;
  return offset <= run_bytes - bytes;
}

Region& GlobalMemory::Find(const Global& tensor, const Bursts& bursts) {
  if (tensor.end && tensor.address + bursts.Span() > tensor.end) {
    Fail(Rule::kGlobalBounds, {"runs ", tensor.address + bursts.Span() - tensor.end,
                               " bytes past the size given to SetGlobalBuffer"});
  }
  const Region* nearest = nullptr;
  int64_t bad_burst = 0;
  for (Region& region : regions_) {
    int64_t burst = 0;
    while (burst < bursts.count &&
           region.Contains(tensor.address + burst * bursts.pitch, bursts.bytes)) {
      ++burst;
    }
    if (burst == bursts.count) return region;
    if (region.start <= tensor.address && (!nearest || region.start > nearest->start)) {
      nearest = &region;
      bad_burst = burst;
    }
  }
  if (!nearest) Fail(Rule::kGlobalBounds, {"the address is in none of the launch's tensors"});
  const int64_t offset = tensor.address + bad_burst * bursts.pitch - nearest->start;
  Fail(Rule::kGlobalBounds, {"bytes ", offset, " to ", offset + bursts.bytes,
                             " from the start of the nearest tensor are not all its own"});
}

const Region* GlobalMemory::RegionAt(uintptr_t address) const {
  for (const Region& region : regions_) {
    if (region.Contains(address, 1)) return &region;
  }
  return nullptr;
}

GlobalMemory::Access GlobalMemory::NewAccess(const Core& core, Kind kind) {
  const Sequence sequence = core.log.size();
  return {core.call, core.id, core.number, core.log.back().pipe, kind, sequence, ++accesses_};
}

void GlobalMemory::Split(uintptr_t address) {
  const auto next = segments_.lower_bound(address);
  if (next == segments_.begin()) return;
  Segment& before = std::prev(next)->second;
  if (before.end <= address) return;
  segments_.emplace_hint(next, address, before);
  before.end = address;
}

void GlobalMemory::Record(const Core& core, uintptr_t begin, uintptr_t end, const Access& access,
                          int64_t cached_since) {
  const auto check = [&](const Access& earlier) {
    if (earlier.kind == access.kind && access.kind != Kind::kWrite) return;
    const bool same_core = earlier.core == access.core;
    if (same_core && earlier.pipe == PIPE_S && access.pipe == PIPE_S) return;
    const auto other = [&] { return Join({Describe(earlier.call), " on ", NameOf(earlier.id)}); };
    if (earlier.sequence == kUnflushed) {
      Fail(Rule::kCache, {"shares a 64-byte cache line with ", other(), ", which is not flushed"});
    }
    const auto known = core.other_cores.find(earlier.core);
    const Clock finished = same_core                         ? core.log.back().after
                           : known != core.other_cores.end() ? known->second
                                                             : Clock{};
    if (earlier.sequence > finished[earlier.pipe]) {
      const bool store = access.sequence == kUnflushed;
      Fail(store ? Rule::kCache : Rule::kRace,
           {store                        ? "its 64-byte cache line holds"
            : access.kind == Kind::kRead ? "reads"
                                         : "writes",
            " global memory that ", other(), " may still be ",
            earlier.kind == Kind::kRead ? "reading" : "writing"});
    }
    if (earlier.kind != Kind::kRead && earlier.order > cached_since) {
      Fail(Rule::kCache, {"the line was cached before ", other(), " wrote to it"});
    }
  };

  Split(begin);
  Split(end);
  auto segment = segments_.lower_bound(begin);
  for (uintptr_t at = begin; at < end; at = segment++->second.end) {
    if (segment == segments_.end() || segment->first > at) {
      const uintptr_t gap_end = segment == segments_.end() ? end : std::min(end, segment->first);
      segment = segments_.emplace_hint(segment, at, Segment{gap_end, {}});
    }
    std::vector<Access>& accesses = segment->second.accesses;
    for (const Access& earlier : accesses) check(earlier);
    if (access.kind == Kind::kWrite) accesses.clear();
    const auto superseded = std::find_if(accesses.begin(), accesses.end(), [&](const Access& each) {
      return each.core == access.core && each.pipe == access.pipe && each.kind == access.kind;
    });
    (superseded == accesses.end() ? accesses.emplace_back() : *superseded) = access;
  }
}

Bytes GlobalMemory::Copy(Core& core, const Global& tensor, const Bursts& given, Kind kind) {
  if (kind != Kind::kRead && given.count > 1 && given.pitch < given.bytes) {
    Fail(Rule::kOverlap,
         {"rows of ", given.bytes, " bytes are only ", given.pitch, " bytes apart"});
  }
  const Bursts bursts = given.pitch == given.bytes ? Bursts{1, given.Span(), 0} : given;
  Region& region = Find(tensor, bursts);
  const Access access = NewAccess(core, kind);
  for (int64_t burst = 0; burst < bursts.count; ++burst) {
    const uintptr_t begin = tensor.address + burst * bursts.pitch;
    Record(core, begin, begin + bursts.bytes, access);
  }
  (kind == Kind::kRead ? read_bytes : written_bytes) += bursts.count * bursts.bytes;
  // Rounding the allocation's address down aligns it; doubling it keeps allocations apart.
  const uint64_t aligned = region.allocation / kL2LineBytes * kL2LineBytes * 2;
  core.log.back().transfer = {aligned + (tensor.address - region.allocation), bursts,
                              kind != Kind::kRead, tensor.bypass_l2};
  return BytesAt(region, tensor.address);
}

Bytes GlobalMemory::Load(Core& core, const Global& element) {
  const int bytes = SizeOf(element.type);
  Region& region = Find(element, {1, bytes, 0});
  const Access access = NewAccess(core, Kind::kRead);
  const std::pair key{core.number, CacheLineOf(region, element.address)};
  const CachedLine& line = data_caches_.emplace(key, CachedLine{access.order, false}).first->second;
  Record(core, element.address, element.address + bytes, access, line.loaded);
  read_bytes += bytes;
  return BytesAt(region, element.address);
}

Bytes GlobalMemory::Store(Core& core, const Global& element) {
  const int bytes = SizeOf(element.type);
  Region& region = Find(element, {1, bytes, 0});
  Access access = NewAccess(core, Kind::kWrite);
  access.sequence = kUnflushed;
  // The whole line goes back to memory, at some later time.
  const uintptr_t start = CacheLineOf(region, element.address);
  const std::pair key{core.number, start};
  CachedLine& line = data_caches_.emplace(key, CachedLine{access.order, true}).first->second;
  line.dirty = true;
  Record(core, start, start + kDataCacheLineBytes, access, line.loaded);
  written_bytes += bytes;
  return BytesAt(region, element.address);
}

void GlobalMemory::Flush(Core& core, const Global& element, bool all_lines) {
  const uintptr_t first = all_lines ? 0 : CacheLineOf(Find(element, {1, 1, 0}), element.address);
  const auto begin = data_caches_.lower_bound({core.number, first});
  const auto end = data_caches_.upper_bound({core.number, all_lines ? UINTPTR_MAX : first});
  for (auto line = begin; line != end; ++line) {
    const uintptr_t start = line->first.second;
    if (line->second.dirty) {
      Record(core, start, start + kDataCacheLineBytes, NewAccess(core, Kind::kWrite));
    }
  }
  data_caches_.erase(begin, end);
}

void CheckAligned(const Global& tensor, int alignment) {
  if (tensor.address % alignment) {
    Fail(Rule::kAlignment,
         {"the address in global memory must be aligned to ", alignment, " bytes"});
  }
}

void ReadGlobal(Bytes dst, Bytes global, int64_t offset, int64_t count) {
  if (global.poison) return dst.CopyFrom(global + offset, count);
  std::memcpy(dst.data, global.data + offset, count);
  std::memset(dst.poison, 0, count);
}

void StoreBursts(Core& core, const Global& dst, const Bursts& bursts, Bytes src,
                 int64_t src_pitch) {
  using Kind = GlobalMemory::Kind;
  const bool atomic = core.atomic_add.has_value();
  if (atomic && core.atomic_add != dst.type) {
    Fail(Rule::kType,
         {"stores ", NameOf(dst.type), " under SetAtomicAdd for ", NameOf(*core.atomic_add)});
  }
  const Bytes global =
      core.chip.global.Copy(core, dst, bursts, atomic ? Kind::kAtomic : Kind::kWrite);
  const Region* region = core.chip.global.RegionAt(dst.address);
  const bool must_be_defined = !global.poison && !(region && region->takes_undefined);
  for (int64_t burst = 0; burst < bursts.count; ++burst) {
    const Bytes from = src + burst * src_pitch;
    const int64_t offset = burst * bursts.pitch;
    if (must_be_defined && AnySet(from.poison, bursts.bytes)) {
      const auto* bad =
          std::find_if(from.poison, from.poison + bursts.bytes, [](int b) { return b; });
      Fail(Rule::kUninitialised, {"element ", (bad - from.poison) / SizeOf(dst.type), " of burst ",
                                  burst, " depends on undefined data"});
    }
    if (!atomic) {
      std::memcpy(global.data + offset, from.data, bursts.bytes);
      if (global.poison) std::memcpy(global.poison + offset, from.poison, bursts.bytes);
      continue;
    }
    Dispatch<int16_t, int32_t, Half, Bfloat, float>(dst.type, [&](auto zero) {
      AddInto<decltype(zero)>(global.data + offset, from.data, bursts.bytes);
    });
    if (global.poison) {
      SpreadPoison(global.poison + offset, global.poison + offset, from.poison, bursts.bytes,
                   SizeOf(dst.type));
    }
  }
}

}  // namespace ascend_ops::sim
