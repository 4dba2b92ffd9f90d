// What CANN's operator framework gives a kernel: tiling data and keys, workspaces, lists of
// tensors, and the codes of types and formats.
#pragma once

#include "model/tensor.h"

// bisheng has these codes only when it builds an operator. Elsewhere the names are the user's.
#ifndef ASCEND_SIM_NO_OPERATOR
#define DT_FLOAT 0
#define DT_FLOAT16 1
#define DT_INT8 2
#define DT_INT32 3
#define DT_UINT8 4
#define DT_INT16 6
#define DT_UINT16 7
#define DT_UINT32 8
#define DT_INT64 9
#define DT_UINT64 10
#define DT_DOUBLE 11
#define DT_BOOL 12
#define DT_COMPLEX64 16
#define DT_COMPLEX128 17
#define DT_BF16 27
#define DT_UNDEFINED 28
#define DT_INT4 29
#define DT_UINT1 30
#define DT_COMPLEX32 33
#define DT_HIFLOAT8 34
#define DT_FLOAT8_E5M2 35
#define DT_FLOAT8_E4M3FN 36
#define DT_FLOAT8_E8M0 37
#define DT_FLOAT4_E2M1 40
#define DT_FLOAT4_E1M2 41

#define FORMAT_NCHW 0
#define FORMAT_NHWC 1
#define FORMAT_ND 2
#define FORMAT_NC1HWC0 3
#define FORMAT_FRACTAL_Z 4
#define FORMAT_NDHWC 27
#define FORMAT_FRACTAL_NZ 29
#define FORMAT_NCDHW 30
#define FORMAT_NDC1HWC0 32
#endif

#ifndef TILING_KEY_VAR
#define TILING_KEY_VAR 0ULL
#endif
#define TILING_KEY_IS(key) (TILING_KEY_VAR == (key))
#define TILING_KEY_LIST(...) ::ascend_ops::sim::IsAmong(TILING_KEY_VAR, __VA_ARGS__)

// python/ops/_jit/tiling.py reads the calls of RegisterTiling, and replaces ascend_ops_tiling.
#define ASCEND_SIM_JOIN(a, b) a##b
#define ASCEND_SIM_UNIQUE(counter) ASCEND_SIM_JOIN(ascend_ops_unique_, counter)
#define REGISTER_TILING_FOR_TILINGKEY(condition, ...)                 \
  [[maybe_unused]] const auto* const ASCEND_SIM_UNIQUE(__COUNTER__) = \
      ::ascend_ops::sim::RegisterTiling<__VA_ARGS__>(condition)
#define REGISTER_TILING_DEFAULT(...) REGISTER_TILING_FOR_TILINGKEY("", __VA_ARGS__)
#define REGISTER_NONE_TILING
#define ENABLE_DETERMINISTIC()

#define GET_TILING_DATA(name, address) GET_TILING_DATA_WITH_STRUCT(ascend_ops_tiling, name, address)
#define GET_TILING_DATA_WITH_STRUCT(Struct, name, address) \
  Struct name = ::ascend_ops::sim::ReadTiling<Struct>(address)
#define GET_TILING_DATA_MEMBER(Struct, member, name, address)      \
  GET_TILING_DATA_WITH_STRUCT(Struct, ascend_ops_##name, address); \
  auto& name = ascend_ops_##name.member
#define GET_TILING_DATA_PTR_WITH_STRUCT(Struct, name, address)     \
  GET_TILING_DATA_WITH_STRUCT(Struct, ascend_ops_##name, address); \
  const Struct* name = &ascend_ops_##name
#define __tiling_data_ptr__

namespace ascend_ops::sim {

void ReadStruct(const Call& call, void* dst, const void* src, int64_t bytes);
uint8_t* SystemWorkspace(const Call& call);

template <typename... Keys>
constexpr bool IsAmong(uint64_t key, Keys... keys) {
  return ((key == static_cast<uint64_t>(keys)) || ...);
}

// Told of a field: its name, offset, kind as in jit/parameters.h, element's bytes, and number of
// elements, which is 0 unless it is an array. A struct's fields follow it, and then a null name.
using FieldVisitor = void (*)(const char*, int64_t, int64_t, int64_t, int64_t);

// A struct that the kernel may read as its tiling. It joins its library's list.
struct Tiling {
  Tiling(void (*describe)(FieldVisitor), int64_t bytes, Tiling*& list)
      : describe(describe), bytes(bytes), next(list) {
    list = this;
  }

  void (*describe)(FieldVisitor);
  int64_t bytes;
  Tiling* next;
  int64_t was_read = 0;
};

#ifdef ASCEND_SIM_CORE
extern "C" Tiling* ascend_sim_tilings;  // Beside ascend_sim_kernels.

// Defined after the user's file, once the names of its fields are known.
template <typename Struct>
void DescribeFields(FieldVisitor);

template <typename Struct>
inline Tiling tiling_of{DescribeFields<Struct>, sizeof(Struct), ascend_sim_tilings};

template <typename Struct>
constexpr const Tiling* RegisterTiling(const char* /* condition */) {
  return &tiling_of<Struct>;
}

template <typename Struct>
Struct ReadTiling(const void* address, Site site = Here()) {
  tiling_of<Struct>.was_read = 1;
  Struct data;
  ReadStruct({"GET_TILING_DATA", site}, &data, address, sizeof(Struct));
  return data;
}
#endif

}  // namespace ascend_ops::sim

inline uint8_t* GetSysWorkSpacePtr(ascend_ops::sim::Site site = ascend_ops::sim::Here()) {
  return ascend_ops::sim::SystemWorkspace({"GetSysWorkSpacePtr", site});
}

namespace AscendC {

// The model keeps the system's workspace itself, so all of the kernel's argument is the user's.
inline uint8_t* GetUserWorkspace(uint8_t* workspace) { return workspace; }
inline void SetSysWorkspace(uint8_t*) {}
inline void SetSysWorkspaceForce(uint8_t*) {}
inline void SetSyncBaseAddr(uint64_t) {}

template <typename T>
class TensorDesc {
 public:
  void SetShapeAddr(uint64_t* shape) { shape_ = shape; }
  uint64_t GetDim() { return axes_; }
  uint64_t GetIndex() { return index_; }
  uint64_t GetShape(uint32_t axis) { return shape_[axis]; }
  T* GetDataPtr() { return data_; }
  GlobalTensor<T> GetDataObj() {
    uint64_t count = 1;
    for (uint32_t axis = 0; axis < axes_; ++axis) count *= shape_[axis];
    GlobalTensor<T> tensor;
    tensor.SetGlobalBuffer(data_, count);
    return tensor;
  }

 private:
  friend class ListTensorDesc;
  uint64_t* shape_ = nullptr;
  uint32_t axes_ = 0;
  uint32_t index_ = 0;
  T* data_ = nullptr;
};

// A list of tensors. Its first word is the offset in bytes of their addresses. A record follows for
// each: its number of axes in the low half of a word, and then its sizes.
class ListTensorDesc {
 public:
  ListTensorDesc() = default;
  ListTensorDesc(void* list, uint32_t = UINT32_MAX, uint32_t = UINT32_MAX) { Init(list); }

  void Init(void* list, uint32_t = UINT32_MAX, uint32_t = UINT32_MAX) {
    words_.SetGlobalBuffer(static_cast<uint64_t*>(list));
  }
  uint32_t GetSize(sim::Site site = sim::Here()) {
    return (words_.GetValue(0, site) / 8 - 1) / (1 + (Axes(site) ? Axes(site) : 1));
  }
  template <typename T>
  T* GetDataPtr(uint32_t index, sim::Site site = sim::Here()) {
    return reinterpret_cast<T*>(words_.GetValue(words_.GetValue(0, site) / 8 + index, site));
  }
  template <typename T>
  void GetDesc(TensorDesc<T>& tensor, uint32_t index, sim::Site site = sim::Here()) {
    tensor.axes_ = Axes(site);
    tensor.index_ = index;
    tensor.data_ = GetDataPtr<T>(index, site);
    for (uint32_t axis = 0; axis < tensor.axes_; ++axis) {
      tensor.shape_[axis] = words_.GetValue(2 + index * (1 + tensor.axes_) + axis, site);
    }
  }

 private:
  uint32_t Axes(sim::Site site) { return words_.GetValue(1, site); }

  GlobalTensor<uint64_t> words_;
};

}  // namespace AscendC
