// The limits of an Atlas A2 or A3 vector core, and integer helpers for both host and device.
#pragma once

#include <cstdint>

#include "kernel_operator.h"

namespace ascend_ops {

using AscendC::GlobalTensor;
using AscendC::LocalTensor;

constexpr uint32_t kBlockBytes = 32;  // The unit of UB addresses and strides.
constexpr uint32_t kBlockFloats = 8;
constexpr uint32_t kRepeatBlocks = 8;  // One repeat of a vector instruction.
constexpr uint32_t kRepeatFloats = 64;
// The UB's 16 bank groups repeat after this many. Two reads from one group take turns.
constexpr uint32_t kBankCycleFloats = 128;
constexpr uint32_t kMaxRepeats = 248;  // The field holds 255; this keeps offsets block-aligned.
constexpr uint32_t kMaxRepeatStride = 255;      // In blocks, for elementwise instructions.
constexpr uint32_t kSelectReserveBytes = 8192;  // Select uses the top of UB.
constexpr uint32_t kFractalCols = 16;           // Of the NZ layout.
constexpr float kInfinity = __builtin_inff();
constexpr float kLowestFloat = -3.40282347e38f;

template <typename T>
__host__ __aicore__ inline constexpr T Lesser(T a, T b) {
  return a < b ? a : b;
}

template <typename T>
__host__ __aicore__ inline constexpr T Greater(T a, T b) {
  return a < b ? b : a;
}

template <typename T, typename U>
__host__ __aicore__ inline constexpr T DivideUp(T value, U unit) {
  return (value + static_cast<T>(unit) - 1) / static_cast<T>(unit);
}

template <typename T, typename U>
__host__ __aicore__ inline constexpr T RoundUp(T value, U unit) {
  return DivideUp(value, unit) * static_cast<T>(unit);
}

// The scalar unit converts only signed integers.
__aicore__ inline float ToFloat(int32_t value) { return static_cast<float>(value); }

// Orders a vector instruction after the earlier ones whose operands it touches. Every function
// that issues vector instructions ends with it, so nothing relies on automatic synchronisation.
__aicore__ inline void VectorBarrier() { AscendC::PipeBarrier<PIPE_V>(); }

}  // namespace ascend_ops
