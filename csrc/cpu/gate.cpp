// Kernels for torch's fused CPU attention op and its backward, which activate() registers through
// torch's stable C interface. A small call goes on to torch's own kernel without entering Python,
// which would cost it a third of its time. Any other goes to the Python kernel.
//
// Both are reached by their C++ names, because the C interface would swallow exceptions.

#include <array>
#include <cstdint>
#include <cstring>
#include <optional>
#include <utility>

#include "api/entry.h"

namespace {

// at::Tensor is one pointer, and a handle of the C interface is the address of one.
struct Tensor {
  void* implementation;
};

// A std::tuple of tensors, whose last element libstdc++ puts first. It is returned in memory.
template <size_t kCount>
struct Tuple {
  std::array<Tensor, kCount> reversed;
  ~Tuple() {}
};

using Value = uint64_t;  // StableIValue. An optional one is null, or the address of another.

template <typename T>
T As(Value value) {
  T result;
  std::memcpy(&result, &value, sizeof(T));
  return result;
}

struct Costs {
  int64_t torchs_reading, our_reading, our_head;
};

// The order is that of `_Settings` in gate.py.
struct Settings {
  int64_t least_gain;
  Costs float32, halves;
  const int64_t* sim_users;
  uint64_t python_keys;
  int32_t (*get_dim)(const Tensor*, int64_t*);
  int32_t (*get_dtype)(const Tensor*, int32_t*);
  int32_t (*get_sizes)(const Tensor*, const int64_t**);
  int32_t (*delete_tensor)(Tensor*);
  int32_t (*delete_value)(Value*);
  void* torch_kernels[2];  // Forward, then backward.
  void* redispatchers[2];
} settings;

// By `gain` in choice.py.
bool IsSmall(const Tensor* query, const Tensor* key) {
  constexpr int32_t kFloat32 = 6;
  int32_t dtype = 0;
  int64_t query_rank = 0, key_rank = 0;
  const int64_t *q = nullptr, *k = nullptr;
  if (*settings.sim_users || settings.get_dim(query, &query_rank) || query_rank != 4 ||
      settings.get_dim(key, &key_rank) || key_rank != 4 || settings.get_sizes(query, &q) ||
      settings.get_sizes(key, &k) || settings.get_dtype(query, &dtype)) {
    return false;
  }
  const Costs& costs = dtype == kFloat32 ? settings.float32 : settings.halves;
  const double elements = 1.0 * k[2] * q[3];
  const double saved = elements * q[0] * q[1] * (q[2] + costs.torchs_reading);
  return saved - (elements * costs.our_reading + costs.our_head) * k[0] * k[1] <
         settings.least_gain;
}

// The stack holds the tensors, dropout_p, is_causal, attn_mask and scale. A kernel owns them all.
template <size_t kTensors>
struct Arguments {
  explicit Arguments(const Value* stack)
      : dropout_p(As<double>(stack[kTensors])),
        is_causal(As<bool>(stack[kTensors + 1])),
        mask(As<Value*>(stack[kTensors + 2])),
        scale(As<Value*>(stack[kTensors + 3])) {
    for (size_t i = 0; i < kTensors; ++i) tensors[i] = As<Tensor*>(stack[i]);
  }
  Arguments(const Arguments&) = delete;
  ~Arguments() {
    for (Tensor* tensor : tensors) settings.delete_tensor(tensor);
    if (mask) settings.delete_tensor(As<Tensor*>(*mask)), settings.delete_value(mask);
    if (scale) settings.delete_value(scale);
  }

  template <size_t kResults, size_t... kIndices, typename... Keys>
  Tuple<kResults> PassTo(void* function, std::index_sequence<kIndices...>, Keys... keys) const {
    using Function = Tuple<kResults>(Keys..., decltype(*tensors[kIndices])..., double, bool,
                                     const std::optional<Tensor>&, std::optional<double>);
    return reinterpret_cast<Function*>(function)(
        keys..., *tensors[kIndices]..., dropout_p, is_causal,
        mask ? std::optional(*As<Tensor*>(*mask)) : std::nullopt,
        scale ? std::optional(As<double>(*scale)) : std::nullopt);
  }

  std::array<Tensor*, kTensors> tensors;
  double dropout_p;
  bool is_causal;
  Value *mask, *scale;
};

// The backward's first tensor is the gradient, so `kPass` is also the place of query.
template <int kPass, size_t kTensors, size_t kResults>
void Run(Value* stack) {
  const Arguments<kTensors> args(stack);
  constexpr auto kAll = std::make_index_sequence<kTensors>();
  const Tuple<kResults> results =
      IsSmall(args.tensors[kPass], args.tensors[kPass + 1])
          ? args.template PassTo<kResults>(settings.torch_kernels[kPass], kAll)
          : args.template PassTo<kResults>(settings.redispatchers[kPass], kAll,
                                           settings.python_keys);
  for (size_t i = 0; i < kResults; ++i) {
    stack[i] = reinterpret_cast<Value>(new Tensor(results.reversed[kResults - 1 - i]));
  }
}

}  // namespace

ASCEND_OPS_EXPORT void ascend_ops_gate_configure(const void* given) {
  settings = *static_cast<const Settings*>(given);
}
ASCEND_OPS_EXPORT void ascend_ops_gate_forward(Value* stack, uint64_t, uint64_t) {
  Run<0, 3, 2>(stack);
}
ASCEND_OPS_EXPORT void ascend_ops_gate_backward(Value* stack, uint64_t, uint64_t) {
  Run<1, 6, 3>(stack);
}
