// How the model refuses a call.
#pragma once

#include <initializer_list>
#include <string>

#include "model/pipe.h"

namespace ascend_ops::sim {

enum class Rule {
  kAlignment,
  kOverflow,
  kField,
  kType,
  kOverlap,
  kPlacement,
  kGlobalBounds,
  kUninitialised,
  kRace,
  kCache,
  kFlag,
  kQueue,
  kDeadlock,
  kLaunch,
  kUndocumented,
  kAssertion,
};

// Unwinds the kernel; the scheduler catches it.
struct Violation {
  std::string message;
};

// Throws a Violation at the running core's current call. The pieces are text and integers.
struct Piece {
  Piece(const char* words) : text(words) {}
  Piece(const std::string& words) : text(words.c_str()) {}
  template <typename T, typename = std::enable_if_t<std::is_integral_v<T>>>
  Piece(T integer) : number(integer) {}

  const char* text = nullptr;
  int64_t number = 0;
};
[[noreturn]] void Fail(Rule rule, std::initializer_list<Piece> pieces);
[[noreturn]] void FailAt(const Call& call, Rule rule, std::initializer_list<Piece> pieces);

Violation ViolationAt(const Call& call, Rule rule, std::initializer_list<Piece> pieces);

void CheckField(const char* name, int64_t value, int64_t lowest, int64_t highest);
void CheckType(Type type, std::initializer_list<Type> supported);

std::string Join(std::initializer_list<Piece> pieces);
std::string Describe(const Call& call);
const char* NameOf(Type type);
const char* NameOf(Memory memory);
const char* NameOf(pipe_t pipe);

}  // namespace ascend_ops::sim
