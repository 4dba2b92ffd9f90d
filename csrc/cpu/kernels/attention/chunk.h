// Decoding's two products, on a chunk of keys or values that are read where they lie.
//
// Columns lie across the lanes, and each vector that is loaded serves several rows.
#pragma once

#include "cpu/kernels/attention/matrix.h"

namespace ascend_ops::ASCEND_OPS_ISA {

// A core reads four distant streams of memory half again as fast as one. So keys are cut into
// quarters, and a chunk is the next short run of each.
constexpr int kStreams = 4;
constexpr int kRunKeys = 4;
constexpr int kChunkKeys = kStreams * kRunKeys;

constexpr int kMaxChunkRows = 4;

struct Chunk {
  const uintptr_t* at;     // Key i of run s is at[i * kStreams + s].
  int64_t columns;         // A multiple of kLanes.
  int64_t quarter;         // From one run's scores to the next's.
  const uintptr_t* later;  // Another chunk's worth, which is prefetched in its order meanwhile.
};

using ChunkProduct = void (*)(const Chunk& chunk, Matrix in, Matrix out);

// out[r][s * quarter + i] = in[r] . key i of run s
ChunkProduct Scoring(int64_t dtype, int64_t rows);
// out[r] += in[r][s * quarter + i] * value i of run s
ChunkProduct Weighing(int64_t dtype, int64_t rows);

}  // namespace ascend_ops::ASCEND_OPS_ISA
