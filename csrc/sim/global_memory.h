// Global memory during one launch: which bytes are the caller's, and who has touched them.
#pragma once

#include <cstdlib>
#include <deque>
#include <map>
#include <memory>
#include <set>
#include <vector>

#include "sim/core.h"

namespace ascend_ops::sim {

// The bytes of one of the caller's tensors: runs of `run_bytes`, at the points of a lattice.
struct Region {
  struct Axis {
    int64_t count;
    int64_t pitch;
  };

  bool Contains(uintptr_t address, int64_t bytes) const;
  int64_t Span() const;

  uintptr_t allocation;  // Where the tensor's storage starts.
  uintptr_t start;
  int64_t run_bytes;
  std::vector<Axis> axes;  // Largest pitch first.
  // Only the workspace may hold undefined bytes. Its poison is made at the first access.
  bool is_workspace;
  std::vector<uint8_t> poison;
  // An ACL allocation may be anybody's workspace: undefined bytes may be stored, and become junk.
  bool takes_undefined = false;
  bool written = false;
  std::string name;  // For messages. It may be empty.
};

class GlobalMemory {
 public:
  enum class Kind { kRead, kWrite, kAtomic };

  explicit GlobalMemory(std::vector<Region>& regions) : regions_(regions) {}
  ~GlobalMemory();

  // Checks and records a copy by the core's latest instruction. The poison of the result is null
  // outside the workspace.
  Bytes Copy(Core& core, const Global& tensor, const Bursts& bursts, Kind kind);
  // Ends a store. If its bounds were waived, Copy gave a stand-in, whose own bytes now go home.
  void Commit(const Global& tensor, const Bursts& bursts, Bytes stored);

  // The same for one element, through the core's data cache or past it. Load gives its bits.
  uint64_t Load(Core& core, const Global& element, bool cached);
  void Store(Core& core, const Global& element, uint64_t bits, bool cached);
  void Flush(Core& core, const Global& element, bool all_lines);

  // Checks only the bounds, and records nothing.
  Bytes Peek(const Global& tensor, int64_t bytes);
  // Refuses the core's reads that met another core's scalar store and did not turn out to be polls.
  void Finish(const Core& core);

  // The region with this byte, or null.
  const Region* RegionAt(uintptr_t address) const;
  // What the operator framework keeps for the vendor's library. It starts as zeros.
  uint8_t* SystemWorkspace();

  std::map<uintptr_t, std::deque<Signal>> mailboxes;  // Of IBSet and its kin, by address.
  int64_t read_bytes = 0;
  int64_t written_bytes = 0;
  // Atomic adds of floats that may come before or after an earlier one to the same bytes.
  int64_t unordered_atomics = 0;

 private:
  // The sequence of a scalar store that is still in its core's cache.
  static constexpr Sequence kUnflushed = UINT32_MAX;

  struct Access {
    Call call;
    CoreId id;
    int core;
    pipe_t pipe;
    Kind kind;
    Sequence sequence;
    int64_t order;  // Among all accesses of the launch.
    uintptr_t address;
  };
  // Bytes with one history: the last plain write, if any, and the accesses since.
  struct Segment {
    uintptr_t end;
    std::array<std::vector<Access>, 3> accesses;  // By kind.
  };
  // An element that scalar stores have changed, and what it held before its last writer's.
  struct Overwritten {
    int writer;
    int bytes;
    std::optional<uint64_t> before;
  };
  struct Suspect {
    Violation race;
    int64_t order;  // Of the access that raised it.
  };
  using CoreAndAddress = std::pair<int, uintptr_t>;
  struct CachedLine {
    int64_t loaded;  // An order.
    bool dirty;
  };

  // The region that holds the bursts. Null if there is none, and that has been waived.
  Region* Find(const Global& tensor, const Bursts& bursts, bool can_go_on);
  Region* Nearest(uintptr_t address);
  // A copy of the bursts, with zeros for the bytes that are not the nearest region's.
  Bytes StandIn(const Global& tensor, const Bursts& bursts);
  template <typename Function>
  void ForOwnBytes(const Global& tensor, const Bursts& bursts, const Function& visit);
  Access NewAccess(const Core& core, Kind kind, uintptr_t address);
  static bool IsFinished(const Core& core, const Access& earlier);
  void Check(Core& core, const Access& earlier, const Access& access, int64_t cached_since);
  bool MayBePoll(Core& core, const Access& earlier, const Access& access, const Violation& race);
  void Split(uintptr_t address);
  void Record(Core& core, uintptr_t begin, uintptr_t end, const Access& access,
              int64_t cached_since = INT64_MAX);

  std::vector<Region>& regions_;
  std::vector<uint8_t> stand_in_;
  std::unique_ptr<uint8_t, void (*)(void*)> system_workspace_{nullptr, std::free};
  std::map<uintptr_t, Segment> segments_;
  std::map<CoreAndAddress, CachedLine> data_caches_;  // By core and line.
  int64_t accesses_ = 0;

  std::map<uintptr_t, Overwritten> overwritten_;
  std::map<int64_t, Signal> published_;         // By the order of the store or flush.
  std::set<std::pair<int, int64_t>> observed_;  // By core and order.
  std::map<CoreAndAddress, Suspect> suspects_;
  std::set<CoreAndAddress> polled_;
  std::set<int> finished_;
};

void CheckAligned(const Global& tensor, int alignment);

// Reads from the result of GlobalMemory::Copy.
void ReadGlobal(Bytes dst, Bytes global, int64_t offset, int64_t count);

// Copies runs that are `src_pitch` apart to `dst`, or combines them with it under SetAtomicAdd and
// its kin.
void StoreBursts(Core& core, const Global& dst, const Bursts& bursts, Bytes src, int64_t src_pitch);

}  // namespace ascend_ops::sim
