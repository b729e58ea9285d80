// Multiplies kTileRows rows of x by a panel with AMX.
//
// Each group has scales of its own, so its sums leave their tile at once, and vectors add them up.
// Two sets of tiles take turns, so that those additions overlap the next groups' products.
#pragma once

#include "bytes/panel.h"

namespace hijax::HIJAX_ISA::bytes {

// This thread has tiles for groups of 2^log codes while it lives. Tiles 0 and 1 hold sums, 2 and 3
// x, and 4 and 5 W. The intrinsics of GCC 12 do not say which memory they touch, hence assembly.
class Tiles {
 public:
  explicit Tiles(int log) {
    struct alignas(64) {
      Byte palette = 1, unused[15] = {};
      std::uint16_t bytes[16] = {};
      Byte rows[16] = {};
    } shapes;
    for (int set = 0; set < 2; ++set) {
      shapes.rows[set] = kTileRows, shapes.bytes[set] = kWidth;
      shapes.rows[2 + set] = kTileRows, shapes.bytes[2 + set] = 1 << log;
      shapes.rows[4 + set] = 1 << (log - 2), shapes.bytes[4 + set] = kWidth;
    }
    asm volatile("ldtilecfg %0" ::"m"(shapes));
  }
  ~Tiles() { asm volatile("tilerelease"); }

  template <int set>
  static HIJAX_INLINE void multiply(const TileGroup& x, const Bytes* w) {
    asm volatile(
        "tileloadd (%0,%1), %%tmm%c5\n"
        "tileloadd (%2,%3), %%tmm%c6\n"
        "tilezero %%tmm%c4\n"
        "tdpbssd %%tmm%c6, %%tmm%c5, %%tmm%c4" ::"r"(x.codes),
        "r"(kRoundingBlock), "r"(w), "r"(Index{2 * kWidth}), "i"(set), "i"(2 + set), "i"(4 + set)
        : "memory");
  }

  template <int set>
  static HIJAX_INLINE void store(Ints* sums) {
    asm volatile("tilestored %%tmm%c2, (%0,%1)" ::"r"(sums), "r"(Index{kWidth}), "i"(set)
                 : "memory");
  }
};

// With `one_unit`, all the panel's groups have the same scales, which can then wait until the end.
template <bool one_unit>
void multiply_tiles(const Pass& pass, const Byte* rows, float* out, Index out_stride) {
  const auto* const x = reinterpret_cast<const TileGroup*>(rows);
  const Panel& panel = *pass.panel;
  const Index groups = pass.groups, quads = pass.quads, ahead = kTileRows * pass.x_stride;
  const int log = pass.groups_log;
  for (int side = 0; side < 2; ++side, out += kLanes) {
    Floats totals[kTileRows] = {};
    Ints sums[4][kTileRows];
    const auto w = [&](Index g) { return &panel.quads[g * quads][side]; };
    const auto add = [&](Index g) __attribute__((always_inline)) {
      const Floats scales = panel.scales[g >> log][side];
      HIJAX_UNROLL
      for (int i = 0; i < kTileRows; ++i) {
        const Floats sum = to_floats(sums[g & 3][i]);
        totals[i] += (one_unit ? sum : sum * scales) * x[g].scale[i];
      }
      HIJAX_UNROLL
      for (Index b = 0; b < Index{sizeof(TileGroup) / 2}; b += kCacheLine) {
        __builtin_prefetch(displaced(rows, ahead + (2 * g + side) * sizeof(TileGroup) / 2 + b));
      }
    };
    for (int i = 0; i < kTileRows; ++i) __builtin_prefetch(out + i * out_stride, 1);
    Tiles::multiply<0>(x[0], w(0));
    for (Index g = 0; g < groups + 2; g += 2) {
      if (g + 1 < groups) Tiles::multiply<1>(x[g + 1], w(g + 1));
      if (g < groups) Tiles::store<0>(sums[g & 3]);
      if (g > 0) add(g - 2);
      if (g + 2 < groups) Tiles::multiply<0>(x[g + 2], w(g + 2));
      if (g + 1 < groups) Tiles::store<1>(sums[(g + 1) & 3]);
      if (g > 0 && g - 1 < groups) add(g - 1);
    }
    HIJAX_UNROLL
    for (int i = 0; one_unit && i < kTileRows; ++i) totals[i] *= panel.scales[0][side];
    for (Index g = 0; pass.has_offsets && g < groups; ++g) {
      HIJAX_UNROLL
      for (int i = 0; i < kTileRows; ++i) totals[i] += x[g].sum[i] * panel.offsets[g >> log][side];
    }
    HIJAX_UNROLL
    for (int i = 0; i < kTileRows; ++i) {
      float* p = out + i * out_stride;
      store(p, pass.is_first ? totals[i] : totals[i] + load<Floats>(p));
    }
  }
}

}  // namespace hijax::HIJAX_ISA::bytes
