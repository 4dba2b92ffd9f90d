#include "sim/queues.h"

#include <exception>

#include "sim/core.h"

namespace ascend_ops::sim {
namespace {

using AscendC::HardEvent;
using AscendC::TPosition;
using State = Allocator::State;

// On a cube core, CANN's TPipe keeps these M_MTE1 flags set for its Matmul.
constexpr int kMatmulFlags = 3;

Memory MemoryAt(TPosition position) {
  constexpr Memory kMemory[] = {Memory::kNone, Memory::kL1, Memory::kL0a, Memory::kL1, Memory::kL0b,
                                Memory::kL0c,  Memory::kUb, Memory::kUb,  Memory::kUb};
  if (position == TPosition::GM) Fail(Rule::kPlacement, {"a LocalTensor cannot be in GM"});
  return kMemory[static_cast<int>(position)];
}

// The event that passes a filled buffer to its consumer.
HardEvent FilledEvent(TPosition from, TPosition to) {
  using P = TPosition;
  if (from == P::GM && to == P::VECIN) return HardEvent::MTE2_V;
  if (from == P::VECOUT && to == P::GM) return HardEvent::V_MTE3;
  if (from == P::VECIN && to == P::VECOUT) return HardEvent::MTE2_MTE3;
  if (from == P::GM && (to == P::A1 || to == P::B1)) return HardEvent::MTE2_MTE1;
  if ((from == P::A1 && to == P::A2) || (from == P::B1 && to == P::B2)) return HardEvent::MTE1_M;
  if (from == P::CO1 && to == P::GM) return HardEvent::M_FIX;
  Fail(Rule::kPlacement, {"no queue runs between these positions"});
}

HardEvent Reversed(HardEvent event) {
  const int code = static_cast<int>(event);
  return static_cast<HardEvent>(code % 8 * 8 + code / 8);
}

void Claim(Allocator& allocator, Memory memory, int64_t end) {
  int64_t& used = allocator.used[static_cast<int>(memory)];
  used = std::max(used, end);
  const bool select = memory == Memory::kUb && allocator.uses_select_scratch;
  const int64_t capacity = kCapacity[static_cast<int>(memory)] - (select ? kSelectScratchBytes : 0);
  if (used > capacity) {
    Fail(Rule::kOverflow, {"buffers take ", used, " bytes of ", NameOf(memory), ", which has ",
                           capacity, select ? " beside Select's scratch space" : ""});
  }
}

Allocator& OpenAllocator(const Call& call) {
  Allocator& allocator = Enter(call).allocator;
  if (!allocator.pipe) Fail(Rule::kQueue, {"the kernel has no TPipe at this point"});
  return allocator;
}

Local AddBuffer(Allocator& allocator, Memory memory, int64_t bytes, int queue) {
  CheckField("the buffer's length", bytes, 1, UINT32_MAX);
  if (allocator.has_fixed_tensors) {
    Fail(Rule::kQueue, {"a kernel may use InitBuffer or tensors at fixed addresses, not both"});
  }
  const int number = allocator.buffers.size();
  if (number - allocator.first_live_buffer == kMaxBuffers) {
    Fail(Rule::kOverflow, {"a kernel may have at most ", kMaxBuffers, " buffers"});
  }
  const int64_t begin = allocator.used[static_cast<int>(memory)];
  const Local tensor{memory, Type::kUint8, number,
                     begin,  begin,        begin + RoundUp(bytes, kBlockBytes)};
  Claim(allocator, memory, tensor.end);
  allocator.buffers.push_back({tensor, queue, queue < 0 ? State::kTaken : State::kFree});
  return tensor;
}

Allocator::Queue& QueueOf(Allocator& allocator, int queue) {
  if (queue < 0 || allocator.queues[queue].first_buffer < allocator.first_live_buffer) {
    Fail(Rule::kQueue, {"InitBuffer has not given this queue its buffers"});
  }
  return allocator.queues[queue];
}

Allocator::Buffer& TakenBuffer(Allocator& allocator, int queue, const Local& tensor) {
  if (tensor.buffer < 0 || allocator.buffers[tensor.buffer].queue != queue) {
    Fail(Rule::kQueue, {"the tensor does not come from this queue"});
  }
  Allocator::Buffer& buffer = allocator.buffers[tensor.buffer];
  if (buffer.state != State::kTaken) {
    Fail(Rule::kQueue,
         {"the tensor is already ", buffer.state == State::kFree ? "free" : "queued"});
  }
  return buffer;
}

void Signal(const Call& call, Allocator::Buffer& buffer, HardEvent event) {
  buffer.event_id = FreeEventId(call, event, true);
  RaiseFlag(call, event, buffer.event_id);
}

void AwaitSignal(const Call& call, Allocator::Buffer& buffer, HardEvent event) {
  if (buffer.event_id < 0) return;
  AwaitFlag(call, event, buffer.event_id);
  ReleaseEventId(call, event, buffer.event_id);
  buffer.event_id = -1;
}

}  // namespace

void Allocator::CheckAlive(const char* name, const Local& tensor) const {
  if (tensor.buffer < 0) return;
  if (tensor.buffer < first_live_buffer || buffers[tensor.buffer].state == State::kFree) {
    Fail(Rule::kQueue, {name, " is in a buffer that has been freed"});
  }
}

Local Allocator::TensorAt(Memory memory, Type type, uint64_t address) const {
  const int64_t at = std::min<uint64_t>(address, INT32_MAX);
  Local tensor{memory, type, -1, 0, at, used[static_cast<int>(memory)]};
  for (size_t i = first_live_buffer; i < buffers.size(); ++i) {
    const Local& each = buffers[i].tensor;
    if (each.memory != memory || at < each.begin || at >= each.end) continue;
    tensor = {memory, type, each.buffer, each.begin, at, each.end};
    if (buffers[i].state != State::kFree) break;
  }
  return tensor;
}

void Allocator::ReserveSelectScratch() {
  uses_select_scratch = true;
  Claim(*this, Memory::kUb, 0);
}

void ResetCoreState(const Call& call) {
  Core& core = Enter(call);
  core.allocator.state_was_reset = true;
  core.atomic_add.reset();
  core.vector.mask = {};
}

Local PlaceTensor(const Call& call, TPosition position, int64_t address, int64_t bytes) {
  Allocator& allocator = Enter(call).allocator;
  if (!allocator.state_was_reset) {
    Fail(Rule::kUninitialised, {"call InitSocState first: the last kernel's masks are still set"});
  }
  if (!allocator.buffers.empty()) {
    Fail(Rule::kQueue, {"a kernel may use InitBuffer or tensors at fixed addresses, not both"});
  }
  CheckField("the address", address, 0, UINT32_MAX);
  CheckField("the tensor's length", bytes, 0, UINT32_MAX);
  if (address % kBlockBytes)
    Fail(Rule::kAlignment, {"address ", address, " is not 32-byte aligned"});
  allocator.has_fixed_tensors = true;
  Claim(allocator, MemoryAt(position), address + bytes);
  return {MemoryAt(position), Type::kUint8, -1, address, address, address + bytes};
}

void OpenPipe(const Call& call, AscendC::TPipe* pipe) {
  Core& core = Enter(call);
  if (core.allocator.pipe) Fail(Rule::kQueue, {"a kernel may have only one TPipe at a time"});
  core.allocator.pipe = pipe;
  core.allocator.reserved_ids = {};
  ResetCoreState(call);
  for (int i = 0; core.id.cube && i < kMatmulFlags; ++i) {
    RaiseFlag(call, HardEvent::M_MTE1, FreeEventId(call, HardEvent::M_MTE1, true));
  }
}

void ResetPipe(const Call& call) {
  Allocator& allocator = OpenAllocator(call);
  for (Allocator::Buffer& buffer : allocator.buffers) {
    if (buffer.state == State::kFree)
      AwaitSignal(call, buffer, allocator.queues[buffer.queue].drained);
  }
  allocator.first_live_buffer = allocator.buffers.size();
  allocator.used = {};
}

void ClosePipe(const Call& call, const AscendC::TPipe* pipe) {
  if (std::uncaught_exceptions() || RunningCore().allocator.pipe != pipe) return;
  Core& core = Enter(call);
  ResetPipe(call);
  for (int id = 0; core.id.cube && id < kMatmulFlags; ++id) core.AwaitFlag(HardEvent::M_MTE1, id);
  core.Barrier(PIPE_ALL);
  core.allocator.pipe = nullptr;
}

AscendC::TPipe* CurrentPipe(const Call& call) { return OpenAllocator(call).pipe; }

int FreeEventId(const Call& call, HardEvent event, bool reserve) {
  uint8_t& reserved = OpenAllocator(call).reserved_ids[static_cast<int>(event)];
  const int id = __builtin_ctz(~reserved);
  if (id == kEventIds) Fail(Rule::kFlag, {"all ", kEventIds, " ids of this event are in use"});
  reserved |= reserve << id;
  return id;
}

void ReleaseEventId(const Call& call, HardEvent event, int id) {
  uint8_t& reserved = OpenAllocator(call).reserved_ids[static_cast<int>(event)];
  CheckField("the event id", id, 0, kEventIds - 1);
  if (!(reserved >> id & 1)) Fail(Rule::kFlag, {"event id ", id, " was not allocated"});
  reserved &= ~(1 << id);
}

Local NewBuffer(const Call& call, TPosition position, int64_t bytes) {
  Allocator& allocator = OpenAllocator(call);
  return AddBuffer(allocator, MemoryAt(position), bytes, -1);
}

Local PartOfBuffer(const Call& call, const Local& buffer, int64_t offset, int64_t bytes) {
  Enter(call).CheckRange(buffer, offset, offset + bytes);
  if (offset % kBlockBytes) Fail(Rule::kAlignment, {"offset ", offset, " is not 32-byte aligned"});
  const int64_t begin = buffer.address + offset;
  return {buffer.memory, buffer.type, buffer.buffer, begin, begin, begin + bytes};
}

int NewQueue(const Call& call, TPosition from, TPosition to, int depth, int64_t buffers,
             int64_t bytes) {
  Allocator& allocator = OpenAllocator(call);
  CheckField("the number of buffers", buffers, 1, kEventIds);
  const HardEvent filled = FilledEvent(from, to);
  const int queue = allocator.queues.size();
  allocator.queues.push_back({filled, Reversed(filled), depth,
                              static_cast<int>(allocator.buffers.size()),
                              static_cast<int>(buffers)});
  for (int i = 0; i < buffers; ++i) {
    AddBuffer(allocator, MemoryAt(to == TPosition::GM ? from : to), bytes, queue);
  }
  return queue;
}

Local TakeBuffer(const Call& call, int number) {
  Allocator& allocator = OpenAllocator(call);
  Allocator::Queue& queue = QueueOf(allocator, number);
  for (int tried = 0; tried < queue.buffers; ++tried) {
    Allocator::Buffer& buffer = allocator.buffers[queue.first_buffer + queue.cursor];
    queue.cursor = (queue.cursor + 1) % queue.buffers;
    if (buffer.state != State::kFree) continue;
    AwaitSignal(call, buffer, queue.drained);
    buffer.state = State::kTaken;
    RunningCore().Poison(buffer.tensor);
    return buffer.tensor;
  }
  Fail(Rule::kDeadlock, {"all ", queue.buffers, " buffers of the queue are in use"});
}

void Enqueue(const Call& call, int number, const Local& tensor) {
  Allocator& allocator = OpenAllocator(call);
  Allocator::Queue& queue = QueueOf(allocator, number);
  Allocator::Buffer& buffer = TakenBuffer(allocator, number, tensor);
  if (static_cast<int>(queue.waiting.size()) == queue.depth) {
    Fail(Rule::kQueue, {"the queue is full: its depth is ", queue.depth});
  }
  Signal(call, buffer, queue.filled);
  buffer.state = State::kQueued;
  queue.waiting.push_back(tensor.buffer);
}

Local Dequeue(const Call& call, int number) {
  Allocator& allocator = OpenAllocator(call);
  Allocator::Queue& queue = QueueOf(allocator, number);
  if (queue.waiting.empty()) Fail(Rule::kQueue, {"the queue is empty"});
  Allocator::Buffer& buffer = allocator.buffers[queue.waiting.front()];
  queue.waiting.erase(queue.waiting.begin());
  AwaitSignal(call, buffer, queue.filled);
  buffer.state = State::kTaken;
  return buffer.tensor;
}

void ReturnBuffer(const Call& call, int number, const Local& tensor) {
  Allocator& allocator = OpenAllocator(call);
  const HardEvent drained = QueueOf(allocator, number).drained;
  Allocator::Buffer& buffer = TakenBuffer(allocator, number, tensor);
  Signal(call, buffer, drained);
  buffer.state = State::kFree;
}

}  // namespace ascend_ops::sim
