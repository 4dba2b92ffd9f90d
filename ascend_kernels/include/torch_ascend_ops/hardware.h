// The limits of an Atlas A2 or A3's cores, and integer helpers for both host and device.
#pragma once

#include <cstdint>

#include "kernel_operator.h"

namespace ascend_ops {

using AscendC::GlobalTensor;
using AscendC::LocalTensor;

// A vector core.
constexpr uint32_t kBlockBytes = 32;  // The unit of UB addresses and strides.
constexpr uint32_t kBlockFloats = 8;
constexpr uint32_t kRepeatBlocks = 8;  // One repeat of a vector instruction.
constexpr uint32_t kRepeatFloats = 64;
// The UB's 16 bank groups repeat after this many. Two reads from one group take turns.
constexpr uint32_t kBankCycleFloats = 128;
constexpr uint32_t kBankBytes = 65536;  // Each such part of UB has its own bank in every group.
constexpr uint32_t kMaxRepeats = 248;   // The field holds 255; this keeps offsets block-aligned.
constexpr uint32_t kMaxRepeatStride = 255;      // In blocks, for elementwise instructions.
constexpr uint32_t kSelectReserveBytes = 8192;  // Select uses the top of UB.
constexpr uint32_t kFractalCols = 16;           // Of the NZ layout.

// A cube core's buffers.
constexpr uint32_t kL1Bytes = 512 * 1024 - 128;
constexpr uint32_t kL0OperandBytes = 64 * 1024;  // L0A and L0B each.
constexpr uint32_t kL0ProductBytes = 128 * 1024;
constexpr uint32_t kFractalRows = 16;  // Of one block each.
constexpr uint32_t kFractalBytes = kFractalRows * kBlockBytes;
// The multiply-adds of one cycle, for 8-bit and 16-bit operands.
template <typename T>
constexpr uint32_t kCubeMacs = kFractalRows * kFractalBytes / sizeof(T);

// Bytes that one core moves in a cycle, for weighing one tiling against another.
constexpr int64_t kL2ReadRate = 110;
constexpr int64_t kL2WriteRate = 86;
constexpr int64_t kL0ARate = 256;
constexpr int64_t kL0BRate = 128;

constexpr float kInfinity = __builtin_inff();
constexpr float kLowestFloat = -3.40282347e38f;

template <typename T>
__host_aicore__ inline constexpr T Lesser(T a, T b) {
  return a < b ? a : b;
}

template <typename T>
__host_aicore__ inline constexpr T Greater(T a, T b) {
  return a < b ? b : a;
}

template <typename T, typename U>
__host_aicore__ inline constexpr T DivideUp(T value, U unit) {
  return (value + static_cast<T>(unit) - 1) / static_cast<T>(unit);
}

template <typename T, typename U>
__host_aicore__ inline constexpr T RoundUp(T value, U unit) {
  return DivideUp(value, unit) * static_cast<T>(unit);
}

// The scalar unit converts only signed integers.
__aicore__ inline float ToFloat(int32_t value) { return static_cast<float>(value); }

// Orders a vector instruction after the earlier ones whose operands it touches. Every function
// that issues vector instructions ends with it, so nothing relies on automatic synchronisation.
__aicore__ inline void VectorBarrier() { AscendC::PipeBarrier<PIPE_V>(); }

}  // namespace ascend_ops
