// Products with a few rows of x, for the weights that fused.h takes. Each code is decoded once, and
// multiplies a block of rows whose sums all stay in registers. That takes 32 of them.
#pragma once

#include "floats/fused.h"

namespace hijax::HIJAX_ISA {

constexpr bool kHasBlocks = kRegisters >= 32;
static_assert(!kHasBlocks || kStepVecs == 2, "rows_block needs split to give a vector per row");

// The most rows of x in a block.
constexpr int kBlockRows = 8;
static_assert(kMaxDotBatch <= kBlockRows && kSmallBatch <= 2 * kBlockRows);

// Adds the products of `m` rows of x, from row `i` on, with rows [r, r + rows) of W, which share
// their scales and are at most kStep.
template <Format format, bool asymmetric, int m>
void rows_block(const Weight& weight, const Task& task, Index i, Index r, Index rows) {
  constexpr int kRowsPerByte = is_byte(format) ? 1 : 2;
  constexpr int kVecs = m <= 4 ? 4 : 2;
  constexpr Index kWidth = kVecs * kLanes;
  const Weight w = weight;
  const Task t = task;
  const Decoder<format> decoder(w);
  float x[kStep][m];
  for (int j = 0; j < m; ++j) {
    const float* from = t.x + (i + j) * t.x_stride + (r - t.row0);
    for (Index k = 0; k < rows; ++k) x[k][j] = from[k];
  }
  const float* scales = w.scale + r / w.block_rows * w.scale_stride;
  const std::uint8_t* codes = code_at(w, r, t.col0);
  Lookahead next = after(w, t, codes, ceil_div(rows, kRowsPerByte));
  for (Index c = t.col0; c < t.col1; c += kWidth) {
    const std::uint8_t* p = codes + (c - t.col0);
    prefetch_next_scales(w, scales, c, kWidth);
    const ZeroPoints<kVecs, asymmetric> zeros(w, scales, c);
    Vec sums[m][kVecs] = {};
    for (Index k = 0; k < rows; k += kRowsPerByte, p += w.code_stride) {
      next.advance(kWidth);
      Vec values[kVecs][kRowsPerByte];
      HIJAX_UNROLL
      for (int v = 0; v < kVecs; ++v) {
        if constexpr (is_byte(format)) {
          values[v][0] = decoder.bytes(p + v * kLanes);
        } else {
          decoder.split(p + v * kLanes, values[v]);
        }
        HIJAX_UNROLL
        for (Vec& value : values[v]) value = zeros.steps(value, v);
      }
      HIJAX_UNROLL
      for (int half = 0; half < kRowsPerByte; ++half) {
        HIJAX_UNROLL
        for (int j = 0; j < m; ++j) {
          const Vec left = splat(x[k + half][j]);
          HIJAX_UNROLL
          for (int v = 0; v < kVecs; ++v) sums[j][v] = fma(values[v][half], left, sums[j][v]);
        }
      }
    }
    HIJAX_UNROLL
    for (int j = 0; j < m; ++j) {
      float* out = t.out + (i + j) * t.out_stride + (c - t.col0);
      add_scaled<kVecs, asymmetric>(w, scales, c, sums[j], out);
    }
  }
}

// The task has from 2 to kSmallBatch rows of x, which divide into blocks of at least 2. It has a
// multiple of kChunk columns, and an even number of rows if they are packed.
template <Format format, bool asymmetric>
void blocked_contract_rows(const Weight& w, const Task& t) {
  static constexpr decltype(&rows_block<format, asymmetric, 2>) kBlocks[kBlockRows - 1] = {
      rows_block<format, asymmetric, 2>, rows_block<format, asymmetric, 3>,
      rows_block<format, asymmetric, 4>, rows_block<format, asymmetric, 5>,
      rows_block<format, asymmetric, 6>, rows_block<format, asymmetric, 7>,
      rows_block<format, asymmetric, 8>};
  const Index height = ceil_div(t.m, ceil_div(t.m, kBlockRows));
  for (Index r = t.row0, rows; r < t.row1; r += rows) {
    rows = min(min(kStep, t.row1 - r), w.block_rows - r % w.block_rows);
    for (Index i = 0; i < t.m; i += height) kBlocks[min(height, t.m - i) - 2](w, t, i, r, rows);
  }
}

// The task has `m` rows of x, and a multiple of kStep columns and of kDotRows rows.
template <Format format, bool asymmetric, int m>
void cols_block(const Weight& w, const Task& t) {
  constexpr Index kStepBytes = is_byte(format) ? kStep : kStep / 2;
  constexpr int kRows = m <= 4 ? 4 : 2;
  const Decoder<format> decoder(w);
  const Index stride = w.code_stride, cols = t.col1 - t.col0, x_stride = t.x_stride;
  const ScaleSteps first_step(w.block_cols, t.col0, asymmetric ? 2 : 1);
  ScaleRows scale_rows(w, t.row0);
  for (Index r = t.row0; r < t.row1; r += kRows) {
    const float* scales[kRows];
    for (auto& row : scales) row = scale_rows.next();
    const std::uint8_t* codes = code_at(w, r, t.col0);
    const float* x = t.x;
    ScaleSteps scale_steps = first_step;
    Vec sums[m][kRows] = {};
    for (Index b = 0; b < cols / kStep * kStepBytes; b += kStepBytes, x += kStep) {
      const Index at = scale_steps.next();
      prefetch_next_rows<kStepBytes, kRows>(codes, stride, b);
      prefetch(scales[0], sizeof(float) * kRows * (w.scale_stride + at));
      Vec values[kRows][kStepVecs];
      HIJAX_UNROLL
      for (int j = 0; j < kRows; ++j) {
        decode_step(decoder, codes + j * stride + b, values[j]);
        HIJAX_UNROLL
        for (Vec& value : values[j]) {
          if (asymmetric) value -= splat(scales[j][at + 1]);
          value *= splat(scales[j][at]);
        }
      }
      HIJAX_UNROLL
      for (int v = 0; v < kStepVecs; ++v) {
        HIJAX_UNROLL
        for (int i = 0; i < m; ++i) {
          const Vec left = load(x + i * x_stride + v * kLanes);
          HIJAX_UNROLL
          for (int j = 0; j < kRows; ++j) sums[i][j] = fma(values[j][v], left, sums[i][j]);
        }
      }
    }
    HIJAX_UNROLL
    for (int i = 0; i < m; ++i) {
      HIJAX_UNROLL
      for (int j = 0; j < kRows; ++j) t.out[i * t.out_stride + (r - t.row0) + j] += sum(sums[i][j]);
    }
  }
}

// The task has from 2 to kBlockRows rows of x.
template <Format format, bool asymmetric>
void blocked_contract_cols(const Weight& w, const Task& t) {
  static constexpr Kernel kBlocks[kBlockRows - 1] = {
      cols_block<format, asymmetric, 2>, cols_block<format, asymmetric, 3>,
      cols_block<format, asymmetric, 4>, cols_block<format, asymmetric, 5>,
      cols_block<format, asymmetric, 6>, cols_block<format, asymmetric, 7>,
      cols_block<format, asymmetric, 8>};
  kBlocks[t.m - 2](w, t);
}

}  // namespace hijax::HIJAX_ISA
