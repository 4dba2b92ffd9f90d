// Fixpipe, and DataCopy from L0C: products on their way to global memory or L1.
#include "model/cube.h"
#include "sim/cube/unit_flags.h"
#include "sim/global_memory.h"
#include "sim/lanes.h"

namespace ascend_ops::sim {
namespace {

using AscendC::FixpipeParamsV220;

constexpr int kRowBytes = kFractalRows * 4;  // Of a fractal in L0C.

bool IsScaled(QuantMode_t mode) { return mode >= DEQF16; }
bool ScalesColumns(QuantMode_t mode) {
  return mode == VDEQF16 || mode == VQF322B8_PRE || mode == VREQ8;
}

void CheckConversion(QuantMode_t mode, Type from, Type to) {
  CheckType(from, {Type::kInt32, Type::kFloat});
  const bool to_half = mode == F322F16 || mode == DEQF16 || mode == VDEQF16;
  const bool from_int = mode == DEQF16 || mode == VDEQF16 || mode == REQ8 || mode == VREQ8;
  const bool right_result = to_half            ? to == Type::kHalf
                            : mode == F322BF16 ? to == Type::kBfloat
                                               : to == Type::kInt8 || to == Type::kUint8;
  if (mode == NoQuant ? to != from : !right_result || from_int != (from == Type::kInt32)) {
    Fail(Rule::kType, {"this quantPre does not turn ", NameOf(from), " into ", NameOf(to)});
  }
}

// The fields of a 64-bit scale.
struct Scale {
  Scale(uint64_t bits, Type to)
      : factor(BitCast<float>(static_cast<uint32_t>(bits) & ~0x1fffu)),
        shift(bits >> 36 & 1 ? (bits >> 32 & 15) + 1 : 0),
        offset(((bits >> 37 & 511) ^ 256) - 256) {
    if (factor != 0 && !std::isnormal(factor))
      Fail(Rule::kField, {"a scale may not be infinite, NaN or subnormal"});
    if (to != Type::kHalf && (bits >> 46 & 1) != (to == Type::kInt8)) {
      Fail(Rule::kField, {"bit 46 of a scale must be set for int8_t and clear for uint8_t"});
    }
  }

  template <typename From>
  uint64_t Apply(From value, Type to) const {
    if constexpr (std::is_integral_v<From>) {
      if (shift) value = std::clamp(value >> shift, INT16_MIN, INT16_MAX);
    }
    const float scaled = value * factor;
    if (to == Type::kHalf) return BitsOf(Half(scaled));
    const int whole =
        (scaled == scaled ? std::rint(std::clamp(scaled, -256.0f, 255.0f)) : 0) + offset;
    return static_cast<uint8_t>(to == Type::kInt8 ? std::clamp(whole, -128, 127)
                                                  : std::clamp(whole, 0, 255));
  }

  float factor;  // With 10 bits of fraction.
  int shift;
  int offset;
};

// One Fixpipe, checked. The destination is in global memory or in L1.
class Unloader {
 public:
  Unloader(Core& core, Type to, const Local& src, const FixpipeParamsV220& params, bool nz)
      : core_(core), to_(to), size_(SizeOf(to)), src_(src), p_(params), nz_(nz) {
    CheckConversion(p_.quantPre, src.type, to);
    CheckField("nSize", p_.nSize, 0, 4095);
    CheckField("mSize", p_.mSize, 0, nz ? UINT16_MAX : 8192);
    CheckField("srcStride", p_.srcStride, p_.mSize, UINT16_MAX);
    CheckField("dstStride", p_.dstStride, 1, UINT32_MAX);
    if (p_.isChannelSplit && (!nz || to != Type::kFloat || p_.unitFlag)) {
      Fail(Rule::kField, {"a channel split needs NZ output of float, and no unitFlag"});
    }
    if (p_.srcStride % kFractalRows || (nz && p_.nSize % (p_.isChannelSplit ? 8 : kFractalRows))) {
      Fail(Rule::kField, {"srcStride, and for NZ output nSize, must be multiples of 16"});
    }
    CheckField("ndNum", p_.ndNum, 0, UINT16_MAX);
    if (!nz && p_.ndNum > 1) {
      CheckField("srcNdStride", p_.srcNdStride, 1, 512);
      CheckField("dstNdStride", p_.dstNdStride, 1, UINT16_MAX);
    }
  }

  // Calls store(offset, bursts, bytes) for each piece of the result, as an instruction of its own.
  template <typename Store>
  void Run(const Local* scales, const Store& store) {
    if (!p_.nSize || !p_.mSize || !p_.ndNum) return;
    core_.CheckOperand("src", src_, Memory::kL0c, kRowBytes);
    // In NZ order, bytes go 32 columns to a strip, but for an odd last 16.
    const int64_t width = !nz_ ? p_.nSize : p_.isChannelSplit ? 8 : size_ == 1 ? 32 : kFractalRows;
    const int64_t whole = p_.nSize / width * width;
    for (int64_t matrix = 0; matrix < (nz_ ? 1 : p_.ndNum); ++matrix) {
      for (const auto& [first, last] : {std::pair(int64_t{0}, whole), std::pair(whole, p_.nSize)}) {
        if (first == last) continue;
        const int64_t columns = std::min(width, last - first);
        const Bursts bursts = nz_ ? Bursts{(last - first) / columns, p_.mSize * columns * size_,
                                           p_.dstStride * kBlockBytes}
                                  : Bursts{p_.mSize, columns * size_, p_.dstStride * size_};
        core_.Issue(PIPE_FIX, kInstructionCycles);
        if (!matrix && !first) ReadScales(scales);
        store(matrix * p_.dstNdStride * size_ + first / width * bursts.pitch, bursts,
              Convert(matrix * p_.srcNdStride * kProductFractalBytes, first, last, columns));
      }
    }
  }

 private:
  void ReadScales(const Local* scales) {
    if (!IsScaled(p_.quantPre)) return;
    if (!ScalesColumns(p_.quantPre)) return scales_.assign(p_.nSize, Scale(p_.deqScalar, to_));
    if (!scales) Fail(Rule::kField, {"this quantPre needs a tensor of scales"});
    const Bytes words = core_.Read(*scales, 0, p_.nSize * 8);
    if (AnySet(words.poison, p_.nSize * 8))
      Fail(Rule::kUninitialised, {"a scale depends on undefined data"});
    for (int64_t i = 0; i < p_.nSize; ++i)
      scales_.emplace_back(Element<uint64_t>(words.data, i), to_);
  }

  // Returns the columns from `first` up to `last`, as row-major strips of `width`.
  Bytes Convert(int64_t offset, int64_t first, int64_t last, int64_t width) {
    const auto strip_at = [&](int64_t column) {
      return offset + column / kFractalRows * p_.srcStride * kRowBytes;
    };
    core_.CheckRange(src_, offset, strip_at(last - 1) + p_.mSize * kRowBytes);
    for (int64_t column = first; column < last; column += kFractalRows) {
      TakeTurn(core_, p_.unitFlag, src_, strip_at(column), p_.mSize * kRowBytes);
    }
    const int64_t bytes = (last - first) * p_.mSize * size_;
    staging_.resize(2 * bytes);
    const Bytes out{staging_.data(), staging_.data() + bytes};
    for (int64_t column = first, count; column < last; column += count) {
      count = std::min<int64_t>({kFractalRows, width, last - column});
      const Bytes in =
          core_.Read(src_, strip_at(column), p_.mSize * kRowBytes) + column % kFractalRows * 4;
      const int64_t start = (column - first) / width * p_.mSize * width + (column - first) % width;
      for (int64_t row = 0; row < p_.mSize; ++row) {
        ConvertRow(out + (start + row * width) * size_, in + row * kRowBytes, column, count);
      }
    }
    return out;
  }

  void ConvertRow(Bytes out, Bytes in, int64_t column, int count) const {
    if (p_.quantPre == NoQuant && !p_.reluEn) return out.CopyFrom(in, count * 4);
    Dispatch<float, int32_t>(src_.type, [&](auto zero) {
      for (int i = 0; i < count; ++i) {
        auto value = Element<decltype(zero)>(in.data, i);
        if (p_.reluEn) value = Larger(value, zero);
        const uint64_t bits = !scales_.empty()       ? scales_[column + i].Apply(value, to_)
                              : to_ == Type::kHalf   ? BitsOf(Half(value))
                              : to_ == Type::kBfloat ? BitsOf(Bfloat(value))
                                                     : BitsOf(value);
        const uint32_t poison = Element<uint32_t>(in.poison, i) ? UINT32_MAX : 0;
        const auto put = [&](auto element) {
          SetElement<decltype(element)>(out.data, i, bits);
          SetElement<decltype(element)>(out.poison, i, poison);
        };
        size_ == 2 ? put(uint16_t{}) : size_ == 4 ? put(uint32_t{}) : put(uint8_t{});
      }
    });
  }

  Core& core_;
  const Type to_;
  const int size_;
  const Local src_;
  const FixpipeParamsV220 p_;
  const bool nz_;
  std::vector<Scale> scales_;  // By column.
  std::vector<uint8_t> staging_;
};

void Store(Core& core, const Global& dst, const Local& src, const Local* scales,
           const FixpipeParamsV220& params, bool nz) {
  Unloader(core, dst.type, src, params, nz)
      .Run(scales, [&](int64_t offset, const Bursts& bursts, Bytes bytes) {
        Global to = dst;
        to.address += offset;
        if (nz) CheckAligned(to, kBlockBytes);
        StoreBursts(core, to, bursts, bytes, bursts.bytes);
      });
}

// On the way to L1 an A2 always keeps NZ order.
void Store(Core& core, const Local& dst, const Local& src, const Local* scales,
           const FixpipeParamsV220& params, bool) {
  constexpr int kElementsPerCycle = 64;
  if (params.quantPre == NoQuant)
    Fail(Rule::kType, {"a product must be narrowed on its way to L1"});
  core.CheckOperand("dst", dst, Memory::kL1, kBlockBytes);
  Unloader(core, dst.type, src, params, true)
      .Run(scales, [&](int64_t offset, const Bursts& bursts, Bytes bytes) {
        if (bursts.count > 1 && bursts.pitch < bursts.bytes)
          Fail(Rule::kOverlap, {"dstStride makes the strips overlap"});
        core.log.back().cycles +=
            bursts.count * bursts.bytes / SizeOf(dst.type) / kElementsPerCycle;
        for (int64_t i = 0; i < bursts.count; ++i) {
          core.Write(dst, offset + i * bursts.pitch, bursts.bytes)
              .CopyFrom(bytes + i * bursts.bytes, bursts.bytes);
        }
      });
}

template <typename Dst>
void StoreWithScalesInL1(const Call& call, const Dst& dst, const Local& src, const Local* scales,
                         const FixpipeParamsV220& params, AscendC::CO2Layout layout) {
  Core& core = Enter(call);
  if (scales) core.CheckOperand("cbufWorkspace", *scales, Memory::kL1, kBlockBytes);
  Store(core, dst, src, scales, params, layout == AscendC::CO2Layout::NZ);
  // CANN passes its arguments through the same registers.
  core.cube.scale.reset();
  core.cube.scales.reset();
  core.cube.matrices.reset();
}

template <typename Dst>
void StoreByRegisters(const Call& call, const Dst& dst, const Local& src,
                      const AscendC::DataCopyCO12DstParams& p) {
  Core& core = Enter(call);
  const CubeRegisters& cube = core.cube;
  CheckField("reluPre", p.reluPre, 0, 1);
  const bool columns = ScalesColumns(p.quantPre);
  const char* missing = p.nz2ndEn && !cube.matrices                       ? "SetFixpipeNz2ndFlag"
                        : columns && !cube.scales                         ? "SetFixPipeConfig"
                        : IsScaled(p.quantPre) && !columns && !cube.scale ? "SetFixpipePreQuantFlag"
                                                                          : nullptr;
  if (missing) Fail(Rule::kUninitialised, {"these parameters need an earlier ", missing});
  const auto [count, src_stride, dst_stride] =
      p.nz2ndEn ? *cube.matrices : std::array<int64_t, 3>{1};
  FixpipeParamsV220 params(p.nSize, p.mSize, p.srcStride, p.dstStride, p.reluPre, p.quantPre,
                           cube.scale.value_or(0), count, src_stride, dst_stride, p.unitFlag);
  params.isChannelSplit = p.channelSplit;
  Store(core, dst, src, columns ? &*cube.scales : nullptr, params, !p.nz2ndEn);
}

}  // namespace

void StoreProduct(const Call& call, const Global& dst, const Local& src, const Local* scales,
                  const FixpipeParamsV220& params, AscendC::CO2Layout layout) {
  StoreWithScalesInL1(call, dst, src, scales, params, layout);
}

void CopyProduct(const Call& call, const Global& dst, const Local& src,
                 const AscendC::DataCopyCO12DstParams& params) {
  StoreByRegisters(call, dst, src, params);
}

void StoreProduct(const Call& call, const Local& dst, const Local& src, const Local* scales,
                  const FixpipeParamsV220& params, AscendC::CO2Layout layout) {
  StoreWithScalesInL1(call, dst, src, scales, params, layout);
}

void CopyProduct(const Call& call, const Local& dst, const Local& src,
                 const AscendC::DataCopyCO12DstParams& params) {
  StoreByRegisters(call, dst, src, params);
}

void SetScale(const Call& call, uint64_t scale) { Enter(call).cube.scale = scale; }

void SetScales(const Call& call, const Local& scales, bool clear_unit_flags) {
  Core& core = Enter(call);
  if (clear_unit_flags) {
    for (UnitFlag& flag : core.cube.unit_flags) flag.full = false;
    if (scales.memory == Memory::kL0c) return;
  }
  core.CheckOperand("quantPre", scales, Memory::kScales, 128);
  core.cube.scales = scales;
}

void SetMatrices(const Call& call, int64_t count, int64_t src_stride, int64_t dst_stride) {
  Enter(call).cube.matrices = {{count, src_stride, dst_stride}};
}

}  // namespace ascend_ops::sim
