#include "sim/violation.h"

#include "sim/core.h"

namespace ascend_ops::sim {
namespace {

constexpr const char* kRules[] = {"alignment", "overflow",  "field",         "type",
                                  "overlap",   "placement", "global-bounds", "uninitialised",
                                  "race",      "cache",     "flag",          "queue",
                                  "deadlock",  "launch",    "undocumented",  "assertion"};

thread_local Waivers* waivers = nullptr;

}  // namespace

Waivers::Waivers(const std::string& rules) : outer_(waivers) {
  for (size_t rule = 0; rule < std::size(kRules) && !rules.empty(); ++rule) {
    rules_ |= (rules.find(Join({" ", kRules[rule], " "})) != std::string::npos) << rule;
  }
  waivers = this;
}

Waivers::~Waivers() { waivers = outer_; }

void Waivers::Note(const Violation& violation) {
  const auto& [message, rule, site] = violation;
  if (seen_.insert({rule, site.file, site.line}).second) waived.push_back(violation);
}

std::string Join(std::initializer_list<Piece> pieces) {
  std::string text;
  for (const Piece& piece : pieces) text += piece.text ? piece.text : std::to_string(piece.number);
  return text;
}

Violation ViolationAt(const Call& call, Rule rule, std::initializer_list<Piece> pieces) {
  return {Join({call.site.file, ":", call.site.line, ": ", call.name, ": ", Join(pieces), " [",
                kRules[static_cast<int>(rule)], "]"}),
          rule, call.site};
}

void FailAt(const Call& call, Rule rule, std::initializer_list<Piece> pieces) {
  const bool waived = waivers && waivers->Cover(rule);
  throw ViolationAt(call, rule, {Join(pieces), waived ? "; the model cannot go on from here" : ""});
}

void FailUnlessWaived(const Violation& violation) {
  if (!waivers || !waivers->Cover(violation.rule)) throw violation;
  waivers->Note(violation);
}

void FailUnlessWaived(const Call& call, Rule rule, std::initializer_list<Piece> pieces) {
  FailUnlessWaived(ViolationAt(call, rule, pieces));
}

void FailUnlessWaived(Rule rule, std::initializer_list<Piece> pieces) {
  FailUnlessWaived(RunningCore().call, rule, pieces);
}

void Fail(Rule rule, std::initializer_list<Piece> pieces) {
  FailAt(RunningCore().call, rule, pieces);
}

void CheckField(const char* name, int64_t value, int64_t lowest, int64_t highest) {
  if (value < lowest || value > highest) {
    Fail(Rule::kField, {name, " must be from ", lowest, " to ", highest, ", got ", value});
  }
}

void CheckType(Type type, std::initializer_list<Type> supported) {
  for (Type each : supported) {
    if (each == type) return;
  }
  Fail(Rule::kType, {"an A2 does not have this call for ", NameOf(type)});
}

std::string Describe(const Call& call) {
  return Join({call.name, " at ", call.site.file, ":", call.site.line});
}

const char* NameOf(Type type) {
  constexpr const char* kNames[] = {"int8_t",   "uint8_t", "int16_t",  "uint16_t", "int32_t",
                                    "uint32_t", "int64_t", "uint64_t", "half",     "bfloat16_t",
                                    "float",    "double",  "int4b_t"};
  return kNames[static_cast<int>(type)];
}

const char* NameOf(Memory memory) {
  constexpr const char* kNames[] = {"UB",
                                    "L1",
                                    "L0A",
                                    "L0B",
                                    "L0C",
                                    "the index buffer",
                                    "the bias table",
                                    "Fixpipe's buffer",
                                    "no buffer"};
  return kNames[static_cast<int>(memory)];
}

const char* NameOf(pipe_t pipe) {
  constexpr const char* kNames[] = {"S", "V", "M", "MTE1", "MTE2", "MTE3", "FIX", "ALL"};
  return kNames[pipe];
}

}  // namespace ascend_ops::sim
