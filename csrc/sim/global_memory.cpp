#include "sim/global_memory.h"

#include <string_view>

#include "sim/scheduler.h"

namespace ascend_ops::sim {
namespace {

constexpr uintptr_t kFarBytes = uintptr_t{1} << 32;  // An address this far off is no tensor's.

Bytes BytesAt(Region& region, uintptr_t address) {
  auto* data = reinterpret_cast<uint8_t*>(address);
  if (!region.is_workspace) return {data, nullptr};
  region.poison.resize(region.run_bytes, 0xff);
  return {data, region.poison.data() + (address - region.start)};
}

uintptr_t CacheLineOf(const Region& region, uintptr_t address) {
  return address - (address - region.allocation) % kDataCacheLineBytes;
}

// Rounding the allocation's address down aligns it; doubling it keeps allocations apart.
uint64_t DeviceAddress(const Region& region, uintptr_t address) {
  return region.allocation / kL2LineBytes * kL2LineBytes * 2 + (address - region.allocation);
}

// The latest instruction, a scalar one, has to fetch its line into the data cache.
void ChargeCacheMiss(Core& core, const Region& region, uintptr_t line) {
  core.log.back().transfer = {DeviceAddress(region, line), {1, kDataCacheLineBytes, 0}};
}

// bisheng follows what a kernel does through a tensor's methods, but not through pointers.
bool UsesTensor(const Call& call) {
  const std::string_view name = call.name;
  return name == "GetValue" || name == "SetValue" || name == "operator()";
}

uint64_t BitsAt(const uint8_t* data, int bytes) {
  uint64_t bits = 0;
  std::memcpy(&bits, data, bytes);
  return bits;
}

}  // namespace

int64_t Region::Span() const {
  int64_t span = run_bytes;
  for (const Axis& axis : axes) span += (axis.count - 1) * axis.pitch;
  return span;
}

bool Region::Contains(uintptr_t address, int64_t bytes) const {
  int64_t offset = address - start;
  if (offset < 0) return false;
  for (const Axis& axis : axes)
    offset -= std::min(offset / axis.pitch, axis.count - 1) * axis.pitch;
  return offset <= run_bytes - bytes;
}

Region* GlobalMemory::Nearest(uintptr_t address) {
  Region* nearest = nullptr;
  uintptr_t least = kFarBytes;
  for (Region& region : regions_) {
    const uintptr_t end = region.start + region.Span();
    const uintptr_t distance = address < region.start        ? 2 * (region.start - address)
                               : region.Contains(address, 1) ? 0
                                                             : std::max(address, end) - end + 1;
    if (distance < least) nearest = &region, least = distance;
  }
  return nearest;
}

Region* GlobalMemory::Find(const Global& tensor, const Bursts& bursts, bool can_go_on) {
  if (tensor.end && tensor.address + bursts.Span() > tensor.end) {
    FailUnlessWaived(Rule::kGlobalBounds, {"runs ", tensor.address + bursts.Span() - tensor.end,
                                           " bytes past the size given to SetGlobalBuffer"});
  }
  const auto first_outside = [&](const Region& region) {
    int64_t burst = 0;
    while (burst < bursts.count &&
           region.Contains(tensor.address + burst * bursts.pitch, bursts.bytes)) {
      ++burst;
    }
    return burst;
  };
  for (Region& region : regions_) {
    if (first_outside(region) == bursts.count) return &region;
  }
  std::string reason = "the address is in none of the launch's tensors";
  if (const Region* nearest = Nearest(tensor.address)) {
    const int64_t offset = tensor.address + first_outside(*nearest) * bursts.pitch - nearest->start;
    reason =
        Join({"touches bytes ", offset, " to ", offset + bursts.bytes, " of ",
              nearest->name.empty() ? "the nearest tensor" : nearest->name, ", which ",
              nearest->axes.empty() ? "has " : "has gaps, and spans ", nearest->Span(), " bytes"});
  } else if (tensor.address < uintptr_t{kCapacity[static_cast<int>(Memory::kL1)]}) {
    reason = Join({"address ", tensor.address,
                   " comes from a null pointer, or it is an offset in "
                   "local memory that was not cast to a __ubuf__ pointer"});
  }
  if (!can_go_on) Fail(Rule::kGlobalBounds, {reason});
  FailUnlessWaived(Rule::kGlobalBounds, {reason});
  return nullptr;
}

template <typename Function>
void GlobalMemory::ForOwnBytes(const Global& tensor, const Bursts& bursts, const Function& visit) {
  Region* region = Nearest(tensor.address);
  for (int64_t burst = 0; region && burst < bursts.count; ++burst) {
    for (int64_t at = burst * bursts.pitch; at < burst * bursts.pitch + bursts.bytes; ++at) {
      if (region->Contains(tensor.address + at, 1)) visit(*region, at);
    }
  }
}

Bytes GlobalMemory::StandIn(const Global& tensor, const Bursts& bursts) {
  constexpr int64_t kMaxBytes = 1 << 30;
  if (bursts.Span() > kMaxBytes) Fail(Rule::kGlobalBounds, {"spans ", bursts.Span(), " bytes"});
  stand_in_.assign(bursts.Span(), 0);
  ForOwnBytes(tensor, bursts, [&](Region& region, int64_t at) {
    stand_in_[at] = *BytesAt(region, tensor.address + at).data;
  });
  return {stand_in_.data(), nullptr};
}

void GlobalMemory::Commit(const Global& tensor, const Bursts& bursts, Bytes stored) {
  if (stored.data != stand_in_.data()) return;
  ForOwnBytes(tensor, bursts, [&](Region& region, int64_t at) {
    const Bytes byte = BytesAt(region, tensor.address + at);
    *byte.data = stand_in_[at];
    if (byte.poison) *byte.poison = 0;
    region.written = true;
  });
}

uint8_t* GlobalMemory::SystemWorkspace() {
  constexpr int64_t kBytes = 16 << 20;
  if (!system_workspace_) {
    system_workspace_.reset(static_cast<uint8_t*>(std::calloc(kBytes, 1)));
    if (!system_workspace_) throw std::bad_alloc();
    const auto start = reinterpret_cast<uintptr_t>(system_workspace_.get());
    Region& region = regions_.emplace_back(Region{start, start, kBytes});
    region.takes_undefined = true;
    region.name = "the system's workspace";
  }
  return system_workspace_.get();
}

GlobalMemory::~GlobalMemory() {
  if (system_workspace_) regions_.pop_back();
}

const Region* GlobalMemory::RegionAt(uintptr_t address) const {
  for (const Region& region : regions_) {
    if (region.Contains(address, 1)) return &region;
  }
  return nullptr;
}

GlobalMemory::Access GlobalMemory::NewAccess(const Core& core, Kind kind, uintptr_t address) {
  const Sequence sequence = core.log.size();
  return {core.call, core.id,  core.number, core.log.back().pipe,
          kind,      sequence, ++accesses_, address};
}

void GlobalMemory::Split(uintptr_t address) {
  const auto next = segments_.lower_bound(address);
  if (next == segments_.begin()) return;
  Segment& before = std::prev(next)->second;
  if (before.end <= address) return;
  segments_.emplace_hint(next, address, before);
  before.end = address;
}

// A scalar read that meets another core's scalar store is a race unless it is part of a poll, and
// only reading again shows that. So the first such read gets the old value, and is a suspect.
bool GlobalMemory::MayBePoll(Core& core, const Access& earlier, const Access& access,
                             const Violation& race) {
  if (earlier.pipe != PIPE_S || access.pipe != PIPE_S) return false;
  const bool reading = access.kind == Kind::kRead;
  if (!reading && earlier.kind != Kind::kRead) return false;
  const Access& read = reading ? access : earlier;
  const CoreAndAddress key{read.core, read.address};
  const auto suspect = suspects_.find(key);
  if (reading && suspect != suspects_.end() && suspect->second.order != access.order) {
    suspects_.erase(suspect);
    polled_.insert(key);
  }
  if (!polled_.count(key)) {
    const auto old = overwritten_.find(read.address);
    if (reading ? old == overwritten_.end() || !old->second.before : finished_.count(read.core))
      return false;
    suspects_.emplace(key, Suspect{race, access.order});
  } else if (reading) {
    core.Learn(published_.at(earlier.order));
    observed_.insert({access.core, earlier.order});
  }
  return true;
}

void GlobalMemory::Finish(const Core& core) {
  finished_.insert(core.number);
  const auto suspect = suspects_.lower_bound({core.number, 0});
  if (suspect != suspects_.end() && suspect->first.first == core.number) {
    FailUnlessWaived(suspect->second.race);
  }
}

bool GlobalMemory::IsFinished(const Core& core, const Access& earlier) {
  if (earlier.core == core.number) return earlier.sequence <= core.log.back().after[earlier.pipe];
  const auto known = core.other_cores.find(earlier.core);
  return known != core.other_cores.end() && earlier.sequence <= known->second[earlier.pipe];
}

void GlobalMemory::Check(Core& core, const Access& earlier, const Access& access,
                         int64_t cached_since) {
  const bool same_core = earlier.core == access.core;
  if (same_core && earlier.pipe == PIPE_S && access.pipe == PIPE_S) return;
  const auto other = [&] { return Join({Describe(earlier.call), " on ", NameOf(earlier.id)}); };
  if (earlier.sequence == kUnflushed) {
    FailUnlessWaived(Rule::kCache,
                     {"shares a 64-byte cache line with ", other(), ", which is not flushed"});
    return;
  }
  const bool ordered = IsFinished(core, earlier) || observed_.count({access.core, earlier.order}) ||
                       (same_core && UsesTensor((access.pipe == PIPE_S ? access : earlier).call) &&
                        core.InsertCompilerSync(earlier.sequence));
  if (!ordered) {
    const bool store = access.sequence == kUnflushed;
    const Violation race = ViolationAt(core.call, store ? Rule::kCache : Rule::kRace,
                                       {store ? "its 64-byte cache line holds"
                                        : access.kind == Kind::kRead ? "reads"
                                                                     : "writes",
                                        " global memory that ", other(), " may still be ",
                                        earlier.kind == Kind::kRead ? "reading" : "writing"});
    if (!MayBePoll(core, earlier, access, race)) FailUnlessWaived(race);
  }
  if (earlier.kind != Kind::kRead && earlier.order > cached_since) {
    FailUnlessWaived(Rule::kCache, {"the line was cached before ", other(), " wrote to it"});
  }
}

void GlobalMemory::Record(Core& core, uintptr_t begin, uintptr_t end, const Access& access,
                          int64_t cached_since) {
  // A core's earlier access is among the last few, since only so many cores run at once.
  constexpr size_t kRecent = 128;
  Split(begin);
  Split(end);
  auto segment = segments_.lower_bound(begin);
  for (uintptr_t at = begin; at < end; at = segment++->second.end) {
    if (segment == segments_.end() || segment->first > at) {
      const uintptr_t gap_end = segment == segments_.end() ? end : std::min(end, segment->first);
      segment = segments_.emplace_hint(segment, at, Segment{gap_end, {}});
    }
    auto& by_kind = segment->second.accesses;
    std::vector<Access>& alike = by_kind[static_cast<int>(access.kind)];
    for (Kind kind : {Kind::kWrite, Kind::kAtomic, Kind::kRead}) {
      if (kind == access.kind && kind != Kind::kWrite) continue;
      std::vector<Access>& accesses = by_kind[static_cast<int>(kind)];
      for (const Access& earlier : accesses) Check(core, earlier, access, cached_since);
      if (access.kind == Kind::kWrite) accesses.clear();
    }
    const auto oldest = alike.rbegin() + std::min(alike.size(), kRecent);
    if (access.kind == Kind::kAtomic && core.atomic.operation == Atomic::kAdd &&
        core.atomic.type >= Type::kHalf) {
      unordered_atomics += std::any_of(alike.rbegin(), oldest, [&](const Access& each) {
        return each.order != access.order && !IsFinished(core, each);
      });
    }
    const auto superseded = std::find_if(alike.rbegin(), oldest, [&](const Access& each) {
      return each.core == access.core && each.pipe == access.pipe;
    });
    (superseded == oldest ? alike.emplace_back() : *superseded) = access;
  }
}

Bytes GlobalMemory::Copy(Core& core, const Global& tensor, const Bursts& given, Kind kind) {
  if (kind != Kind::kRead && given.count > 1 && given.pitch < given.bytes) {
    Fail(Rule::kOverlap,
         {"rows of ", given.bytes, " bytes are only ", given.pitch, " bytes apart"});
  }
  const Bursts bursts = given.pitch == given.bytes ? Bursts{1, given.Span(), 0} : given;
  Region* found = Find(tensor, bursts, true);
  if (!found) return StandIn(tensor, bursts);
  Region& region = *found;
  if (kind == Kind::kRead) core.chip.scheduler->NotePoll(core, tensor.address);
  const Access access = NewAccess(core, kind, tensor.address);
  for (int64_t burst = 0; burst < bursts.count; ++burst) {
    const uintptr_t begin = tensor.address + burst * bursts.pitch;
    Record(core, begin, begin + bursts.bytes, access);
  }
  region.written |= kind != Kind::kRead;
  (kind == Kind::kRead ? read_bytes : written_bytes) += bursts.count * bursts.bytes;
  core.log.back().transfer = {DeviceAddress(region, tensor.address), bursts, kind != Kind::kRead,
                              tensor.bypass_l2};
  return BytesAt(region, tensor.address);
}

Bytes GlobalMemory::Peek(const Global& tensor, int64_t bytes) {
  return BytesAt(*Find(tensor, {1, bytes, 0}, false), tensor.address);
}

uint64_t GlobalMemory::Load(Core& core, const Global& element, bool cached) {
  const int bytes = SizeOf(element.type);
  Region* found = Find(element, {1, bytes, 0}, true);
  if (!found) return 0;
  Region& region = *found;
  core.chip.scheduler->NotePoll(core, element.address);
  const CoreAndAddress reader{core.number, element.address};
  const Access access = NewAccess(core, Kind::kRead, element.address);
  const CoreAndAddress line{core.number, CacheLineOf(region, element.address)};
  if (cached && !data_caches_.count(line)) ChargeCacheMiss(core, region, line.second);
  const int64_t loaded =
      cached ? data_caches_.emplace(line, CachedLine{access.order, false}).first->second.loaded
             : INT64_MAX;
  Record(core, element.address, element.address + bytes, access, loaded);
  read_bytes += bytes;
  if (const auto suspect = suspects_.find(reader); suspect != suspects_.end()) {
    if (suspect->second.order == access.order) {
      const Overwritten& old = overwritten_.at(element.address);
      if (old.bytes == bytes) return *old.before;
      FailUnlessWaived(suspect->second.race);
    }
    // This read is ordered after the store. That excuses the earlier one only if a poll did it.
    const auto poll = observed_.lower_bound({core.number, 0});
    if (poll == observed_.end() || poll->first != core.number)
      FailUnlessWaived(suspect->second.race);
    suspects_.erase(suspect);
  }
  const Bytes value = BytesAt(region, element.address);
  if (value.poison && AnySet(value.poison, bytes))
    FailUnlessWaived(Rule::kUninitialised, {"the value depends on undefined data"});
  return BitsAt(value.data, bytes);
}

void GlobalMemory::Store(Core& core, const Global& element, uint64_t bits, bool cached) {
  const int bytes = SizeOf(element.type);
  // A store through a pointer is the kernel's own instruction, which the model cannot drop.
  Region* found = Find(element, {1, bytes, 0}, !ThroughPointer(core.call));
  if (!found) return;
  Region& region = *found;
  Access access = NewAccess(core, Kind::kWrite, element.address);
  const uintptr_t start = CacheLineOf(region, element.address);
  const auto line = data_caches_.find({core.number, start});
  if (cached) {
    if (line == data_caches_.end()) ChargeCacheMiss(core, region, start);
    // The whole line goes back to memory, at some later time.
    access.sequence = kUnflushed;
    const int64_t loaded = line == data_caches_.end() ? access.order : line->second.loaded;
    data_caches_[{core.number, start}] = {loaded, true};
    Record(core, start, start + kDataCacheLineBytes, access, loaded);
  } else {
    if (line != data_caches_.end()) {
      FailUnlessWaived(
          Rule::kCache,
          {"the core's own cache holds this line; use DataCacheCleanAndInvalid first"});
    }
    Record(core, element.address, element.address + bytes, access);
    if (!core.unfenced_store) core.unfenced_store = access.sequence;
    published_[access.order] = core.Announce();
  }
  written_bytes += bytes;
  region.written = true;
  const Bytes value = BytesAt(region, element.address);
  Overwritten& old = overwritten_.emplace(element.address, Overwritten{-1}).first->second;
  if (old.writer != core.number) {
    old = {core.number, bytes, BitsAt(value.data, bytes)};
    if (value.poison && AnySet(value.poison, bytes)) old.before.reset();
  }
  std::memcpy(value.data, &bits, bytes);
  if (value.poison) std::memset(value.poison, 0, bytes);
}

void GlobalMemory::Flush(Core& core, const Global& element, bool all_lines) {
  const Region* region = all_lines ? nullptr : Find(element, {1, 1, 0}, true);
  if (!all_lines && !region) return;
  const uintptr_t first = all_lines ? 0 : CacheLineOf(*region, element.address);
  const auto begin = data_caches_.lower_bound({core.number, first});
  const auto end = data_caches_.upper_bound({core.number, all_lines ? UINTPTR_MAX : first});
  for (auto line = begin; line != end; ++line) {
    const uintptr_t start = line->first.second;
    if (!line->second.dirty) continue;
    const Access access = NewAccess(core, Kind::kWrite, start);
    Record(core, start, start + kDataCacheLineBytes, access);
    published_[access.order] = core.Announce();
  }
  data_caches_.erase(begin, end);
}

void CheckAligned(const Global& tensor, int alignment) {
  if (tensor.address % alignment) {
    FailUnlessWaived(Rule::kAlignment,
                     {"the address in global memory must be aligned to ", alignment, " bytes"});
  }
}

void ReadGlobal(Bytes dst, Bytes global, int64_t offset, int64_t count) {
  if (global.poison) return dst.CopyFrom(global + offset, count);
  std::memcpy(dst.data, global.data + offset, count);
  std::memset(dst.poison, 0, count);
}

}  // namespace ascend_ops::sim
