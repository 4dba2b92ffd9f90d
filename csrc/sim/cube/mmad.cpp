// Mmad and MmadWithSparse.
//
// A fractal is 16 rows of 32 bytes along k. A's fractals run along k first (Zz), and B's, whose
// rows are the product's columns, along n first (Zn). C's are 16 x 16 and run along m first (Nz).
#include "model/cube.h"
#include "sim/core.h"
#include "sim/lanes.h"

namespace ascend_ops::sim {
namespace {

constexpr int kMaxSide = 4095;
// From this many fractals of C, the hardware orders successive products by itself.
constexpr int kSelfOrderedFractals = 10;
constexpr int kSparseDepth = 2 * kBlockBytes;  // The unpacked k of one fractal of B.
constexpr int kChunk = 64;                     // Rows are padded to this, so that Dot vectorises.

// An operand as plain rows along k, padded with zeros.
template <typename Wide>
struct Rows {
  Rows(int64_t count, int64_t depth)
      : pitch(RoundUp(depth, kChunk)), values(RoundUp(count, 4) * pitch), poisoned(count) {}

  int64_t pitch;
  std::vector<Wide> values;
  std::vector<uint8_t> poisoned;
};

// The steps are the distances between fractals, in fractals.
template <typename T, typename Wide>
Rows<Wide> Unpack(Bytes fractals, int64_t count, int64_t depth, int64_t row_step, int64_t k_step) {
  constexpr int64_t kPerBlock = kBlockBytes / sizeof(T);
  Rows<Wide> rows(count, depth);
  for (int64_t row = 0; row < count; ++row) {
    for (int64_t k = 0; k < depth; k += kPerBlock) {
      const int64_t fractal = row / kFractalRows * row_step + k / kPerBlock * k_step;
      const Bytes block = fractals + (fractal * kFractalBytes + row % kFractalRows * kBlockBytes);
      const int64_t valid = std::min(kPerBlock, depth - k);
      rows.poisoned[row] |= AnySet(block.poison, valid * sizeof(T));
      Wide* out = &rows.values[row * rows.pitch + k];
      for (int64_t i = 0; i < valid; ++i) out[i] = Element<T>(block.data, i);
    }
  }
  return rows;
}

// A nibble i0 + 4 * i1 puts its group's two values at columns i0 and i1 + 1.
Rows<int16_t> UnpackSparse(Bytes fractals, Bytes indices, int64_t count, int64_t depth) {
  Rows<int16_t> rows(count, depth);
  for (int64_t row = 0; row < count; ++row) {
    for (int64_t k = 0; k < depth; k += kSparseDepth) {
      const int64_t fractal = k / kSparseDepth * CeilDiv(count, kFractalRows) + row / kFractalRows;
      const int64_t at = fractal * kFractalBytes + row % kFractalRows * kBlockBytes;
      const Bytes values = fractals + at;
      const Bytes index = indices + at / 4;
      if (AnySet(values.poison, kBlockBytes) || AnySet(index.poison, kBlockBytes / 4)) {
        rows.poisoned[row] = true;
        continue;
      }
      int16_t* group = &rows.values[row * rows.pitch + k];
      for (int g = 0; g < kBlockBytes / 2; ++g, group += 4) {
        const int nibble = index.data[g / 2] >> g % 2 * 4 & 15;
        const int8_t first = values.data[2 * g];
        const int8_t second = values.data[2 * g + 1];
        if ((nibble % 4 == 3 && first) || ((nibble / 4 == 3 || nibble == 2) && second)) {
          Fail(Rule::kUndocumented,
               {"index nibble ", nibble, " meets a non-zero value in row ", row});
        }
        group[nibble % 4] += first;
        group[(nibble / 4 + 1) % 4] += second;
      }
    }
  }
  return rows;
}

// One row of A with four rows of B.
template <typename Total, typename Wide>
std::array<Total, 4> Dot(const Wide* a, const Wide* b, int64_t pitch) {
  Total t0 = 0, t1 = 0, t2 = 0, t3 = 0;
  const uint64_t length = static_cast<uint64_t>(pitch) / kChunk * kChunk;
  for (uint64_t k = 0; k < length; ++k) {
    t0 += a[k] * b[k];
    t1 += a[k] * b[pitch + k];
    t2 += a[k] * b[2 * pitch + k];
    t3 += a[k] * b[3 * pitch + k];
  }
  return {t0, t1, t2, t3};
}

// The padding of C's last fractals is undefined afterwards.
template <typename Total, typename Wide>
void Accumulate(Bytes c, const Rows<Wide>& a, const Rows<Wide>& b, const AscendC::MmadParams& p) {
  const int64_t height = RoundUp(p.m, kFractalRows);
  for (int64_t column = 0; column < RoundUp(p.n, kFractalRows); column += 4) {
    for (int64_t row = 0; row < height; ++row) {
      const int64_t first =
          (column / kFractalRows * height + row) * kFractalRows + column % kFractalRows;
      if (row >= p.m || column >= p.n || a.poisoned[row]) {
        (c + first * 4).Poison(4 * sizeof(Total));
        continue;
      }
      const auto totals =
          Dot<Total>(&a.values[row * a.pitch], &b.values[column * b.pitch], a.pitch);
      for (int i = 0; i < 4; ++i) {
        const Total before = p.cmatrixInitVal ? 0 : Element<Total>(c.data, first + i);
        const bool poisoned = column + i >= p.n || b.poisoned[column + i] ||
                              (!p.cmatrixInitVal && Element<uint32_t>(c.poison, first + i));
        SetElement(c.data, first + i, Sum(before, totals[i]));
        SetElement<uint32_t>(c.poison, first + i, poisoned ? UINT32_MAX : 0);
      }
    }
  }
}

// Accepts only the use that CANN's Matmul makes of the instruction.
void CheckSparse(const Core& core, const Local& b, int64_t fractals, int64_t depth) {
  if (depth % kSparseDepth) {
    Fail(Rule::kUndocumented, {"k must be padded with zeros to a multiple of 64, got ", depth});
  }
  if (b.address % (kCapacity[static_cast<int>(Memory::kL0b)] / 2)) {
    Fail(Rule::kUndocumented, {"B must start at either half of L0B, not at ", b.address});
  }
  for (int64_t i = 0; i < fractals; ++i) {
    if (!core.l0b_is_sparse[b.address / kFractalBytes + i]) {
      Fail(Rule::kUninitialised, {"fractal ", i, " of B did not come from LoadDataWithSparse"});
    }
  }
}

}  // namespace

void Multiply(const Call& call, const Local& c, const Local& a, const Local& b,
              const AscendC::MmadParams& params, bool sparse) {
  Core& core = Enter(call);
  if (a.type == Type::kFloat || params.unitFlag || params.cmatrixSource || params.m == 1) {
    Fail(Rule::kUndocumented, {"the host model has no float operands, unitFlag, bias table or "
                               "m = 1 (GEMV, which MmadWithSparse lacks: raise m to 16)"});
  }
  CheckType(a.type, {Type::kInt8, Type::kHalf, Type::kBfloat});
  CheckType(c.type, {a.type == Type::kInt8 ? Type::kInt32 : Type::kFloat});
  CheckField("m", params.m, 0, kMaxSide);
  CheckField("n", params.n, 0, kMaxSide);
  CheckField("k", params.k, 0, kMaxSide);
  if (!params.m || !params.n || !params.k) return;
  core.CheckOperand("C", c, Memory::kL0c, 2 * kFractalBytes);
  core.CheckOperand("A", a, Memory::kL0a, kFractalBytes);
  core.CheckOperand("B", b, Memory::kL0b, kFractalBytes);

  const int64_t m = CeilDiv(params.m, kFractalRows);
  const int64_t n = CeilDiv(params.n, kFractalRows);
  const int64_t k = CeilDiv(params.k * SizeOf(a.type), kBlockBytes);
  const int64_t b_fractals = n * (sparse ? CeilDiv(k, 2) : k);
  const bool large = (params.m / kFractalRows) * (params.n / kFractalRows) >= kSelfOrderedFractals;
  const Clock before = core.Before(PIPE_M);
  const Clock in_order = core.After(PIPE_M);
  core.Issue(PIPE_M, m * b_fractals).after =
      large && core.last_product_was_large ? in_order : before;
  core.last_product_was_large = large;

  const Bytes left = core.Read(a, 0, m * k * kFractalBytes);
  const Bytes right = core.Read(b, 0, b_fractals * kFractalBytes);
  const Bytes out = core.Write(c, 0, m * n * 2 * kFractalBytes);
  if (sparse) CheckSparse(core, b, b_fractals, params.k);
  Dispatch<int8_t, Half, Bfloat>(a.type, [&](auto zero) {
    using T = decltype(zero);
    constexpr bool kInteger = std::is_integral_v<T>;
    using Wide = std::conditional_t<kInteger, int16_t, float>;
    using Total = std::conditional_t<kInteger, int32_t, float>;
    const Rows<Wide> rows = Unpack<T, Wide>(left, params.m, params.k, k, 1);
    if constexpr (kInteger) {
      if (sparse) {
        const Bytes indices = core.Use(Memory::kIndex).At(b.address / 4);
        return Accumulate<Total>(out, rows, UnpackSparse(right, indices, params.n, params.k),
                                 params);
      }
    }
    Accumulate<Total>(out, rows, Unpack<T, Wide>(right, params.n, params.k, 1, n), params);
  });
}

}  // namespace ascend_ops::sim
