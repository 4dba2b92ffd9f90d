// Tells Python a kernel's parameters, and calls it with them, on the host model.
#pragma once

#include <utility>

#include "jit/entry.h"

namespace ascend_ops::jit {

// As python/ops/_jit/parameters.py reads it. For a pointer, `kind` and `bytes` describe its target.
struct Parameter {
  int64_t pointer;
  int64_t kind;  // A letter: void, bool, int, unsigned, float, brain float, struct. 0 ends a list.
  int64_t bytes;
};

template <typename T, typename = void>
constexpr int64_t kBytes = 0;  // Of void, and of a struct that is only declared.
template <typename T>
constexpr int64_t kBytes<T, std::enable_if_t<!std::is_void_v<T> && sizeof(T)>> = sizeof(T);

template <typename T>
constexpr char KindOf() {
  if constexpr (std::is_enum_v<T>) return KindOf<std::underlying_type_t<T>>();
  if (std::is_void_v<T>) return 'v';
  if (std::is_same_v<T, char>) return 'u';
  if (std::is_same_v<T, bool>) return 'b';
  if (std::is_integral_v<T>) return std::is_signed_v<T> ? 'i' : 'u';
  if (std::is_floating_point_v<T> || std::is_same_v<T, half>) return 'f';
  return std::is_same_v<T, bfloat16_t> ? 'B' : 's';
}

template <typename T>
constexpr Parameter Describe() {
  static_assert(std::is_trivially_copyable_v<T>, "a kernel's arguments are copied byte by byte");
  using Target = std::remove_cv_t<std::remove_pointer_t<T>>;
  return {std::is_pointer_v<T>, KindOf<Target>(), kBytes<Target>};
}

// If a Struct has the field that `address_of` takes, tells `visit` of it.
template <typename Struct, typename AddressOf>
void VisitField(sim::FieldVisitor visit, const char* name, AddressOf address_of) {
  if constexpr (std::is_invocable_v<AddressOf, Struct*>) {
    using Field = std::remove_pointer_t<std::invoke_result_t<AddressOf, Struct*>>;
    using T = std::remove_cv_t<std::remove_all_extents_t<Field>>;
    alignas(Struct) static char room[sizeof(Struct)];
    const auto* field = reinterpret_cast<const volatile char*>(address_of((Struct*)room));
    if (field < room || field >= room + sizeof(room)) return;  // A static member.
    constexpr char kKind = std::is_pointer_v<T> ? 'u' : KindOf<T>();
    visit(name, field - room, kKind, sizeof(T), std::is_array_v<Field> * sizeof(Field) / sizeof(T));
    if constexpr (kKind == 's') {
      sim::DescribeFields<T>(visit);
      visit(nullptr, 0, 0, 0, 0);
    }
  }
}

template <typename... T>
const Parameter* ParametersOf(void (*)(T...)) {
  static constexpr Parameter kAll[] = {Describe<std::decay_t<T>>()..., {}};
  return kAll;
}

template <typename... T, size_t... kIndex>
void Call(void (*kernel)(T...), const char* arguments, std::index_sequence<kIndex...>) {
  constexpr size_t kSizes[] = {sizeof(int64_t), (sizeof(T) + 7) / 8 * 8 ...};
  const char* starts[sizeof...(T) + 1] = {arguments + kSizes[0]};
  for (size_t i = 1; i < sizeof...(T); ++i) starts[i] = starts[i - 1] + kSizes[i];
  kernel(Argument{starts[kIndex]}.operator std::decay_t<T>()...);
}

template <typename... T>
int64_t LaunchWith(void (*kernel)(T...), const char* arguments) {
  Status();
  {
    const sim::Configuration configuration(sim::Here(), Blocks(arguments));
    Call(kernel, arguments, std::index_sequence_for<T...>());
  }
  return Status();
}

}  // namespace ascend_ops::jit
