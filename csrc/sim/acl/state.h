// What the files of the ACL stand-in share.
#pragma once

#include <array>
#include <chrono>
#include <deque>
#include <map>
#include <memory>
#include <mutex>

#include "sim/acl/runtime.h"

namespace ascend_ops::acl {

constexpr int kCards = 2;
constexpr int kHost = -1;  // In a card's place.
constexpr int64_t kL2Bytes = 192 << 20;
constexpr int64_t kCardBytes = int64_t{64} << 30;

using Cores = std::array<uint32_t, 2>;  // By aclrtDevResLimitType.
constexpr Cores kAllCores = {24, 48};

using Work = std::function<void()>;

struct Graph {
  int card;
  std::vector<Work> work;  // In the order of capture, which satisfies every wait in it.
};

struct Stream {
  int card;
  Cores limits{};  // 0 leaves it to the card.
  std::deque<Work> queued;
  uint64_t submitted = 0;
  uint64_t finished = 0;
  uint64_t polled = 0;  // What was submitted at the last query.
  std::shared_ptr<Graph> capture;
};

// A place in a stream, or in a graph.
struct Mark {
  std::shared_ptr<Stream> stream;
  uint64_t position = 0;
  std::shared_ptr<Graph> capture;
  bool polled = false;
  std::chrono::steady_clock::time_point reached;
};

struct Event {
  std::shared_ptr<Mark> mark;  // Of the latest record.
};

struct Context {
  int card;
};

struct Card {
  Context context;
  std::shared_ptr<Stream> default_stream;
  Cores limits = kAllCores;
  std::string fault;  // Until a synchronisation returns it.
};

struct Block {
  int card;
  int64_t bytes;
};

// Thrown inside an ACL function, and returned by it as an error.
struct Refusal {
  aclError error;
  std::string reason;
};

template <typename T>
class Handles {
 public:
  explicit Handles(const char* kind) : kind_(kind) {}

  void* Add(std::shared_ptr<T> object) { return live.emplace(object.get(), object).first->first; }
  std::shared_ptr<T> operator[](void* handle) const {
    const auto found = live.find(handle);
    if (found != live.end()) return found->second;
    throw Refusal{ACL_ERROR_RT_INVALID_HANDLE,
                  std::string("the ") + kind_ + " was never created, or is destroyed"};
  }
  void Remove(void* handle) { live.erase((*this)[handle].get()); }

  std::map<void*, std::shared_ptr<T>> live;

 private:
  const char* kind_;
};

struct State {
  State();

  std::mutex mutex;  // Guards the rest. Work runs without it.
  std::array<Card, kCards> cards;
  std::map<uintptr_t, Block> memory;
  Handles<Context> contexts{"context"};
  Handles<Stream> streams{"stream"};
  Handles<Event> events{"event"};
  Handles<Graph> graphs{"graph"};
  std::vector<std::string> faults;
};

// Never destroyed: programs free their memory in static destructors.
inline State& state = *new State;

// Runs the body of an ACL function under the state's mutex.
aclError Guarded(const char* function, const std::function<void()>& body);
void Require(bool condition, const std::string& reason, aclError error = ACL_ERROR_INVALID_PARAM);

// The rest need the mutex. Those that wait let go of it while work runs.
int CurrentCard();
Card& CardAt(int64_t index);
std::shared_ptr<Stream> StreamAt(aclrtStream handle);
std::shared_ptr<Stream> CurrentCardsStream(aclrtStream handle);
Cores LimitsOf(const Stream& stream);
void Submit(Stream& stream, Work work);
void RunUntil(Stream& stream, uint64_t position);
void Wait(Stream& stream);
void WaitForCard(int card);
void Fault(int card, std::string message);
void ReportFault(int card);

}  // namespace ascend_ops::acl
