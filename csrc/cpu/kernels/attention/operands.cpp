#include "cpu/kernels/attention/operands.h"

namespace ascend_ops::ASCEND_OPS_ISA {
namespace {

// Adds `lanes` to the set of each key whose byte is true.
void AddWhereTrue(const char* __restrict bytes, int64_t stride, LaneSet lanes,
                  LaneSet* __restrict sets, int64_t keys) {
  using Bytes = uint8_t __attribute__((vector_size(kLanes)));
  int64_t j = 0;
  if (stride == 1) {
    for (; j + kLanes <= keys; j += kLanes) {
      const Shorts truths = __builtin_convertvector(LoadBits<Bytes>(bytes + j, AllLanes{}), Shorts);
      const Shorts before = LoadBits<Shorts>(sets + j, AllLanes{});
      StoreBits(sets + j, before | ((Shorts)(truths != 0) & lanes), AllLanes{});
    }
  }
  for (; j < keys; ++j) sets[j] |= lanes & -(bytes[j * stride] != 0);
}

}  // namespace

Operand::Operand(const Strip& strip, const AttentionTensor& tensor, int64_t dtype, int64_t entry,
                 bool by_diagonal)
    : strip_(strip),
      dtype_(dtype),
      by_token_(!by_diagonal && tensor.token_stride != 0),
      stride_(tensor.column_stride) {
  const int64_t slot = strip.sequence.slots.begin + strip.keys.begin, size = ElementBytes(dtype);
  const int64_t column = by_diagonal ? slot + strip.sequence.problem.query_tokens - 1 : slot;
  const int64_t token_stride = by_diagonal ? -stride_ : tensor.token_stride;
  const int64_t first = entry * tensor.batch_stride + column * stride_;
#pragma GCC unroll 1
  for (int i = 0; i < strip.rows; ++i) {
    const Place query = strip.queries[i];
    rows_[i] = static_cast<const char*>(tensor.data) +
               (first + query.head * tensor.head_stride + query.token * token_stride) * size;
  }
}

bool Operand::RowsAreApart(int64_t elements) const {
  const int64_t bytes = elements * ElementBytes(dtype_);
  for (int i = 1; i < strip_.rows; ++i) {
    if (rows_[i] - rows_[i - 1] != bytes) return false;
  }
  return true;
}

void Operand::ReadNumbers(Register& to, Matrix upright) const {
  const int64_t keys = strip_.keys.size(), rows = strip_.rows, size = ElementBytes(dtype_);
  if (stride_ == 0 && RowsAreApart(0)) {
    float* vector = to.Become(kConstant, strip_).data;
    WidenRow(dtype_, rows_[0], 1, vector, 1);
    VectorAt(vector) = (Floats)Splat(((Ints)VectorAt(vector))[0]);
  } else if (stride_ == 0) {
    // A constant needs its spare lanes too, since a list of diagonals has none.
    const bool constant = !by_token_ && CanShareDiagonals(strip_);
    const int lanes = constant ? kLanes : rows;
    const int last_head = constant ? strip_.sequence.team_size - 1 : kLanes - 1;
    char* picked = reinterpret_cast<char*>(upright.data);
    for (int i = 0; i < lanes; ++i) {
      const char* element = rows_[i & last_head];
      size == 4 ? memcpy(picked + 4 * i, element, 4) : memcpy(picked + 2 * i, element, 2);
    }
    WidenRow(dtype_, picked, 1, to.Become(constant ? kConstant : kByRow, strip_).data, lanes);
  } else if (strip_.keys_across) {
    WidenRow(dtype_, rows_[0], stride_, to.Become(kByScore, strip_).data, keys);
  } else if (RowsAreApart(0)) {
    WidenRow(dtype_, rows_[0], stride_, upright.data, keys);
    const Matrix home = to.Become(kByScore, strip_);
    for (int64_t j = 0; j < keys; ++j) {
      int32_t bits;
      memcpy(&bits, upright.data + j, sizeof(bits));
      VectorAt(home[j]) = (Floats)Splat(bits);
    }
  } else if (RowsAreApart(-stride_)) {
    float* diagonals = to.Become(kByDiagonal, strip_).data;
    WidenRow(dtype_, rows_[rows - 1], stride_, diagonals, keys + rows - 1);
    std::reverse(diagonals, diagonals + keys + rows - 1);
  } else if (stride_ != 1 && RowsAreApart(1)) {
    const Matrix home = to.Become(kByScore, strip_);
    for (int64_t j = 0; j < keys; ++j) {
      WidenRow(dtype_, rows_[0] + j * stride_ * size, 1, home[j], rows);
    }
  } else {
    for (int i = 0; i < rows; ++i) WidenRow(dtype_, rows_[i], stride_, upright[i], keys);
    Transpose(upright, to.Become(kByScore, strip_), rows, keys);
  }
}

void Operand::ReadTruths(LaneSet* to) const {
  const int64_t keys = strip_.keys.size(), vectors = strip_.vectors();
  if (strip_.keys_across) {
    std::fill_n(to, vectors, 0);
    for (int64_t j = 0; j < keys; ++j) to[j / kLanes] |= (rows_[0][j * stride_] != 0) << j % kLanes;
  } else if (stride_ == 0) {
    LaneSet lanes = 0;
    for (int i = 0; i < strip_.rows; ++i) lanes |= (*rows_[i] != 0) << i;
    std::fill_n(to, vectors, lanes);
  } else {
    std::fill_n(to, vectors, 0);
    for (int i = 0, end = 0; i < strip_.rows; i = end) {
      while (end < strip_.rows && rows_[end] == rows_[i]) ++end;
      AddWhereTrue(rows_[i], stride_, LowLanes(end) - LowLanes(i), to, keys);
    }
  }
}

}  // namespace ascend_ops::ASCEND_OPS_ISA
