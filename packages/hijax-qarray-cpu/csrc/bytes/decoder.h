// Turns stored codes into the bytes that `dot` multiplies: each level plus the plan's bias.
//
// A *quad* is a vector with four levels in each lane, all for the same result. The low nibbles of
// four bytes make one quad and the high nibbles the next, so x is arranged to match.
#pragma once

#include "bytes/split.h"
#include "bytes/stream.h"

namespace hijax::HIJAX_ISA::bytes {

using Codes = IntegerPlan::Codes;

constexpr bool are_nibbles(Codes codes) {
  return codes == Codes::kNibbles || codes == Codes::kNibbleTable;
}

// The vectors of levels in a step along a row.
constexpr int vectors_along(Codes codes) { return codes == Codes::kBytes ? 1 : 2; }

// Transposes the 4 x 4 lanes that the vectors have in each quarter.
HIJAX_INLINE void transpose_lanes(Bytes* v) {
  zip<32>(v[0], v[1]), zip<32>(v[2], v[3]);
  zip<64>(v[0], v[2]), zip<64>(v[1], v[3]);
  const Bytes second = v[2];
  v[2] = v[1], v[1] = second;
}

// From four rows of kWidth bytes to four vectors in which a lane holds a column.
HIJAX_INLINE void transpose_bytes(Bytes* v) {
  if constexpr (kWidth > 16) {
    const Ints order = lane_numbers() % 4 * (kLanes / 4) + lane_numbers() / 4;
    HIJAX_UNROLL
    for (int i = 0; i < 4; ++i) v[i] = Bytes(permute(Floats(v[i]), order));
  }
  zip<8>(v[0], v[1]), zip<8>(v[2], v[3]);
  zip<16>(v[0], v[2]), zip<16>(v[1], v[3]);
  const Bytes second = v[2];
  v[2] = v[1], v[1] = second;
}

// The first 16 bytes of each of kLanes rows, of which `transpose_lanes` then gives a row to a lane.
HIJAX_INLINE void load_rows(const Byte* p, Index stride, Bytes* v) {
  HIJAX_UNROLL
  for (int i = 0; i < 4; ++i) v[i] = quarters(p + i * stride, 4 * stride);
}

template <Codes codes>
class Decoder {
 public:
  // The vectors of levels that `decode` makes of one.
  static constexpr int kVectors = are_nibbles(codes) ? 2 : 1;

  Decoder(const Stored& w, const IntegerPlan& plan)
      : bits_(w.format->bits),
        flip_(Bytes{} + Byte(plan.flip * (codes == Codes::kNibbles ? 0x11 : 1))),
        table_(quarters(plan.table, 0)),
        stream_(bits_, plan.flip),
        split_(bits_, plan.flip) {}

  HIJAX_INLINE Index bits() const {
    return codes == Codes::kStream ? bits_ : codes == Codes::kBytes ? 8 : 4;
  }

  // A step along a row. Codes under 8 bits give the even levels and then the odd ones.
  template <Span span>
  HIJAX_INLINE void along(const Byte* p, Bytes* levels) const {
    if constexpr (codes == Codes::kStream) {
      split_.consecutive<span>(p, levels);
    } else {
      decode(load<Bytes>(p), levels[0], levels[kVectors - 1]);
    }
  }

  // The 8 quads of 32 columns of kLanes rows. It may read 32 bytes of each.
  HIJAX_INLINE void across(const Byte* p, Index stride, Bytes* quads) const {
    HIJAX_UNROLL
    for (int half = 0; half < 2 / kVectors; ++half) {
      Bytes v[4];
      load_rows(p + half * 2 * bits(), stride, v);
      HIJAX_UNROLL
      for (int i = 0; codes == Codes::kStream && i < 4; ++i) v[i] = stream_.in_quarters(v[i]);
      transpose_lanes(v);
      HIJAX_UNROLL
      for (int i = 0; i < 4; ++i) {
        Bytes* to = quads + 4 * half + kVectors * i;
        decode(v[i], to[0], to[kVectors - 1]);
      }
    }
  }

  // Two quads for each of four vectors of columns, from 8 rows.
  HIJAX_INLINE void down(const Byte* p, Index stride, Bytes (*quads)[4]) const {
    HIJAX_UNROLL
    for (int half = 0; half < 2 / kVectors; ++half) {
      Bytes v[4];
      HIJAX_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int row = 4 * half + i;
        v[i] =
            codes == Codes::kStream ? stream_.below(p, stride, row) : load<Bytes>(p + row * stride);
      }
      transpose_bytes(v);
      HIJAX_UNROLL
      for (int i = 0; i < 4; ++i) decode(v[i], quads[half][i], quads[half + kVectors - 1][i]);
    }
  }

 private:
  // Only nibbles write `high`. A stream has been decoded already.
  HIJAX_INLINE void decode(Bytes packed, Bytes& low, Bytes& high) const {
    if constexpr (are_nibbles(codes)) {
      if (codes == Codes::kNibbles) packed ^= flip_;
      const Bytes even = packed & 15, odd = Bytes(Shorts(packed) >> 4) & 15;
      low = codes == Codes::kNibbles ? even : look_up(table_, even);
      high = codes == Codes::kNibbles ? odd : look_up(table_, odd);
    } else {
      low = codes == Codes::kBytes ? packed ^ flip_ : packed;
    }
  }

  int bits_;
  Bytes flip_, table_;
  Stream stream_;
  Split split_;
};

}  // namespace hijax::HIJAX_ISA::bytes
