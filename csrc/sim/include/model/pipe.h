// Flags and barriers, within a core and between cores.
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
  ASCEND_SIM_EVENTS(MTE1, MTE3),
  ASCEND_SIM_EVENTS(MTE3, FIX),
  ASCEND_SIM_EVENTS(MTE1, V),  // For older chips, as is the next.
  ASCEND_SIM_EVENTS(M, V),
#undef ASCEND_SIM_EVENTS
  V_V = PIPE_V * 8 + PIPE_V,
  FIX_FIX = PIPE_FIX * 8 + PIPE_FIX,
  M_S = PIPE_M * 8 + PIPE_S,
  FIX_S = PIPE_FIX * 8 + PIPE_S,
};

enum class MemDsbT { ALL, DDR, UB, SEQ };

using TEventID = int8_t;

}  // namespace AscendC

namespace ascend_ops::sim {

void RaiseFlag(const Call& call, AscendC::HardEvent event, int id);
void AwaitFlag(const Call& call, AscendC::HardEvent event, int id);
void Barrier(const Call& call, pipe_t pipe);
void RaiseCrossCoreFlag(const Call& call, int mode, pipe_t pipe, int id);
void AwaitCrossCoreFlag(const Call& call, int id);
void SyncVectorCores(const Call& call);
void SyncAllCores(const Call& call);
void ScalarBarrier(const Call& call, AscendC::MemDsbT memory);
void ResetCoreState(const Call& call);

struct Workspaces {
  Global shared;
  Local scratch;
};
void SyncInSoftware(const Call& call, const Workspaces&, int cores);
void PostSignal(const Call& call, const Workspaces&, int block, int event, bool vectors_only);
void AwaitSignal(const Call& call, const Workspaces&, int block, int event, bool vectors_only);
void OpenRelay(const Call& call, const Workspaces&);
void AwaitRelay(const Call& call, const Workspaces&);
void PassRelay(const Call& call, const Workspaces&);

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
  (kVectorCoresOnly ? sim::SyncVectorCores : sim::SyncAllCores)({"SyncAll", site});
}

// The calls from here to NotifyNextBlock signal through `shared`, which is in global memory.
template <bool kVectorCoresOnly = true>
void SyncAll(const GlobalTensor<int32_t>& shared, const LocalTensor<int32_t>& scratch,
             int32_t cores = 0, sim::Site site = sim::Here()) {
  static_assert(kVectorCoresOnly, "the form with workspaces is for vector cores only");
  sim::SyncInSoftware({"SyncAll", site}, {shared.view(), scratch.view()}, cores);
}

#define ASCEND_SIM_MAILBOX(Name, Run)                                                         \
  template <bool kVectorCoresOnly = true>                                                     \
  void Name(const GlobalTensor<int32_t>& shared, const LocalTensor<int32_t>& scratch,         \
            int32_t block, int32_t event, sim::Site site = sim::Here()) {                     \
    sim::Run({#Name, site}, {shared.view(), scratch.view()}, block, event, kVectorCoresOnly); \
  }
#define ASCEND_SIM_RELAY(Name, Run)                                                          \
  inline void Name(const GlobalTensor<int32_t>& shared, const LocalTensor<int32_t>& scratch, \
                   sim::Site site = sim::Here()) {                                           \
    sim::Run({#Name, site}, {shared.view(), scratch.view()});                                \
  }
ASCEND_SIM_MAILBOX(IBSet, PostSignal)
ASCEND_SIM_MAILBOX(IBWait, AwaitSignal)
ASCEND_SIM_RELAY(InitDetermineComputeWorkspace, OpenRelay)
ASCEND_SIM_RELAY(WaitPreBlock, AwaitRelay)
ASCEND_SIM_RELAY(NotifyNextBlock, PassRelay)
#undef ASCEND_SIM_MAILBOX
#undef ASCEND_SIM_RELAY

template <MemDsbT kMemory>
void DataSyncBarrier(sim::Site site = sim::Here()) {
  sim::ScalarBarrier({"DataSyncBarrier", site}, kMemory);
}

template <pipe_t kFrom, pipe_t kTo>
struct TQueSync {
  void SetFlag(TEventID id, sim::Site site = sim::Here()) {
    AscendC::SetFlag<HardEvent(kFrom * 8 + kTo)>(id, site);
  }
  void WaitFlag(TEventID id, sim::Site site = sim::Here()) {
    AscendC::WaitFlag<HardEvent(kFrom * 8 + kTo)>(id, site);
  }
};

inline void InitSocState(sim::Site site = sim::Here()) {
  sim::ResetCoreState({"InitSocState", site});
}

// Outside a SuperKernel these have no effect.
template <bool = false>
void WaitPreTaskEnd() {}
template <pipe_t = PIPE_MTE3, pipe_t = PIPE_FIX, bool = false>
void SetNextTaskStart() {}

}  // namespace AscendC
