// Finds the blocks that a dense mask hides, and those that it leaves as they are, in a small launch
// before either pass. The pass then skips the first, and does not read the mask for the second.
//
//   host     workspace_bytes += PlanMaskBlocks(problem, place in the workspace);
//            if (problem.mask_blocks.queries) launch on MaskBlockCores(problem, device) cores
//   kernel   FindMaskBlocks<T>(problem);
#pragma once

#include <type_traits>

#include "attention/roofline.h"
#include "attention/tile.h"
#include "common/pipeline.h"

namespace ascend_ops::attention {

constexpr uint32_t kMaskBlockSide = 128;

// A mask that repeats along an axis has one entry there.
struct MaskBlockGrid {
  __host_aicore__ inline explicit MaskBlockGrid(const Problem& p)
      : batch(p.mask.batch_stride ? p.sequences : 1),
        heads(p.mask.head_stride ? p.heads : 1),
        rows(p.mask.token_stride ? DivideUp(p.query_tokens, kMaskBlockSide) : 1),
        cols(DivideUp(p.key_tokens, kMaskBlockSide)) {}

  __host_aicore__ inline int64_t Blocks() const { return batch * heads * rows * cols; }

  int64_t batch, heads, rows, cols;
};

// Sets p.mask_blocks if the launch pays, and returns the bytes that it then takes at `address`. The
// choice changes a sequence's bits, so it does not look at the batch.
inline int64_t PlanMaskBlocks(Problem& p, DeviceAddress address) {
  if (!p.mask_bytes || p.mask_keys || !LengthsAreKnown(p)) return 0;
  if (p.query_tokens < 2 * kMaskBlockSide || p.key_tokens < 4 * kMaskBlockSide) return 0;
  const MaskBlockGrid grid(p);
  const int64_t plane = grid.rows * grid.cols;
  const Operand states{address, grid.batch > 1 ? grid.heads * plane : 0, grid.heads > 1 ? plane : 0,
                       grid.rows > 1 ? grid.cols : 0, 1};
  p.mask_blocks = {states, kMaskBlockSide, kMaskBlockSide};
  return RoundUp(grid.Blocks(), kLineBytes);
}

inline int64_t MaskBlockCores(const Problem& p, const AscendOpsDevice& device) {
  return Lesser(MaskBlockGrid(p).Blocks(), device.cores);
}

// A kernel for RunPipeline. A block is hidden or full only if all of its elements have the same
// bits, so its corners settle most other blocks, and those are not loaded.
template <typename T>
class MaskBlocks {
 public:
  static constexpr uint32_t kWords = kMaskBlockSide * kMaskBlockSide;
  static constexpr uint32_t kInBytes = kWords * sizeof(int32_t);
  static constexpr uint32_t kScratchBytes = kWords / 8 + kWords / 256;

  struct Step {
    int64_t block;
    DeviceAddress corner;
    uint32_t rows, row_bytes;
    uint32_t word;  // The first element, repeated to 32 bits.
    uint8_t state;  // If all elements are the same.
    bool stores;
  };

  __aicore__ inline explicit MaskBlocks(const Problem& problem)
      : p_(problem), grid_(problem), blocks_(ShareOfThisCore(grid_.Blocks())) {}

  __aicore__ inline bool Next(Step& step) {
    if (IsEmpty(blocks_)) return false;
    step.block = blocks_.begin++;
    step.stores = true;
    const int64_t line = step.block / grid_.cols, plane = line / grid_.rows;
    const int64_t query = line % grid_.rows * kMaskBlockSide;
    const int64_t key = step.block % grid_.cols * kMaskBlockSide;
    const int64_t end = Lesser<int64_t>(key + kMaskBlockSide, p_.key_tokens);
    // A short block takes in some keys before it, so that its rows are whole blocks of UB.
    const uint32_t bytes = p_.mask_bytes;
    step.row_bytes = RoundUp((end - key) * bytes, kBlockBytes);
    step.rows = p_.mask.token_stride ? Lesser<int64_t>(p_.query_tokens - query, kMaskBlockSide) : 1;
    const int64_t row = RowOffset(p_.mask, plane / grid_.heads, plane % grid_.heads, query);
    step.corner = p_.mask.address + (row + end) * bytes - step.row_bytes;
    step.word = WordAt(step.corner);
    step.state = StateOf(step.word);
    const int64_t right = step.row_bytes - bytes;
    const int64_t down = (step.rows - 1) * p_.mask.token_stride * bytes;
    if (step.state != kPartialBlock &&
        (WordAt(step.corner + right) != step.word || WordAt(step.corner + down) != step.word)) {
      step.state = kPartialBlock;
    }
    return true;
  }

  __aicore__ inline void CopyIn(const Step& step, const Buffer& in) const {
    if (step.state == kPartialBlock) return;
    Load(in, ArrayAt<uint8_t>(step.corner),
         {step.rows, step.row_bytes, p_.mask.token_stride * p_.mask_bytes, step.row_bytes});
  }

  __aicore__ inline void Compute(const Step& step, const Buffer& in, const Buffer& out,
                                 const Buffer& scratch) const {
    const bool uniform = step.state != kPartialBlock && AllAre(step, At<int32_t>(in), scratch);
    AscendC::Duplicate(At<uint16_t>(out),
                       static_cast<uint16_t>(uniform ? step.state : kPartialBlock), 1);
    VectorBarrier();
  }

  __aicore__ inline void CopyOut(const Step& step, const Buffer& out) const {
    Store(ArrayAt<uint8_t>(p_.mask_blocks.states.address)[step.block], out, Run(1));
  }

 private:
  __aicore__ inline uint32_t WordAt(DeviceAddress element) const {
    return RepeatedElement(element, p_.mask_bytes);
  }

  __aicore__ inline uint8_t StateOf(uint32_t word) const {
    if (p_.mask_bytes == 1) return word ? kFullBlock : kHiddenBlock;
    const uint32_t minus_infinity = p_.mask_bytes == 4        ? 0xFF800000
                                    : std::is_same_v<T, half> ? 0xFC00FC00
                                                              : 0xFF80FF80;
    if (word == minus_infinity) return kHiddenBlock;
    return word == 0 ? kFullBlock : kPartialBlock;
  }

  // Each comparison leaves a word for 32, and the scalar unit reads the few that two leave.
  __aicore__ inline static bool AllAre(const Step& step, const LocalTensor<int32_t>& words,
                                       const Buffer& scratch) {
    constexpr int32_t kUnit = 32 * kRepeatFloats, kMostCompared = 4 * kUnit;
    const int32_t word = static_cast<int32_t>(step.word);
    const int32_t loaded = step.rows * step.row_bytes / 4, count = RoundUp(loaded, kUnit);
    if (loaded < count) AscendC::Duplicate(words[loaded], word, count - loaded);
    VectorBarrier();
    for (int32_t at = 0; at < count; at += kMostCompared) {
      AscendC::CompareScalar(scratch[at / 8], words[at], word, AscendC::CMPMODE::EQ,
                             Lesser(count - at, kMostCompared));
    }
    VectorBarrier();
    AscendC::CompareScalar(scratch[kWords / 8], At<int32_t>(scratch), -1, AscendC::CMPMODE::EQ,
                           count / 32);
    Order<HardEvent::V_S>();
    uint64_t all = ~uint64_t{0};
    for (int32_t i = 0; i < count / kUnit; ++i)
      all &= At<uint64_t>(scratch, kWords / 8).GetValue(i);
    Order<HardEvent::S_V>();
    return all == ~uint64_t{0};
  }

  const Problem& p_;
  MaskBlockGrid grid_;
  Range blocks_;
};

// The body of a __vector__ kernel. T is the inputs' type.
template <typename T>
__aicore__ inline void FindMaskBlocks(const Problem& problem) {
  MaskBlocks<T> kernel(problem);
  RunPipeline(kernel, {MaskBlocks<T>::kInBytes, kBlockBytes, MaskBlocks<T>::kScratchBytes});
}

}  // namespace ascend_ops::attention
