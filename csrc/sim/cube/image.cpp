// LoadData's image-to-column form.
//
// The image in L1 is [channel blocks][height][width][32 bytes]. It unfolds to a matrix with a row
// for each place of the filter, whose blocks run over the filter's width, its height, then
// channels.
#include "model/load.h"
#include "sim/core.h"

namespace ascend_ops::sim {
namespace {

// One of the image's two axes.
struct Axis {
  int64_t size, before, after, filter, stride, dilation;

  int64_t Places() const {
    const int64_t room = before + size + after - (filter - 1) * dilation;
    return room > 0 ? CeilDiv(room, stride) : 0;
  }
  // -1 in the padding.
  int64_t At(int64_t place, int64_t tap) const {
    const int64_t at = place * stride + tap * dilation - before;
    return at < 0 || at >= size ? -1 : at;
  }
};

void CheckFields(const ImageParams& p) {
  CheckField("channelSize", p.channelSize, 0, UINT16_MAX);
  CheckField("kExtension", p.kExtension, 0, UINT16_MAX);
  CheckField("mExtension", p.mExtension, 0, UINT16_MAX);
  CheckField("kStartPt", p.kStartPt, 0, UINT16_MAX);
  CheckField("mStartPt", p.mStartPt, 0, INT16_MAX);
  for (int64_t stride : {p.strideW, p.strideH}) CheckField("a stride", stride, 1, 63);
  for (int64_t side : {p.filterW, p.filterH})
    CheckField("a side of the filter", side, 0, UINT8_MAX);
  for (int64_t step : {p.dilationFilterW, p.dilationFilterH})
    CheckField("a dilation", step, 1, UINT8_MAX);
  if (p.enSmallK || p.fMatrixCtrl)
    Fail(Rule::kField, {"an A2 has neither enSmallK nor fMatrixCtrl"});
}

// The window may end early only at the edge of a fractal, or for 32-bit elements at any row.
void CheckWindow(const ImageParams& p, int64_t rows, int64_t columns, int per_block) {
  CheckField("kExtension", p.kExtension, 0, columns - p.kStartPt);
  CheckField("mExtension", p.mExtension, 0, RoundUp(rows - p.mStartPt, kFractalRows));
  if (p.kStartPt % per_block ||
      (p.kExtension % per_block && p.kStartPt + p.kExtension <= columns - per_block)) {
    Fail(Rule::kField, {"kStartPt and kExtension must be multiples of ", per_block});
  }
  if (per_block > 8 && p.mExtension % kFractalRows &&
      RoundUp(p.mExtension, kFractalRows) < rows - p.mStartPt) {
    Fail(Rule::kField, {"mExtension must be a multiple of 16, got ", p.mExtension});
  }
}

// From the vendor's table, by the stride and by the image rows that a fractal's 16 places span.
int64_t CyclesPerFractal(const Axis& width, bool to_b) {
  const int64_t rows = CeilDiv(kFractalRows, width.Places());
  const bool regular = width.stride <= 8 && !(width.stride & (width.stride - 1));
  return std::min<int64_t>(regular ? 2 * width.stride + (rows > 1) * rows : 16, 16) + 2 * to_b;
}

}  // namespace

void LoadImage(const Call& call, const Local& dst, const Local& src, const ImageParams& p) {
  Core& core = Enter(call);
  const ImageRegisters& image = core.cube.image;
  const bool to_b = dst.memory != Memory::kL0a;
  const bool transpose = to_b || p.enTranspose;
  const int size = SizeOf(src.type);
  if (transpose || size != 1)
    CheckType(src.type, {Type::kHalf, Type::kBfloat, Type::kInt32, Type::kUint32, Type::kFloat});
  CheckFields(p);
  core.CheckOperand("dst", dst, to_b ? Memory::kL0b : Memory::kL0a, kFractalBytes);
  core.CheckOperand("src", src, Memory::kL1, kBlockBytes);
  if (!image.shape) Fail(Rule::kUninitialised, {"SetFmatrix has not given the image's shape"});
  const auto [h, w, left, right, top, bottom] = *image.shape;
  const Axis height{h, top, bottom, p.filterH + 256 * p.filterSizeH, p.strideH, p.dilationFilterH};
  const Axis width{w, left, right, p.filterW + 256 * p.filterSizeW, p.strideW, p.dilationFilterW};
  const int64_t taps = height.filter * width.filter;
  if (!h || !w || !taps || !p.channelSize || !p.kExtension || !p.mExtension || !image.repeats)
    return;
  const int per_block = 8 * kBlockBytes / BitsIn(src.type);
  if (p.channelSize % per_block || image.repeats > 1) {
    Fail(Rule::kUndocumented, {"the host model has only whole blocks of channels, and one repeat"});
  }
  if (image.boundary && src.address >= image.boundary)
    Fail(Rule::kField, {"src starts past SetLoadDataBoundary's address"});
  const int64_t places = height.Places() * width.Places();
  CheckWindow(p, places, p.channelSize * taps, per_block);

  const int64_t rows = RoundUp(p.mExtension, kFractalRows);
  const int64_t blocks = CeilDiv(p.kExtension, per_block);
  const int64_t column_fractals = CeilDiv(blocks * per_block, kFractalRows);
  core.Issue(PIPE_MTE1, rows / kFractalRows * blocks * CyclesPerFractal(width, to_b));
  // Transposing 32-bit elements pads to 16 columns, which the vendor does not count as dst's own.
  const Local target = transpose && size == 4 ? core.allocator.WithSlack(dst) : dst;
  uint8_t data[kBlockBytes], poison[kBlockBytes];
  const Bytes filler{data, poison};
  const auto read = [&](int64_t place, int64_t block) {
    const int64_t y = height.At(place / width.Places(), block % taps / width.filter);
    const int64_t x = width.At(place % width.Places(), block % width.filter);
    if (place >= places || x < 0 || y < 0) {
      filler.Fill(kBlockBytes, image.padding & (UINT64_MAX >> (64 - 8 * size)), size);
      if (place >= places) filler.Poison(kBlockBytes);
      return filler;
    }
    const int64_t offset = ((block / taps * h + y) * w + x) * kBlockBytes;
    if (!image.boundary || src.address + offset < image.boundary)
      return core.Read(src, offset, kBlockBytes);
    return core.Read({Memory::kL1, src.type, -1, 0, 0, image.boundary},
                     (src.address + offset) % image.boundary, kBlockBytes);
  };
  for (int64_t block = 0; block < blocks; ++block) {
    // A transposed piece is `per_block` rows of the matrix, which become as many rows of a fractal.
    for (int64_t first = 0; first < rows; first += transpose ? per_block : kFractalRows) {
      const int64_t strip = block * per_block / kFractalRows;
      const int64_t fractal = !transpose ? first / kFractalRows * blocks + block
                              : to_b     ? first / per_block * column_fractals + strip
                                         : strip * rows / per_block + first / per_block;
      const int count = transpose ? per_block : kFractalRows;
      const int64_t offset =
          fractal * kFractalBytes + transpose * (block * per_block % kFractalRows) * kBlockBytes;
      const Bytes to = core.Write(target, offset, count * kBlockBytes);
      if (to_b) core.cube.l0b_is_sparse[(dst.address + offset) / kFractalBytes] = false;
      for (int row = 0; row < count; ++row) {
        const Bytes from = read(first + row < p.mExtension ? p.mStartPt + first + row : places,
                                p.kStartPt / per_block + block);
        if (!transpose) (to + row * kBlockBytes).CopyFrom(from, kBlockBytes);
        for (int i = 0; transpose && i < per_block; ++i)
          (to + (i * kBlockBytes + row * size)).CopyFrom(from + i * size, size);
      }
    }
  }
}

void LoadImage(const Call& call, const Local& dst, const Local& src,
               const AscendC::LoadData3DParamsV2Pro& p) {
  const auto window = [&](int i) -> int64_t { return p.extConfig >> 16 * i & UINT16_MAX; };
  const auto filter = [&](int i) -> int64_t { return p.filterConfig >> 8 * i & UINT8_MAX; };
  LoadImage(call, dst, src,
            ImageParams{{},
                        0,
                        0,
                        p.channelSize,
                        window(0),
                        window(1),
                        window(2),
                        window(3),
                        filter(0),
                        filter(1),
                        filter(2),
                        filter(3),
                        filter(4),
                        filter(5),
                        p.enTranspose,
                        p.enSmallK,
                        p.filterSizeW,
                        p.filterSizeH,
                        p.fMatrixCtrl});
}

void SetImageShape(const Call& call, int64_t height, int64_t width, const uint8_t* pads,
                   AscendC::FmatrixMode mode) {
  Core& core = Enter(call);
  CheckField("l1H", height, 0, INT16_MAX);
  CheckField("l1W", width, 0, INT16_MAX);
  if (mode != AscendC::FmatrixMode::FMATRIX_LEFT)
    Fail(Rule::kField, {"an A2 has only FMATRIX_LEFT"});
  core.cube.image.shape = {{height, width, pads[0], pads[1], pads[2], pads[3]}};
}

void SetImagePadding(const Call& call, uint64_t bits) { Enter(call).cube.image.padding = bits; }

void SetImageBoundary(const Call& call, int64_t address) {
  Core& core = Enter(call);
  if (address)
    CheckField("a boundary other than 0", address, 1024, kCapacity[static_cast<int>(Memory::kL1)]);
  if (address % kBlockBytes)
    Fail(Rule::kAlignment, {"the boundary must be a multiple of 32 bytes"});
  core.cube.image.boundary = address;
}

void SetImageRepeats(const Call& call, int64_t repeats) {
  Core& core = Enter(call);
  CheckField("repeatTime", repeats, 0, UINT8_MAX);
  core.cube.image.repeats = repeats;
}

}  // namespace ascend_ops::sim
