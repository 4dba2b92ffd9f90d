// A tile of scores in UB: which queries and keys it holds, and the buffers for working on it.
#pragma once

#include "attention/blocks.h"
#include "common/slots.h"
#include "torch_ascend_ops/detail/columns.h"

namespace ascend_ops::attention {

constexpr uint32_t kMaxTilePitch = 512;
constexpr uint32_t kMaxTileRows = 128;
constexpr uint32_t kMaxTileFloats = 8192;

// Consecutive keys, in the columns from `column` on, which is a multiple of 64.
struct KeySpan {
  int32_t key;
  uint16_t column, keys;
  StateSet blocks, mask_blocks;  // Of the Problem's two maps. kAnyStates is always right.
};

// Consecutive queries of one head, against some keys. Both count from the sequence's first.
struct ScoreTile {
  int64_t head, query, key;
  uint32_t rows, keys;
  uint32_t pitch;  // A multiple of 64. Columns past `keys` may hold anything.
  // Null if the keys are consecutive. Otherwise the spans fill the first `keys` columns.
  const KeySpan* spans = nullptr;
  uint32_t span_count = 1;

  __aicore__ inline uint32_t Floats() const { return rows * pitch; }

  __aicore__ inline KeySpan Span(uint32_t index) const {
    if (spans) return spans[index];
    return {static_cast<int32_t>(key), 0, static_cast<uint16_t>(keys), kAnyStates, kAnyStates};
  }

  // Up to `most` of its rows, from `row` on.
  __aicore__ inline ScoreTile Part(uint32_t row, uint32_t most) const {
    return {head, query + row, key, Lesser(rows - row, most), keys, pitch, spans, span_count};
  }
};

// Copies lines of 32-bit elements with one instruction: in counter mode, each repeat of Copy moves
// a whole line. `width` is a multiple of 8.
template <typename T>
__aicore__ inline void CopyLines(const Lines<T>& to, const Lines<T>& from, uint32_t lines,
                                 uint32_t width) {
  AscendC::SetMaskCount();
  AscendC::SetVectorMask<T, AscendC::MaskMode::COUNTER>(0, width);
  AscendC::Copy<T, false>(
      to.data, from.data, AscendC::MASK_PLACEHOLDER, static_cast<uint8_t>(lines),
      AscendC::CopyRepeatParams(1, from.step, to.pitch / kBlockFloats, from.pitch / kBlockFloats));
  AscendC::SetMaskNorm();
  AscendC::ResetMask();
  VectorBarrier();
}

// Makes the event's second pipe wait for all that has been issued to its first.
template <HardEvent kEvent>
__aicore__ inline void Order() {
  const AscendC::TEventID id = GetTPipePtr()->FetchEventID(kEvent);
  AscendC::SetFlag<kEvent>(id);
  AscendC::WaitFlag<kEvent>(id);
}

// A truth value for each score, in the order of the tile's floats, as Select takes them.
using Bits = LocalTensor<uint8_t>;

__host_aicore__ inline constexpr uint32_t BitsBytes(uint32_t floats) {
  return RoundUp(floats / 8, kBlockBytes);
}

__aicore__ inline LocalTensor<uint16_t> Words(const Bits& bits) {
  return bits.ReinterpretCast<uint16_t>();
}

constexpr uint32_t kWordBits = 16;

// Compares `count` halves with a constant. Both tensors have room for a multiple of 128.
__aicore__ inline void CompareHalves(const Bits& to, const LocalTensor<half>& values,
                                     AscendC::CMPMODE mode, float constant, uint32_t count) {
  AscendC::CompareScalar(to, values, static_cast<half>(constant), mode,
                         RoundUp(count, 2 * kRepeatFloats));
  VectorBarrier();
}

__aicore__ inline void BytesToHalves(const LocalTensor<half>& to, const LocalTensor<uint8_t>& bytes,
                                     uint32_t count) {
  AscendC::Cast(to, bytes, AscendC::RoundMode::CAST_NONE, count);
  VectorBarrier();
}

// In floats, but for the staging. What is not needed is 0.
struct ScratchSizes {
  uint32_t work, ramp;
  uint32_t second_work;  // Where that starts, within the work.
  uint32_t staging_slots, staging_bytes;

  __host_aicore__ inline uint32_t Bytes() const {
    return (work + ramp) * sizeof(float) + staging_slots * staging_bytes;
  }
};

// What the parts of Scores share. Only the ramp keeps its contents between calls.
struct TileScratch {
  __aicore__ inline TileScratch(AscendC::TPipe& pipe, const ScratchSizes& sizes) {
    if (sizes.work) work = Reserve<TPosition::VECCALC, float>(pipe, sizes.work * sizeof(float));
    if (sizes.second_work < sizes.work) second_work = work[sizes.second_work];
    if (sizes.ramp) {
      ramp = Reserve<TPosition::VECCALC, float>(pipe, sizes.ramp * sizeof(float));
      Ramp(ramp, sizes.ramp, 1.0f);
    }
    if (sizes.staging_slots) pipe.InitBuffer(staging, sizes.staging_slots, sizes.staging_bytes);
  }

  // Lets the vector pipe read what has been loaded into a tensor of the staging.
  template <typename T>
  __aicore__ inline LocalTensor<T> Arrive(const LocalTensor<T>& loaded) {
    staging.EnQue(loaded);
    return staging.template DeQue<T>();
  }

  LocalTensor<float> work;
  LocalTensor<float> second_work;  // Past the part of the work that a pass uses.
  LocalTensor<float> ramp;         // 0, 1, 2, ...
  AscendC::TQue<TPosition::VECIN, 1> staging;
};

}  // namespace ascend_ops::attention
