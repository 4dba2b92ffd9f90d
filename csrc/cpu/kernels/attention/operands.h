// Brings a strip's elements of a tensor into a register, in as small a form as they allow.
#pragma once

#include "cpu/kernels/attention/strip.h"

namespace ascend_ops::ASCEND_OPS_ISA {

// What a register's numbers depend on, beside the head. Only the last takes a vector of memory for
// each of a strip's.
enum Variation { kConstant = 0, kByRow = 1, kByDiagonal = 2, kByScore = kByRow | kByDiagonal };

// Whether a strip's vectors can be windows on one list of its diagonals, from the highest down,
// with the team's heads side by side. Each is then team_size elements before the one of the key
// before.
inline bool CanShareDiagonals(const Strip& strip) {
  const uint32_t heads = strip.sequence.team_size;
  return !strip.keys_across && heads < kLanes && (heads & (heads - 1)) == 0;
}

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
    Floats diagonals[kMaxStripVectors / 2 + 1];
    Floats scores[kMaxStripVectors];
    LaneSet truths[kMaxStripVectors];
  };

  void Attach(Memory* own) {
    memory = own;
    home = {reinterpret_cast<float*>(own->scores), kLanes};
  }

  // Makes this the register's variation, and returns where its vectors are to be written.
  Matrix Become(Variation variation, const Strip& strip) {
    if (variation == kByScore) {
      numbers = {home.data, home.pitch, variation};
      return home;
    }
    const bool by_diagonal = variation == kByDiagonal;
    float* data = reinterpret_cast<float*>(by_diagonal ? memory->diagonals : &memory->vector);
    const int64_t pitch = by_diagonal ? -strip.sequence.team_size : 0;
    numbers = {data - pitch * (strip.keys.size() - 1), pitch, variation};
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
  bool by_token_;
  int64_t stride_;            // From one key to the next.
  const char* rows_[kLanes];  // At the strip's first key.
};

}  // namespace ascend_ops::ASCEND_OPS_ISA
