// LocalTensor and GlobalTensor, and how a call names its place in the kernel's source.
#pragma once

#include "model/numbers.h"

namespace AscendC {

namespace sim = ::ascend_ops::sim;

constexpr uint16_t ONE_BLK_SIZE = 32;
constexpr int32_t ONE_REPEAT_BYTE_SIZE = 256;
constexpr int32_t DEFAULT_BLK_NUM = 8;
constexpr int32_t DEFAULT_BLK_STRIDE = 1;
constexpr uint8_t DEFAULT_REPEAT_STRIDE = 8;
constexpr int32_t MAX_REPEAT_TIMES = 255;
constexpr int32_t K_MAX_DIM = 8;

enum class TPosition : uint8_t {
  GM,
  A1,
  A2,
  B1,
  B2,
  C1,
  C2,
  CO1,
  CO2,
  VECIN,
  VECOUT,
  VECCALC,
  LCM = VECCALC,
  SPM,
  SHM = SPM,
  TSCM,
  C2PIPE2GM,
  C2PIPE2LOCAL,
  MAX
};
enum class Hardware : uint8_t { GM, UB, L1, L0A, L0B, L0C, BIAS, FIXBUF, MAX };
using QuePosition = TPosition;

constexpr Hardware GetPhyType(TPosition position) {
  using H = Hardware;
  constexpr H kMemories[] = {H::GM, H::L1, H::L0A, H::L1, H::L0B, H::L1,     H::BIAS, H::L0C, H::GM,
                             H::UB, H::UB, H::UB,  H::L1, H::L1,  H::FIXBUF, H::UB,   H::MAX};
  return kMemories[static_cast<int>(position)];
}

enum class DataFormat : uint8_t { ND, NZ, NCHW, NC1HWC0, NHWC, NCDHW, NDC1HWC0, FRACTAL_Z_3D };

// Only a label: no call of the basic API but DumpTensor reads it.
struct ShapeInfo {
  ShapeInfo() = default;
  ShapeInfo(uint8_t axes, const uint32_t* sizes, DataFormat format = DataFormat::ND)
      : ShapeInfo(axes, sizes, axes, sizes, format) {}
  ShapeInfo(uint8_t axes, const uint32_t* sizes, uint8_t original_axes,
            const uint32_t* original_sizes, DataFormat format)
      : shapeDim(axes), originalShapeDim(original_axes), dataFormat(format) {
    for (int i = 0; i < axes && i < K_MAX_DIM; ++i) shape[i] = sizes[i];
    for (int i = 0; i < original_axes && i < K_MAX_DIM; ++i) originalShape[i] = original_sizes[i];
  }

  uint8_t shapeDim = 0;
  uint8_t originalShapeDim = 0;
  DataFormat dataFormat = DataFormat::ND;
  uint32_t shape[K_MAX_DIM] = {};
  uint32_t originalShape[K_MAX_DIM] = {};
};

using TBufHandle = uint8_t*;

enum class CacheMode { CACHE_MODE_DISABLE, CACHE_MODE_NORMAL };
enum class CacheRwMode { READ = 1, WRITE, RW };
enum class CacheLine { SINGLE_CACHE_LINE, ENTIRE_DATA_CACHE };
enum class DcciDst { CACHELINE_ALL, CACHELINE_UB, CACHELINE_OUT, CACHELINE_ATOMIC };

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

constexpr Memory MemoryOf(AscendC::TPosition position) {
  using M = Memory;
  constexpr Memory kByHardware[] = {M::kNone, M::kUb,   M::kL1,     M::kL0a, M::kL0b,
                                    M::kL0c,  M::kBias, M::kScales, M::kNone};
  if (position >= AscendC::TPosition::MAX) return M::kNone;
  return kByHardware[static_cast<int>(AscendC::GetPhyType(position))];
}

// A buffer's handle is its number plus 1.
inline int NumberOf(AscendC::TBufHandle handle) { return reinterpret_cast<intptr_t>(handle) - 1; }
inline AscendC::TBufHandle HandleOf(int buffer) {
  return reinterpret_cast<AscendC::TBufHandle>(intptr_t{buffer} + 1);
}

Local PlaceTensor(const Call& call, AscendC::TPosition position, int64_t address, int64_t bytes);
// For an address from GetPhyAddr or a __ubuf__ pointer: the rest of the buffer there.
Local TensorAt(const Call& call, Memory memory, Type type, uint64_t address);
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
  const Reference& operator*=(T value) const { return *this = T(T(*this) * value); }

  Call call;
  View element;
};

}  // namespace ascend_ops::sim

namespace AscendC {

// Where a LocalTensor lies. Kernels and the vendor's library read and write the first four fields.
struct TBuffAddr {
  TBuffAddr() = default;
  explicit TBuffAddr(const sim::Local& view)
      : dataLen(view.end - view.address),
        bufferAddr(view.address),
        bufferHandle(sim::HandleOf(view.buffer)),
        begin(view.begin),
        bounded(true) {
    using P = TPosition;  // One of the positions that are in the memory.
    constexpr P kPositions[] = {P::VECCALC, P::A1, P::A2,        P::B2, P::CO1,
                                P::B2,      P::C2, P::C2PIPE2GM, P::GM};
    logicPos = static_cast<uint8_t>(kPositions[static_cast<int>(view.memory)]);
  }

  sim::Local view() const {
    const int64_t end = bounded || dataLen ? bufferAddr + dataLen : INT32_MAX;
    return {sim::MemoryOf(TPosition(logicPos)),
            type,
            sim::NumberOf(bufferHandle),
            begin,
            bufferAddr,
            end};
  }

  int64_t dataLen = 0;
  int64_t bufferAddr = 0;
  TBufHandle bufferHandle = nullptr;
  uint8_t logicPos = 0;

  int64_t begin = 0;
  bool bounded = false;  // Otherwise a length of 0 stands for the rest of the memory.
  sim::Type type = sim::Type::kUint8;
};

template <typename T>
class LocalTensor {
 public:
  using PrimType = T;

  LocalTensor() = default;
  explicit LocalTensor(const sim::Local& view) { SetAddr(TBuffAddr(view)); }
  LocalTensor(TPosition position, int64_t address, int64_t count, sim::Site site = sim::Here())
      : LocalTensor(
            sim::PlaceTensor({"LocalTensor", site}, position, address, sim::BytesOf<T>(count))) {}

  LocalTensor operator[](int64_t offset) const {
    LocalTensor tail = *this;
    tail.address_.bufferAddr += sim::BytesOf<T>(offset);
    tail.address_.bounded |= address_.dataLen != 0;
    if (tail.address_.bounded) tail.address_.dataLen -= sim::BytesOf<T>(offset);
    return tail;
  }
  template <typename U>
  LocalTensor<U> ReinterpretCast() const {
    LocalTensor<U> other;
    other.SetAddr(address_);
    return other;
  }
  uint32_t GetLength() const { return address_.dataLen; }
  uint32_t GetSize() const { return GetLength() * 8 / sim::BitsIn(sim::TypeOf<T>()); }
  void SetSize(int64_t count, sim::Site site = sim::Here()) {
    address_.dataLen =
        sim::Resize({"SetSize", site}, view(), sim::BytesOf<T>(count)).end - address_.bufferAddr;
    address_.bounded = true;
  }
  void SetBufferLen(int64_t count, sim::Site site = sim::Here()) { SetSize(count, site); }
  template <typename U>
  void SetAddrWithOffset(const LocalTensor<U>& base, int64_t offset) {
    *this = base[offset].template ReinterpretCast<T>();
  }
  // An offset in the tensor's memory, as on the device.
  uint64_t GetPhyAddr(int64_t offset = 0) const { return (*this)[offset].view().address; }
  sim::Reference<T, sim::Local> operator()(int64_t index, sim::Site site = sim::Here()) const {
    return {{"operator()", site}, (*this)[index].view()};
  }
  T GetValue(int64_t index, sim::Site site = sim::Here()) const {
    return sim::FromBits<T>(sim::ReadScalar({"GetValue", site}, (*this)[index].view()));
  }
  template <typename U>
  void SetValue(int64_t index, U value, sim::Site site = sim::Here()) const {
    sim::WriteScalar({"SetValue", site}, (*this)[index].view(), sim::BitsOf(static_cast<T>(value)));
  }
  void SetAddr(const TBuffAddr& place) {
    address_ = place;
    address_.type = sim::TypeOf<T>();
  }
  void InitBuffer(int64_t address, int64_t count) {
    address_.bufferAddr = address_.begin = address;
    address_.dataLen = sim::BytesOf<T>(count);
  }
  TBufHandle GetBufferHandle() const { return address_.bufferHandle; }
  int32_t GetPosition() const { return address_.logicPos; }
  void SetShapeInfo(const ShapeInfo& shape) { shape_ = shape; }
  ShapeInfo GetShapeInfo() const { return shape_; }
  // For dst = a + b and its kin, in model/composite.h.
  template <typename Expression, typename = typename Expression::IsTensorExpression>
  void operator=(const Expression& expression) {
    expression.Into(*this);
  }

  sim::Local view() const {
    sim::Local view = address_.view();
    view.type = sim::TypeOf<T>();
    return view;
  }

  TBuffAddr address_;  // First, for ascend_ops_print.

 private:
  ShapeInfo shape_;
};

template <typename T>
class GlobalTensor {
 public:
  using PrimType = T;

  GlobalTensor() = default;
  explicit GlobalTensor(const sim::Global& view)
      : address_(reinterpret_cast<T*>(view.address)), end_(view.end), bypass_l2_(view.bypass_l2) {}

  void SetGlobalBuffer(T* buffer) {
    address_ = buffer;
    end_ = 0;
    bypass_l2_ = false;
  }
  void SetGlobalBuffer(T* buffer, uint64_t count) {
    SetGlobalBuffer(buffer);
    end_ = view().address + sim::BytesOf<T>(count);
  }
  template <CacheRwMode = CacheRwMode::RW>
  void SetL2CacheHint(CacheMode mode) {
    bypass_l2_ = mode == CacheMode::CACHE_MODE_DISABLE;
  }

  GlobalTensor operator[](uint64_t offset) const {
    GlobalTensor tail = *this;
    tail.address_ = reinterpret_cast<T*>(view().address + sim::BytesOf<T>(offset));
    return tail;
  }
  template <typename U>
  GlobalTensor<U> ReinterpretCast() const {
    return GlobalTensor<U>(view());
  }
  uint64_t GetSize() const {
    return end_ ? (end_ - view().address) * 8 / sim::BitsIn(sim::TypeOf<T>()) : 0;
  }
  const T* GetPhyAddr() const { return GetPhyAddr(0); }
  T* GetPhyAddr(uint64_t offset) const {
    return reinterpret_cast<T*>((*this)[offset].view().address);
  }
  sim::Reference<T, sim::Global> operator()(uint64_t index, sim::Site site = sim::Here()) const {
    return {{"operator()", site}, (*this)[index].view()};
  }
  T GetValue(uint64_t index, sim::Site site = sim::Here()) const {
    return sim::FromBits<T>(sim::ReadScalar({"GetValue", site}, (*this)[index].view()));
  }
  void SetValue(uint64_t index, T value, sim::Site site = sim::Here()) {
    sim::WriteScalar({"SetValue", site}, (*this)[index].view(), sim::BitsOf(value));
  }
  void SetShapeInfo(const ShapeInfo& shape) { shape_ = shape; }
  ShapeInfo GetShapeInfo() const { return shape_; }

  sim::Global view() const {
    return {sim::TypeOf<T>(), bypass_l2_, reinterpret_cast<uintptr_t>(address_), end_};
  }

  T* address_ = nullptr;

 private:
  uintptr_t end_ = 0;
  bool bypass_l2_ = false;
  ShapeInfo shape_;
};

template <typename T, CacheLine kLines, DcciDst = DcciDst::CACHELINE_OUT>
void DataCacheCleanAndInvalid(const GlobalTensor<T>& dst, sim::Site site = sim::Here()) {
  sim::FlushDataCache({"DataCacheCleanAndInvalid", site}, dst.view(), kLines);
}

}  // namespace AscendC
