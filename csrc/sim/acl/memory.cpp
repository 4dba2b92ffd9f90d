// Device memory and pinned host memory, with their copies.
#include <sys/mman.h>

#include <cstring>

#include "sim/acl/state.h"

namespace ascend_ops::acl {
namespace {

constexpr int kJunk = 0xff;  // NaN in every float type.
constexpr int kPrivate = MAP_PRIVATE | MAP_ANONYMOUS;

int64_t BytesInUse(int card) {
  int64_t bytes = 0;
  for (const auto& [start, block] : state.memory) bytes += block.card == card ? block.bytes : 0;
  return bytes;
}

void* Allocate(int card, size_t asked, size_t spare) {
  Require(asked > 0, "the size is 0");
  Require(asked <= size_t(kCardBytes - BytesInUse(card)), "out of memory",
          ACL_ERROR_RT_MEMORY_ALLOCATION);
  const int64_t bytes = (asked + 31) / 32 * 32 + spare;
  void* pointer = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, kPrivate, -1, 0);
  Require(pointer != MAP_FAILED, "out of memory", ACL_ERROR_RT_MEMORY_ALLOCATION);
  state.memory[reinterpret_cast<uintptr_t>(pointer)] = {card, bytes};
  return std::memset(pointer, kJunk, bytes);
}

// As on a card, this waits for no stream.
void Free(void* pointer, bool on_host) {
  const auto found = state.memory.find(reinterpret_cast<uintptr_t>(pointer));
  Require(found != state.memory.end() && (found->second.card == kHost) == on_host,
          std::string("the pointer is freed already, or is not from ") +
              (on_host ? "aclrtMallocHost" : "aclrtMalloc"));
  mmap(pointer, found->second.bytes, PROT_NONE, kPrivate | MAP_FIXED | MAP_NORESERVE, -1, 0);
  state.memory.erase(found);
}

enum class Place { kPageable, kPinned, kDevice };

Place PlaceOf(const void* pointer, size_t bytes) {
  Require(pointer, "a pointer is null");
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  auto block = state.memory.upper_bound(address);
  if (block-- == state.memory.begin()) return Place::kPageable;
  const uintptr_t end = block->first + block->second.bytes;
  if (address >= end) return Place::kPageable;
  Require(bytes <= end - address,
          "it runs " + std::to_string(bytes - (end - address)) + " bytes past an allocation");
  return block->second.card == kHost ? Place::kPinned : Place::kDevice;
}

// Returns whether either side is pageable.
bool CheckCopy(void* dst, size_t room, const void* src, size_t bytes, aclrtMemcpyKind kind) {
  Require(bytes <= room, "the count exceeds the destination's size");
  const Place to = PlaceOf(dst, bytes), from = PlaceOf(src, bytes);
  const int actual = (to == Place::kDevice) + 2 * (from == Place::kDevice);
  constexpr const char* kKinds[] = {"host to host", "host to device", "device to host",
                                    "device to device"};
  Require(kind == actual || kind == ACL_MEMCPY_DEFAULT,
          std::string("the kind does not fit the pointers, which go from ") + kKinds[actual] +
              " (freed memory counts as the host's)");
  return to == Place::kPageable || from == Place::kPageable;
}

void CheckSet(void* dst, size_t room, size_t bytes) {
  Require(bytes <= room, "the count exceeds the destination's size");
  Require(PlaceOf(dst, bytes) != Place::kPageable,
          "the pointer is not from aclrtMalloc or aclrtMallocHost");
}

// Queues `work`, unless one of `pointers` has been freed by the time that its turn comes.
void SubmitOn(Stream& stream, const char* name, std::vector<const void*> pointers, Work work) {
  Submit(stream, [=, card = stream.card] {
    const std::lock_guard lock(state.mutex);
    for (const void* pointer : pointers) {
      if (PlaceOf(pointer, 0) != Place::kPageable) continue;
      return Fault(card, std::string(name) + ": its memory was freed before it ran");
    }
    work();
  });
}

}  // namespace
}  // namespace ascend_ops::acl

using namespace ascend_ops::acl;

// The vendor documents the 32 spare bytes.
aclError aclrtMalloc(void** pointer, size_t bytes, aclrtMemMallocPolicy) {
  return Guarded(__func__, [&] { *pointer = Allocate(CurrentCard(), bytes, 32); });
}

aclError aclrtMallocAlign32(void** pointer, size_t bytes, aclrtMemMallocPolicy) {
  return Guarded(__func__, [&] { *pointer = Allocate(CurrentCard(), bytes, 0); });
}

aclError aclrtMallocHost(void** pointer, size_t bytes) {
  return Guarded(__func__, [&] { *pointer = Allocate(kHost, bytes, 0); });
}

aclError aclrtFree(void* pointer) {
  return Guarded(__func__, [&] { Free(pointer, false); });
}

aclError aclrtFreeHost(void* pointer) {
  return Guarded(__func__, [&] { Free(pointer, true); });
}

aclError aclrtGetMemInfo(aclrtMemAttr, size_t* free, size_t* total) {
  return Guarded(__func__, [&] {
    *free = kCardBytes - BytesInUse(CurrentCard());
    *total = kCardBytes;
  });
}

// As on a card, this waits for no stream.
aclError aclrtMemcpy(void* dst, size_t room, const void* src, size_t bytes, aclrtMemcpyKind kind) {
  return Guarded(__func__, [&] {
    if (!bytes) return;
    CheckCopy(dst, room, src, bytes, kind);
    std::memmove(dst, src, bytes);
  });
}

aclError aclrtMemcpyAsync(void* dst, size_t room, const void* src, size_t bytes,
                          aclrtMemcpyKind kind, aclrtStream handle) {
  return Guarded(__func__, [&] {
    if (!bytes) return;
    const auto stream = CurrentCardsStream(handle);
    if (CheckCopy(dst, room, src, bytes, kind)) {  // A copy of pageable memory is synchronous.
      Wait(*stream);
      std::memmove(dst, src, bytes);
    } else {
      SubmitOn(*stream, "aclrtMemcpyAsync", {dst, src}, [=] { std::memmove(dst, src, bytes); });
    }
  });
}

aclError aclrtMemset(void* dst, size_t room, int32_t value, size_t bytes) {
  return Guarded(__func__, [&] {
    CheckSet(dst, room, bytes);
    std::memset(dst, value, bytes);
  });
}

aclError aclrtMemsetAsync(void* dst, size_t room, int32_t value, size_t bytes, aclrtStream stream) {
  return Guarded(__func__, [&] {
    CheckSet(dst, room, bytes);
    SubmitOn(*CurrentCardsStream(stream), "aclrtMemsetAsync", {dst},
             [=] { std::memset(dst, value, bytes); });
  });
}
