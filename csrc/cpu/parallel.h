// Threads, borrowed from the OpenMP runtime that torch has loaded.
#pragma once

#include <stdint.h>

#include <atomic>

#include "api/entry.h"

namespace ascend_ops {

using RangeFunction = void (*)(const void* context, int64_t begin, int64_t end, int64_t worker);

void RunOnTeam(int64_t threads, int64_t workers, int64_t count, RangeFunction function,
               const void* context);

// How many workers ParallelFor uses at most: one for every `grain` items, up to the thread count.
constexpr int64_t CountWorkers(const AscendOpsDevice& device, int64_t count, int64_t grain) {
  const int64_t wanted = grain > 1 ? count / grain : count;
  return wanted < 1 ? 1 : wanted < device.cores ? wanted : device.cores;
}

// Splits [0, count) into even, contiguous ranges and calls body(begin, end, worker) for each, where
// worker < CountWorkers(...) can index scratch memory. The ranges may run one after another, so a
// body must not wait for another. It must not throw.
template <class Body>
void ParallelFor(const AscendOpsDevice& device, int64_t count, int64_t grain, const Body& body) {
  const RangeFunction call = [](const void* context, int64_t begin, int64_t end, int64_t worker) {
    (*static_cast<const Body*>(context))(begin, end, worker);
  };
  RunOnTeam(device.cores, CountWorkers(device, count, grain), count, call, &body);
}

// For items of uneven cost: calls body(item, worker) for each of [0, count), giving the next item
// to whichever worker is free. Put the costly ones first. The rules are those of ParallelFor, but
// an item may wait for an earlier one, which some worker has always begun.
template <class Body>
void ParallelForEach(const AscendOpsDevice& device, int64_t count, int64_t grain,
                     const Body& body) {
  std::atomic<int64_t> next{0};
  ParallelFor(device, count, grain, [&](int64_t, int64_t, int64_t worker) {
    for (int64_t item; (item = next.fetch_add(1, std::memory_order_relaxed)) < count;) {
      body(item, worker);
    }
  });
}

}  // namespace ascend_ops
