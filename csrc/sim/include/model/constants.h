// Sizes of the A2 under the names that the vendor's headers give them, which kernels use freely.
#pragma once

#include "model/tensor.h"

#ifndef likely
#define likely(condition) __builtin_expect(!!(condition), 1)
#endif
#ifndef unlikely
#define unlikely(condition) __builtin_expect(!!(condition), 0)
#endif

namespace AscendC {

constexpr int32_t ONE_BYTE_BIT_SIZE = 8;
constexpr uint8_t B8_BYTE_SIZE = 1, B16_BYTE_SIZE = 2, B32_BYTE_SIZE = 4, B64_BYTE_SIZE = 8;

// Elements in a block of 32 bytes, and in a repeat of 256.
constexpr uint8_t B16_DATA_NUM_PER_BLOCK = 16, B32_DATA_NUM_PER_BLOCK = 8;
constexpr uint32_t ONE_BLK_HALF_NUM = 16, ONE_BLK_FLOAT_NUM = 8;
constexpr int32_t B16_DATA_NUM_PER_REPEAT = 128, B32_DATA_NUM_PER_REPEAT = 64;
constexpr uint32_t ONE_REPEAT_HALF_SIZE = 128, ONE_REPEAT_FLOAT_SIZE = 64;
constexpr uint32_t HALF_REPEAT_SIZE = 128, FLOAT_REPEAT_SIZE = 64;
constexpr uint32_t MAX_REPEAT_HALF_SIZE = 128 * 255, MAX_REPEAT_FLOAT_SIZE = 64 * 255;
constexpr int32_t DEFAULT_BLOCK_SIZE = 256;
constexpr uint8_t HALF_DEFAULT_REPEAT_STRIDE = 4, ONE_FOURTH_DEFAULT_REPEAT_STRIDE = 2;
constexpr int32_t DEFAULT_REDUCE_DST_REP_STRIDE = 1;
constexpr uint32_t BRCB_BROADCAST_NUMBER = 8;
constexpr uint64_t FULL_MASK = UINT64_MAX;
constexpr int32_t FULL_MASK_LEN = 128, HALF_MASK_LEN = 64;
constexpr uint8_t MRG_SORT_ELEMENT_LEN = 4;

// The cube's fractals.
constexpr int32_t DEFAULT_C0_SIZE = 32, CUBE_MAX_SIZE = 256, BYTE_PER_FRACTAL = 512;

// The memories, in bytes.
constexpr uint32_t TOTAL_UB_SIZE = 192 << 10, TMP_UB_SIZE = 8 << 10, TMP_UB_OFFSET = 184 << 10;
constexpr int32_t TOTAL_VEC_LOCAL_SIZE = 184 << 10;
constexpr uint32_t TOTAL_L1_SIZE = (512 << 10) - 128;
constexpr uint32_t TOTAL_L0A_SIZE = 64 << 10, TOTAL_L0B_SIZE = 64 << 10, TOTAL_L0C_SIZE = 128 << 10;
constexpr uint32_t CACHE_LINE_SIZE = 64;

constexpr uint32_t F32_INF = 0x7f800000, F32_NEG_INF = 0xff800000, F32_NAN = 0x7fc00000;

}  // namespace AscendC
