#include "sim/launch/source_lines.h"

#include <dlfcn.h>

#include <cstdio>

namespace ascend_ops::sim {
namespace {

Dl_info LibraryOf(uintptr_t code) {
  Dl_info library{};
  dladdr(reinterpret_cast<void*>(code), &library);
  return library;
}

std::string ForShell(const std::string& word) {
  std::string quoted = "'";
  for (char letter : word) quoted += letter == '\'' ? "'\\''" : std::string(1, letter);
  return quoted + "'";
}

}  // namespace

std::optional<Site> SiteOfCode(const Closure& kernel, uintptr_t code) {
  const auto entry = reinterpret_cast<uintptr_t>(kernel.run);
  if (LibraryOf(code).dli_fbase != LibraryOf(entry).dli_fbase) return std::nullopt;
  return SiteInKernel(kernel, code);
}

std::map<int, std::string> LinesOf(const Closure& kernel, const std::set<int>& distances) {
  if (distances.empty()) return {};
  const auto entry = reinterpret_cast<uintptr_t>(kernel.run);
  const Dl_info library = LibraryOf(entry);
  std::string command = "addr2line 2>/dev/null -e " + ForShell(library.dli_fname);
  char text[4096];
  for (int distance : distances) {
    const uintptr_t offset = entry + distance - reinterpret_cast<uintptr_t>(library.dli_fbase);
    command.append(text, std::snprintf(text, sizeof(text), " %zx", offset));
  }
  std::map<int, std::string> lines;
  FILE* output = popen(command.c_str(), "r");
  for (int distance : distances) {
    const bool found = output && std::fgets(text, sizeof(text), output);
    const std::string line = found ? text : "(a line that addr2line would name)";
    lines[distance] = line.substr(0, std::min(line.find(" (discriminator"), line.find('\n')));
  }
  if (output) pclose(output);
  return lines;
}

std::string WithLines(const Closure& kernel, std::string message) {
  const std::string mark = std::string(kInCode) + ":";
  for (size_t at = 0; (at = message.find(mark, at)) != std::string::npos;) {
    size_t digits;
    const int distance = std::stoi(message.substr(at + mark.size()), &digits);
    message.replace(at++, mark.size() + digits, LinesOf(kernel, {distance})[distance]);
  }
  return message;
}

}  // namespace ascend_ops::sim
