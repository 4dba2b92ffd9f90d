// Mmad and MmadWithSparse.
//
// A fractal is 16 rows of 32 bytes along k. A's fractals run along k first (Zz), and B's, whose
// rows are the product's columns, along n first (Zn). C's are 16 x 16 and run along m first (Nz).
#include "model/cube.h"
#include "sim/cube/unit_flags.h"
#include "sim/lanes.h"

namespace ascend_ops::sim {
namespace {

constexpr int kMaxSide = 4095;
// From this many fractals of C, the hardware orders successive products by itself.
constexpr int kSelfOrderedFractals = 10;
constexpr int kSparseDepth = 2 * kBlockBytes;  // The unpacked k of one fractal of B.
constexpr int kChunk = 64;  // Rows are padded to this, so that integer sums vectorise.

// An operand as plain rows along k, padded with zeros.
template <typename Wide>
struct Rows {
  Rows(int64_t count, int64_t depth)
      : pitch(RoundUp(depth, kChunk)),
        values(RoundUp(count, kFractalRows) * pitch),
        poisoned(count) {}

  int64_t pitch;
  std::vector<Wide> values;
  std::vector<uint8_t> poisoned;
};

// `row_step` counts the bytes between fractals along the rows, and `k_step` between blocks along k.
template <typename T, typename Wide>
Rows<Wide> Unpack(Bytes fractals, int64_t count, int64_t depth, int64_t row_step, int64_t k_step) {
  constexpr int64_t kPerBlock = 8 * kBlockBytes / BitsIn(TypeOf<T>());
  Rows<Wide> rows(count, depth);
  for (int64_t row = 0; row < count; ++row) {
    for (int64_t k = 0; k < depth; k += kPerBlock) {
      const Bytes block = fractals + (row / kFractalRows * row_step + k / kPerBlock * k_step +
                                      row % kFractalRows * kBlockBytes);
      const int64_t valid = std::min(kPerBlock, depth - k);
      rows.poisoned[row] |= AnySet(block.poison, BytesOf<T>(valid));
      Wide* out = &rows.values[row * rows.pitch + k];
      if constexpr (std::is_same_v<T, Int4>) {
        rows.poisoned[row] |= valid % 2 && NibbleAt(block.poison, valid - 1);
        for (int64_t i = 0; i < valid; ++i) out[i] = Int4(NibbleAt(block.data, i));
      } else {
        for (int64_t i = 0; i < valid; ++i) out[i] = Element<T>(block.data, i);
      }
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

// The products of four rows of A with one strip of 16 rows of B, each summed in the order of k.
template <typename Total>
using Tile = std::array<std::array<Total, kFractalRows>, 4>;

struct IntegerStrip {
  IntegerStrip(const Rows<int16_t>& b, int64_t first, int64_t) : rows(&b.values[first * b.pitch]) {}

  Tile<int32_t> Times(const int16_t* a, int64_t pitch) const {
    Tile<int32_t> tile;
    const uint64_t length = static_cast<uint64_t>(pitch) / kChunk * kChunk;
    for (int column = 0; column < kFractalRows; ++column) {
      const int16_t* b = rows + column * pitch;
      int32_t t0 = 0, t1 = 0, t2 = 0, t3 = 0;
      for (uint64_t k = 0; k < length; ++k) {
        t0 += b[k] * a[k];
        t1 += b[k] * a[pitch + k];
        t2 += b[k] * a[2 * pitch + k];
        t3 += b[k] * a[3 * pitch + k];
      }
      tile[0][column] = t0, tile[1][column] = t1, tile[2][column] = t2, tile[3][column] = t3;
    }
    return tile;
  }

  const int16_t* rows;
};

// The strip is turned so that its 16 sums advance side by side.
struct FloatStrip {
  using Four = float __attribute__((vector_size(16)));

  FloatStrip(const Rows<float>& b, int64_t first, int64_t depth) : steps(depth) {
    for (int i = 0; i < kFractalRows; ++i) {
      for (int64_t k = 0; k < depth; ++k)
        steps[k][i / 4][i % 4] = b.values[(first + i) * b.pitch + k];
    }
  }

  Tile<float> Times(const float* a, int64_t pitch) const {
    Tile<float> tile;
    for (int row = 0; row < 4; row += 2) {
      const float* top = a + row * pitch;
      Four sums[2][4] = {};
      for (const auto& step : steps) {
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) {
          sums[0][i] += step[i] * top[0];
          sums[1][i] += step[i] * top[pitch];
        }
        ++top;
      }
      std::memcpy(&tile[row], sums, sizeof(sums));
    }
    return tile;
  }

  std::vector<std::array<Four, 4>> steps;
};

// What C starts from: nothing, itself, or a row of biases.
struct Start {
  bool from_zero;
  Bytes bias;
};

// The padding of C's last fractals is undefined afterwards.
template <typename Wide>
void Accumulate(Bytes c, const Rows<Wide>& a, const Rows<Wide>& b, const AscendC::MmadParams& p,
                const Start& start) {
  constexpr bool kInteger = std::is_integral_v<Wide>;
  using Total = std::conditional_t<kInteger, int32_t, float>;
  constexpr int kRowBytes = kFractalRows * sizeof(Total);
  const int64_t height = RoundUp(p.m, kFractalRows);
  for (int64_t column = 0; column < p.n; column += kFractalRows) {
    const std::conditional_t<kInteger, IntegerStrip, FloatStrip> strip(b, column, p.k);
    uint32_t undefined[kFractalRows];
    for (int i = 0; i < kFractalRows; ++i)
      undefined[i] = column + i >= p.n || b.poisoned[column + i] ? UINT32_MAX : 0;
    Tile<Total> tile;
    for (int64_t row = 0; row < height; ++row) {
      const Bytes out = c + (column / kFractalRows * height + row) * kRowBytes;
      if (row < p.m && row % 4 == 0) tile = strip.Times(&a.values[row * a.pitch], a.pitch);
      if (row >= p.m || a.poisoned[row]) {
        out.Poison(kRowBytes);
        continue;
      }
      Total sums[kFractalRows] = {};
      uint32_t poison[kFractalRows] = {};
      if (!start.from_zero) {
        const Bytes before = start.bias.data ? start.bias + column * sizeof(Total) : out;
        std::memcpy(sums, before.data, kRowBytes);
        std::memcpy(poison, before.poison, kRowBytes);
      }
      for (int i = 0; i < kFractalRows; ++i) {
        sums[i] = Sum(sums[i], tile[row % 4][i]);
        poison[i] = (poison[i] ? UINT32_MAX : 0) | undefined[i];
      }
      std::memcpy(out.data, sums, kRowBytes);
      std::memcpy(out.poison, poison, kRowBytes);
    }
  }
}

Start ReadStart(Core& core, const Local& c, const Local* bias, const AscendC::MmadParams& p) {
  const bool from_zero = p.cmatrixInitVal && !p.isBias;
  if (!bias && !p.cmatrixSource) return {from_zero, {}};
  if (from_zero) Fail(Rule::kField, {"cmatrixInitVal would start from 0, not from the bias"});
  const Local table = bias ? *bias : core.allocator.TensorAt(Memory::kBias, c.type, 0);
  CheckType(table.type, {c.type});
  core.CheckOperand("bias", table, Memory::kBias, 64);
  return {false, core.Read(table, 0, RoundUp(p.n, kFractalRows) * 4)};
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
    if (!core.cube.l0b_is_sparse[b.address / kFractalBytes + i]) {
      Fail(Rule::kUninitialised, {"fractal ", i, " of B did not come from LoadDataWithSparse"});
    }
  }
}

}  // namespace

void Multiply(const Call& call, const Local& c, const Local& a, const Local& b, const Local* bias,
              const AscendC::MmadParams& params, bool sparse) {
  Core& core = Enter(call);
  if (sparse && params.m == 1)
    Fail(Rule::kUndocumented, {"MmadWithSparse has no GEMV mode: raise m to 16"});
  CheckType(a.type, {Type::kInt4, Type::kInt8, Type::kHalf, Type::kBfloat, Type::kFloat});
  CheckType(b.type, {a.type});
  CheckType(c.type, {SizeOf(a.type) == 1 ? Type::kInt32 : Type::kFloat});
  CheckField("m", params.m, 0, kMaxSide);
  CheckField("n", params.n, 0, kMaxSide);
  CheckField("k", params.k, 0, kMaxSide);
  if (!params.m || !params.n || !params.k) return;
  core.CheckOperand("C", c, Memory::kL0c, kProductFractalBytes);
  core.CheckOperand("A", a, Memory::kL0a, kFractalBytes);
  core.CheckOperand("B", b, Memory::kL0b, kFractalBytes);

  const bool wide = a.type == Type::kFloat;
  const int64_t m = CeilDiv(params.m, kFractalRows);
  const int64_t n = CeilDiv(params.n, kFractalRows);
  const int64_t k = CeilDiv(params.k * BitsIn(a.type), 8 * kBlockBytes);
  const int64_t b_fractals = n * (sparse ? CeilDiv(k, 2) : k);
  const bool large = (params.m / kFractalRows) * (params.n / kFractalRows) >= kSelfOrderedFractals;
  const Clock before = core.Before(PIPE_M);
  const Clock in_order = core.After(PIPE_M);
  core.Issue(PIPE_M, kMmadCycles + m * b_fractals * (wide ? 2 : 1)).after =
      large && core.cube.last_product_was_large ? in_order : before;
  core.cube.last_product_was_large = large;
  TakeTurn(core, params.unitFlag, c, 0, m * n * kProductFractalBytes);

  // With m = 1, A is a plain vector.
  const int64_t a_row_step = (wide && params.kDirectionAlign ? RoundUp(k, 2) : k) * kFractalBytes;
  const int64_t a_k_step = params.m == 1 ? kBlockBytes : kFractalBytes;
  // Fractals of float are 8 deep but 16 wide, which the vendor does not count as the tensor's own.
  const auto padded = [&](const Local& tensor) {
    return wide ? core.allocator.WithSlack(tensor) : tensor;
  };
  const Bytes left = core.Read(padded(a), 0, (m - 1) * a_row_step + k * a_k_step);
  const Bytes right = core.Read(padded(b), 0, b_fractals * kFractalBytes);
  const Start start = ReadStart(core, c, bias, params);
  const Bytes out = core.Write(c, 0, m * n * kProductFractalBytes);
  if (sparse) CheckSparse(core, b, b_fractals, params.k);
  Dispatch<Int4, int8_t, Half, Bfloat, float>(a.type, [&](auto zero) {
    using T = decltype(zero);
    using Wide = std::conditional_t<sizeof(T) == 1, int16_t, float>;
    const Rows<Wide> rows = Unpack<T, Wide>(left, params.m, params.k, a_row_step, a_k_step);
    if constexpr (std::is_same_v<T, int8_t>) {
      if (sparse) {
        const Bytes indices = core.Use(Memory::kIndex).At(b.address / 4);
        return Accumulate(out, rows, UnpackSparse(right, indices, params.n, params.k), params,
                          start);
      }
    }
    Accumulate(out, rows,
               Unpack<T, Wide>(right, params.n, params.k, kFractalBytes, n * kFractalBytes), params,
               start);
  });
}

}  // namespace ascend_ops::sim
