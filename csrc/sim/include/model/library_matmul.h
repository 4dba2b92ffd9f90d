// What the vendor's Matmul object needs beyond model/library.h. It follows the lent names.
#pragma once

#include "kernel_operator.h"

#define MAX_MSG_COUNT 64
#define DEBUG_CODE(...)
#define ASCEND_IS_AICORE constexpr(false)

enum pad_t { PAD_NONE };
enum addr_cal_mode_t { inc };

// `config` has the repeats in bits 0 to 14, the blocks in bits 16 to 30, and the gap from bit 32.
inline void create_cbuf_matrix(uint32_t* dst, int64_t config, uint32_t value) {
  namespace sim = ascend_ops::sim;
  const sim::Call call{"create_cbuf_matrix", {}};
  const sim::Local l1 = sim::TensorAt(call, sim::Memory::kL1, sim::Type::kUint32, (uintptr_t)dst);
  sim::FillBlocks(call, l1, {config & 0x7fff, config >> 16 & 0x7fff, config >> 32, value});
}

inline void copy_cbuf_to_gm(void* dst, void* src, int, int64_t bursts, int64_t blocks,
                            int64_t src_gap, int64_t dst_gap) {
  namespace sim = ascend_ops::sim;
  const sim::Call call{"copy_cbuf_to_gm", {}};
  const sim::Local l1 = sim::TensorAt(call, sim::Memory::kL1, sim::Type::kUint8, (uintptr_t)src);
  sim::CopyBlocks(call, sim::GlobalAt(dst), l1, {bursts, blocks, src_gap, dst_gap});
}

namespace ascend_ops::sim {

// The next buffer of `memory` lies `offset` past where it would have at the first such call.
void Rewind(const Call& call, Memory memory, int64_t offset);
// Later buffers follow all that were shared.
void EndSharing(const Call& call);

}  // namespace ascend_ops::sim

namespace AscendC {

template <typename T, auto...>
struct TensorTrait {
  using LiteType = T;
};

enum class TimeStampId {
  TIME_STAMP_MATMUL_CLIENT_KFC,
  TIME_STAMP_MATMUL_MATRIX_KFC,
  TIME_STAMP_MATMUL_OBJ,
  TIME_STAMP_MATMUL_SERVER,
  TIME_STAMP_MATMUL_SERVER_INIT,
  TIME_STAMP_MATMUL_SERVER_OBJ,
  TIME_STAMP_MATMUL_WAIT_EVE
};

inline int64_t GetBlockIdxImpl() { return GetBlockIdx(); }
inline int64_t GetSubBlockIdxImpl() { return GetSubBlockIdx(); }
inline int64_t GetTaskRationImpl() { return GetTaskRatio(); }

template <TPosition kPosition, int32_t kDepth = 1, auto kMask = 0>
using TSCM = TQueBind<kPosition, TPosition::TSCM, kDepth, kMask>;

// Matmul objects take turns, so each one's buffers start where the first one's did. In mode 1,
// `bytes` has what the first vector core's takes of L1 and of L0C, and the second one's follow.
inline void InitShareBufStart(TPipe*, uint32_t mode, uint32_t* bytes, uint32_t, uint8_t sub_block) {
  const bool second = mode == 1 && sub_block == 1;
  const sim::Call call{"InitShareBufStart", {}};
  sim::Rewind(call, sim::Memory::kL1, second ? bytes[0] : 0);
  sim::Rewind(call, sim::Memory::kL0c, second ? bytes[1] : 0);
  for (sim::Memory memory : {sim::Memory::kL0a, sim::Memory::kL0b, sim::Memory::kBias}) {
    sim::Rewind(call, memory, 0);
  }
}

inline void InitShareBufEnd(TPipe*) { sim::EndSharing({"InitShareBufEnd", {}}); }

inline void Load3DSetFMatrixBCal(int64_t height, int64_t width, const uint8_t* pads) {
  SetFmatrix(height, width, pads, FmatrixMode::FMATRIX_RIGHT);
}

// The rest is named in code that an A2 does not run, or that the model cannot.
struct DataCopyEnhancedParams {
  BlockMode blockMode{};
  DeqScale deqScale{};
  uint64_t deqValue = 0;
  uint8_t sidStoreMode = 0;
  bool isRelu = false;
  pad_t padMode = PAD_NONE;
  uint64_t padValue = 0;
  uint64_t deqTensorAddr = 0;
};

template <typename Dst, typename Src>
void DataCopy(const Dst&, const Src&, const DataCopyParams&, const DataCopyEnhancedParams&) {
  sim::Lacks({"DataCopy", {}}, "DataCopyEnhancedParams");
}

inline void ScmDataCopy(void*) { sim::Lacks({"ScmDataCopy", {}}, "copies from UB to L1"); }
inline void ScmDataCopyND2NZ(void*) {
  sim::Lacks({"ScmDataCopyND2NZ", {}}, "copies from UB to L1");
}

extern const FixpipeConfig CFG_COLUMN_MAJOR;

}  // namespace AscendC
