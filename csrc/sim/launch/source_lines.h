// Places in a kernel that are known only by the address of their machine code: crashes, and
// accesses through pointers. Their lines are looked up when somebody is to read them.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>

#include "model/launch.h"

namespace ascend_ops::sim {

// As a site's file, it says that the line is a distance from the kernel's entry, in bytes.
inline constexpr char kInCode[] = "\x01";

inline Site SiteInKernel(const Closure& kernel, uintptr_t code) {
  return {kInCode, static_cast<int>(code - reinterpret_cast<uintptr_t>(kernel.run))};
}

// The same for code that may be outside the kernel's library.
std::optional<Site> SiteOfCode(const Closure& kernel, uintptr_t code);

// "file:line" for each distance.
std::map<int, std::string> LinesOf(const Closure& kernel, const std::set<int>& distances);

// The message, with "file:line" in the place of each such site.
std::string WithLines(const Closure& kernel, std::string message);

}  // namespace ascend_ops::sim
