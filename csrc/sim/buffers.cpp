// Where buffers, pools and tensors at fixed addresses lie in a core's memories.
#include <utility>

#include "sim/core.h"

namespace ascend_ops::sim {
namespace {

using AscendC::TPosition;
using State = Allocator::State;

void Claim(Allocator& allocator, Memory memory, int64_t end) {
  int64_t& used = allocator.used[static_cast<int>(memory)];
  used = std::max(used, end);
  const bool select = memory == Memory::kUb && allocator.uses_select_scratch;
  const bool strict = !RunningCore().chip.grid.compiler_sync;
  int64_t capacity = kCapacity[static_cast<int>(memory)] - (select ? kSelectScratchBytes : 0);
  if (memory == Memory::kL1 && strict) capacity -= kMatmulL1Bytes;
  if (memory == Memory::kScales && !strict) capacity = kReservableScaleBytes;
  if (used > capacity) {
    FailUnlessWaived(Rule::kOverflow,
                     {"buffers take ", used, " bytes of ", NameOf(memory), ", which has ", capacity,
                      select ? " beside Select's scratch space" : ""});
  }
}

Allocator::Pool& PoolOf(Allocator& allocator, int pool) {
  if (pool < allocator.first_live_pool)
    Fail(Rule::kQueue, {"InitBufPool has not given this pool its memory"});
  return allocator.pools[pool];
}

// Returns the address of the next `bytes` of a pool, or of the TPipe.
int64_t Take(Allocator& allocator, int number, Memory memory, int64_t bytes) {
  CheckField("the buffer's length", bytes, 1, UINT32_MAX);
  if (!allocator.fixed_tensors.empty()) {
    FailUnlessWaived(Rule::kQueue,
                     {"a kernel may use InitBuffer or tensors at fixed addresses, not both"});
  }
  bytes = RoundUp(bytes, kBlockBytes);
  if (number == kWholePipe) {
    const int64_t begin = allocator.used[static_cast<int>(memory)];
    Claim(allocator, memory, begin + bytes);
    return begin;
  }
  Allocator::Pool& pool = PoolOf(allocator, number);
  if (memory != pool.memory)
    Fail(Rule::kPlacement, {"the pool is in ", NameOf(pool.memory), ", not in ", NameOf(memory)});
  if (pool.cursor < pool.begin || pool.cursor + bytes > pool.end) {
    Fail(Rule::kOverflow, {"buffers take ", pool.cursor + bytes - pool.begin,
                           " bytes of a pool that has ", pool.end - pool.begin});
  }
  return std::exchange(pool.cursor, pool.cursor + bytes);
}

}  // namespace

Memory MemoryAt(TPosition position) {
  const Memory memory = MemoryOf(position);
  if (memory == Memory::kNone) Fail(Rule::kPlacement, {"a LocalTensor cannot be in GM"});
  return memory;
}

Allocator& OpenAllocator(const Call& call) {
  Allocator& allocator = Enter(call).allocator;
  if (!allocator.pipe) Fail(Rule::kQueue, {"the kernel has no TPipe at this point"});
  return allocator;
}

Local AddBuffer(Allocator& allocator, int pool, Memory memory, int64_t bytes, int queue) {
  const int64_t begin = Take(allocator, pool, memory, bytes);
  const bool own = pool == kWholePipe;
  const int limit = own ? kMaxBuffers : allocator.pools[pool].max_buffers;
  if (++(own ? allocator.pipe_buffers : allocator.pools[pool].buffers) > limit) {
    FailUnlessWaived(Rule::kOverflow,
                     {own ? "a kernel" : "this pool", " may have at most ", limit, " buffers"});
  }
  const int number = allocator.buffers.size();
  const Local tensor{memory, Type::kUint8, number,
                     begin,  begin,        begin + RoundUp(bytes, kBlockBytes)};
  allocator.buffers.push_back({tensor, queue, queue < 0 ? State::kTaken : State::kFree, pool});
  return tensor;
}

void Allocator::CheckAlive(const char* name, const Local& tensor) const {
  if (tensor.buffer < 0 || buffers[tensor.buffer].state == State::kKept) return;
  if (tensor.buffer < first_live_buffer || buffers[tensor.buffer].state == State::kFree) {
    FailUnlessWaived(Rule::kQueue, {name, " is in a buffer that has been freed"});
  }
}

Local Allocator::TensorAt(Memory memory, Type type, uint64_t address) const {
  const int64_t at = std::min<uint64_t>(address, INT32_MAX);
  const int64_t claimed = used[static_cast<int>(memory)];
  Local tensor{memory, type, -1,
               0,      at,   at < claimed ? claimed : kCapacity[static_cast<int>(memory)]};
  for (size_t i = first_live_buffer; i < buffers.size(); ++i) {
    const Local& each = buffers[i].tensor;
    if (each.memory != memory || at < each.begin || at >= each.end) continue;
    tensor = {memory, type, each.buffer, each.begin, at, each.end};
    if (buffers[i].state != State::kFree) break;
  }
  return tensor;
}

Local Allocator::WithSlack(const Local& tensor) const {
  if (tensor.buffer >= 0 || tensor.memory == Memory::kNone) return tensor;
  const auto next = fixed_tensors.lower_bound({tensor.memory, tensor.end});
  const bool last = next == fixed_tensors.end() || next->first != tensor.memory;
  Local wider = tensor;
  wider.end = last ? kCapacity[static_cast<int>(tensor.memory)] : next->second;
  return wider;
}

void Allocator::ReserveSelectScratch() {
  uses_select_scratch = true;
  Claim(*this, Memory::kUb, 0);
}

void ResetCoreState(const Call& call) {
  Core& core = Enter(call);
  core.allocator.state_was_reset = true;
  core.atomic = {};
  core.cube.image.padding = core.cube.image.boundary = 0;
  core.vector.mask = {};
}

Local PlaceTensor(const Call& call, TPosition position, int64_t address, int64_t bytes) {
  Allocator& allocator = Enter(call).allocator;
  if (!allocator.state_was_reset) {
    FailUnlessWaived(Rule::kUninitialised,
                     {"call InitSocState first: the last kernel's masks are still set"});
  }
  if (!allocator.buffers.empty()) {
    FailUnlessWaived(Rule::kQueue,
                     {"a kernel may use InitBuffer or tensors at fixed addresses, not both"});
  }
  CheckField("the address", address, 0, UINT32_MAX);
  CheckField("the tensor's length", bytes, 0, UINT32_MAX);
  if (address % kBlockBytes)
    Fail(Rule::kAlignment, {"address ", address, " is not 32-byte aligned"});
  allocator.fixed_tensors.insert({MemoryAt(position), address});
  Claim(allocator, MemoryAt(position), address + bytes);
  return {MemoryAt(position), Type::kUint8, -1, address, address, address + bytes};
}

void OpenAllocatorOf(const Call& call, TPosition position) {
  Allocator& allocator = Enter(call).allocator;
  if (!allocator.allocated.insert(MemoryAt(position)).second) {
    FailUnlessWaived(Rule::kQueue,
                     {"a kernel may have only one allocator for ", NameOf(MemoryAt(position))});
  }
}

void CheckSameMemory(const Call& call, TPosition position, TPosition expected) {
  Enter(call);
  if (MemoryAt(position) != MemoryAt(expected)) {
    Fail(Rule::kPlacement, {"the position is not in ", NameOf(MemoryAt(expected))});
  }
}

int NewPool(const Call& call, int parent, TPosition position, int64_t bytes, int max_buffers,
            const int* shared) {
  Allocator& allocator = OpenAllocator(call);
  const Memory memory = MemoryAt(position);
  if (memory != Memory::kUb && memory != Memory::kL1)
    Fail(Rule::kPlacement, {"a pool is in UB or L1"});
  if (shared) {
    const Allocator::Pool& other = PoolOf(allocator, *shared);
    if (other.memory != memory)
      Fail(Rule::kPlacement, {"the shared pool is in ", NameOf(other.memory)});
    CheckField("the length of a pool that shares another", bytes, 1, other.end - other.begin);
  }
  const int64_t begin =
      shared ? allocator.pools[*shared].begin : Take(allocator, parent, memory, bytes);
  allocator.pools.push_back(
      {memory, begin, begin, begin + RoundUp(bytes, kBlockBytes), max_buffers});
  return allocator.pools.size() - 1;
}

// The pool's buffers may be used again, but what they held is gone.
void ResetPool(const Call& call, int number) {
  Allocator& allocator = OpenAllocator(call);
  Allocator::Pool& pool = PoolOf(allocator, number);
  pool.cursor = pool.begin;
  pool.buffers = 0;
  for (Allocator::Buffer& buffer : allocator.buffers) {
    if (buffer.pool != number) continue;
    Drain(call, allocator, buffer);
    RunningCore().Poison(buffer.tensor);
  }
}

int64_t PoolCursor(const Call& call, int pool) { return PoolOf(OpenAllocator(call), pool).cursor; }

void MovePoolCursor(const Call& call, int pool, int64_t address) {
  PoolOf(OpenAllocator(call), pool).cursor = address;
}

Local NewBuffer(const Call& call, int pool, TPosition position, int64_t bytes) {
  Allocator& allocator = OpenAllocator(call);
  return AddBuffer(allocator, pool, MemoryAt(position), bytes, -1);
}

Local BufferOf(const Call& call, AscendC::TBufHandle handle) {
  const Allocator& allocator = Enter(call).allocator;
  const size_t number = NumberOf(handle);
  if (number >= allocator.buffers.size()) Fail(Rule::kQueue, {"the handle is no buffer's"});
  return allocator.buffers[number].tensor;
}

void Rewind(const Call& call, Memory memory, int64_t offset) {
  Allocator& allocator = OpenAllocator(call);
  int64_t& used = allocator.used[static_cast<int>(memory)];
  used = allocator.shared.try_emplace(memory, used, used).first->second.first + offset;
}

void EndSharing(const Call& call) {
  Allocator& allocator = OpenAllocator(call);
  for (auto& [memory, span] : allocator.shared) {
    int64_t& used = allocator.used[static_cast<int>(memory)];
    used = span.second = std::max(span.second, used);
  }
}

Local SpareBuffer(const Call& call, TPosition position) {
  constexpr int64_t kMessageBytes = 256;  // At the top of UB, for the vendor's Matmul.
  const Allocator& allocator = OpenAllocator(call);
  if (MemoryAt(position) != Memory::kUb) Fail(Rule::kPlacement, {"the position must be in UB"});
  const int64_t begin = allocator.used[static_cast<int>(Memory::kUb)];
  const int64_t end = kCapacity[static_cast<int>(Memory::kUb)] - kMessageBytes;
  if (begin >= end) Fail(Rule::kOverflow, {"buffers take all of UB"});
  return {Memory::kUb, Type::kUint8, -1, begin, begin, end};
}

Local TensorAt(const Call& call, Memory memory, Type type, uint64_t address) {
  Core& core = Enter(call);
  if (memory == Memory::kUb) address = core.OffsetInUb(address).value_or(address);
  return core.allocator.TensorAt(memory, type, address);
}

void* PointerIntoUb(uint64_t address) {
  const bool offset = address <= uint64_t{kCapacity[static_cast<int>(Memory::kUb)]};
  Local place{Memory::kUb};
  place.address = address;
  return offset ? RunningCore().Peek(place).data : reinterpret_cast<void*>(address);
}

Local Resize(const Call& call, const Local& tensor, int64_t bytes) {
  Core& core = Enter(call);
  core.CheckRange(tensor.buffer < 0
                      ? core.allocator.WithSlack(tensor)
                      : Local{tensor.memory, tensor.type, tensor.buffer, tensor.begin,
                              tensor.address, core.allocator.buffers[tensor.buffer].tensor.end},
                  0, bytes);
  Local resized = tensor;
  resized.end = tensor.address + bytes;
  return resized;
}

Local PartOfBuffer(const Call& call, const Local& buffer, int64_t offset, int64_t bytes) {
  Enter(call).CheckRange(buffer, offset, offset + bytes);
  if (offset % kBlockBytes) Fail(Rule::kAlignment, {"offset ", offset, " is not 32-byte aligned"});
  const int64_t begin = buffer.address + offset;
  return {buffer.memory, buffer.type, buffer.buffer, begin, begin, begin + bytes};
}

}  // namespace ascend_ops::sim
