// kStepGather. The vector unit gathers only from UB, and a table in global memory has any size.
#pragma once

#include "attention/tile.h"

namespace ascend_ops::attention {

// `floats` is the size of the scratch's two work tiles, and of a slot of its staging.
class TableReader {
 public:
  __aicore__ inline TableReader(TileScratch& scratch, uint32_t floats, const ScoreTile& tile)
      : scratch_(scratch), floats_(floats), tile_(tile) {}

  // A table that is larger than a tile comes in windows, each of which starts at the
  // least index that is still wanted. A later window overwrites all that lies at or past its start.
  __aicore__ inline void Gather(const LocalTensor<float>& to, const Operand& table, int32_t size,
                                const LocalTensor<int32_t>& indices, const Bits& wanted) {
    const int32_t count = tile_.Floats();
    const bool whole = size <= static_cast<int32_t>(floats_);
    const LocalTensor<int32_t> offsets = scratch_.work.ReinterpretCast<int32_t>();
    FillColumns<int32_t>({indices, tile_.pitch}, tile_.rows, tile_.keys, tile_.pitch, size - 1);
    for (int32_t end = 0; end < size;) {
      const int32_t begin = whole ? 0 : LeastWanted(indices, end, size, wanted);
      if (begin == size) break;
      end = begin + Lesser<int32_t>(size - begin, floats_);
      LocalTensor<float> window = scratch_.staging.AllocTensor<float>();
      Load(window, ArrayAt<float>(table.address)[begin], Run(end - begin));
      window = scratch_.Arrive(window);
      Clamp(offsets, indices, begin, end - 1);
      if (begin > 0) {
        AscendC::Adds(offsets, offsets, -begin, count);
        VectorBarrier();
      }
      AscendC::Muls(offsets, offsets, int32_t{sizeof(float)}, count);
      VectorBarrier();
      AscendC::Gather(whole ? to : scratch_.second_work, window,
                      offsets.ReinterpretCast<uint32_t>(), 0, count);
      VectorBarrier();
      scratch_.staging.FreeTensor(window);
      if (whole) break;
      AscendC::Select(to, wanted, scratch_.second_work, to,
                      AscendC::SELMODE::VSEL_TENSOR_TENSOR_MODE, count);
      VectorBarrier();
    }
  }

 private:
  __aicore__ inline void Clamp(const LocalTensor<int32_t>& to, const LocalTensor<int32_t>& from,
                               int32_t least, int32_t most) const {
    AscendC::Maxs(to, from, least, tile_.Floats());
    VectorBarrier();
    AscendC::Mins(to, to, most, tile_.Floats());
    VectorBarrier();
  }

  // Marks the clamped indices from `least` up, and returns the least of them, or else `size`.
  __aicore__ inline int32_t LeastWanted(const LocalTensor<int32_t>& indices, int32_t least,
                                        int32_t size, const Bits& wanted) const {
    const int32_t count = tile_.Floats();
    const LocalTensor<int32_t> clamped = scratch_.work.ReinterpretCast<int32_t>();
    const LocalTensor<int32_t> other = scratch_.second_work.ReinterpretCast<int32_t>();
    Clamp(clamped, indices, 0, size - 1);
    AscendC::Mins(other, clamped, least, count);
    VectorBarrier();
    AscendC::CompareScalar(wanted, other, least, AscendC::CMPMODE::EQ, count);
    VectorBarrier();
    AscendC::Duplicate(other, size, count);
    VectorBarrier();
    AscendC::Select(scratch_.work, wanted, scratch_.work, scratch_.second_work,
                    AscendC::SELMODE::VSEL_TENSOR_TENSOR_MODE, count);
    VectorBarrier();
    ReduceColumns<Binary::kMin>(clamped, clamped, clamped, count / kBlockFloats, kBlockFloats);
    Order<HardEvent::V_S>();
    int32_t result = size;
    for (uint32_t i = 0; i < kBlockFloats; ++i) result = Lesser(result, clamped.GetValue(i));
    Order<HardEvent::S_V>();
    return result;
  }

  TileScratch& scratch_;
  uint32_t floats_;
  const ScoreTile& tile_;
};

}  // namespace ascend_ops::attention
