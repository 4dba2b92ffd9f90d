// Tensors in global memory, as the cores address them.
#pragma once

#include "api/attention.h"
#include "common/copy.h"

namespace ascend_ops::attention {

// An array in global memory, or 0.
using DeviceAddress = uint64_t;

inline DeviceAddress AddressOf(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

template <typename T>
__aicore__ inline GlobalTensor<T> ArrayAt(DeviceAddress address) {
  return Global<T>(reinterpret_cast<GM_ADDR>(address));
}

// [batch, heads, tokens, columns]
struct Operand {
  DeviceAddress address;
  int64_t batch_stride;
  int64_t head_stride;
  int64_t token_stride;
  int64_t column_stride;  // Read only for keys, values, and a program's operands and sums.
};

inline Operand MakeOperand(const AttentionTensor& tensor) {
  return {AddressOf(tensor.data), tensor.batch_stride, tensor.head_stride, tensor.token_stride,
          tensor.column_stride};
}

__aicore__ inline int64_t RowOffset(const Operand& operand, int64_t batch, int64_t head,
                                    int64_t token) {
  return batch * operand.batch_stride + head * operand.head_stride + token * operand.token_stride;
}

template <typename T>
__aicore__ inline GlobalTensor<T> RowOf(const Operand& operand, int64_t batch, int64_t head,
                                        int64_t token) {
  return ArrayAt<T>(operand.address)[RowOffset(operand, batch, head, token)];
}

// The bytes of an element of any AscendOpsDtype.
__host_aicore__ inline constexpr uint32_t DtypeBytes(int64_t dtype) {
  return dtype == kBool ? 1 : dtype == kFloat16 || dtype == kBfloat16 ? 2 : 4;
}

// The element of 1, 2 or 4 bytes at an address, repeated to fill 32 bits.
__aicore__ inline uint32_t RepeatedElement(DeviceAddress element, uint32_t bytes) {
  if (bytes == 1) return ArrayAt<uint8_t>(element).GetValue(0) * 0x01010101u;
  if (bytes == 2) return ArrayAt<uint16_t>(element).GetValue(0) * 0x00010001u;
  return ArrayAt<uint32_t>(element).GetValue(0);
}

}  // namespace ascend_ops::attention
