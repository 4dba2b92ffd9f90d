// Buffers, queues, flags and barriers.
#pragma once

#include "model/tensor.h"

enum pipe_t : uint8_t {
  PIPE_S,
  PIPE_V,
  PIPE_M,
  PIPE_MTE1,
  PIPE_MTE2,
  PIPE_MTE3,
  PIPE_FIX,
  PIPE_ALL
};
enum event_t : int {
  EVENT_ID0,
  EVENT_ID1,
  EVENT_ID2,
  EVENT_ID3,
  EVENT_ID4,
  EVENT_ID5,
  EVENT_ID6,
  EVENT_ID7,
};

namespace AscendC {

// The pipe that sets the flag, times 8, plus the pipe that waits for it.
enum class HardEvent : uint8_t {
#define ASCEND_SIM_EVENTS(A, B) A##_##B = PIPE_##A * 8 + PIPE_##B, B##_##A = PIPE_##B * 8 + PIPE_##A
  ASCEND_SIM_EVENTS(MTE2, V),
  ASCEND_SIM_EVENTS(MTE3, V),
  ASCEND_SIM_EVENTS(MTE2, MTE3),
  ASCEND_SIM_EVENTS(S, V),
  ASCEND_SIM_EVENTS(S, MTE2),
  ASCEND_SIM_EVENTS(S, MTE3),
  ASCEND_SIM_EVENTS(MTE2, MTE1),
  ASCEND_SIM_EVENTS(MTE1, M),
  ASCEND_SIM_EVENTS(MTE2, M),
  ASCEND_SIM_EVENTS(M, FIX),
  ASCEND_SIM_EVENTS(MTE2, FIX),
  ASCEND_SIM_EVENTS(MTE1, FIX),
#undef ASCEND_SIM_EVENTS
  M_S = PIPE_M * 8 + PIPE_S,
  FIX_S = PIPE_FIX * 8 + PIPE_S,
};

using TEventID = int8_t;
class TPipe;

}  // namespace AscendC

namespace ascend_ops::sim {

void RaiseFlag(const Call& call, AscendC::HardEvent event, int id);
void AwaitFlag(const Call& call, AscendC::HardEvent event, int id);
void Barrier(const Call& call, pipe_t pipe);
void RaiseCrossCoreFlag(const Call& call, int mode, pipe_t pipe, int id);
void AwaitCrossCoreFlag(const Call& call, int id);
void SyncVectorCores(const Call& call);
void ResetCoreState(const Call& call);

// The state of a TPipe and of its queues belongs to the running core. Queues go by number.
void OpenPipe(const Call& call, AscendC::TPipe* pipe);
void ResetPipe(const Call& call);
void ClosePipe(const Call& call, const AscendC::TPipe* pipe);
AscendC::TPipe* CurrentPipe(const Call& call);
int FreeEventId(const Call& call, AscendC::HardEvent event, bool reserve);
void ReleaseEventId(const Call& call, AscendC::HardEvent event, int id);
Local NewBuffer(const Call& call, AscendC::TPosition position, int64_t bytes);
Local PartOfBuffer(const Call& call, const Local& buffer, int64_t offset, int64_t bytes);
int NewQueue(const Call& call, AscendC::TPosition from, AscendC::TPosition to, int depth,
             int64_t buffers, int64_t bytes);
Local TakeBuffer(const Call& call, int queue);
void Enqueue(const Call& call, int queue, const Local& tensor);
Local Dequeue(const Call& call, int queue);
void ReturnBuffer(const Call& call, int queue, const Local& tensor);

// The path of the data that a TQue at `position` carries.
constexpr AscendC::TPosition QueueSource(AscendC::TPosition position) {
  using P = AscendC::TPosition;
  if (position == P::A2) return P::A1;
  if (position == P::B2) return P::B1;
  return position == P::VECOUT || position == P::CO1 ? position : P::GM;
}

constexpr AscendC::TPosition QueueDestination(AscendC::TPosition position) {
  return QueueSource(position) == position ? AscendC::TPosition::GM : position;
}

}  // namespace ascend_ops::sim

namespace AscendC {

template <HardEvent kEvent>
void SetFlag(int32_t id, sim::Site site = sim::Here()) {
  sim::RaiseFlag({"SetFlag", site}, kEvent, id);
}

template <HardEvent kEvent>
void WaitFlag(int32_t id, sim::Site site = sim::Here()) {
  sim::AwaitFlag({"WaitFlag", site}, kEvent, id);
}

template <pipe_t kPipe>
void PipeBarrier(sim::Site site = sim::Here()) {
  sim::Barrier({"PipeBarrier", site}, kPipe);
}

template <uint8_t kMode, pipe_t kPipe>
void CrossCoreSetFlag(int32_t id, sim::Site site = sim::Here()) {
  sim::RaiseCrossCoreFlag({"CrossCoreSetFlag", site}, kMode, kPipe, id);
}

// An A2 ignores both template arguments: the wait stops all issue.
template <uint8_t = 0, pipe_t = PIPE_S>
void CrossCoreWaitFlag(int32_t id, sim::Site site = sim::Here()) {
  sim::AwaitCrossCoreFlag({"CrossCoreWaitFlag", site}, id);
}

template <bool kVectorCoresOnly = true>
void SyncAll(sim::Site site = sim::Here()) {
  static_assert(kVectorCoresOnly, "the host model has SyncAll for vector cores only");
  sim::SyncVectorCores({"SyncAll", site});
}

inline void InitSocState(sim::Site site = sim::Here()) {
  sim::ResetCoreState({"InitSocState", site});
}

template <TPosition kFrom, TPosition kTo, int32_t kDepth>
class TQueBind {
  static_assert(kDepth > 0, "the host model has no in-place queues");

 public:
  template <typename T>
  LocalTensor<T> AllocTensor(sim::Site site = sim::Here()) {
    return LocalTensor<T>(sim::TakeBuffer({"AllocTensor", site}, number_));
  }
  template <typename T>
  bool EnQue(const LocalTensor<T>& tensor, sim::Site site = sim::Here()) {
    sim::Enqueue({"EnQue", site}, number_, tensor.view());
    return true;
  }
  template <typename T>
  LocalTensor<T> DeQue(sim::Site site = sim::Here()) {
    return LocalTensor<T>(sim::Dequeue({"DeQue", site}, number_));
  }
  template <typename T>
  void FreeTensor(LocalTensor<T>& tensor, sim::Site site = sim::Here()) {
    sim::ReturnBuffer({"FreeTensor", site}, number_, tensor.view());
  }

 private:
  friend class TPipe;
  int number_ = -1;
};

template <TPosition kPosition, int32_t kDepth>
class TQue
    : public TQueBind<sim::QueueSource(kPosition), sim::QueueDestination(kPosition), kDepth> {};

template <TPosition kPosition = TPosition::VECCALC>
class TBuf {
 public:
  template <typename T>
  LocalTensor<T> Get() {
    return LocalTensor<T>(view_);
  }
  template <typename T>
  LocalTensor<T> Get(int64_t count, sim::Site site = sim::Here()) {
    return LocalTensor<T>(sim::PartOfBuffer({"Get", site}, view_, 0, count * sizeof(T)));
  }
  template <typename T>
  LocalTensor<T> GetWithOffset(int64_t count, int64_t offset, sim::Site site = sim::Here()) {
    const sim::Call call{"GetWithOffset", site};
    return LocalTensor<T>(sim::PartOfBuffer(call, view_, offset, count * sizeof(T)));
  }

 private:
  friend class TPipe;
  sim::Local view_;
};

class TPipe {
 public:
  TPipe(sim::Site site = sim::Here()) : site_(site) { sim::OpenPipe({"TPipe", site}, this); }
  TPipe(const TPipe&) = delete;
  TPipe& operator=(const TPipe&) = delete;
  ~TPipe() noexcept(false) { Destroy(site_); }

  template <TPosition kFrom, TPosition kTo, int32_t kDepth>
  bool InitBuffer(TQueBind<kFrom, kTo, kDepth>& queue, int64_t buffers, int64_t bytes,
                  sim::Site site = sim::Here()) {
    queue.number_ = sim::NewQueue({"InitBuffer", site}, kFrom, kTo, kDepth, buffers, bytes);
    return true;
  }
  template <TPosition kPosition>
  bool InitBuffer(TBuf<kPosition>& buffer, int64_t bytes, sim::Site site = sim::Here()) {
    buffer.view_ = sim::NewBuffer({"InitBuffer", site}, kPosition, bytes);
    return true;
  }

  // FetchEventID reserves nothing, so two calls give the same id.
  TEventID FetchEventID(HardEvent event, sim::Site site = sim::Here()) {
    return sim::FreeEventId({"FetchEventID", site}, event, false);
  }
  template <HardEvent kEvent>
  TEventID FetchEventID(sim::Site site = sim::Here()) {
    return FetchEventID(kEvent, site);
  }
  template <HardEvent kEvent>
  TEventID AllocEventID(sim::Site site = sim::Here()) {
    return sim::FreeEventId({"AllocEventID", site}, kEvent, true);
  }
  template <HardEvent kEvent>
  void ReleaseEventID(TEventID id, sim::Site site = sim::Here()) {
    sim::ReleaseEventId({"ReleaseEventID", site}, kEvent, id);
  }

  void Reset(sim::Site site = sim::Here()) { sim::ResetPipe({"Reset", site}); }
  void Destroy(sim::Site site = sim::Here()) { sim::ClosePipe({"~TPipe", site}, this); }

 private:
  sim::Site site_;
};

}  // namespace AscendC

inline AscendC::TPipe* GetTPipePtr(ascend_ops::sim::Site site = ascend_ops::sim::Here()) {
  return ascend_ops::sim::CurrentPipe({"GetTPipePtr", site});
}
