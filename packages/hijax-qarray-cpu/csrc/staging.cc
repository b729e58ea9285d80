#include "staging.h"

#include <algorithm>
#include <cmath>

#include "scratch.h"

namespace hijax {
namespace {

// What unpacking takes off each level, so that it fits in a signed byte.
float lowering(const Stored& w) { return stages_codes(w) && w.high > 127 ? 128 : 0; }

// Writes each scale and then its zero point.
void pair_up(const Stored& w, const ScaleTile& tile, Index count, float* __restrict to) {
  const float* __restrict scales = tile.scale, * __restrict shifts = tile.shift;
  const float lowered = lowering(w);
  if (w.shift_kind != Shift::kOffset) {
    for (Index i = 0; i < count; ++i) {
      to[2 * i] = scales[i], to[2 * i + 1] = (shifts ? shifts[i] : 0) - lowered;
    }
    return;
  }
  // Beside so large a zero point a level is lost in rounding, as it is beside so large an offset.
  // That leaves the offset alone, even if the scale is zero.
  constexpr float kHuge = 0x1p40f;
  for (Index i = 0; i < count; ++i) {
    const bool is_swamped = std::abs(shifts[i]) >= std::abs(scales[i]) * kHuge;
    const float quotient = shifts[i] / scales[i], small = shifts[i] * (1 / kHuge);
    to[2 * i] = is_swamped ? small : scales[i];
    to[2 * i + 1] = -(is_swamped ? kHuge : quotient) - lowered;
  }
}

// Whether a scale is so large that an entry may be infinite in the dtype that W stands for.
bool may_overflow(const Stored& w, const Weight& view, const Region& blocks) {
  if (std::isinf(w.overflow)) return false;
  const float reach = std::max(-w.low, w.high);
  int found = 0;
  for (Index r = blocks.row0; r < blocks.row1; ++r) {
    const Index count = blocks.col1 - blocks.col0, floats = view.asymmetric ? 2 : 1;
    const float* p = displaced(view.scale, r * view.scale_stride + blocks.col0 * floats);
    if (view.asymmetric) {
      for (Index i = 0; i < count; ++i) {
        found |= (reach + std::abs(p[2 * i + 1])) * std::abs(p[2 * i]) >= w.overflow;
      }
    } else {
      for (Index i = 0; i < count; ++i) found |= reach * std::abs(p[i]) >= w.overflow;
    }
  }
  return found;
}

}  // namespace

bool stages_codes(const Stored& w) {
  return w.format->bits != 4 && w.format->code != Code::kFloat &&
         (w.format->bits != 8 || w.format->code == Code::kUnsigned);
}

bool stages_scales(const Stored& w) {
  const bool is_plain = !w.scale.format && w.scale.numbers.type == Numbers::Type::kFloat32;
  const bool has_zero_points = w.shift_kind == Shift::kZeroPoint && w.paired;
  return !is_plain || lowering(w) != 0 || !(w.shift_kind == Shift::kNone || has_zero_points);
}

Weight outline(const Stored& w) {
  const Traits& traits = *w.format;
  Weight view{};
  view.stored = &w;
  if (traits.bits == 4) {
    view.format = traits.code == Code::kSigned ? Format::kInt4 : Format::kTable;
  } else {
    view.format = traits.code == Code::kFloat ? Format::kFloat8 : Format::kInt8;
  }
  view.packing = traits.bits == 4 ? w.packing : Packing::kNone;
  view.rows = w.rows, view.cols = w.cols;
  view.block_rows = w.block_rows, view.block_cols = w.block_cols;
  view.asymmetric = w.shift_kind != Shift::kNone || lowering(w) != 0;
  view.table = w.levels;
  return view;
}

Weight stage(const ByteKernels& kernels, const Stored& w, const Region& region, bool literal) {
  Weight view = outline(w);
  view.codes = w.codes, view.code_stride = w.code_stride;
  if (stages_codes(w)) {
    // An odd number of cache lines keeps the rows out of each other's cache sets.
    const Index stride = round_up(region.col1 - region.col0, kCacheLine) | kCacheLine;
    auto* codes = scratch<std::uint8_t>(Purpose::kCodes, (region.row1 - region.row0) * stride);
    kernels.unpack(w, region, codes, stride);
    view.codes = displaced(codes, -(region.row0 * stride + region.col0));
    view.code_stride = stride;
  }

  const Index floats = view.asymmetric ? 2 : 1;
  const Region blocks{region.row0 / w.block_rows, ceil_div(region.row1, w.block_rows),
                      region.col0 / w.block_cols, ceil_div(region.col1, w.block_cols)};
  if (stages_scales(w)) {
    const ScaleTile tile = kernels.read_scales(w, blocks);
    float* numbers = tile.scale;
    if (view.asymmetric) {
      const Index count = (blocks.row1 - blocks.row0) * tile.stride;
      pair_up(w, tile, count, numbers = scratch<float>(Purpose::kPairs, 2 * count));
    }
    view.scale = displaced(numbers, -(blocks.row0 * tile.stride + blocks.col0) * floats);
    view.scale_stride = tile.stride * floats;
  } else {
    view.scale = static_cast<const float*>(w.scale.numbers.data) + w.first_block * floats;
    view.scale_stride = w.block_stride * floats;
  }
  view.literal = literal || may_overflow(w, view, blocks);
  return view;
}

float overflowed(const Weight& view, Index row, Index col, float value) {
  const Stored& w = *view.stored;
  const float infinite = value * INFINITY;
  if (!w.saturates) return infinite;
  // This is `Coded.rounded_past_range` of hijax-qarray, for float16.
  constexpr float kLargest = 65504, kWidestFit = 1.0701f;
  const Index block = row / w.block_rows * view.scale_stride;
  const float* p = displaced(view.scale, block + col / w.block_cols * (view.asymmetric ? 2 : 1));
  const bool is_integer = w.format->code == Code::kSigned;
  float extent = w.high + (is_integer && w.format->bits < 8 ? 0.499f : 0), step = 1;
  if (view.asymmetric) extent = std::max(w.high - p[1], p[1] - w.low) - is_integer;
  if (!is_integer) {
    step = 0;
    for (int i = 1; i < 1 << w.format->bits && w.levels[i - 1] < w.high; ++i) {
      step = std::max(step, w.levels[i] - w.levels[i - 1]);
    }
  }
  const float scale = std::abs(p[0]), size = std::abs(value);
  const bool fits = extent * scale <= kWidestFit * kLargest &&
                    size - std::min(step * scale, size / 4) <= kLargest;
  return fits ? std::copysign(kLargest, value) : infinite;
}

}  // namespace hijax
