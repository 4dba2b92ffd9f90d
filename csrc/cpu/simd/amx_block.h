// How the kernels use the matrix unit: two by two tiles of sums, and two tiles of each factor.
// Use it only if HasAmx().
#pragma once

#include "cpu/isa.h"
#include "cpu/simd/vector.h"

#if ASCEND_OPS_ASSEMBLES_BFLOAT16 && defined(ASCEND_OPS_AVX512)
#define ASCEND_OPS_AMX

#include "cpu/simd/amx.h"

namespace ascend_ops::ASCEND_OPS_ISA {

// Every tile has this many rows, of one vector each.
constexpr int kAmxRows = 16;
constexpr int kAmxBlockRows = 2 * kAmxRows;

// While one lives, this thread's tiles have that shape. Making one costs some hundred cycles.
class AmxScope {
 public:
  AmxScope() {
    static constexpr Config kWholeTiles{
        1, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    amx::StoreConfig(&usual_);
    amx::LoadConfig(&kWholeTiles);
  }
  // Another library may count on the configuration that it loaded last.
  ~AmxScope() { usual_.palette ? amx::LoadConfig(&usual_) : amx::Release(); }
  AmxScope(const AmxScope&) = delete;
  AmxScope& operator=(const AmxScope&) = delete;

 private:
  struct alignas(64) Config {
    uint8_t palette;  // 0 while the unit is released.
    uint8_t reserved[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  };
  Config usual_;
};

// Tiles in memory: row r of tile (i, j) is the vector at first + (16 i + r) * pitch + j.
template <class Vector>
struct AmxTiles {
  Vector* At(int i, int j) const { return first + i * kAmxRows * pitch + j; }
  int64_t stride() const { return pitch * sizeof(Vector); }

  Vector* first;
  int64_t pitch;
};

// kHigh by kWide tiles of sums. Sum (i, j) is in register 2 i + j, and the factors in 4 to 7.
template <int kHigh, int kWide>
struct AmxBlock {
  static ASCEND_OPS_INLINE void Clear() {
    ForEachSum([](auto tile) ASCEND_OPS_INLINE_LAMBDA { amx::Zero<tile()>(); });
  }
  template <class Vector>
  static ASCEND_OPS_INLINE void Load(AmxTiles<Vector> from) {
    ForEachSum([=](auto tile) ASCEND_OPS_INLINE_LAMBDA {
      amx::Stream<tile()>(from.At(tile / 2, tile % 2), from.stride());
    });
  }
  template <class Vector>
  static ASCEND_OPS_INLINE void Store(AmxTiles<Vector> to) {
    ForEachSum([=](auto tile) ASCEND_OPS_INLINE_LAMBDA {
      amx::Store<tile()>(to.At(tile / 2, tile % 2), to.stride());
    });
  }

  // Adds the product of a column of kHigh tiles and a row of kWide. Floats hold pairs of bfloat16,
  // and Uints four int8. With kStreamsA, `a` does not push `b` out of the L1 cache.
  template <bool kStreamsA = false, class Vector>
  static ASCEND_OPS_INLINE void AddProduct(AmxTiles<const Vector> a, AmxTiles<const Vector> b) {
    // Tiles are not renamed, so each is loaded as late as it can be, when the last use is long
    // past.
    ForEachSum([=](auto tile) ASCEND_OPS_INLINE_LAMBDA {
      constexpr int kI = tile() / 2, kJ = tile() % 2, kA = 4 + kI, kB = 6 + kJ;
      if constexpr (kJ == 0) (kStreamsA ? amx::Stream<kA> : amx::Load<kA>)(a.At(kI, 0), a.stride());
      if constexpr (kI == 0) amx::Load<kB>(b.At(0, kJ), b.stride());
      if constexpr (std::is_same_v<Vector, Floats>) {
        amx::AddBfloat16Product<tile(), kA, kB>();
      } else {
        amx::AddInt8Product<tile(), kA, kB>();
      }
    });
  }

 private:
  template <class Body>
  static ASCEND_OPS_INLINE void ForEachSum(const Body& body) {
    body(std::integral_constant<int, 0>{});
    if constexpr (kWide > 1) body(std::integral_constant<int, 1>{});
    if constexpr (kHigh > 1) body(std::integral_constant<int, 2>{});
    if constexpr (kHigh > 1 && kWide > 1) body(std::integral_constant<int, 3>{});
  }
};

}  // namespace ascend_ops::ASCEND_OPS_ISA

#endif
