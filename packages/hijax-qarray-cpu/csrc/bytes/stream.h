// Unpacks codes of 2 to 7 bits, one to a byte.
#pragma once

#include "bytes/vector.h"

namespace hijax::HIJAX_ISA::bytes {

// For each width, how to find the 16 codes at the start of a quarter. Each code gets the two bytes
// that hold it, and a factor that moves it to the upper one.
struct StreamTables {
  Byte pairs[8][2][16];
  std::uint16_t factors[8][2][8];

  constexpr StreamTables() : pairs(), factors() {
    for (int bits = 2; bits < 8; ++bits) {
      for (int code = 0; code < 16; ++code) {
        pairs[bits][code % 2][code / 2 * 2] = code * bits / 8;
        pairs[bits][code % 2][code / 2 * 2 + 1] = code * bits / 8 + 1;
        factors[bits][code % 2][code / 2] = 256 >> code * bits % 8;
      }
    }
  }
};
constexpr StreamTables kStreamTables;

// The codes come out with the bits of `flip` flipped.
class Stream {
 public:
  Stream(int bits, Byte flip)
      : bits_(bits), mask_(Bytes{} + Byte((1 << bits) - 1)), flip_(Bytes{} + flip) {
    for (int odd = 0; odd < 2; ++odd) {
      pairs_[odd] = quarters(kStreamTables.pairs[bits % 8][odd], 0);
      factors_[odd] =
          Shorts(quarters(reinterpret_cast<const Byte*>(kStreamTables.factors[bits % 8][odd]), 0));
    }
  }

  // The 16 codes at the start of each quarter.
  HIJAX_INLINE Bytes in_quarters(Bytes packed) const {
    const Shorts even = Shorts(look_up(packed, pairs_[0])) * factors_[0];
    const Shorts odd = Shorts(look_up(packed, pairs_[1])) * factors_[1];
    return finished(Bytes(even >> 8 | (odd & 0xFF00)));
  }

  // kWidth consecutive codes. It may read kWidth bytes.
  HIJAX_INLINE Bytes consecutive(const Byte* p) const {
    return in_quarters(quarters(p, 2 * bits_));
  }

  // Row `row` of kWidth columns that are packed down their rows. It reads only that row's bytes.
  HIJAX_INLINE Bytes below(const Byte* p, Index stride, int row) const {
    const unsigned start = row * bits_, shift = start % 8;
    p += start / 8 * stride;
    const Shorts first = load<Shorts>(p) >> shift;
    if (shift + bits_ <= 8) return finished(Bytes(first));
    const Shorts second = load<Shorts>(p + stride) << (8 - shift);
    const Shorts own = Shorts{} + std::uint16_t((0xFF >> shift) * 0x101);
    return finished(Bytes((first & own) | (second & ~own)));
  }

 private:
  HIJAX_INLINE Bytes finished(Bytes codes) const { return (codes & mask_) ^ flip_; }

  int bits_;
  Bytes mask_, flip_, pairs_[2];
  Shorts factors_[2];
};

// The sign bit of a format's codes, if they have one. Flipping it adds as much to the level.
HIJAX_INLINE Byte sign_bit(const Traits& format) {
  return format.code == Code::kSigned ? 1 << (format.bits - 1) : 0;
}

// Writes `count` integers of under 8 bits as signed bytes, and up to kWidth - 1 more.
inline void unpack_run(const Traits& format, const Byte* p, const Byte* end, Index count,
                       Byte* to) {
  const Byte sign = sign_bit(format);
  const Stream stream(format.bits, sign);
  const Index step = kWidth / 8 * format.bits;
  p = readable(p, (ceil_div(count, kWidth) - 1) * step + kWidth, end, Purpose::kSourceRow);
  for (Index i = 0; i < count; i += kWidth, p += step) store(to + i, stream.consecutive(p) - sign);
}

inline void unpack(const Stored& w, const Region& region, Byte* to, Index stride) {
  const int bits = w.format->bits;
  const Index rows = region.row1 - region.row0, cols = region.col1 - region.col0;
  const Byte sign = sign_bit(*w.format);
  const Stream stream(bits, sign);
  for (Index r = region.row0; r < region.row1; ++r, to += stride) {
    if (w.packing == Packing::kRows) {
      const Byte* pack = w.codes + r / 8 * bits * w.code_stride + region.col0;
      const Index span = (((r % 8 + 1) * bits - 1) / 8) * w.code_stride + round_up(cols, kWidth);
      pack = readable(pack, span, w.codes_end, Purpose::kSourceRow);
      for (Index c = 0; c < cols; c += kWidth) {
        if (r % 8 < bits) prefetch(pack, (rows / 8 * bits + r % 8) * w.code_stride + c);
        store(to + c, stream.below(pack + c, w.code_stride, r % 8) - sign);
      }
      continue;
    }
    const Byte* p = w.codes + r * w.code_stride + region.col0 / 8 * bits;
    for (Index b = 0; b < cols / 8 * bits; b += kCacheLine) prefetch(p, rows * w.code_stride + b);
    if (bits < 8) {
      unpack_run(*w.format, p, w.codes_end, cols, to);
    } else {
      for (Index c = 0; c < cols; ++c) to[c] = p[c] ^ sign ^ 0x80;
    }
  }
}

}  // namespace hijax::HIJAX_ISA::bytes
