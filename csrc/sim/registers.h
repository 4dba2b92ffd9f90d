// The settings of one core, which last from the call that makes them to the calls that use them.
#pragma once

#include <array>
#include <optional>

#include "model/copy.h"
#include "model/vector_operands.h"
#include "sim/chip.h"
#include "sim/instruction.h"

namespace ascend_ops::sim {

struct MaskRegister {
  // Returns a call's extent with the register's part in it filled in, and updates the register.
  // The mask of the result may point into the register.
  Extent Resolve(const Extent& extent);
  // Turns on every lane.
  void Fill();
  // Takes the lanes of a call that sets its own mask in normal mode.
  void Keep(const uint64_t (&lanes)[2]);

  bool counter_mode = false;
  uint64_t words[2] = {UINT64_MAX, UINT64_MAX};
  // The mode that the words were written for, if the call that wrote them says.
  std::optional<AscendC::MaskMode> meant_for = AscendC::MaskMode::NORMAL;
  std::optional<Call> lost_in;  // A call that has left the words at an undocumented value.
  int uncharged_writes = 0;
};

struct VectorRegisters {
  MaskRegister mask;
  std::array<uint8_t, 16> compare{};
  std::array<uint8_t, 16> compare_known{};  // The inverse of poison.
  std::optional<Half> dequant_scale;
  std::optional<std::pair<Type, uint64_t>> sum;   // Of the last ReduceSum with a count.
  std::optional<std::array<uint16_t, 4>> merged;  // By the last MrgSort that stopped early.
};

struct AtomicMode {
  std::optional<Atomic> operation;
  Type type = Type::kFloat;
};

// What LoadData's image-to-column form takes from registers.
struct ImageRegisters {
  std::optional<std::array<int64_t, 6>> shape;  // Height, width, and left, right, top, bottom pads.
  uint64_t padding = 0;
  int64_t boundary = 0;
  int64_t repeats = 1;
};

// The handshake on one fractal of L0C.
struct UnitFlag {
  bool full = false;
  Clock changed_after{};
};

struct CubeRegisters {
  ImageRegisters image;
  bool last_product_was_large = false;
  std::array<bool, kCapacity[static_cast<int>(Memory::kL0b)] / kFractalBytes> l0b_is_sparse{};
  std::vector<UnitFlag> unit_flags;  // Empty until a call uses them.
  // For DataCopy from L0C.
  std::optional<uint64_t> scale;
  std::optional<Local> scales;
  std::optional<std::array<int64_t, 3>> matrices;  // Their number, and their two strides.
};

}  // namespace ascend_ops::sim
