// The matrix products of prefill and of the backward, in float32 or in bfloat16.
//
// Sums are float32. Each factor is packed along the axis that its product sums over. For float32
// products that does nothing. For bfloat16 ones it rounds the numbers and puts two neighbours along
// that axis in the place of one float.
#pragma once

#include <optional>

#include "cpu/kernels/attention/matrix.h"
#include "cpu/simd/amx_block.h"

namespace ascend_ops::ASCEND_OPS_ISA {

// The columns of a product that stay in registers.
constexpr int64_t kProductColumns = kRegisters / 8 * kLanes;

// The left factor of a product. Its memory must go on for a whole number of kLanes rows.
struct Factor {
  const float* data;
  int64_t row_stride;
  int64_t depth_stride;
};
inline Factor AsItIs(Matrix a) { return {a.data, a.pitch, 1}; }  // With packed columns.

struct ProductShape {
  int64_t rows;
  int64_t columns;
  int64_t depth;  // Each element is summed in the same order, whatever the other two are.
};

// c = scale * a b, where b has packed rows. The scale is 1, or comes from ProductScale.
struct Product {
  Factor a;
  Matrix b;
  Matrix c;
  ProductShape shape;
  float scale = 1;
};

struct Products {
  // The quickest on this processor for inputs of this type.
  static const Products& For(int64_t dtype);

  void Multiply(const Product& product, Prefetcher& meanwhile) const {
    run(product, false, nullptr, meanwhile);
  }
  // Adds c * kept as well. `kept` has a factor for each column, or is null for ones.
  void MultiplyAdd(const Product& product, Prefetcher& meanwhile,
                   const float* kept = nullptr) const {
    run(product, true, kept, meanwhile);
  }

  // The scores' scale goes into the queries, unless packing would then round them.
  float QueryScale(float scale) const { return rounds ? 1 : scale; }
  float ProductScale(float scale) const { return rounds ? scale : 1; }

  // Both return the packed matrix, which is `from` itself or lies in `to`. The two may be the same.
  // The last vector of each row must be filled up with zeros for pack_columns. A matrix with packed
  // rows may be entered at any multiple of kLanes rows.
  using Pack = Matrix (*)(Matrix from, Matrix to, int64_t rows, int64_t columns);
  Pack pack_rows;
  Pack pack_columns;
  // The transpose of a matrix with packed columns. It may fill `room`, which is as large as `from`
  // would be unpacked.
  Factor (*transposed)(Matrix from, Matrix room, int64_t rows, int64_t columns);
  void (*run)(const Product& product, bool add, const float* kept, Prefetcher& meanwhile);
  bool rounds;
};

// A thread may multiply only while one of these lives.
#ifdef ASCEND_OPS_AMX
extern const Products kAmxProducts;

class ProductScope {
 public:
  explicit ProductScope(const Products& products) {
    if (&products == &kAmxProducts) amx_.emplace();
  }

 private:
  std::optional<AmxScope> amx_;
};
#else
struct ProductScope {
  explicit ProductScope(const Products&) {}
};
#endif

}  // namespace ascend_ops::ASCEND_OPS_ISA
