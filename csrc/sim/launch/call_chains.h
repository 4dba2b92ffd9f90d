// How a user's kernel reached each of its calls. The compiler's instrumentation gives the
// addresses, and their lines are looked up when somebody is to read them.
#pragma once

#include <algorithm>
#include <string>
#include <unordered_map>
#include <vector>

#include "model/launch.h"

namespace ascend_ops::sim {

// As a site's file, it says that the line is the number of a chain.
inline constexpr char kChain[] = "\x01";

// The return addresses of the functions that a core is in, outermost first.
class CallStack {
 public:
  void Push(uintptr_t address) {
    if (depth_ < kMaxDepth) addresses_[depth_] = address;
    ++depth_;
  }
  void Pop() { --depth_; }
  const uintptr_t* data() const { return addresses_; }
  int size() const { return std::min(depth_, kMaxDepth); }

 private:
  static constexpr int kMaxDepth = 128;

  uintptr_t addresses_[kMaxDepth];
  int depth_ = 0;
};

struct Frame {
  std::string file;
  int line;
  std::string function;
};

// The chains of one launch.
class CallChains {
 public:
  CallChains(const Closure& kernel, const char* name);

  // A site that stands for `stack`. `site` is its innermost line if the caller knows that, and has
  // no file otherwise. A kernel without instrumentation has no stack, and keeps `site`.
  Site Intern(const CallStack& stack, const Site& site);
  // Whether the address is in the kernel's own library.
  bool Holds(uintptr_t code) const;

  // The line to blame: the innermost one outside the vendor's high-level library.
  Frame LineOf(const Site& site);
  // The message with a line in the place of each chain, followed by the chains themselves.
  std::string Explain(std::string message);

 private:
  struct Chain {
    Site site;
    std::vector<uintptr_t> addresses;
  };

  // Innermost first, and without the model's own headers.
  std::vector<Frame> FramesOf(const Chain& chain);

  const uintptr_t entry_;
  const char* const name_;
  std::vector<Chain> chains_;
  std::unordered_map<std::string, int> numbers_;  // By the bytes of a chain.
  std::string key_;
};

}  // namespace ascend_ops::sim
