// printf, DumpTensor and assertions. Dumps look at memory without being accesses.
#include "model/debug.h"

#include <cstdlib>

#include "sim/global_memory.h"
#include "sim/lanes.h"
#include "sim/scheduler.h"

namespace ascend_ops::sim {
namespace {

template <typename T>
std::string FormatOne(const std::string& conversion, T value) {
  std::string text(std::snprintf(nullptr, 0, conversion.c_str(), value), 0);
  std::snprintf(text.data(), text.size() + 1, conversion.c_str(), value);
  return text;
}

// A conversion with no argument left, or one that C lacks, is printed as it is written.
std::string Format(const char* format, const Printed* next, const Printed* end) {
  std::string text;
  while (*format) {
    const char* start = format++;
    if (*start != '%' || *format == '%') {
      text += *start;
      format += *start == '%';
      continue;
    }
    std::string spec = "%";
    for (; *format && std::strchr("+-# .0123456789*hlLjzt", *format); ++format) {
      if (*format == '*' && next != end) spec += std::to_string(next++->whole);
      if (!std::strchr("*hlLjzt", *format)) spec += *format;
    }
    const char kind = *format;
    format += kind != 0;
    if (!kind || next == end || !std::strchr("diuxXocfFeEgGaAsp", kind) ||
        (kind == 's' && !next->is_pointer)) {
      text.append(start, format);
      continue;
    }
    const Printed& value = *next++;
    const uint64_t bits = value.bytes == 8 ? value.whole : static_cast<uint32_t>(value.whole);
    text += std::strchr("di", kind) ? FormatOne(spec + "lld", static_cast<long long>(value.whole))
            : std::strchr("uxXo", kind)
                ? FormatOne(spec + "ll" + kind, static_cast<unsigned long long>(bits))
            : kind == 'c' ? FormatOne(spec + kind, static_cast<int>(value.whole))
            : std::strchr("sp", kind)
                ? FormatOne(spec + kind, reinterpret_cast<const char*>(value.whole))
                : FormatOne(spec + kind, value.real);
  }
  return text;
}

int Emit(const std::string& text) {
  std::fwrite(text.data(), 1, text.size(), stdout);
  std::fflush(stdout);
  return text.size();
}

std::string FormatElement(Bytes bytes, Type type, int64_t index) {
  if (bytes.poison && AnySet(bytes.poison + index * SizeOf(type), SizeOf(type))) return "undefined";
  std::string text;
  Dispatch<int8_t, uint8_t, int16_t, uint16_t, int32_t, uint32_t, int64_t, uint64_t, Half, Bfloat,
           float>(
      type, [&](auto zero) { text = std::to_string(+Element<decltype(zero)>(bytes.data, index)); });
  return text;
}

// Elements of the shape past `count` are shown as "-".
void Show(const char* position, int64_t address, Bytes bytes, Type type, int64_t label,
          int64_t count, const AscendC::ShapeInfo& given) {
  CheckField("shapeDim", given.shapeDim, 0, AscendC::K_MAX_DIM);
  std::vector<int64_t> spans;  // Of a bracket at each depth, innermost first.
  for (int axis = given.shapeDim - 1; axis >= 0; --axis) {
    spans.push_back(given.shape[axis] * (spans.empty() ? 1 : spans.back()));
    CheckField("the shape's size", spans.back(), 1, INT32_MAX);
  }
  if (spans.empty()) spans.push_back(count);
  const auto edges = [&](int64_t at) {
    return std::count_if(spans.begin(), spans.end(), [at](int64_t span) { return at % span == 0; });
  };
  std::string text = Join(
      {"DumpTensor: desc=", label, ", addr=", FormatOne("%llx", static_cast<long long>(address)),
       ", data_type=", NameOf(type), ", position=", position, ", dump_size=", count, "\n"});
  for (int64_t i = 0; i < spans.back(); ++i) {
    text += std::string(edges(i), '[') + (i < count ? FormatElement(bytes, type, i) : "-") +
            std::string(edges(i + 1), ']');
    text += i + 1 == spans.back() ? "\n" : edges(i + 1) ? ",\n" : ", ";
  }
  Emit(text);
}

}  // namespace

void Lacks(const Call& call, const char* what) {
  Enter(call);
  Fail(Rule::kUndocumented, {"the host model lacks ", what});
}

int Print(const char* format, const Printed* arguments, int count) {
  return Emit(Format(format, arguments, arguments + count));
}

void FailAssertion(const Call& call, const char* condition, const char* format,
                   const Printed* arguments, int count) {
  std::string text = Format(format, arguments, arguments + count);
  while (!text.empty() && text.back() == '\n') text.pop_back();
  text = condition ? Join({condition, " is false", text.empty() ? "" : ": ", text})
                   : "the kernel stopped itself";
  if (Scheduler::Current()) {
    Enter(call);
    return condition ? FailUnlessWaived(Rule::kAssertion, {text}) : Fail(Rule::kAssertion, {text});
  }
  std::fprintf(stderr, "%s:%d: %s: %s\n", call.site.file, call.site.line, call.name, text.c_str());
  std::abort();
}

void Dump(const Call& call, const Local& tensor, int64_t label, int64_t count,
          const AscendC::ShapeInfo& shape) {
  Core& core = Enter(call);
  const bool cube = tensor.memory == Memory::kL1 || tensor.memory == Memory::kL0c;
  CheckField("dumpSize", count, 0, UINT32_MAX);
  core.CheckOperand("the tensor", tensor, cube ? tensor.memory : Memory::kUb, kBlockBytes);
  core.CheckRange(tensor, 0, count * SizeOf(tensor.type));
  Show(NameOf(tensor.memory), tensor.address, core.Peek(tensor), tensor.type, label, count, shape);
}

void Dump(const Call& call, const Global& tensor, int64_t label, int64_t count,
          const AscendC::ShapeInfo& shape) {
  Core& core = Enter(call);
  CheckField("dumpSize", count, 0, UINT32_MAX);
  Show("GM", tensor.address, core.chip.global.Peek(tensor, count * SizeOf(tensor.type)),
       tensor.type, label, count, shape);
}

void DumpAt(const Call& call, Memory memory, Type type, const void* address, int64_t label,
            int64_t count) {
  const auto at = reinterpret_cast<uintptr_t>(address);
  if (memory == Memory::kNone) return Dump(call, Global{type, false, at}, label, count, {});
  Dump(call, TensorAt(call, memory, type, at), label, count, {});
}

// For a debugger, stopped in a kernel: prints the first elements of a LocalTensor.
extern "C" void ascend_ops_print(const AscendC::TBuffAddr* place, int count) {
  const Local tensor = place->view();
  if (!Scheduler::Current() || tensor.memory == Memory::kNone) return void(Emit("no tensor\n"));
  const int64_t end = std::min(tensor.end, kCapacity[static_cast<int>(tensor.memory)]);
  const int64_t size = std::max<int64_t>(end - tensor.address, 0) / SizeOf(tensor.type);
  Show(NameOf(tensor.memory), tensor.address, RunningCore().Peek(tensor), tensor.type, 0,
       std::clamp<int64_t>(count, 0, size), {});
}

}  // namespace ascend_ops::sim
