// Products with very few rows of x, for weights whose scales are shared along the contracted axis.
// Codes go from memory to the multiplier without being stored, and scales apply to partial sums.
#pragma once

#include "floats/dequantize.h"
#include "lookahead.h"

namespace hijax::HIJAX_ISA {

// The columns whose sums fused_contract_rows keeps in registers.
constexpr Index kChunk = min(8 * kLanes, kCacheLine);

inline bool can_fuse_rows(const Weight& w) {
  const bool whole_bytes =
      w.packing == Packing::kNone ||
      (w.packing == Packing::kRows && (w.block_rows % 2 == 0 || w.block_rows == w.rows));
  return !w.literal && whole_bytes && w.block_rows >= 8 &&
         (w.block_cols == 1 || w.block_cols == w.cols);
}

inline bool can_fuse_cols(const Weight& w) {
  return !w.literal && w.packing != Packing::kRows && steps_share_scales(w);
}

// Whether x can absorb the factors of split_fast. They make the smallest floats underflow, which
// matters only in a row that has nothing larger.
template <Format format>
bool absorbs_factors(const Task& t, Index k) {
  if (is_byte(format) || Decoder<format>::kLowFactor == 1.0f) return true;
  for (Index i = 0; i < t.m; ++i) {
    const float* x = t.x + i * t.x_stride;
    bool zero = true;
    Index j = 0;
    for (; j < k && __builtin_fabsf(x[j]) < 0x1p-60f; ++j) zero &= x[j] == 0.0f;
    if (j == k && !zero) return false;
  }
  return true;
}

// Reading down a chunk jumps from row to row, which the hardware does not foresee. So a kernel that
// is about to read `rows` rows of the task from `codes` on has this fetch the next ones.
HIJAX_INLINE Lookahead after(const Weight& w, const Task& t, const std::uint8_t* codes, Index rows) {
  return {displaced(codes, rows * w.code_stride), rows, t.col1 - t.col0, w.code_stride};
}

// Fetches the next block's scales for `count` columns.
HIJAX_INLINE void prefetch_next_scales(const Weight& w, const float* scales, Index col,
                                       Index count) {
  if (w.block_rows == w.rows || w.block_cols != 1) return;
  const Index size = sizeof(float) * (w.asymmetric ? 2 : 1);
  for (Index b = col * size; b < (col + count) * size; b += kCacheLine) {
    prefetch(scales, w.scale_stride * sizeof(float) + b);
  }
}

// The zero points of `vecs` vectors of columns from `col` on. They come off each code before it is
// multiplied: taken off a sum, a large x that meets a weight of zero would swamp the other terms.
template <int vecs, bool asymmetric>
class ZeroPoints {
 public:
  HIJAX_INLINE ZeroPoints(const Weight& w, const float* scales, Index col) {
    HIJAX_UNROLL
    for (int v = 0; asymmetric && v < vecs; ++v) {
      Vec scale;
      zeros_[v] = splat(scales[1]);
      if (w.block_cols == 1) load_pairs(scales + 2 * (col + v * kLanes), scale, zeros_[v]);
    }
  }

  HIJAX_INLINE Vec steps(Vec codes, int v) const { return asymmetric ? codes - zeros_[v] : codes; }

 private:
  Vec zeros_[vecs];
};

// out += sums * scale, for `vecs` vectors of columns from `col` on.
template <int vecs, bool asymmetric>
HIJAX_INLINE void add_scaled(const Weight& w, const float* scales, Index col, const Vec* sums,
                             float* out) {
  HIJAX_UNROLL
  for (int v = 0; v < vecs; ++v, col += kLanes, out += kLanes) {
    Vec scale = splat(scales[0]), zero;
    if (w.block_cols == 1 && asymmetric) load_pairs(scales + 2 * col, scale, zero);
    if (w.block_cols == 1 && !asymmetric) scale = load(scales + col);
    store(out, fma(sums[v], scale, load(out)));
  }
}

// The task has a multiple of kChunk columns, and an even number of rows if they are packed.
template <Format format, bool asymmetric>
void fused_contract_rows(const Weight& weight, const Task& task) {
  constexpr int kRowsPerByte = is_byte(format) ? 1 : 2, kVecs = kChunk / kLanes;
  // A zero point can be subtracted only from values that have no factor.
  constexpr bool kFactors = !is_byte(format) && !asymmetric;
  const Weight w = weight;
  const Task t = task;
  const Decoder<format> decoder(w);
  // More rows than the first-level cache has ways would evict each other.
  constexpr Index kRun = 8 * kRowsPerByte;
  for (Index r = t.row0, rows; r < t.row1; r += rows) {
    rows = min(min(kRun, t.row1 - r), w.block_rows - r % w.block_rows);
    const float* scales = w.scale + r / w.block_rows * w.scale_stride;
    for (Index i = 0; i < t.m; ++i) {
      const float* from = t.x + i * t.x_stride + (r - t.row0);
      float x[kRun];
      for (Index k = 0; k < rows; ++k) {
        const float factor = k % 2 ? Decoder<format>::kHighFactor : Decoder<format>::kLowFactor;
        x[k] = kFactors ? from[k] * factor : from[k];
      }
      const std::uint8_t* codes = code_at(w, r, t.col0);
      Lookahead next = after(w, t, codes, ceil_div(rows, kRowsPerByte));
      for (Index c = t.col0; c < t.col1; c += kChunk) {
        const std::uint8_t* p = codes + (c - t.col0);
        prefetch_next_scales(w, scales, c, kChunk);
        const ZeroPoints<kVecs, asymmetric> zeros(w, scales, c);
        Vec sums[kVecs] = {};
        for (Index k = 0; k < rows; k += kRowsPerByte, p += w.code_stride) {
          next.advance(kChunk);
          const Vec even = splat(x[k]);
          if constexpr (is_byte(format)) {
            HIJAX_UNROLL
            for (int v = 0; v < kVecs; ++v) {
              sums[v] = fma(zeros.steps(decoder.bytes(p + v * kLanes), v), even, sums[v]);
            }
          } else {
            constexpr int kHalf = kStepVecs / 2;
            const Vec odd = splat(x[k + 1]);
            HIJAX_UNROLL
            for (int v = 0; v < kVecs; v += kHalf) {
              Vec values[kStepVecs];
              if constexpr (kFactors) {
                decoder.split_fast(p + v * kLanes, values);
              } else {
                decoder.split(p + v * kLanes, values);
              }
              HIJAX_UNROLL
              for (int j = 0; j < kHalf; ++j) {
                sums[v + j] = fma(zeros.steps(values[j], v + j), even, sums[v + j]);
                sums[v + j] = fma(zeros.steps(values[kHalf + j], v + j), odd, sums[v + j]);
              }
            }
          }
        }
        float* out = t.out + i * t.out_stride + (c - t.col0);
        add_scaled<kVecs, asymmetric>(w, scales, c, sums, out);
      }
    }
  }
}

// The rows of W that fused_contract_cols reads side by side.
constexpr int kDotRows = 4;

// Copies x in the order, and with the factors, of split_fast.
template <Format format>
void split_activations(const float* x, Index count, float* to) {
  for (Index k = 0; k < count; k += kStep) {
    HIJAX_UNROLL
    for (int j = 0; j < kStep / 2; j += kLanes) {
      Vec even, odd;
      load_pairs(x + k + 2 * j, even, odd);
      store(to + k + j, even * splat(Decoder<format>::kLowFactor));
      store(to + k + kStep / 2 + j, odd * splat(Decoder<format>::kHighFactor));
    }
  }
}

// Walks along a row of `scale`, one step at a time.
class ScaleSteps {
 public:
  ScaleSteps(Index block, Index start, Index floats)
      : floats_(floats),
        size_(ceil_div(block, kStep)),
        at_(start / block * floats),
        left_(size_ - start % block / kStep) {}

  // The offset of the next step's scale.
  HIJAX_INLINE Index next() {
    const Index at = at_;
    if (--left_ == 0) at_ += floats_, left_ = size_;
    return at;
  }

 private:
  Index floats_, size_, at_, left_;
};

// While `count` rows are read side by side, fetches the next `count` from start to end. `done` and
// `bytes` count one row's bytes before and in the current step.
template <Index bytes, int count = kDotRows>
HIJAX_INLINE void prefetch_next_rows(const std::uint8_t* rows, Index stride, Index done) {
  HIJAX_UNROLL
  for (Index b = 0; b < count * bytes; b += kCacheLine) {
    prefetch(rows, count * (stride + done) + b);
  }
}

// The task has a multiple of kStep columns and of kDotRows rows.
template <Format format, bool asymmetric>
void fused_contract_cols(const Weight& w, const Task& t) {
  constexpr Index kStepBytes = is_byte(format) ? kStep : kStep / 2;
  // A zero point can be subtracted only from values that have no factor.
  constexpr bool kSplit = !is_byte(format) && !asymmetric;
  const Decoder<format> decoder(w);
  const Index stride = w.code_stride, cols = t.col1 - t.col0;
  const ScaleSteps first_step(w.block_cols, t.col0, asymmetric ? 2 : 1);
  for (Index i = 0; kSplit && i < t.m; ++i) {
    split_activations<format>(t.x + i * t.x_stride, cols, t.scratch + i * cols);
  }
  ScaleRows scale_rows(w, t.row0);
  for (Index r = t.row0; r < t.row1; r += kDotRows) {
    const float* scales[kDotRows];
    for (auto& row : scales) row = scale_rows.next();
    const std::uint8_t* codes = code_at(w, r, t.col0);
    for (Index i = 0; i < t.m; ++i) {
      const float* x = kSplit ? t.scratch + i * cols : t.x + i * t.x_stride;
      ScaleSteps scale_steps = first_step;
      Vec sums[kDotRows] = {};
      for (Index b = 0; b < cols / kStep * kStepBytes; b += kStepBytes, x += kStep) {
        const Index at = scale_steps.next();
        prefetch_next_rows<kStepBytes>(codes, stride, b);
        prefetch(scales[0], sizeof(float) * kDotRows * (w.scale_stride + at));
        HIJAX_UNROLL
        for (int j = 0; j < kDotRows; ++j) {
          Vec values[kStepVecs], dot{};
          if constexpr (kSplit) {
            decoder.split_fast(codes + j * stride + b, values);
          } else {
            decode_step(decoder, codes + j * stride + b, values);
          }
          HIJAX_UNROLL
          for (int v = 0; v < kStepVecs; ++v) {
            if (asymmetric) values[v] -= splat(scales[j][at + 1]);
            dot = v == 0 ? values[v] * load(x) : fma(values[v], load(x + v * kLanes), dot);
          }
          sums[j] = fma(dot, splat(scales[j][at]), sums[j]);
        }
      }
      HIJAX_UNROLL
      for (int j = 0; j < kDotRows; ++j) t.out[i * t.out_stride + (r - t.row0) + j] += sum(sums[j]);
    }
  }
}

}  // namespace hijax::HIJAX_ISA
