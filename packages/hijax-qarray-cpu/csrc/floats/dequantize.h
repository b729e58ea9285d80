// Turns a tile of any weight into floats.
#pragma once

#include "floats/simd.h"

namespace hijax::HIJAX_ISA {

// Rows [row, row + rows) and columns [col, col + cols) of W. `row` is even, `col` is a multiple of
// kStep, and `cols` is at most kTileLong.
struct Tile {
  Index row, rows, col, cols;
};

// The first byte of W[row, col].
HIJAX_INLINE const std::uint8_t* code_at(const Weight& w, Index row, Index col) {
  return w.codes + (row >> (w.packing == Packing::kRows)) * w.code_stride +
         (col >> (w.packing == Packing::kColumns));
}

// Whether the kStep columns of every step share a scale.
HIJAX_INLINE bool steps_share_scales(const Weight& w) {
  return w.block_cols % kStep == 0 || w.block_cols == w.cols;
}

// Walks down the rows of `scale` without dividing.
class ScaleRows {
 public:
  ScaleRows(const Weight& w, Index row)
      : row_(w.scale + row / w.block_rows * w.scale_stride),
        stride_(w.scale_stride),
        size_(w.block_rows),
        left_(w.block_rows - row % w.block_rows) {}

  // The scales of the next row of W.
  HIJAX_INLINE const float* next() {
    if (left_ == 0) {
      row_ += stride_;
      left_ = size_;
    }
    --left_;
    return row_;
  }

 private:
  const float* row_;
  Index stride_, size_, left_;
};

// Applies the scales of one row of a tile, when each step has one scale.
template <bool asymmetric>
class StepScales {
 public:
  StepScales(const Weight& w, const Tile& tile) {
    Index block = tile.col / w.block_cols, end = (block + 1) * w.block_cols;
    for (Index c = 0; c < tile.cols; c += kStep) {
      if (tile.col + c >= end) ++block, end += w.block_cols;
      offsets_[c / kStep] = block * (asymmetric ? 2 : 1);
    }
  }

  HIJAX_INLINE void select(const float* row) { row_ = row; }

  // Scales `count` vectors that start at column `c` of the tile and lie within one step.
  template <int count>
  HIJAX_INLINE void apply(std::size_t c, const Vec* w, float* to) const {
    const float* p = row_ + offsets_[c / kStep];
    const Vec scale = splat(p[0]), zero = splat(asymmetric ? p[1] : 0.0f);
    HIJAX_UNROLL
    for (int v = 0; v < count; ++v)
      store(to + c + v * kLanes, (asymmetric ? w[v] - zero : w[v]) * scale);
  }

 private:
  const float* row_ = nullptr;
  Index offsets_[kTileLong / kStep];
};

// The same for any blocks, by writing out the scale of every column.
template <bool asymmetric>
class ColumnScales {
 public:
  ColumnScales(const Weight& w, const Tile& tile)
      : size_(w.block_cols), first_(tile.col / size_), skip_(tile.col % size_), cols_(tile.cols) {}

  HIJAX_INLINE void select(const float* row) {
    if (row != row_) expand(row_ = row);
  }

  template <int count>
  HIJAX_INLINE void apply(std::size_t c, const Vec* w, float* to) const {
    HIJAX_UNROLL
    for (int v = 0; v < count; ++v, c += kLanes) {
      store(to + c, (asymmetric ? w[v] - load(zero_ + c) : w[v]) * load(scale_ + c));
    }
  }

 private:
  void expand(const float* row) {
    constexpr int kFloats = asymmetric ? 2 : 1;
    const float* p = row + first_ * kFloats;
    if (size_ == 1) {
      for (Index c = 0; c < cols_; ++c) {
        scale_[c] = p[c * kFloats];
        if (asymmetric) zero_[c] = p[c * kFloats + 1];
      }
    } else {
      // A block's last store may run into the next block, which then overwrites it.
      for (Index start = -skip_; start < cols_; start += size_, p += kFloats) {
        for (Index c = max(start, 0); c < min(start + size_, cols_); c += kLanes) {
          store(scale_ + c, splat(p[0]));
          if (asymmetric) store(zero_ + c, splat(p[1]));
        }
      }
    }
    for (Index c = cols_; c % kStep != 0; ++c) scale_[c] = zero_[c] = 0.0f;
  }

  const float* row_ = nullptr;
  Index size_, first_, skip_, cols_;
  alignas(kCacheLine) float scale_[kTileLong + kLanes];
  alignas(kCacheLine) float zero_[kTileLong + kLanes];
};

template <Format format, Packing packing, class Scales>
void dequantize_as(const Weight& w, const Tile tile, float* to, Index stride, Index ahead) {
  constexpr int kRowsPerByte = packing == Packing::kRows ? 2 : 1;
  constexpr int kColsPerByte = packing == Packing::kColumns ? 2 : 1;
  const Decoder<format> decoder(w);
  const Index whole = tile.cols / kStep * kStep, bytes = ceil_div(tile.cols, kColsPerByte);
  const Index code_stride = w.code_stride;
  const std::uint8_t* codes = code_at(w, tile.row, tile.col);
  ScaleRows scale_rows(w, tile.row);
  Scales even(w, tile), odd(w, tile);

  const auto step = [&](const std::uint8_t* p, Index c) __attribute__((always_inline)) {
    Vec values[kStepVecs];
    if constexpr (packing == Packing::kRows) {
      HIJAX_UNROLL
      for (int half = 0; half < kStep; half += 16) {
        decoder.split(p + half, values);
        even.template apply<kStepVecs / 2>(c + half, values, to);
        odd.template apply<kStepVecs / 2>(c + half, values + kStepVecs / 2, to + stride);
      }
    } else {
      decode_step(decoder, p, values);
      even.template apply<kStepVecs>(c, values, to);
    }
  };

  for (Index r = 0; r < tile.rows; r += kRowsPerByte) {
    const float* scales = scale_rows.next();
    even.select(scales);
    if (kRowsPerByte == 2) odd.select(r + 1 < tile.rows ? scale_rows.next() : scales);
    for (Index b = 0; b < bytes; b += kCacheLine) prefetch(codes, ahead + b);
    for (Index c = 0; c < whole; c += kStep) step(codes + std::size_t(c) / kColsPerByte, c);
    if (whole < tile.cols) {
      std::uint8_t padded[kStep] = {};
      std::memcpy(padded, codes + whole / kColsPerByte, bytes - whole / kColsPerByte);
      step(padded, whole);
      for (Index c = tile.cols; c < whole + kStep; ++c)
        to[c] = to[(kRowsPerByte - 1) * stride + c] = 0.0f;
    }
    codes += code_stride;
    to += kRowsPerByte * stride;
  }
}

template <Format format, Packing packing>
auto choose_scales(const Weight& w) {
  if (steps_share_scales(w)) {
    return w.asymmetric ? dequantize_as<format, packing, StepScales<true>>
                        : dequantize_as<format, packing, StepScales<false>>;
  }
  return w.asymmetric ? dequantize_as<format, packing, ColumnScales<true>>
                      : dequantize_as<format, packing, ColumnScales<false>>;
}

template <Format format>
auto choose_packing(const Weight& w) {
  if constexpr (is_byte(format)) {
    return choose_scales<format, Packing::kNone>(w);
  } else {
    return w.packing == Packing::kRows ? choose_scales<format, Packing::kRows>(w)
                                       : choose_scales<format, Packing::kColumns>(w);
  }
}

// Writes the tile to `to`, with `stride` floats between rows, and pads each row with zeros to a
// multiple of kStep. There must be room for an even number of rows. Meanwhile it fetches the codes
// that lie `ahead` bytes further on.
inline void dequantize(const Weight& w, const Tile& tile, float* to, Index stride, Index ahead) {
  const auto choose = [&](auto format) { return choose_packing<decltype(format)::value>(w); };
  with_format(w, choose)(w, tile, to, stride, ahead);
  for (Index r = 0; w.literal && r < tile.rows; ++r) {
    float* row = to + r * stride;
    for (Index c = 0; c < tile.cols; ++c) {
      if (__builtin_fabsf(row[c]) >= w.stored->overflow) {
        row[c] = overflowed(w, tile.row + r, tile.col + c, row[c]);
      }
    }
  }
}

}  // namespace hijax::HIJAX_ISA
