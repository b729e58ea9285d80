// Products with any weight: dequantize a tile that fits in cache, then use it for every row of x.
#pragma once

#include "floats/dequantize.h"

namespace hijax::HIJAX_ISA {

constexpr int kPanel = kPanelVecs * kLanes;

// c[rows, vecs * kLanes] += a[rows, depth] b[depth, vecs * kLanes], with the sums in registers.
template <int rows, int vecs>
HIJAX_INLINE void multiply_block(const float* a, Index a_stride, const float* b, Index b_stride,
                                 Index depth, float* c, Index c_stride) {
  Vec sums[rows][vecs];
  HIJAX_UNROLL
  for (int i = 0; i < rows; ++i) {
    prefetch(c + i * c_stride, 0);
    HIJAX_UNROLL
    for (int v = 0; v < vecs; ++v) sums[i][v] = Vec{};
  }
  _Pragma("GCC unroll 4")
  for (Index k = 0; k < depth; ++k, b += b_stride) {
    Vec right[vecs];
    HIJAX_UNROLL
    for (int v = 0; v < vecs; ++v) right[v] = load(b + v * kLanes);
    HIJAX_UNROLL
    for (int i = 0; i < rows; ++i) {
      const Vec left = splat(a[i * a_stride + k]);
      HIJAX_UNROLL
      for (int v = 0; v < vecs; ++v) sums[i][v] = fma(left, right[v], sums[i][v]);
    }
  }
  HIJAX_UNROLL
  for (int i = 0; i < rows; ++i) {
    HIJAX_UNROLL
    for (int v = 0; v < vecs; ++v) {
      float* p = c + i * c_stride + v * kLanes;
      store(p, load(p) + sums[i][v]);
    }
  }
}

// The extra cache line spreads a column of the tile over the cache's sets.
constexpr Index kWideStride = kTileShort + 16;
static_assert(kTileLong * kWideStride <= kScratchFloats);

// out[rows, cols] += x[rows, depth] tile[depth, cols]
template <int rows>
void multiply_rows(const float* x, Index x_stride, const float* tile, Index depth, Index cols,
                   float* out, Index out_stride) {
  // Few rows need a wider block to keep the multipliers busy.
  constexpr int kVecs = rows <= 2 ? 4 : kPanelVecs, kWidth = kVecs * kLanes;
  for (Index c = 0; c < cols; c += kWidth) {
    const bool whole = c + kWidth <= cols;
    float edge[rows * kWidth];
    if (!whole) std::memset(edge, 0, sizeof edge);
    multiply_block<rows, kVecs>(x, x_stride, tile + c, kWideStride, depth, whole ? out + c : edge,
                                whole ? out_stride : kWidth);
    if (whole) continue;
    for (int i = 0; i < rows; ++i) {
      for (Index j = 0; c + j < cols; ++j) out[i * out_stride + c + j] += edge[i * kWidth + j];
    }
  }
}

// The distance in bytes from the codes of one row to those `rows` further down.
HIJAX_INLINE Index bytes_down(const Weight& w, Index rows) {
  return (rows >> (w.packing == Packing::kRows)) * w.code_stride;
}

HIJAX_INLINE Index bytes_across(const Weight& w, Index cols) {
  return cols >> (w.packing == Packing::kColumns);
}

inline void tiled_contract_rows(const Weight& w, const Task& t) {
  static constexpr decltype(&multiply_rows<1>) kMultiply[] = {multiply_rows<1>, multiply_rows<2>,
                                                              multiply_rows<3>, multiply_rows<4>,
                                                              multiply_rows<5>, multiply_rows<6>};
  // A tile that is used only a few times has to stay in the first-level cache.
  const Index depth = t.m <= kSmallBatch ? 32 : kTileLong;
  for (Index r = t.row0; r < t.row1; r += depth) {
    for (Index c = t.col0; c < t.col1; c += kTileShort) {
      const Tile tile{r, min(depth, t.row1 - r), c, min(kTileShort, t.col1 - c)};
      const Index ahead = c + kTileShort < t.col1
                              ? bytes_across(w, kTileShort)
                              : bytes_down(w, depth) - bytes_across(w, c - t.col0);
      dequantize(w, tile, t.scratch, kWideStride, ahead);
      for (Index i = 0, rows; i < t.m; i += rows) {
        const Index left = t.m - i;
        rows = left <= 6 ? left : left < 12 ? left / 2 + left % 2 : 6;
        kMultiply[rows - 1](t.x + i * t.x_stride + (r - t.row0), t.x_stride, t.scratch, tile.rows,
                            tile.cols, t.out + i * t.out_stride + (c - t.col0), t.out_stride);
      }
    }
  }
}

// Contracts the columns for a few rows of x, with the lanes along the contracted axis.
inline void tiled_contract_cols(const Weight& w, const Task& t) {
  constexpr int kRows = 8;
  for (Index r = t.row0; r < t.row1; r += 2 * kRows) {
    for (Index c = t.col0; c < t.col1; c += kTileLong) {
      const Tile tile{r, min(2 * kRows, t.row1 - r), c, min(kTileLong, t.col1 - c)};
      dequantize(w, tile, t.scratch, kTileLong, bytes_down(w, 2 * kRows));
      for (Index i = 0; i < t.m; ++i) {
        const float* x = t.x + i * t.x_stride + (c - t.col0);
        float* out = t.out + i * t.out_stride + (r - t.row0);
        for (Index j0 = 0; j0 < tile.rows; j0 += kRows) {
          Vec sums[kRows] = {};
          for (Index k = 0; k < tile.cols; k += kLanes) {
            HIJAX_UNROLL
            for (int j = 0; j < kRows; ++j) {
              sums[j] = fma(load(x + k), load(t.scratch + (j0 + j) * kTileLong + k), sums[j]);
            }
          }
          HIJAX_UNROLL
          for (int j = 0; j < kRows; ++j) {
            if (j0 + j < tile.rows) out[j0 + j] += sum(sums[j]);
          }
        }
      }
    }
  }
}

// Computes out^T = W x^T in blocks of `rows` rows of W by `vecs` vectors of rows of x.
template <int rows, int vecs>
void transposed_blocks(const Weight& w, const Task& t) {
  static_assert(kMaxTransposedRows % rows == 0 && kMaxBatch % (vecs * kLanes) == 0);
  constexpr Index kWidth = vecs * kLanes;
  const Index n = t.row1 - t.row0, padded_n = round_up(n, rows), panels = ceil_div(t.m, kWidth);
  float* sums = t.scratch + kMaxTransposedRows * kTileLong;  // [panels][padded_n][kWidth]
  std::memset(sums, 0, panels * padded_n * kWidth * sizeof(float));

  // A tile that is used only a few times has to stay in the first-level cache.
  const Index height = panels <= 2 ? 12 : kMaxTransposedRows;
  for (Index r = 0; r < n; r += height) {
    for (Index c = t.col0; c < t.col1; c += kTileLong) {
      const Tile tile{t.row0 + r, min(height, n - r), c, min(kTileLong, t.col1 - c)};
      dequantize(w, tile, t.scratch, kTileLong,
                 height < n ? bytes_down(w, height) : bytes_across(w, kTileLong));
      for (Index p = 0; p < panels; ++p) {
        for (Index j = 0; j < tile.rows; j += rows) {
          multiply_block<rows, vecs>(t.scratch + j * kTileLong, kTileLong,
                                     t.x + p * t.x_stride + (c - t.col0) * kWidth, kWidth,
                                     tile.cols, sums + (p * padded_n + r + j) * kWidth, kWidth);
        }
      }
    }
  }
  for (Index i = 0; i < t.m; ++i) {
    const float* column = sums + i / kWidth * padded_n * kWidth + i % kWidth;
    for (Index j = 0; j < n; ++j) t.out[i * t.out_stride + j] += column[j * kWidth];
  }
}

// Wide panels are faster, unless much of the last one is padding.
inline Index panel_width(Index m) {
  return 8 * round_up(m, kPanel) <= 9 * round_up(m, kLanes) ? kPanel : kLanes;
}

inline void tiled_contract_cols_transposed(const Weight& w, const Task& t) {
  if (t.panel == kPanel) {
    transposed_blocks<6, kPanelVecs>(w, t);
  } else {
    transposed_blocks<12, 1>(w, t);
  }
}

}  // namespace hijax::HIJAX_ISA
