// As much of HCCL as ring attention needs. Ranks pass their messages as files, in stream order.
#include <algorithm>
#include <chrono>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <thread>

#include "sim/acl/runtime.h"

[[noreturn]] void Lacks(const char* function);

namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

enum Type { kInt32 = 2, kFloat32 = 4, kInt64 = 5 };
constexpr int kTypeBytes[] = {1, 2, 4, 2, 4, 8, 8, 1, 2, 4, 8, 2};
enum Reduction { kSum = 0, kMax = 2 };

struct Transfer {
  int receives;
  void* buffer;
  uint64_t count;
  int type;
  uint32_t peer;
};

struct Communicator {
  fs::path Message(uint32_t from, uint32_t to) {
    const std::string route = std::to_string(from) + "-" + std::to_string(to);
    return folder / (route + "." + std::to_string(messages[route]++));
  }

  void Send(const void* data, int64_t bytes, uint32_t peer) {
    const fs::path partial = folder / std::to_string(rank);
    std::ofstream(partial, std::ios::binary).write(static_cast<const char*>(data), bytes);
    fs::rename(partial, Message(rank, peer));
  }

  // Returns what went wrong, or "".
  std::string Receive(void* data, int64_t bytes, uint32_t peer) {
    const fs::path path = Message(peer, rank);
    const auto deadline = std::chrono::steady_clock::now() + 120s;
    for (; !fs::exists(path); std::this_thread::sleep_for(2ms)) {
      if (std::chrono::steady_clock::now() > deadline) return "the other rank sent nothing";
    }
    if (fs::file_size(path) != uintmax_t(bytes)) return "the other rank sent another size";
    std::ifstream(path, std::ios::binary).read(static_cast<char*>(data), bytes);
    fs::remove(path);
    return "";
  }

  fs::path folder;
  uint32_t ranks;
  uint32_t rank;
  std::map<std::string, int> messages;  // So far, by route.
};

int Submit(aclrtStream stream, const char* name, const std::function<std::string()>& work) {
  aclrtGetLastError(ACL_RT_THREAD_LEVEL);
  ascend_ops::acl::Launch(stream, name, [work](const auto&) { return work(); });
  return aclrtGetLastError(ACL_RT_THREAD_LEVEL);
}

template <typename T>
std::string AllReduce(const void* in, void* out, size_t count, int reduction, Communicator& group) {
  std::vector<T> result(count), part(count);
  for (uint32_t peer = 0; peer < group.ranks; ++peer) {
    if (peer != group.rank) group.Send(in, count * sizeof(T), peer);
  }
  for (uint32_t peer = 0; peer < group.ranks; ++peer) {
    std::memcpy(part.data(), in, count * sizeof(T));
    const auto fault =
        peer == group.rank ? "" : group.Receive(part.data(), count * sizeof(T), peer);
    if (!fault.empty()) return fault;
    for (size_t i = 0; i < count; ++i) {
      const bool replaces = peer == 0 || part[i] > result[i] || part[i] != part[i];
      result[i] = reduction == kSum ? result[i] + part[i] : replaces ? part[i] : result[i];
    }
  }
  std::memcpy(out, result.data(), count * sizeof(T));
  return "";
}

}  // namespace

extern "C" {

int HcclSetConfig() { return 0; }
uint32_t HcclGetCommConfigCapability() { return 0; }

int HcclGetRootInfo(char* root) {
  std::strcpy(root, MAIL_FOLDER "/XXXXXX");
  fs::create_directories(MAIL_FOLDER);
  return mkdtemp(root) == nullptr;
}

int HcclCommInitRootInfoConfig(uint32_t ranks, const char* root, uint32_t rank, const void*,
                               Communicator** group) {
  *group = new Communicator{root, ranks, rank};
  return 0;
}

// Queued work may still use it.
int HcclCommDestroy(Communicator*) { return 0; }

int HcclGetCommAsyncError(Communicator*, int* error) { return *error = 0; }

int HcclBatchSendRecv(const Transfer* items, uint32_t count, Communicator* group,
                      aclrtStream stream) {
  return Submit(stream, __func__, [transfers = std::vector(items, items + count), group] {
    std::string fault;
    for (const auto& [receives, buffer, elements, type, peer] : transfers) {
      if (!receives) group->Send(buffer, elements * kTypeBytes[type], peer);
    }
    for (const auto& [receives, buffer, elements, type, peer] : transfers) {
      if (receives) fault += group->Receive(buffer, elements * kTypeBytes[type], peer);
    }
    return fault;
  });
}

// A send never blocks here, so a group needs no handling if its sends come first.
int HcclGroupStart() { return 0; }
int HcclGroupEnd() { return 0; }

int HcclSend(void* buffer, uint64_t count, int type, uint32_t peer, Communicator* group,
             aclrtStream stream) {
  const Transfer transfer{false, buffer, count, type, peer};
  return HcclBatchSendRecv(&transfer, 1, group, stream);
}

int HcclRecv(void* buffer, uint64_t count, int type, uint32_t peer, Communicator* group,
             aclrtStream stream) {
  const Transfer transfer{true, buffer, count, type, peer};
  return HcclBatchSendRecv(&transfer, 1, group, stream);
}

int HcclAllReduce(const void* in, void* out, uint64_t count, int type, int reduction,
                  Communicator* group, aclrtStream stream) {
  const auto reduce = type == kFloat32 ? AllReduce<float>
                      : type == kInt32 ? AllReduce<int32_t>
                      : type == kInt64 ? AllReduce<int64_t>
                                       : nullptr;
  if (!reduce || (reduction != kSum && reduction != kMax)) Lacks("this kind of HcclAllReduce");
  return Submit(stream, __func__, [=] { return reduce(in, out, count, reduction, *group); });
}

}  // extern "C"
