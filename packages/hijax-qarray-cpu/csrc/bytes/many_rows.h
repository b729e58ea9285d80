// Integer products with many rows of x, one panel of W at a time.
#pragma once

#include "bytes/panel.h"
#include "lookahead.h"
#if defined(HIJAX_AMX)
#include "bytes/tiles.h"
#endif

namespace hijax::HIJAX_ISA::bytes {

// The most rows of x whose sums stay in registers.
#if defined(__AVX512BW__) || defined(__aarch64__)
constexpr int kBlockRows = 6;
#else
constexpr int kBlockRows = 4;
#endif

template <int rows, Span span>
void multiply_block(const Pass& pass, const Byte* x, float* out, Index out_stride) {
  const Index stride = pass.x_stride, groups = pass.groups, quads = pass.quads;
  const int log = pass.groups_log;
  const auto group = [&](int i, Index g) __attribute__((always_inline)) -> const Group& {
    return reinterpret_cast<const Group*>(x + i * stride)[g];
  };
  Floats totals[rows][2];
  HIJAX_UNROLL
  for (int i = 0; i < 2 * rows; ++i) {
    totals[i / 2][i % 2] = Floats{};
    prefetch(out + i / 2 * out_stride + i % 2 * kLanes, 0);
  }
  const Bytes(*w)[2] = pass.panel->quads;
  for (Index g = 0; g < groups; ++g) {
    Ints sums[rows][2];
    HIJAX_UNROLL
    for (int i = 0; i < rows; ++i) sums[i][0] = sums[i][1] = Ints{} + group(i, g).start;
    _Pragma("GCC unroll 1")
    for (Index q = 0; q < quads; q += 4, w += 4) {
      HIJAX_UNROLL
      for (int i = 0; i < rows; ++i) {
        const Group& own = group(i, g);
        const Bytes codes[] = {broadcast(own, q), broadcast(own, q + 1), broadcast(own, q + 2),
                               broadcast(own, q + 3)};
        HIJAX_UNROLL
        for (int v = 0; v < 2; ++v) {
          sums[i][v] = dot<span>(sums[i][v], {w[0][v], w[1][v], w[2][v], w[3][v]}, codes);
        }
      }
    }
    const Floats* scales = pass.panel->scales[g >> log];
    HIJAX_UNROLL
    for (int i = 0; i < 2 * rows; ++i) {
      totals[i / 2][i % 2] += to_floats(sums[i / 2][i % 2]) * group(i / 2, g).scale * scales[i % 2];
    }
  }
  for (Index g = 0; pass.has_offsets && g < groups; ++g) {
    HIJAX_UNROLL
    for (int i = 0; i < 2 * rows; ++i) {
      totals[i / 2][i % 2] += group(i / 2, g).sum * pass.panel->offsets[g >> log][i % 2];
    }
  }
  HIJAX_UNROLL
  for (int i = 0; i < 2 * rows; ++i) {
    float* p = out + i / 2 * out_stride + i % 2 * kLanes;
    store(p, pass.is_first ? totals[i / 2][i % 2] : totals[i / 2][i % 2] + load<Floats>(p));
  }
}

// The kernel for `count` rows.
template <int rows = kBlockRows>
HIJAX_INLINE Block block_for(Index count, Span span) {
  if constexpr (rows > 1) {
    if (count < rows) return block_for<rows - 1>(count, span);
  }
  if constexpr (kSpanMatters) {
    if (span == Span::kSmall) return multiply_block<rows, Span::kSmall>;
    if (span == Span::kNarrow) return multiply_block<rows, Span::kNarrow>;
  }
  return multiply_block<rows, Span::kWide>;
}

// Multiplies every row of the task by a panel for positions [k, k + depth) of the contracted axis,
// whose first `width` results count, and are the task's from `column` on. Meanwhile it has `next`
// fetch as many bytes of codes as the panel was made from.
__attribute__((noinline)) inline void multiply_panel(const Stored& w, const IntegerPlan& plan,
                                                     const IntegerTask& t, const Panel& panel,
                                                     Index k, Index depth, Index column,
                                                     Index width, Lookahead& next) {
  const int log = group_log(plan);
  const bool is_first = k == (plan.contract ? t.region.col0 : t.region.row0);
  Pass pass{&panel,
            ceil_div(depth, Index{1} << log),
            Index{1} << (log - 2),
            plan.unit_log - log,
            w.shift_kind != Shift::kNone,
            is_first,
            plan.row_bytes};
  const bool in_tiles = uses_tiles(plan);
  const Index blocks = ceil_div(t.m, in_tiles ? kTileRows : kBlockRows);
  const Index height = in_tiles ? kTileRows : ceil_div(t.m, blocks);
  const Index pace = ceil_div(kPanelWidth * depth * w.format->bits / 8, blocks);
  const Byte* x = t.x + (k >> log) * (in_tiles ? sizeof(TileGroup) : sizeof(Group));
  for (Index i = 0; i < t.m; i += height, x += height * plan.row_bytes) {
    next.advance(pace);
    const Index rows = min(height, t.m - i);
    Block block = block_for(rows, plan.span);
#if defined(HIJAX_AMX)
    if (in_tiles) block = depth <= unit_of(plan) ? multiply_tiles<true> : multiply_tiles<false>;
#endif
    const bool is_whole = width >= kPanelWidth && (!in_tiles || rows == kTileRows);
    float *out = t.out + i * t.out_stride + column, edge[kTileRows * kPanelWidth];
    pass.is_first = is_first || !is_whole;
    block(pass, x, is_whole ? out : edge, is_whole ? t.out_stride : kPanelWidth);
    for (Index r = 0; !is_whole && r < rows; ++r, out += t.out_stride) {
      for (Index j = 0; j < min(width, kPanelWidth); ++j) {
        out[j] = edge[r * kPanelWidth + j] + (is_first ? 0 : out[j]);
      }
    }
  }
}

// Tiles multiply signed levels, so their panels leave out the bias.
HIJAX_INLINE Bytes for_panel(const IntegerPlan& plan, Bytes quad) {
  const Byte bias = uses_tiles(plan) ? plan.bias : 0;
  return quad - bias;
}

// How deep the panel that starts at `k` is. Only a panel's first unit may have begun before it, and
// then it is the only one.
HIJAX_INLINE Index panel_depth(const IntegerPlan& plan, Index k, Index end, Index most) {
  const Index begun = k & (unit_of(plan) - 1);
  return min(min(most, end - k), begun ? unit_of(plan) - begun : most);
}

// Gives each of kLanes rows of numbers a lane, for `count` columns and up to 3 more.
HIJAX_INLINE void transpose_numbers(const float* p, Index stride, Index count, Floats (*to)[2],
                                    int side) {
  for (Index u = 0; u < count; u += 4) {
    Bytes v[4];
    load_rows(reinterpret_cast<const Byte*>(p + u), stride * sizeof(float), v);
    transpose_lanes(v);
    HIJAX_UNROLL
    for (int i = 0; i < 4; ++i) to[u + i][side] = Floats(v[i]);
  }
}

// Contracts whole rows of W.
template <Codes codes>
void panels_across(const Stored& w, const IntegerPlan plan, const IntegerTask& t) {
  const Decoder<codes> decoder(w, plan);
  const Index stride = w.code_stride, bits = decoder.bits(), units = units_in(plan, w.cols);
  const Index span = (kPanelWidth - 1) * stride + (ceil_div(w.cols, 32) - 1) * 4 * bits + 32;
  Panel& panel = *scratch<Panel>(Purpose::kTile, 1);
  for (Index r = t.region.row0; r < t.region.row1; r += kPanelWidth) {
    const Index width = min(kPanelWidth, t.region.row1 - r);
    const ScaleTile tile =
        read_affine(w, {r, r + width, 0, units}, 1, unit_of(plan), (kPanelWidth - width) * units);
    const Byte* rows = readable(w.codes + r * stride, span, w.codes_end, Purpose::kCodes);
    Lookahead next(displaced(w.codes, (r + kPanelWidth) * stride), kPanelWidth, stride, stride);
    for (Index k = 0, depth; k < w.cols; k += depth) {
      depth = panel_depth(plan, k, w.cols, kPanelDepth);
      for (int side = 0; side < 2; ++side) {
        const Byte* p = rows + side * kLanes * stride + k / 8 * bits;
        for (Index q = 0; 4 * q < depth; q += 8, p += 4 * bits) {
          Bytes quads[8];
          decoder.across(p, stride, quads);
          HIJAX_UNROLL
          for (int j = 0; j < 8; ++j) panel.quads[q + j][side] = for_panel(plan, quads[j]);
        }
        const Index at = side * kLanes * units + (k >> plan.unit_log),
                    count = units_in(plan, depth);
        transpose_numbers(tile.scale + at, units, count, panel.scales, side);
        if (tile.shift) transpose_numbers(tile.shift + at, units, count, panel.offsets, side);
      }
      multiply_panel(w, plan, t, panel, k, depth, r - t.region.row0, width, next);
    }
  }
}

// Contracts columns of W.
template <Codes codes>
void panels_down(const Stored& w, const IntegerPlan plan, const IntegerTask& t) {
  const Decoder<codes> decoder(w, plan);
  const Region region = t.region;
  const Index stride = w.code_stride, bits = decoder.bits();
  const Index cols = region.col1 - region.col0, padded = round_up(cols, kWidth);
  // What a wide task fetches ahead must fit in the second-level cache.
  const Index most = cols > 4 * kWidth ? kPanelDepth / 4 : kPanelDepth;
  Panel* const panels = scratch<Panel>(Purpose::kTile, 2);
  for (Index k = region.row0, depth; k < region.row1; k += depth) {
    depth = panel_depth(plan, k, region.row1, most);
    const Index unit = k >> plan.unit_log, units = units_in(plan, depth);
    const ScaleTile tile =
        read_affine(w, {unit, unit + units, region.col0, region.col1}, unit_of(plan), 1, kWidth);
    const Index byte_rows = round_up(depth, kRoundingBlock) / 8 * bits;
    const Byte* const first = w.codes + k / 8 * bits * stride + region.col0;
    Lookahead next(displaced(first, byte_rows * stride), byte_rows, padded, stride);
    const Byte* rows =
        readable(first, (byte_rows - 1) * stride + padded, w.codes_end, Purpose::kCodes);
    for (Index c = 0; c < cols; c += kWidth) {
      for (Index b = 0, q = 0; b < byte_rows; b += bits, q += 2) {
        Bytes quads[2][4];
        decoder.down(rows + b * stride + c, stride, quads);
        HIJAX_UNROLL
        for (int v = 0; v < 8; ++v) {
          panels[v % 4 / 2].quads[q + v / 4][v % 2] = for_panel(plan, quads[v / 4][v % 4]);
        }
      }
      for (Index n = c; n < min(c + kWidth, cols); n += kPanelWidth) {
        Panel& panel = panels[n != c];
        for (Index u = 0; u < units; ++u) {
          std::memcpy(panel.scales[u], tile.scale + u * cols + n, sizeof panel.scales[u]);
          if (tile.shift)
            std::memcpy(panel.offsets[u], tile.shift + u * cols + n, sizeof panel.offsets[u]);
        }
        multiply_panel(w, plan, t, panel, k, depth, n, cols - n, next);
      }
    }
  }
}

}  // namespace hijax::HIJAX_ISA::bytes
