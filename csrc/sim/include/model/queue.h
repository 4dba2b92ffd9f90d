// The two ways to divide a core's memories: TPipe with its queues and pools, and LocalMemAllocator.
#pragma once

#include "model/pipe.h"

namespace AscendC {

class TPipe;

}  // namespace AscendC

namespace ascend_ops::sim {

// The state of a TPipe and of its queues belongs to the running core. Queues and pools go by
// number, and pool kWholePipe is the TPipe itself.
constexpr int kWholePipe = -1;
constexpr int kUnset = -2;
void OpenPipe(const Call& call, AscendC::TPipe* pipe);
void ResetPipe(const Call& call);
void ClosePipe(const Call& call, const AscendC::TPipe* pipe, bool barrier);
AscendC::TPipe* CurrentPipe(const Call& call);
int FreeEventId(const Call& call, AscendC::HardEvent event, bool reserve);
void ReleaseEventId(const Call& call, AscendC::HardEvent event, int id);
int NewPool(const Call& call, int parent, AscendC::TPosition position, int64_t bytes,
            int max_buffers, const int* shared);
void ResetPool(const Call& call, int pool);
int64_t PoolCursor(const Call& call, int pool);
void MovePoolCursor(const Call& call, int pool, int64_t address);
Local NewBuffer(const Call& call, int pool, AscendC::TPosition position, int64_t bytes);
Local BufferOf(const Call& call, AscendC::TBufHandle handle);
// What no buffer has taken of UB.
Local SpareBuffer(const Call& call, AscendC::TPosition position);
Local PartOfBuffer(const Call& call, const Local& buffer, int64_t offset, int64_t bytes);
int NewQueue(const Call& call, AscendC::TPosition from, AscendC::TPosition to, int depth,
             int64_t buffers);
void FillQueue(const Call& call, int queue, int pool, int64_t buffers, int64_t bytes);
// The leg that a buffer is on, for a queue that keeps it from VECIN through to VECOUT.
struct Path {
  AscendC::TPosition from, to;
};
Local TakeBuffer(const Call& call, int queue);
void Enqueue(const Call& call, int queue, const Local& tensor, const Path* path = nullptr);
// An in-place queue names the tensor that it wants.
Local Dequeue(const Call& call, int queue, const Local* wanted = nullptr,
              const Path* path = nullptr);
int QueuedCount(const Call& call, int queue);
bool HasFreeBuffer(const Call& call, int queue);
void DrainQueue(const Call& call, int queue);
void OpenAllocatorOf(const Call& call, AscendC::TPosition position);
void CheckSameMemory(const Call& call, AscendC::TPosition position, AscendC::TPosition expected);
void ReturnBuffer(const Call& call, int queue, const Local& tensor);

class Pool;

// The path of the data that a TQue at `position` carries.
constexpr AscendC::TPosition QueueSource(AscendC::TPosition position) {
  using P = AscendC::TPosition;
  if (position == P::A2) return P::A1;
  if (position == P::B2) return P::B1;
  if (position == P::C2) return P::C1;
  return position == P::VECOUT || position == P::CO1 ? position : P::GM;
}

constexpr AscendC::TPosition QueueDestination(AscendC::TPosition position) {
  return QueueSource(position) == position ? AscendC::TPosition::GM : position;
}

}  // namespace ascend_ops::sim

namespace AscendC {

template <TPosition kFrom, TPosition kTo, int32_t kDepth, auto = 0>
class TQueBind {
 public:
  template <typename T>
  LocalTensor<T> AllocTensor(sim::Site site = sim::Here()) {
    static_assert(kDepth > 0, "a queue of depth 0 has only the in-place form");
    return LocalTensor<T>(sim::TakeBuffer({"AllocTensor", site}, number_));
  }
  template <typename T>
  void AllocTensor(LocalTensor<T>& tensor, sim::Site site = sim::Here()) {
    static_assert(kDepth == 0, "the in-place form needs a depth of 0");
    tensor = LocalTensor<T>(sim::TakeBuffer({"AllocTensor", site}, number_));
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
  void DeQue(LocalTensor<T>& tensor, sim::Site site = sim::Here()) {
    static_assert(kDepth == 0, "the in-place form needs a depth of 0");
    const sim::Local wanted = tensor.view();
    sim::Dequeue({"DeQue", site}, number_, &wanted);
  }
  template <TPosition kLegFrom, TPosition kLegTo, typename T>
  bool EnQue(const LocalTensor<T>& tensor, sim::Site site = sim::Here()) {
    const sim::Path path{kLegFrom, kLegTo};
    sim::Enqueue({"EnQue", site}, number_, tensor.view(), &path);
    return true;
  }
  template <TPosition kLegFrom, TPosition kLegTo, typename T>
  LocalTensor<T> DeQue(sim::Site site = sim::Here()) {
    const sim::Path path{kLegFrom, kLegTo};
    return LocalTensor<T>(sim::Dequeue({"DeQue", site}, number_, nullptr, &path));
  }
  template <typename T>
  void FreeTensor(LocalTensor<T>& tensor, sim::Site site = sim::Here()) {
    sim::ReturnBuffer({"FreeTensor", site}, number_, tensor.view());
  }
  // The forms with handles, which the vendor's Matmul uses.
  bool EnQue(TBufHandle handle, sim::Site site = sim::Here()) {
    sim::Enqueue({"EnQue", site}, number_, sim::BufferOf({"EnQue", site}, handle));
    return true;
  }
  TBufHandle DeQue(sim::Site site = sim::Here()) {
    return sim::HandleOf(sim::Dequeue({"DeQue", site}, number_).buffer);
  }
  void FreeBuffer(TBufHandle handle, sim::Site site = sim::Here()) {
    sim::ReturnBuffer({"FreeBuffer", site}, number_, sim::BufferOf({"FreeBuffer", site}, handle));
  }
  TBuffAddr GetBufferAddr(TBufHandle handle, sim::Site site = sim::Here()) {
    return TBuffAddr(sim::BufferOf({"GetBufferAddr", site}, handle));
  }

  int32_t GetTensorCountInQue(sim::Site site = sim::Here()) {
    return sim::QueuedCount({"GetTensorCountInQue", site}, number_);
  }
  bool HasTensorInQue(sim::Site site = sim::Here()) { return GetTensorCountInQue(site); }
  bool VacantInQue(sim::Site site = sim::Here()) { return GetTensorCountInQue(site) < kDepth; }
  bool HasIdleBuffer(sim::Site site = sim::Here()) {
    return sim::HasFreeBuffer({"HasIdleBuffer", site}, number_);
  }
  void FreeAllEvent(sim::Site site = sim::Here()) {
    sim::DrainQueue({"FreeAllEvent", site}, number_);
  }

  // For a pool of the user's own.
  void InitStartBufHandle(TBufHandle, int64_t buffers, int64_t, sim::Site site = sim::Here()) {
    number_ = sim::NewQueue({"InitStartBufHandle", site}, kFrom, kTo, kDepth, buffers);
  }
  template <typename Pool>
  void InitBufHandle(Pool* pool, uint32_t, TBufHandle, int64_t address, int64_t bytes,
                     sim::Site site = sim::Here()) {
    pool->state().At({"InitBufHandle", site}, address, [&](const sim::Call& call, int number) {
      sim::FillQueue(call, number_, number, 1, bytes);
    });
  }

 private:
  friend class sim::Pool;
  int number_ = -1;
};

template <TPosition kPosition, int32_t kDepth, auto = 0>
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

  // As a queue, a TBuf gives its one buffer, and orders nothing.
  template <typename T>
  LocalTensor<T> AllocTensor() {
    return Get<T>();
  }
  template <typename T>
  LocalTensor<T> DeQue() {
    return Get<T>();
  }
  template <typename T>
  void EnQue(const LocalTensor<T>&) {}
  template <typename T>
  void FreeTensor(LocalTensor<T>&) {}

  // For a pool of the user's own.
  void InitStartBufHandle(TBufHandle, int64_t, int64_t) {}
  template <typename Pool>
  void InitBufHandle(Pool* pool, uint32_t, TBufHandle, int64_t address, int64_t bytes,
                     sim::Site site = sim::Here()) {
    pool->state().At({"InitBufHandle", site}, address, [&](const sim::Call& call, int number) {
      view_ = sim::NewBuffer(call, number, kPosition, bytes);
    });
  }

 private:
  friend class sim::Pool;
  sim::Local view_;
};

}  // namespace AscendC

namespace ascend_ops::sim {

// What a TPipe and a TBufPool both do: give out their memory.
class Pool {
 public:
  Pool(AscendC::TPosition position, int max_buffers, int number = kUnset)
      : position_(position), max_buffers_(max_buffers), number_(number) {}

  template <AscendC::TPosition kFrom, AscendC::TPosition kTo, int32_t kDepth, auto kMask>
  bool InitBuffer(AscendC::TQueBind<kFrom, kTo, kDepth, kMask>& queue, int64_t buffers,
                  int64_t bytes, Site site = Here()) {
    queue.number_ = NewQueue({"InitBuffer", site}, kFrom, kTo, kDepth, buffers);
    FillQueue({"InitBuffer", site}, queue.number_, number_, buffers, bytes);
    return true;
  }
  template <AscendC::TPosition kPosition>
  bool InitBuffer(AscendC::TBuf<kPosition>& buffer, int64_t bytes, Site site = Here()) {
    buffer.view_ = NewBuffer({"InitBuffer", site}, number_, kPosition, bytes);
    return true;
  }
  template <typename Part>
  bool InitBufPool(Part& part, int64_t bytes, Site site = Here()) {
    return Divide(part.state(), bytes, nullptr, site);
  }
  template <typename Part, typename Shared>
  bool InitBufPool(Part& part, int64_t bytes, Shared& shared, Site site = Here()) {
    return Divide(part.state(), bytes, &shared.state().number_, site);
  }

  int number() const { return number_; }
  // Has `allocate` take its memory at `address`, and leaves the pool's cursor where it was.
  template <typename Function>
  void At(const Call& call, int64_t address, const Function& allocate) {
    const int64_t cursor = PoolCursor(call, number_);
    MovePoolCursor(call, number_, address);
    allocate(call, number_);
    MovePoolCursor(call, number_, cursor);
  }

 private:
  bool Divide(Pool& part, int64_t bytes, const int* shared, Site site) {
    part.number_ =
        NewPool({"InitBufPool", site}, number_, part.position_, bytes, part.max_buffers_, shared);
    return true;
  }

  AscendC::TPosition position_;
  int max_buffers_;
  int number_;
};

}  // namespace ascend_ops::sim

namespace AscendC {

class TPipe : public sim::Pool {
 public:
  TPipe(sim::Site site = sim::Here()) : Pool(TPosition::GM, 0, sim::kWholePipe), site_(site) {
    sim::OpenPipe({"TPipe", site}, this);
  }
  TPipe(const TPipe&) = default;  // Only the original closes the pipe.
  TPipe& operator=(const TPipe&) = default;
  ~TPipe() noexcept(false) { Destroy(site_); }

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
  void Init(sim::Site site = sim::Here()) { sim::OpenPipe({"Init", site}, this); }
  void Destroy(sim::Site site = sim::Here()) { sim::ClosePipe({"~TPipe", site}, this, true); }
  void DestroyWithoutPipeAll(sim::Site site = sim::Here()) {
    sim::ClosePipe({"DestroyWithoutPipeAll", site}, this, false);
  }

 private:
  sim::Site site_;
};

template <TPosition kPosition, uint32_t kMaxBuffers = 4>
class TBufPool : public sim::Pool {
  static_assert(kMaxBuffers <= 16, "a pool has at most 16 buffers");

 public:
  TBufPool() : Pool(kPosition, kMaxBuffers) {}
  void Reset(sim::Site site = sim::Here()) { sim::ResetPool({"Reset", site}, number()); }
  sim::Pool& state() { return *this; }
};

template <typename T, TPosition kPosition>
bool PopStackBuffer(LocalTensor<T>& tensor, sim::Site site = sim::Here()) {
  tensor = LocalTensor<T>(sim::SpareBuffer({"PopStackBuffer", site}, kPosition));
  return true;
}

template <Hardware kMemory = Hardware::UB>
class LocalMemAllocator {
  static constexpr TPosition kPositions[8] = {TPosition::GM, TPosition::VECCALC,  TPosition::A1,
                                              TPosition::A2, TPosition::B2,       TPosition::CO1,
                                              TPosition::C2, TPosition::C2PIPE2GM};
  static constexpr TPosition kHome = kPositions[static_cast<int>(kMemory)];

 public:
  LocalMemAllocator(sim::Site site = sim::Here()) {
    sim::OpenAllocatorOf({"LocalMemAllocator", site}, kHome);
  }

  uint32_t GetCurAddr() const { return next_; }
  template <TPosition kPosition, typename T>
  LocalTensor<T> Alloc(int64_t count, sim::Site site = sim::Here()) {
    sim::CheckSameMemory({"Alloc", site}, kPosition, kHome);
    const LocalTensor<T> tensor(
        sim::PlaceTensor({"Alloc", site}, kPosition, next_, sim::BytesOf<T>(count)));
    next_ = tensor.view().end;
    return tensor;
  }
  template <TPosition kPosition, typename T, uint32_t kCount>
  LocalTensor<T> Alloc(sim::Site site = sim::Here()) {
    return Alloc<kPosition, T>(kCount, site);
  }
  template <typename T>
  LocalTensor<T> Alloc(int64_t count, sim::Site site = sim::Here()) {
    return Alloc<kHome, T>(count, site);
  }
  template <typename T, uint32_t kCount>
  LocalTensor<T> Alloc(sim::Site site = sim::Here()) {
    return Alloc<kHome, T>(kCount, site);
  }

 private:
  int64_t next_ = 0;
};

}  // namespace AscendC

inline AscendC::TPipe* GetTPipePtr(ascend_ops::sim::Site site = ascend_ops::sim::Here()) {
  return ascend_ops::sim::CurrentPipe({"GetTPipePtr", site});
}

// The members of a pool that chooses its buffers' addresses itself.
#define EXTERN_IMPL_BUFPOOL(Class, position, max_buffers)                                       \
 private:                                                                                       \
  ::ascend_ops::sim::Pool sim_pool_{position, max_buffers};                                     \
  uint32_t sim_buffers_ = 0;                                                                    \
                                                                                                \
 public:                                                                                        \
  ::ascend_ops::sim::Pool& state() { return sim_pool_; }                                        \
  void Init() { sim_buffers_ = 0; }                                                             \
  void Reset(::ascend_ops::sim::Site site = ::ascend_ops::sim::Here()) {                        \
    ::ascend_ops::sim::ResetPool({"Reset", site}, sim_pool_.number());                          \
    Init();                                                                                     \
  }                                                                                             \
  ::AscendC::TBufHandle GetBufHandle(uint8_t) { return nullptr; }                               \
  uint32_t GetCurAddr() {                                                                       \
    return ::ascend_ops::sim::PoolCursor({"GetCurAddr", {__FILE__, __LINE__}},                  \
                                         sim_pool_.number());                                   \
  }                                                                                             \
  void SetCurAddr(uint32_t address) {                                                           \
    ::ascend_ops::sim::MovePoolCursor({"SetCurAddr", {__FILE__, __LINE__}}, sim_pool_.number(), \
                                      address);                                                 \
  }                                                                                             \
  uint8_t GetCurBufSize() { return sim_buffers_; }                                              \
  void SetCurBufSize(uint8_t buffers) { sim_buffers_ = buffers; }
