// An Atlas A2's capacities, and the rates of the cost model. docs/cost-model.md gives the sources.
#pragma once

#include <cstdint>

namespace ascend_ops::sim {

constexpr int kBlockBytes = 32;
constexpr int kRepeatBytes = 256;
constexpr int kFractalBytes = 512;
constexpr int kFractalRows = 16;
constexpr int kDataCacheLineBytes = 64;
constexpr int kL2LineBytes = 512;

// In the order of enum Memory.
constexpr int kMemories = 8;
constexpr int64_t kCapacity[kMemories] = {192 << 10, 512 << 10, 64 << 10, 64 << 10,
                                          128 << 10, 16 << 10,  1 << 10,  2 << 10};
constexpr int64_t kSelectScratchBytes = 8 << 10;    // At the top of UB.
constexpr int64_t kMatmulL1Bytes = 128;             // At the top of L1, for the vendor's Matmul.
constexpr int64_t kReservableScaleBytes = 7 << 10;  // CATLASS reserves this much, and uses less.

constexpr int kEventIds = 8;
constexpr int kCrossCoreIds = 16;
constexpr int kMaxPendingCrossCoreFlags = 15;
constexpr int kMaxBuffers = 64;
constexpr int kQueueEntries = 32;  // Documented for MTE1 and M, and assumed for the other pipes.

constexpr double Megahertz(int64_t cube_cores) { return cube_cores > 20 ? 1850 : 1800; }

// Documented rates, in bytes per cycle of one core.
constexpr double kL2ReadBytesPerCore = 110;
constexpr double kL2WriteBytesPerCore = 86;
constexpr double kL0aBytesPerCycle = 256;
constexpr double kL0bBytesPerCycle = 128;
constexpr double kL2ReadBytesPerMicrosecond = 5.2e6;  // Shared by all cores.

// Fitted to published timings.
constexpr double kL2BytesPerMicrosecond = 6.4e6;  // Reads and writes together.
constexpr double kHbmBytesPerCore = 44;
constexpr double kHbmBytesPerMicrosecond = 1.5e6;  // Sustained, of a peak of 1.8e6.
constexpr double kInstructionCycles = 22;          // Start-up of a vector instruction or a copy.
constexpr double kGlobalLatencyCycles = 190;
constexpr double kHbmLatencyCycles = 330;
constexpr double kScalarAccessCycles = 11;
constexpr double kMmadCycles = 14;  // Its start-up.
constexpr double kL0LatencyCycles = 47;
constexpr double kLaunchMicroseconds = 0.9;     // Until the first core starts.
constexpr double kNextCoreMicroseconds = 0.11;  // Until the next of its kind does.

// The scalar unit's work for a call, fitted too. The kernel's own arithmetic is part of it.
constexpr double kIssueCycles = 20;      // An instruction of another pipe, with run-time operands.
constexpr double kReissueCycles = 7;     // The same in a loop that makes no other call.
constexpr double kControlCycles = 2;     // A flag, a barrier or a write of the mask.
constexpr double kQueueCallCycles = 32;  // AllocTensor, EnQue, DeQue or FreeTensor, less its flag.

constexpr int64_t CeilDiv(int64_t value, int64_t unit) { return (value + unit - 1) / unit; }
constexpr int64_t RoundUp(int64_t value, int64_t unit) { return CeilDiv(value, unit) * unit; }

}  // namespace ascend_ops::sim
