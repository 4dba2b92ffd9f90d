// Events, and graphs, which other streams join by waiting for an event.
#include <cstdio>
#include <utility>

#include "sim/acl/state.h"

namespace ascend_ops::acl {
namespace {

bool Reached(const Mark* mark) { return !mark || mark->stream->finished >= mark->position; }

std::shared_ptr<Mark> MarkOutsideCapture(aclrtEvent event) {
  auto mark = state.events[event]->mark;
  Require(!mark || !mark->capture, "the event was recorded during a capture",
          ACL_ERROR_RT_STREAM_CAPTURED);
  return mark;
}

bool BeingCaptured(const std::shared_ptr<Graph>& graph) {
  for (const auto& [handle, stream] : state.streams.live) {
    if (stream->capture == graph) return true;
  }
  return false;
}

}  // namespace
}  // namespace ascend_ops::acl

using namespace ascend_ops::acl;

aclError aclrtCreateEvent(aclrtEvent* event) {
  return Guarded(__func__, [&] { *event = state.events.Add(std::make_shared<Event>()); });
}

aclError aclrtCreateEventWithFlag(aclrtEvent* event, uint32_t) { return aclrtCreateEvent(event); }
aclError aclrtCreateEventExWithFlag(aclrtEvent* event, uint32_t) { return aclrtCreateEvent(event); }

aclError aclrtDestroyEvent(aclrtEvent event) {
  return Guarded(__func__, [&] { state.events.Remove(event); });
}

aclError aclrtRecordEvent(aclrtEvent event, aclrtStream handle) {
  return Guarded(__func__, [&] {
    const auto stream = CurrentCardsStream(handle);
    const auto mark = std::make_shared<Mark>(Mark{stream, stream->submitted + 1, stream->capture});
    state.events[event]->mark = mark;
    if (!mark->capture)
      Submit(*stream, [mark] { mark->reached = std::chrono::steady_clock::now(); });
  });
}

aclError aclrtResetEvent(aclrtEvent event, aclrtStream) {
  return Guarded(__func__, [&] { state.events[event]->mark = nullptr; });
}

aclError aclrtStreamWaitEvent(aclrtStream handle, aclrtEvent event) {
  return Guarded(__func__, [&] {
    const auto stream = StreamAt(handle);
    const auto mark = state.events[event]->mark;
    if (!mark) return;
    if (mark->capture) {
      Require(
          BeingCaptured(mark->capture) && (!stream->capture || stream->capture == mark->capture),
          "the event belongs to another capture", ACL_ERROR_RT_STREAM_CAPTURED);
      stream->capture = mark->capture;
      return;
    }
    Require(!stream->capture, "a captured stream cannot wait for an event from outside its capture",
            ACL_ERROR_RT_STREAM_CAPTURED);
    Submit(*stream, [mark] {
      const std::lock_guard lock(state.mutex);
      RunUntil(*mark->stream, mark->position);
    });
  });
}

// An event is not ready when it is first asked for. A second query runs it, so that polling ends.
aclError aclrtQueryEventStatus(aclrtEvent event, aclrtEventRecordedStatus* status) {
  return Guarded(__func__, [&] {
    const auto mark = MarkOutsideCapture(event);
    if (mark && std::exchange(mark->polled, true)) RunUntil(*mark->stream, mark->position);
    *status = Reached(mark.get()) ? ACL_EVENT_RECORDED_STATUS_COMPLETE
                                  : ACL_EVENT_RECORDED_STATUS_NOT_READY;
  });
}

aclError aclrtSynchronizeEvent(aclrtEvent event) {
  return Guarded(__func__, [&] {
    if (const auto mark = MarkOutsideCapture(event)) {
      RunUntil(*mark->stream, mark->position);
      ReportFault(mark->stream->card);
    }
  });
}

aclError aclrtEventElapsedTime(float* milliseconds, aclrtEvent start, aclrtEvent end) {
  return Guarded(__func__, [&] {
    const auto from = MarkOutsideCapture(start), to = MarkOutsideCapture(end);
    Require(from && to && Reached(from.get()) && Reached(to.get()),
            "both events must be recorded and waited for");
    *milliseconds = std::chrono::duration<float, std::milli>(to->reached - from->reached).count();
  });
}

aclError aclmdlRICaptureBegin(aclrtStream handle, aclmdlRICaptureMode) {
  return Guarded(__func__, [&] {
    Require(handle, "the default stream cannot be captured");
    const auto stream = CurrentCardsStream(handle);
    Require(!stream->capture, "the stream is being captured already", ACL_ERROR_RT_STREAM_CAPTURED);
    stream->capture = std::make_shared<Graph>(Graph{stream->card});
    state.graphs.Add(stream->capture);
  });
}

aclError aclmdlRICaptureGetInfo(aclrtStream handle, aclmdlRICaptureStatus* status,
                                aclmdlRI* graph) {
  return Guarded(__func__, [&] {
    Graph* capture = StreamAt(handle)->capture.get();
    if (graph) *graph = capture;
    if (status)
      *status = capture ? ACL_MODEL_RI_CAPTURE_STATUS_ACTIVE : ACL_MODEL_RI_CAPTURE_STATUS_NONE;
  });
}

aclError aclmdlRICaptureEnd(aclrtStream handle, aclmdlRI* graph) {
  return Guarded(__func__, [&] {
    const auto capture = StreamAt(handle)->capture;
    Require(capture != nullptr, "the stream is not being captured");
    for (const auto& [other, stream] : state.streams.live) {
      if (stream->capture == capture) stream->capture = nullptr;
    }
    *graph = capture.get();
  });
}

aclError aclmdlRIExecuteAsync(aclmdlRI handle, aclrtStream stream) {
  return Guarded(__func__, [&] {
    const auto graph = state.graphs[handle];
    Require(!BeingCaptured(graph), "its capture has not ended", ACL_ERROR_RT_STREAM_CAPTURED);
    Require(graph->card == CurrentCard(), "the graph is another card's",
            ACL_ERROR_RT_STREAM_CONTEXT);
    Submit(*CurrentCardsStream(stream), [graph] {
      for (const Work& work : graph->work) work();
    });
  });
}

aclError aclmdlRIDebugJsonPrint(aclmdlRI graph, const char* path, uint32_t) {
  return Guarded(__func__, [&] {
    const size_t tasks = state.graphs[graph]->work.size();
    std::FILE* file = std::fopen(path, "w");
    Require(file, "the file cannot be written");
    std::fprintf(file, "{\"tasks\": %zu}\n", tasks);
    Require(std::fclose(file) == 0, "the file cannot be written");
  });
}

aclError aclmdlRIDestroy(aclmdlRI graph) {
  return Guarded(__func__, [&] { state.graphs.Remove(graph); });
}
