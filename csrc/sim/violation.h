// How the model refuses a call.
#pragma once

#include <initializer_list>
#include <set>
#include <string>
#include <tuple>
#include <vector>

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
  Rule rule = Rule::kLaunch;
  Site site{};
};

// While one lives, the launches of its thread go on past violations of the rules that it names.
class Waivers {
 public:
  // `rules` has their names, each between spaces.
  explicit Waivers(const std::string& rules);
  Waivers(const Waivers&) = delete;
  ~Waivers();

  bool Cover(Rule rule) const { return rules_ >> static_cast<int>(rule) & 1; }
  void Note(const Violation& violation);

  std::vector<Violation> waived;  // One for each rule and site.

 private:
  uint32_t rules_ = 0;
  std::set<std::tuple<Rule, const char*, int>> seen_;
  Waivers* const outer_;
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

// The same where the model can go on without harm. They return if the rule has been waived.
void FailUnlessWaived(Rule rule, std::initializer_list<Piece> pieces);
void FailUnlessWaived(const Call& call, Rule rule, std::initializer_list<Piece> pieces);
void FailUnlessWaived(const Violation& violation);

Violation ViolationAt(const Call& call, Rule rule, std::initializer_list<Piece> pieces);

void CheckField(const char* name, int64_t value, int64_t lowest, int64_t highest);
void CheckType(Type type, std::initializer_list<Type> supported);

std::string Join(std::initializer_list<Piece> pieces);
std::string Describe(const Call& call);
const char* NameOf(Type type);
const char* NameOf(Memory memory);
const char* NameOf(pipe_t pipe);

}  // namespace ascend_ops::sim
