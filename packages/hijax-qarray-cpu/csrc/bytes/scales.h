// Reads scales, zero points and offsets as floats, however they are stored.
#pragma once

#include "bytes/stream.h"

namespace hijax::HIJAX_ISA::bytes {

// Every buffer of floats here has room for this many more, so that loops need no tails.
constexpr Index kSlack = 2 * kLanes;

// Tasks come in order, so the numbers after these are fetched meanwhile.
HIJAX_INLINE void prefetch_following(const void* p, Index bytes) {
  for (Index b = 0; b < min(bytes, 4096); b += kCacheLine) prefetch(p, bytes + b);
}

template <class T, class Convert>
HIJAX_INLINE void convert(const void* data, Index first, Index count, float* __restrict to,
                          Convert f) {
  const T* __restrict from = static_cast<const T*>(data) + first;
  prefetch_following(from, count * sizeof(T));
  for (Index i = 0; i < count; ++i) to[i] = f(from[i]);
}

HIJAX_INLINE float from_bits(std::uint32_t bits) { return load<float>(&bits); }

inline void read_numbers(const Numbers& numbers, Index first, Index count, float* to) {
  const auto same = [](auto x) { return x; };
  switch (numbers.type) {
    case Numbers::Type::kFloat32:
      return convert<float>(numbers.data, first, count, to, same);
    case Numbers::Type::kInt8:
      return convert<std::int8_t>(numbers.data, first, count, to, same);
    case Numbers::Type::kUint8:
      return convert<Byte>(numbers.data, first, count, to, same);
    case Numbers::Type::kInt16:
      return convert<std::int16_t>(numbers.data, first, count, to, same);
    case Numbers::Type::kBfloat16:
      return convert<std::uint16_t>(numbers.data, first, count, to,
                                    [](std::uint32_t x) { return from_bits(x << 16); });
    case Numbers::Type::kE8M0:
      return convert<Byte>(numbers.data, first, count, to, [](std::uint32_t x) {
        return from_bits(x << 23 | (x == 0 || x == 255 ? 1u << 22 : 0u));
      });
    case Numbers::Type::kFloat16: {
      const auto* from = static_cast<const std::uint16_t*>(numbers.data) + first;
      prefetch_following(from, 2 * count);
      Index i = 0;
      for (; i + kLanes <= count; i += kLanes) store(to + i, halves(from + i));
      if (i < count && i > 0) return store(to + count - kLanes, halves(from + count - kLanes));
      std::uint16_t rest[kLanes] = {};
      for (Index j = i; j < count; ++j) rest[j] = from[j];
      if (i < count) store(to, halves(rest));
    }
  }
}

inline void read_levels(const Part& part, Index first, Index count, float* __restrict to) {
  const Traits& format = *part.format;
  Numbers codes{format.code == Code::kSigned ? Numbers::Type::kInt8 : Numbers::Type::kUint8,
                part.codes};
  if (format.bits < 8) {
    const Byte* packs = part.codes + first / 8 * format.bits;
    Byte* loose = scratch<Byte>(Purpose::kInnerCodes, count + 8 + kWidth);
    prefetch_following(packs, count / 8 * format.bits);
    first %= 8;
    unpack_run(format, packs, part.codes_end, first + count, loose);
    codes.data = loose;
  }
  if (!part.levels) return read_numbers(codes, first, count, to);
  convert<Byte>(codes.data, first, count, to, [levels = part.levels](Byte x) { return levels[x]; });
}

inline void read_part(const Part& part, Index first, Index count, float* to) {
  if (!part.format) return read_numbers(part.numbers, first, count, to);
  read_levels(part, first, count, to);
  const Index block = part.block, step = part.offsets ? 2 : 1;
  const Index skip = first % block, blocks = ceil_div(skip + count, block);
  float* inner = scratch<float>(Purpose::kInnerScales, blocks * step + kSlack);
  read_numbers(part.numbers, first / block * step, blocks * step, inner);
  if (!part.offsets && block <= 64 && (block & (block - 1)) == 0) {
    const int log = __builtin_ctzll(block);
    const Ints which = (lane_numbers() + std::int32_t(skip % min(block, kLanes))) >> log;
    if (block <= kLanes || skip % kLanes == 0) {
      for (Index i = 0; i < count; i += kLanes) {
        const Floats scales = permute(load<Floats>(inner + ((skip + i) >> log)), which);
        store(to + i, load<Floats>(to + i) * scales);
      }
      return;
    }
  }
  for (Index b = 0, i = 0; b < blocks; ++b) {
    const float scale = inner[b * step], offset = part.offsets ? inner[b * step + 1] : 0.0f;
    for (const Index end = min(count, (b + 1) * block - skip); i < end; ++i) {
      to[i] = to[i] * scale + offset;
    }
  }
}

// `count` blocks from block `first` on, in row-major order.
inline void read_blocks(const Stored& w, Index first, Index count, float* __restrict scale,
                        float* __restrict shift) {
  if (!w.paired) {
    read_part(w.scale, first, count, scale);
    if (shift) read_part(w.shift, first, count, shift);
    return;
  }
  float* __restrict pairs = scratch<float>(Purpose::kPairs, 2 * count + kSlack);
  read_part(w.scale, 2 * first, 2 * count, pairs);
  for (Index i = 0; i < count; ++i) scale[i] = pairs[2 * i], shift[i] = pairs[2 * i + 1];
}

// Room for `count` numbers of each kind, in rows of `stride`.
HIJAX_INLINE ScaleTile room_for(const Stored& w, Index count, Index stride) {
  const bool is_shifted = w.shift_kind != Shift::kNone;
  return {scratch<float>(Purpose::kScales, count + kSlack),
          is_shifted ? scratch<float>(Purpose::kShifts, count + kSlack) : nullptr, stride};
}

// Writes the numbers for a region of W that is cut into units of `unit_rows` by `unit_cols`, each of
// which lies in one block. The region counts units. After them come `spare` zeros.
inline void read_units(const Stored& w, const Region& units, Index unit_rows, Index unit_cols,
                       Index spare, const ScaleTile& tile) {
  const Index rows = units.row1 - units.row0, cols = units.col1 - units.col0;
  const Index size = rows * cols + spare + kSlack;
  float* const parts[] = {tile.scale, tile.shift};

  const bool same_cols = unit_cols >= w.block_cols;
  if (same_cols && unit_rows >= w.block_rows && cols == w.block_stride) {
    read_blocks(w, w.first_block + units.row0 * cols, rows * cols, tile.scale, tile.shift);
  } else {
    const Index col0 = units.col0 * unit_cols / w.block_cols;
    const Index count = (units.col1 - 1) * unit_cols / w.block_cols + 1 - col0;
    for (Index r = 0; r < rows; ++r) {
      const Index row = (units.row0 + r) * unit_rows / w.block_rows;
      read_blocks(w, w.first_block + row * w.block_stride + col0, count, tile.scale + r * cols,
                  tile.shift ? tile.shift + r * cols : nullptr);
      for (float* part : parts) {
        if (same_cols || !part) continue;
        // Each number is repeated in place, so the last comes first.
        const Index times = ceil_div(w.block_cols, unit_cols), skip = units.col0 - col0 * times;
        for (Index b = count - 1; b >= 0; --b) {
          const float value = part[r * cols + b];
          const Index end = min(cols, (b + 1) * times - skip);
          for (Index c = max(0, b * times - skip); c < end; ++c) part[r * cols + c] = value;
        }
      }
    }
  }
  for (float* part : parts) {
    for (Index i = rows * cols; part && i < size - kLanes; i += kLanes) store(part + i, Floats{});
  }
}

HIJAX_INLINE ScaleTile room_for(const Stored& w, const Region& units, Index spare) {
  const Index cols = units.col1 - units.col0;
  return room_for(w, (units.row1 - units.row0) * cols + spare, cols);
}

inline ScaleTile read_scales(const Stored& w, const Region& blocks) {
  const ScaleTile tile = room_for(w, blocks, 0);
  read_units(w, blocks, w.block_rows, w.block_cols, 0, tile);
  return tile;
}

// For an integer kernel: zero points become offsets, and the scale of a group that might overflow
// the weight's dtype becomes NaN.
inline void read_affine(const Stored& w, const Region& units, Index unit_rows, Index unit_cols,
                        Index spare, const ScaleTile& tile) {
  read_units(w, units, unit_rows, unit_cols, spare, tile);
  const Index count = (units.row1 - units.row0) * tile.stride;
  float* __restrict scale = tile.scale, * __restrict shift = tile.shift;
  if (w.shift_kind == Shift::kZeroPoint) {
    for (Index i = 0; i < count; ++i) shift[i] *= -scale[i];
  }
  if (const float limit = w.overflow; limit < __builtin_inff()) {
    const float reach = w.high > -w.low ? w.high : -w.low;
    for (Index i = 0; i < count; i += kLanes) {
      const auto size = [](const float* p) { return Floats(load<Ints>(p) & 0x7FFFFFFF); };
      const Floats bound = size(scale + i) * reach + (shift ? size(shift + i) : Floats{});
      store(scale + i, load<Ints>(scale + i) | (bound >= limit));
    }
  }
}

inline ScaleTile read_affine(const Stored& w, const Region& units, Index unit_rows, Index unit_cols,
                             Index spare) {
  const ScaleTile tile = room_for(w, units, spare);
  read_affine(w, units, unit_rows, unit_cols, spare, tile);
  return tile;
}

}  // namespace hijax::HIJAX_ISA::bytes
