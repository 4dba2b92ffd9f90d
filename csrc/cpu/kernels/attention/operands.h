// Brings a strip's elements of a tensor into a register, in as small a form as they allow.
#pragma once

#include "cpu/kernels/attention/strip.h"

namespace ascend_ops::ASCEND_OPS_ISA {

// What a register's numbers depend on. Only the last takes a vector of memory for each of a
// strip's.
enum Variation { kConstant = 0, kByRow = 1, kByDiagonal = 2, kByScore = kByRow | kByDiagonal };

// A 32-bit number for each score of a strip. Vector i is at data + i * pitch, and may be unaligned.
struct Numbers {
  ASCEND_OPS_INLINE Floats operator[](int64_t i) const { return Load(data + i * pitch); }

  const float* data;
  int64_t pitch;
  Variation variation;
};

// Each variation has memory of its own, so a step may overwrite a source with a larger result.
struct Register {
  struct Memory {
    Floats vector;
    Floats diagonals[kMaxStripVectors / kLanes + 1];  // From the highest down.
    Floats scores[kMaxStripVectors];
    LaneSet truths[kMaxStripVectors];
  };

  void Attach(Memory* own) {
    memory = own;
    home = {reinterpret_cast<float*>(own->scores), kLanes};
  }

  // Makes this the register's variation, and returns where its vectors are to be written.
  Matrix Become(Variation variation, int64_t vectors) {
    if (variation == kByScore) {
      numbers = {home.data, home.pitch, variation};
      return home;
    }
    float* data =
        reinterpret_cast<float*>(variation == kByDiagonal ? memory->diagonals : &memory->vector);
    numbers = variation == kByDiagonal ? Numbers{data + vectors - 1, -1, variation}
                                       : Numbers{data, 0, variation};
    return {data, kLanes};
  }

  Memory* memory;
  Matrix home;  // Of numbers that vary by score.
  Numbers numbers;
};

// Where a tensor keeps a strip's elements.
class Operand {
 public:
  static Operand OfMask(const Strip& strip) {
    const AttentionProblem& p = strip.sequence.problem;
    return {strip, p.mask, p.mask_dtype, strip.queries[0].entry, false};
  }

  Operand(const Strip& strip, const AttentionTensor& tensor, int64_t dtype, int64_t entry,
          bool by_diagonal);

  // `upright` is scratch for kLanes rows of kMaxStripVectors.
  void ReadNumbers(Register& to, Matrix upright) const;
  // With rows across the lanes, the strip may have any length. Spare lanes are false.
  void ReadTruths(LaneSet* to) const;

 private:
  // Whether each row's elements lie so many elements after those of the row before.
  bool RowsAreApart(int64_t elements) const;

  const Strip& strip_;
  int64_t dtype_;
  int64_t stride_;            // From one key to the next.
  const char* rows_[kLanes];  // At the strip's first key.
};

}  // namespace ascend_ops::ASCEND_OPS_ISA
