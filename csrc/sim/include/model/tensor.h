// LocalTensor and GlobalTensor, and how a call names its place in the kernel's source.
#pragma once

#include "model/numbers.h"

namespace AscendC {

namespace sim = ::ascend_ops::sim;

constexpr uint16_t ONE_BLK_SIZE = 32;
constexpr uint16_t ONE_REPEAT_BYTE_SIZE = 256;
constexpr int32_t DEFAULT_BLK_NUM = 8;
constexpr int32_t DEFAULT_BLK_STRIDE = 1;
constexpr uint8_t DEFAULT_REPEAT_STRIDE = 8;
constexpr uint8_t MAX_REPEAT_TIMES = 255;
constexpr int32_t K_MAX_DIM = 8;

enum class TPosition {
  GM,
  A1,
  A2,
  B1,
  B2,
  C1,
  C2,
  CO1,
  VECIN,
  VECOUT,
  VECCALC,
  C2PIPE2GM,
  LCM = VECCALC
};
enum class Hardware : uint8_t { GM, UB, L1, L0A, L0B, L0C, BIAS, FIXBUF };
using QuePosition = TPosition;

enum class CacheMode { CACHE_MODE_DISABLE, CACHE_MODE_NORMAL };
enum class CacheRwMode { READ = 1, WRITE, RW };
enum class CacheLine { SINGLE_CACHE_LINE, ENTIRE_DATA_CACHE };
enum class DcciDst { CACHELINE_ALL, CACHELINE_OUT };

}  // namespace AscendC

namespace ascend_ops::sim {

struct Site {
  const char* file;
  int line;
};

// As a default argument, this is the caller's position.
constexpr Site Here(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
  return {file, line};
}

struct Call {
  const char* name;
  Site site;
};

// kIndex is the cube unit's hidden buffer of 2:4 indices.
enum class Memory : uint8_t { kUb, kL1, kL0a, kL0b, kL0c, kIndex, kBias, kScales, kNone };

// A LocalTensor without its static type. Addresses count bytes from the start of `memory`.
struct Local {
  Memory memory = Memory::kNone;
  Type type = Type::kUint8;
  int buffer = -1;  // Its number in the TPipe; -1 for a tensor at a fixed address.
  int64_t begin = 0;
  int64_t address = 0;
  int64_t end = 0;
};

// A GlobalTensor without its static type.
struct Global {
  Type type = Type::kUint8;
  bool bypass_l2 = false;
  uintptr_t address = 0;
  uintptr_t end = 0;  // 0 if SetGlobalBuffer was given no size.
};

Local PlaceTensor(const Call& call, AscendC::TPosition position, int64_t address, int64_t bytes);
Local Resize(const Call& call, const Local& tensor, int64_t bytes);
uint64_t ReadScalar(const Call& call, const Local& element);
uint64_t ReadScalar(const Call& call, const Global& element);
void WriteScalar(const Call& call, const Local& element, uint64_t bits);
void WriteScalar(const Call& call, const Global& element, uint64_t bits);
void FlushDataCache(const Call& call, const Global& element, AscendC::CacheLine lines);

// Stands for the reference that a tensor's operator() returns, so that each use is checked.
template <typename T, typename View>
struct Reference {
  operator T() const { return FromBits<T>(ReadScalar(call, element)); }
  const Reference& operator=(T value) const {
    WriteScalar(call, element, BitsOf(value));
    return *this;
  }
  const Reference& operator=(const Reference& other) const { return *this = T(other); }
  const Reference& operator+=(T value) const { return *this = T(T(*this) + value); }
  const Reference& operator-=(T value) const { return *this = T(T(*this) - value); }

  Call call;
  View element;
};

}  // namespace ascend_ops::sim

namespace AscendC {

template <typename T>
class LocalTensor {
 public:
  using PrimType = T;

  LocalTensor() = default;
  explicit LocalTensor(const sim::Local& view) : view_(view) { view_.type = sim::TypeOf<T>(); }
  LocalTensor(TPosition position, int64_t address, int64_t count, sim::Site site = sim::Here())
      : LocalTensor(
            sim::PlaceTensor({"LocalTensor", site}, position, address, sim::BytesOf<T>(count))) {}

  LocalTensor operator[](int64_t offset) const {
    LocalTensor tail = *this;
    tail.view_.address += sim::BytesOf<T>(offset);
    return tail;
  }
  template <typename U>
  LocalTensor<U> ReinterpretCast() const {
    return LocalTensor<U>(view_);
  }
  uint32_t GetLength() const { return view_.end - view_.address; }
  uint32_t GetSize() const { return GetLength() * 8 / sim::BitsIn(sim::TypeOf<T>()); }
  void SetSize(int64_t count, sim::Site site = sim::Here()) {
    view_ = sim::Resize({"SetSize", site}, view_, sim::BytesOf<T>(count));
  }
  void SetBufferLen(int64_t count, sim::Site site = sim::Here()) { SetSize(count, site); }
  template <typename U>
  void SetAddrWithOffset(const LocalTensor<U>& base, int64_t offset) {
    *this = base[offset].template ReinterpretCast<T>();
  }
  // An offset in the tensor's memory, as on the device.
  uint64_t GetPhyAddr(int64_t offset = 0) const { return (*this)[offset].view_.address; }
  sim::Reference<T, sim::Local> operator()(int64_t index, sim::Site site = sim::Here()) const {
    return {{"operator()", site}, (*this)[index].view_};
  }
  T GetValue(int64_t index, sim::Site site = sim::Here()) const {
    return sim::FromBits<T>(sim::ReadScalar({"GetValue", site}, (*this)[index].view_));
  }
  template <typename U>
  void SetValue(int64_t index, U value, sim::Site site = sim::Here()) const {
    sim::WriteScalar({"SetValue", site}, (*this)[index].view_, sim::BitsOf(static_cast<T>(value)));
  }

  const sim::Local& view() const { return view_; }

 private:
  sim::Local view_;
};

template <typename T>
class GlobalTensor {
 public:
  using PrimType = T;

  GlobalTensor() : GlobalTensor(sim::Global{}) {}
  explicit GlobalTensor(const sim::Global& view) : view_(view) { view_.type = sim::TypeOf<T>(); }

  void SetGlobalBuffer(T* buffer) {
    view_ = {sim::TypeOf<T>(), false, reinterpret_cast<uintptr_t>(buffer), 0};
  }
  void SetGlobalBuffer(T* buffer, uint64_t count) {
    SetGlobalBuffer(buffer);
    view_.end = view_.address + sim::BytesOf<T>(count);
  }
  template <CacheRwMode = CacheRwMode::RW>
  void SetL2CacheHint(CacheMode mode) {
    view_.bypass_l2 = mode == CacheMode::CACHE_MODE_DISABLE;
  }

  GlobalTensor operator[](uint64_t offset) const {
    GlobalTensor tail = *this;
    tail.view_.address += sim::BytesOf<T>(offset);
    return tail;
  }
  template <typename U>
  GlobalTensor<U> ReinterpretCast() const {
    return GlobalTensor<U>(view_);
  }
  uint64_t GetSize() const {
    return view_.end ? (view_.end - view_.address) * 8 / sim::BitsIn(view_.type) : 0;
  }
  const T* GetPhyAddr() const { return GetPhyAddr(0); }
  T* GetPhyAddr(uint64_t offset) const {
    return reinterpret_cast<T*>((*this)[offset].view_.address);
  }
  sim::Reference<T, sim::Global> operator()(uint64_t index, sim::Site site = sim::Here()) const {
    return {{"operator()", site}, (*this)[index].view_};
  }
  T GetValue(uint64_t index, sim::Site site = sim::Here()) const {
    return sim::FromBits<T>(sim::ReadScalar({"GetValue", site}, (*this)[index].view_));
  }
  void SetValue(uint64_t index, T value, sim::Site site = sim::Here()) {
    sim::WriteScalar({"SetValue", site}, (*this)[index].view_, sim::BitsOf(value));
  }

  const sim::Global& view() const { return view_; }

 private:
  sim::Global view_;
};

template <typename T, CacheLine kLines, DcciDst = DcciDst::CACHELINE_OUT>
void DataCacheCleanAndInvalid(const GlobalTensor<T>& dst, sim::Site site = sim::Here()) {
  sim::FlushDataCache({"DataCacheCleanAndInvalid", site}, dst.view(), kLines);
}

}  // namespace AscendC
