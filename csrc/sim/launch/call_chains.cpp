#include "sim/launch/call_chains.h"

#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <set>

#include "sim/violation.h"

namespace ascend_ops::sim {
namespace {

// By address, innermost first if calls were inlined. Libraries stay loaded, so answers stay true.
thread_local std::unordered_map<uintptr_t, std::vector<Frame>> known;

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

bool ReadLine(FILE* file, std::string& line) {
  line.clear();
  for (int letter; (letter = std::fgetc(file)) != EOF; line += letter) {
    if (letter == '\n') return true;
  }
  return false;
}

// Without its result, scope, template arguments and parameters.
std::string BareName(const std::string& function) {
  std::string outline;
  int depth = 0;
  for (char letter : function) {
    depth += letter == '<' || letter == '(' || letter == '{';
    if (!depth) outline += letter;
    depth -= depth && (letter == '>' || letter == ')' || letter == '}');
  }
  outline = outline.substr(0, outline.rfind(" const"));
  return outline.substr(outline.find_last_of(" :") + 1);
}

// addr2line echoes each address, and follows it with pairs of a function and a place.
void LookUp(const Dl_info& library, const std::vector<uintptr_t>& addresses) {
  const auto base = reinterpret_cast<uintptr_t>(library.dli_fbase);
  std::string command = "addr2line 2>/dev/null -afiC -e " + ForShell(library.dli_fname);
  for (uintptr_t address : addresses) {
    char text[32];
    command.append(text, std::snprintf(text, sizeof(text), " %zx", address - 1 - base));
    known[address];
  }
  FILE* output = popen(command.c_str(), "r");
  if (!output) return;
  size_t answered = 0;
  for (std::string function, place; ReadLine(output, function);) {
    if (function.rfind("0x", 0) == 0) {
      ++answered;
    } else if (answered && ReadLine(output, place)) {
      const size_t colon = std::min(place.rfind(':'), place.size() - 1);
      known[addresses[answered - 1]].push_back(
          {place.substr(0, colon), std::atoi(&place[colon + 1]), BareName(function)});
    }
  }
  pclose(output);
}

}  // namespace

CallChains::CallChains(const Closure& kernel, const char* name)
    : entry_(reinterpret_cast<uintptr_t>(kernel.run)), name_(name) {}

bool CallChains::Holds(uintptr_t code) const {
  return LibraryOf(code).dli_fbase == LibraryOf(entry_).dli_fbase;
}

Site CallChains::Intern(const CallStack& stack, const Site& site) {
  if (!stack.size() || site.file == kChain) return site;
  const uintptr_t* first = stack.data() + 1;  // Past the return into the scheduler.
  const uintptr_t* last = stack.data() + stack.size();
  key_.assign(reinterpret_cast<const char*>(first), reinterpret_cast<const char*>(last));
  key_.append(reinterpret_cast<const char*>(&site.line), sizeof(site.line));
  const auto [entry, is_new] = numbers_.try_emplace(key_, chains_.size());
  if (is_new) chains_.push_back({site, {first, last}});
  return {kChain, entry->second};
}

std::vector<Frame> CallChains::FramesOf(const Chain& chain) {
  constexpr size_t kAddressesInACommand = 4096;
  const auto unknown = [](uintptr_t address) { return !known.count(address); };
  // A run of addr2line costs the same for all chains as for one.
  while (std::any_of(chain.addresses.begin(), chain.addresses.end(), unknown)) {
    std::set<uintptr_t> wanted;
    for (const Chain& each : chains_) {
      for (uintptr_t address : each.addresses) {
        if (unknown(address) && wanted.size() < kAddressesInACommand) wanted.insert(address);
      }
    }
    LookUp(LibraryOf(entry_), {wanted.begin(), wanted.end()});
  }
  std::vector<Frame> frames;
  for (auto address = chain.addresses.rbegin(); address != chain.addresses.rend(); ++address) {
    frames.insert(frames.end(), known[*address].begin(), known[*address].end());
  }
  bool site_is_users = chain.site.file;
  if (!frames.empty()) {
    // The outermost frame is in model/launch.h, which shows where the model's headers are.
    const std::string model = frames.back().file.substr(0, frames.back().file.rfind('/') + 1);
    const auto in_model = [&](const Frame& each) { return each.file.rfind(model, 0) == 0; };
    frames.erase(std::remove_if(frames.begin(), frames.end(), in_model), frames.end());
    site_is_users = site_is_users && !in_model({chain.site.file});
  }
  if (frames.empty()) frames.push_back({"(a line that addr2line would name)", 0});
  frames.back().function = name_;
  if (site_is_users) frames[0] = {chain.site.file, chain.site.line, frames[0].function};
  return frames;
}

Frame CallChains::LineOf(const Site& site) {
  if (site.file != kChain) return {site.file, site.line};
  const std::vector<Frame> frames = FramesOf(chains_[site.line]);
  return *std::find_if(frames.begin(), frames.end() - 1, [](const Frame& each) {
    return each.file.find("/adv_api/") == std::string::npos;
  });
}

std::string CallChains::Explain(std::string message) {
  constexpr size_t kMaxFrames = 24;
  const std::string mark = std::string(kChain) + ":";
  std::string chains;
  std::set<int> shown;
  for (size_t at = 0; (at = message.find(mark, at)) != std::string::npos; ++at) {
    const char* digits = &message[at + mark.size()];
    char* end;
    const size_t number = std::strtoul(digits, &end, 10);
    if (end == digits || number >= chains_.size()) continue;  // An assertion's own text.
    const Frame line = LineOf({kChain, static_cast<int>(number)});
    const std::string place = Join({line.file, ":", line.line});
    message.replace(at, end - &message[at], place);
    std::vector<Frame> frames = FramesOf(chains_[number]);
    if (frames.size() == 1 || !shown.insert(number).second) continue;
    frames.resize(std::min(frames.size(), kMaxFrames));
    chains += "\nThe calls through " + place + ", outermost first:";
    for (auto frame = frames.rbegin(); frame != frames.rend(); ++frame) {
      chains += Join({"\n  ", frame->file, ":", frame->line, " in ", frame->function});
    }
  }
  return message + chains;
}

}  // namespace ascend_ops::sim
