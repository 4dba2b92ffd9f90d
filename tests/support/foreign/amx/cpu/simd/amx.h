// Takes the place of csrc/cpu/simd/amx.h in the sanitized build, and sends each instruction to
// model.cpp.
#pragma once

#include <stdint.h>

namespace ascend_ops::amx {

namespace model {
void Zero(int tile);
void Load(int tile, const void* from, int64_t stride);
void Store(int tile, void* to, int64_t stride);
void AddBfloat16Product(int sums, int a, int b);
void AddInt8Product(int sums, int a, int b);
}  // namespace model

bool Request();
void LoadConfig(const void* from);
void StoreConfig(void* to);
void Release();

template <int kTile>
void Zero() {
  model::Zero(kTile);
}
template <int kTile>
void Load(const void* from, int64_t stride) {
  model::Load(kTile, from, stride);
}
template <int kTile>
void Stream(const void* from, int64_t stride) {
  model::Load(kTile, from, stride);
}
template <int kTile>
void Store(void* to, int64_t stride) {
  model::Store(kTile, to, stride);
}
template <int kSums, int kA, int kB>
void AddBfloat16Product() {
  model::AddBfloat16Product(kSums, kA, kB);
}
template <int kSums, int kA, int kB>
void AddInt8Product() {
  model::AddInt8Product(kSums, kA, kB);
}

}  // namespace ascend_ops::amx
