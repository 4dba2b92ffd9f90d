// Intel's matrix unit in plain C++, after the pseudo-code in the Software Developer's Manual. It
// ends the process wherever the processor would raise an exception.
//
// For speed it is compiled without sanitizers. It reaches the caller's memory only through memcpy,
// which AddressSanitizer checks all the same.

#include <xmmintrin.h>

#include <atomic>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "cpu/simd/amx.h"

namespace ascend_ops::amx {
namespace {

constexpr int kTiles = 8, kMostRows = 16, kMostWords = 16;

struct Config {
  uint8_t palette;
  uint8_t start_row;
  uint8_t reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
};

struct Tile {
  int rows;
  int bytes;  // Of a row.
  uint32_t words[kMostRows][kMostWords];
};

std::atomic<bool> permitted;
thread_local Config config;
thread_local Tile tiles[kTiles];

void Require(bool holds, const char* rule) {
  if (holds) return;
  std::fprintf(stderr, "AMX: %s\n", rule);
  std::abort();
}

Tile& Use(int tile) {
  Require(permitted, "the process must ask for permission first");
  Require(tile >= 0 && tile < kTiles && tiles[tile].rows > 0, "the tile must be configured");
  Require(tiles[tile].bytes % 4 == 0, "a row must have whole words");
  return tiles[tile];
}

// Calls body(a row of the sums, that row of a, b).
template <class Body>
void ForEachRow(int sums_tile, int a_tile, int b_tile, const Body& body) {
  Require(sums_tile != a_tile && sums_tile != b_tile && a_tile != b_tile, "the tiles must differ");
  Tile &sums = Use(sums_tile), &a = Use(a_tile), &b = Use(b_tile);
  Require(sums.rows == a.rows && sums.bytes == b.bytes && a.bytes == 4 * b.rows,
          "the shapes must match");
  for (int m = 0; m < sums.rows; ++m) body(sums.words[m], a.words[m], b);
}

template <class To, class From>
To BitCast(From from) {
  To to;
  __builtin_memcpy(&to, &from, sizeof(to));
  return to;
}

}  // namespace

bool Request() { return permitted = true; }

void Release() {
  config = {};
  for (Tile& tile : tiles) tile = {};
}

void LoadConfig(const void* from) {
  Release();
  Config wanted;
  std::memcpy(&wanted, from, sizeof(wanted));
  if (wanted.palette == 0) return;
  Require(wanted.palette == 1, "the palette must be 0 or 1");
  Require(wanted.start_row == 0, "the model does not restart instructions");
  for (const uint8_t byte : wanted.reserved) Require(byte == 0, "reserved bytes must be 0");
  for (int i = 0; i < 16; ++i) {
    const int rows = wanted.rows[i], bytes = wanted.row_bytes[i];
    Require(rows <= (i < kTiles ? kMostRows : 0) && bytes <= 4 * kMostWords, "the tile must fit");
    Require((rows == 0) == (bytes == 0), "a tile must have both rows and columns, or neither");
    if (i < kTiles) tiles[i] = {rows, bytes, {}};
  }
  config = wanted;
}

void StoreConfig(void* to) { std::memcpy(to, &config, sizeof(config)); }

void model::Zero(int tile) { std::memset(Use(tile).words, 0, sizeof(Tile::words)); }

void model::Load(int tile, const void* from, int64_t stride) {
  Tile& to = Use(tile);
  for (int row = 0; row < to.rows; ++row) {
    std::memcpy(to.words[row], static_cast<const char*>(from) + row * stride, to.bytes);
  }
}

void model::Store(int tile, void* to, int64_t stride) {
  const Tile& from = Use(tile);
  for (int row = 0; row < from.rows; ++row) {
    std::memcpy(static_cast<char*>(to) + row * stride, from.words[row], from.bytes);
  }
}

// The two halves of the words are summed apart. Whatever the thread's mode, it rounds to nearest
// and takes subnormal inputs and results for 0.
void model::AddBfloat16Product(int sums, int a, int b) {
  constexpr unsigned kSubnormalsAreZero = 0x40;
  const unsigned usual = _mm_getcsr();
  _mm_setcsr(_MM_MASK_MASK | _MM_ROUND_NEAREST | _MM_FLUSH_ZERO_ON | kSubnormalsAreZero);
  ForEachRow(sums, a, b, [](uint32_t* sum, const uint32_t* left, const Tile& right) {
    const auto low = [](uint32_t word) { return BitCast<float>(word << 16); };
    const auto high = [](uint32_t word) { return BitCast<float>(word & 0xffff0000); };
    float even[kMostWords] = {}, odd[kMostWords] = {};
    for (int k = 0; k < right.rows; ++k) {
      for (int n = 0; n < kMostWords; ++n) {
        even[n] = std::fma(low(left[k]), low(right.words[k][n]), even[n]);
        odd[n] = std::fma(high(left[k]), high(right.words[k][n]), odd[n]);
      }
    }
    for (int n = 0; n < right.bytes / 4; ++n) {
      sum[n] = BitCast<uint32_t>(BitCast<float>(sum[n]) + (even[n] + odd[n]));
    }
  });
  _mm_setcsr(usual);
}

void model::AddInt8Product(int sums, int a, int b) {
  ForEachRow(sums, a, b, [](uint32_t* __restrict sum, const uint32_t* left, const Tile& right) {
    const auto byte = [](uint32_t word, int i) { return BitCast<int32_t>(word << 8 * i) >> 24; };
    for (int k = 0; k < right.rows; ++k) {
      for (int n = 0; n < right.bytes / 4; ++n) {
        for (int i = 0; i < 4; ++i) sum[n] += byte(left[k], i) * byte(right.words[k][n], i);
      }
    }
  });
}

}  // namespace ascend_ops::amx
