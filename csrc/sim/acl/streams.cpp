// Streams, which run nothing until somebody waits, and the launch of a kernel on one.
#include <utility>

#include "sim/acl/state.h"

namespace ascend_ops::acl {
namespace {

// One thread runs work at a time. It is taken before the state's mutex.
std::recursive_mutex& engine = *new std::recursive_mutex;

std::vector<std::shared_ptr<Stream>> StreamsOf(int card) {
  std::vector<std::shared_ptr<Stream>> streams;
  for (const auto& [handle, stream] : state.streams.live) {
    if (stream->card == card) streams.push_back(stream);
  }
  return streams;
}

void RunKernel(const Kernel& kernel, const std::string& name, int card, Cores limits) {
  Resources resources{limits[ACL_RT_DEV_RES_CUBE_CORE], limits[ACL_RT_DEV_RES_VECTOR_CORE],
                      kL2Bytes};
  std::unique_lock lock(state.mutex);
  for (const auto& [start, block] : state.memory) {
    if (block.card == card) resources.memory.push_back({start, block.bytes});
  }
  lock.unlock();
  const std::string fault = kernel(resources);
  lock.lock();
  if (!fault.empty()) Fault(card, "kernel " + name + ": " + fault);
}

}  // namespace

std::shared_ptr<Stream> StreamAt(aclrtStream handle) {
  return handle ? state.streams[handle] : state.cards[CurrentCard()].default_stream;
}

std::shared_ptr<Stream> CurrentCardsStream(aclrtStream handle) {
  auto stream = StreamAt(handle);
  Require(stream->card == CurrentCard(),
          "the stream is card " + std::to_string(stream->card) + "'s, but card " +
              std::to_string(CurrentCard()) + " is current",
          ACL_ERROR_RT_STREAM_CONTEXT);
  return stream;
}

void Submit(Stream& stream, Work work) {
  if (stream.capture) return stream.capture->work.push_back(std::move(work));
  stream.queued.push_back(std::move(work));
  ++stream.submitted;
}

void RunUntil(Stream& stream, uint64_t position) {
  if (stream.finished >= position) return;
  state.mutex.unlock();
  const std::lock_guard running(engine);
  state.mutex.lock();
  while (stream.finished < position && !stream.queued.empty()) {
    Work work = std::move(stream.queued.front());
    stream.queued.pop_front();
    state.mutex.unlock();
    std::exchange(work, nullptr)();  // What it owns is destroyed without the mutex too.
    state.mutex.lock();
    ++stream.finished;
  }
}

void Wait(Stream& stream) {
  Require(!stream.capture, "a stream cannot be waited for during its capture",
          ACL_ERROR_RT_STREAM_CAPTURED);
  RunUntil(stream, stream.submitted);
  ReportFault(stream.card);
}

void WaitForCard(int card) {
  const auto streams = StreamsOf(card);
  for (const auto& stream : streams) RunUntil(*stream, stream->submitted);
  for (const auto& stream : streams) Wait(*stream);
}

void Launch(aclrtStream handle, const char* name, Kernel kernel) {
  Guarded(name, [&] {
    Stream& stream = *CurrentCardsStream(handle);
    Submit(stream, [kernel = std::move(kernel), name = std::string(name), card = stream.card,
                    limits = LimitsOf(stream)] { RunKernel(kernel, name, card, limits); });
  });
}

std::vector<std::string> Finish() {
  const std::lock_guard lock(state.mutex);
  for (int card = 0; card < kCards; ++card) {
    for (const auto& stream : StreamsOf(card)) RunUntil(*stream, stream->submitted);
  }
  return state.faults;
}

}  // namespace ascend_ops::acl

using namespace ascend_ops::acl;

aclError aclrtCreateStream(aclrtStream* stream) {
  return Guarded(__func__, [&] {
    *stream = state.streams.Add(std::make_shared<Stream>(Stream{CurrentCard()}));
  });
}

aclError aclrtCreateStreamWithConfig(aclrtStream* stream, uint32_t, uint32_t) {
  return aclrtCreateStream(stream);
}

aclError aclrtDestroyStream(aclrtStream handle) {
  return Guarded(__func__, [&] {
    const auto stream = state.streams[handle];
    state.streams.Remove(handle);
    Wait(*stream);
  });
}

// Work is not ready when it is first asked for. A second query runs it, so that polling ends.
aclError aclrtStreamQuery(aclrtStream handle, aclrtStreamStatus* status) {
  return Guarded(__func__, [&] {
    const auto stream = StreamAt(handle);
    RunUntil(*stream, std::exchange(stream->polled, stream->submitted));
    const bool done = stream->finished == stream->submitted;
    *status = done ? ACL_STREAM_STATUS_COMPLETE : ACL_STREAM_STATUS_NOT_READY;
  });
}

aclError aclrtSynchronizeStream(aclrtStream stream) {
  return Guarded(__func__, [&] { Wait(*StreamAt(stream)); });
}

aclError aclrtSynchronizeStreamWithTimeout(aclrtStream stream, int32_t) {
  return aclrtSynchronizeStream(stream);
}

aclError aclrtSynchronizeDevice() {
  return Guarded(__func__, [] { WaitForCard(CurrentCard()); });
}

aclError aclrtSynchronizeDeviceWithTimeout(int32_t) { return aclrtSynchronizeDevice(); }
