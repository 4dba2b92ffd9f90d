// Printing and assertions. None of them orders anything, so adding one hides no race.
#pragma once

#include <cstdio>

#include "model/tensor.h"

namespace ascend_ops::sim {

// An argument of printf. On the device its own type decides its width, whatever the format says.
struct Printed {
  Printed() = default;
  template <typename T>
  Printed(T* pointer) : whole(reinterpret_cast<intptr_t>(pointer)), is_pointer(true) {}
  Printed(std::nullptr_t) : is_pointer(true) {}
  template <typename T, typename View>
  Printed(const Reference<T, View>& element) : Printed(T(element)) {}
  template <typename T>
  Printed(T number) : real(static_cast<double>(number)), bytes(sizeof(T)) {
    if constexpr (std::is_integral_v<T> || std::is_enum_v<T>) whole = static_cast<int64_t>(number);
  }

  int64_t whole = 0;
  double real = 0;
  int bytes = 8;
  bool is_pointer = false;
};

// Refuses a call that the vendor has, and the model only declares.
[[noreturn]] void Lacks(const Call&, const char* what);
int Print(const char* format, const Printed* arguments, int count);
void FailAssertion(const Call&, const char* condition, const char* format, const Printed* arguments,
                   int count);
void Dump(const Call&, const Local& tensor, int64_t label, int64_t count,
          const AscendC::ShapeInfo&);
void Dump(const Call&, const Global& tensor, int64_t label, int64_t count,
          const AscendC::ShapeInfo&);
void DumpAt(const Call&, Memory memory, Type type, const void* address, int64_t label,
            int64_t count);

// In this namespace, so that a plain printf finds it through an argument of type half.
template <typename... Arguments>
int printf(const char* format, const Arguments&... arguments) {
  const Printed all[] = {arguments..., {}};
  return Print(format, all, sizeof...(arguments));
}

template <typename... Arguments>
void Assertion(const Call& call, const char* condition, const char* format = "",
               const Arguments&... arguments) {
  const Printed all[] = {arguments..., {}};
  FailAssertion(call, condition, format, all, sizeof...(arguments));
}

}  // namespace ascend_ops::sim

namespace AscendC {

using sim::printf;

template <typename... Arguments>
void PRINTF(const char* format, const Arguments&... arguments) {
  sim::printf(format, arguments...);
}

template <typename T, template <typename> class Tensor>
void DumpTensor(const Tensor<T>& tensor, int64_t label, int64_t count, const ShapeInfo& shape = {},
                sim::Site site = sim::Here()) {
  sim::Dump({"DumpTensor", site}, tensor.view(), label, count, shape);
}

template <typename T, template <typename> class Tensor>
void DumpAccChkPoint(const Tensor<T>& tensor, int64_t label, int64_t offset, int64_t count,
                     sim::Site site = sim::Here()) {
  sim::Dump({"DumpAccChkPoint", site}, tensor[offset].view(), label, count, {});
}

inline void Trap(sim::Site site = sim::Here()) { sim::Assertion({"Trap", site}, nullptr); }

}  // namespace AscendC

#define ascendc_assert(condition, ...)                                          \
  ((condition) ? void()                                                         \
               : ::ascend_ops::sim::Assertion({"assert", {__FILE__, __LINE__}}, \
                                              #condition, ##__VA_ARGS__))
#ifdef ASCEND_SIM_TRANSLATED
// The vendor's is empty, so it needs no semicolon. The translation adds one where it is missing.
#define ASSERT(...) ascendc_assert(__VA_ARGS__) ascend_ops_semicolon
#else
#define ASSERT(...) ascendc_assert(__VA_ARGS__)
#endif

// Ascend C's assert takes a message. Outside a kernel it aborts, as C's does.
#undef assert
#ifdef NDEBUG
#define assert(...) void()
#else
#define assert(...) ascendc_assert(__VA_ARGS__)
#endif
