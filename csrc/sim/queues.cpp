// A TPipe's life, its event ids, and the flags behind its queues.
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

// For a queue of scratch buffers, which orders nothing.
constexpr HardEvent kNoEvent{PIPE_S * 8 + PIPE_S};

// The event that passes a filled buffer to its consumer.
HardEvent FilledEvent(TPosition from, TPosition to) {
  using P = TPosition;
  if (from == P::GM && to == P::VECIN) return HardEvent::MTE2_V;
  if (from == P::VECOUT && to == P::GM) return HardEvent::V_MTE3;
  if (from == P::VECIN && to == P::VECOUT) return HardEvent::MTE2_MTE3;
  if (from == P::GM && (to == P::A1 || to == P::B1 || to == P::C1)) return HardEvent::MTE2_MTE1;
  if ((from == P::A1 && to == P::A2) || (from == P::B1 && to == P::B2) ||
      (from == P::C1 && to == P::C2))
    return HardEvent::MTE1_M;
  if (from == P::GM && to == P::VECCALC) return kNoEvent;
  if (from == P::CO1 && to == P::GM) return HardEvent::M_FIX;
  Fail(Rule::kPlacement, {"no queue runs between these positions"});
}

HardEvent Reversed(HardEvent event) {
  const int code = static_cast<int>(event);
  return static_cast<HardEvent>(code % 8 * 8 + code / 8);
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

Allocator& EnterQueueCall(const Call& call) {
  Allocator& allocator = OpenAllocator(call);
  RunningCore().scalar_cycles += kQueueCallCycles;
  return allocator;
}

void SetEvent(const Call& call, Allocator::Buffer& buffer, HardEvent event) {
  if (event == kNoEvent) return;
  buffer.event_id = FreeEventId(call, event, true);
  RaiseFlag(call, event, buffer.event_id);
}

void AwaitEvent(const Call& call, Allocator::Buffer& buffer, HardEvent event) {
  if (buffer.event_id < 0) return;
  AwaitFlag(call, event, buffer.event_id);
  ReleaseEventId(call, event, buffer.event_id);
  buffer.event_id = -1;
}

}  // namespace

void Drain(const Call& call, Allocator& allocator, Allocator::Buffer& buffer) {
  if (buffer.state == State::kFree)
    AwaitEvent(call, buffer, allocator.queues[buffer.queue].drained);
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
  for (Allocator::Buffer& buffer : allocator.buffers) Drain(call, allocator, buffer);
  allocator.first_live_pool = allocator.pools.size();
  allocator.pipe_buffers = 0;
  allocator.first_live_buffer = allocator.buffers.size();
  allocator.used = {};
  allocator.shared.clear();
}

void ClosePipe(const Call& call, const AscendC::TPipe* pipe, bool barrier) {
  if (std::uncaught_exceptions() || RunningCore().allocator.pipe != pipe) return;
  Core& core = Enter(call);
  // CATLASS takes each memory as one TBuf, destroys the TPipe, and goes on using them.
  std::vector<Allocator::Buffer>& buffers = core.allocator.buffers;
  for (size_t i = core.allocator.first_live_buffer; i < buffers.size(); ++i) {
    if (core.chip.grid.compiler_sync && buffers[i].queue < 0) buffers[i].state = State::kKept;
  }
  ResetPipe(call);
  for (int id = 0; core.id.cube && id < kMatmulFlags; ++id) core.AwaitFlag(HardEvent::M_MTE1, id);
  if (barrier) core.Barrier(PIPE_ALL);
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
  if (!(reserved >> id & 1)) FailUnlessWaived(Rule::kFlag, {"event id ", id, " was not allocated"});
  reserved &= ~(1 << id);
}

int NewQueue(const Call& call, TPosition from, TPosition to, int depth, int64_t buffers) {
  Allocator& allocator = OpenAllocator(call);
  CheckField("the number of buffers", buffers, 1, kEventIds);
  const HardEvent filled = FilledEvent(from, to);
  allocator.queues.push_back({filled, Reversed(filled), MemoryAt(to == TPosition::GM ? from : to),
                              depth ? depth : static_cast<int>(buffers),
                              static_cast<int>(allocator.buffers.size())});
  return allocator.queues.size() - 1;
}

void FillQueue(const Call& call, int number, int pool, int64_t buffers, int64_t bytes) {
  Allocator& allocator = OpenAllocator(call);
  Allocator::Queue& queue = QueueOf(allocator, number);
  if (queue.first_buffer + queue.buffers != static_cast<int>(allocator.buffers.size())) {
    Fail(Rule::kUndocumented, {"the host model needs a queue's buffers set up one after another"});
  }
  for (; buffers; --buffers, ++queue.buffers)
    AddBuffer(allocator, pool, queue.memory, bytes, number);
}

int QueuedCount(const Call& call, int queue) {
  return QueueOf(OpenAllocator(call), queue).waiting.size();
}

bool HasFreeBuffer(const Call& call, int number) {
  Allocator& allocator = OpenAllocator(call);
  const Allocator::Queue& queue = QueueOf(allocator, number);
  const auto first = allocator.buffers.begin() + queue.first_buffer;
  return std::any_of(first, first + queue.buffers,
                     [](const auto& each) { return each.state == State::kFree; });
}

void DrainQueue(const Call& call, int number) {
  Allocator& allocator = OpenAllocator(call);
  const Allocator::Queue& queue = QueueOf(allocator, number);
  for (int i = 0; i < queue.buffers; ++i)
    Drain(call, allocator, allocator.buffers[queue.first_buffer + i]);
}

Local TakeBuffer(const Call& call, int number) {
  Allocator& allocator = EnterQueueCall(call);
  Allocator::Queue& queue = QueueOf(allocator, number);
  for (int tried = 0; tried < queue.buffers; ++tried) {
    Allocator::Buffer& buffer = allocator.buffers[queue.first_buffer + queue.cursor];
    queue.cursor = (queue.cursor + 1) % queue.buffers;
    if (buffer.state != State::kFree) continue;
    AwaitEvent(call, buffer, queue.drained);
    buffer.state = State::kTaken;
    RunningCore().Poison(buffer.tensor);
    return buffer.tensor;
  }
  Fail(Rule::kDeadlock, {"all ", queue.buffers, " buffers of the queue are in use"});
}

void Enqueue(const Call& call, int number, const Local& tensor, const Path* path) {
  Allocator& allocator = EnterQueueCall(call);
  Allocator::Queue& queue = QueueOf(allocator, number);
  Allocator::Buffer& buffer = TakenBuffer(allocator, number, tensor);
  if (static_cast<int>(queue.waiting.size()) == queue.depth) {
    FailUnlessWaived(Rule::kQueue, {"the queue is full: its depth is ", queue.depth});
  }
  SetEvent(call, buffer, path ? FilledEvent(path->from, path->to) : queue.filled);
  buffer.state = State::kQueued;
  queue.waiting.push_back(tensor.buffer);
}

Local Dequeue(const Call& call, int number, const Local* wanted, const Path* path) {
  Allocator& allocator = EnterQueueCall(call);
  Allocator::Queue& queue = QueueOf(allocator, number);
  if (queue.waiting.empty()) Fail(Rule::kQueue, {"the queue is empty"});
  const auto next = wanted ? std::find(queue.waiting.begin(), queue.waiting.end(), wanted->buffer)
                           : queue.waiting.begin();
  if (next == queue.waiting.end()) Fail(Rule::kQueue, {"the tensor is not in the queue"});
  Allocator::Buffer& buffer = allocator.buffers[*next];
  queue.waiting.erase(next);
  AwaitEvent(call, buffer, path ? FilledEvent(path->from, path->to) : queue.filled);
  buffer.state = State::kTaken;
  return buffer.tensor;
}

void ReturnBuffer(const Call& call, int number, const Local& tensor) {
  Allocator& allocator = EnterQueueCall(call);
  const HardEvent drained = QueueOf(allocator, number).drained;
  Allocator::Buffer& buffer = TakenBuffer(allocator, number, tensor);
  SetEvent(call, buffer, drained);
  buffer.state = State::kFree;
}

}  // namespace ascend_ops::sim
