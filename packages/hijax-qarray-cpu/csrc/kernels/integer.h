// Products of a few rows of int8 activations with int8 or int4 weights, summed exactly in integers
// over each step. AVX-512 machines run this AVX2 code too.
//
// The multiply-add of bytes takes one unsigned operand, and saturates at 16 bits. An int4 code plus
// 8 is unsigned and too small to saturate, and 8 times the sum of x is subtracted afterwards. An
// int8 code could saturate, so it is widened to 16 bits first.
#pragma once

#include "kernels/fused.h"

namespace hijax::HIJAX_ISA {

// Tasks have a multiple of this many columns.
constexpr Index kIntegerCols = 2 * kStep;

#if defined(__AVX2__)

HIJAX_INLINE __m128i load_16(const void* p) {
  return _mm_loadu_si128(static_cast<const __m128i*>(p));
}
HIJAX_INLINE __m256i load_32(const void* p) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(p));
}

// Row i of the task's x, and its scales.
HIJAX_INLINE const std::int8_t* integer_row(const Task& t, Index i) {
  return static_cast<const std::int8_t*>(t.source->data) + (t.source_row + i) * t.source->k;
}
HIJAX_INLINE const float* integer_row_scales(const Task& t, Index i) {
  return t.source->scale + (t.source_row + i) * ceil_div(t.source->k, t.source->block);
}

// For each 16-bit lane, the products of its four codes, each plus 8, with the bytes of `for_low`
// and `for_high`.
HIJAX_INLINE __m256i multiply_nibbles(__m256i bytes, __m256i for_low, __m256i for_high) {
  const __m256i mask = _mm256_set1_epi8(15);
  const __m256i biased = _mm256_xor_si256(bytes, _mm256_set1_epi8(static_cast<char>(0x88)));
  const __m256i low = _mm256_and_si256(biased, mask);
  const __m256i high = _mm256_and_si256(_mm256_srli_epi16(biased, 4), mask);
  return _mm256_add_epi16(_mm256_maddubs_epi16(low, for_low), _mm256_maddubs_epi16(high, for_high));
}

// One step of x, arranged for the rows of W that it multiplies.
template <Format format>
class RowStep;

template <>
class RowStep<Format::kInt8> {
 public:
  static constexpr Index kByteRows = kStep;

  explicit RowStep(const std::int8_t* x) {
    for (int k = 0; k < kStep; k += 2) {
      pairs_[k / 2] = _mm256_unpacklo_epi16(_mm256_set1_epi16(x[k]), _mm256_set1_epi16(x[k + 1]));
    }
  }

  // Sums kIntegerCols columns.
  HIJAX_INLINE void multiply(const std::uint8_t* p, Index stride, Lookahead& next,
                             __m256i* sums) const {
    HIJAX_UNROLL
    for (int v = 0; v < 8; ++v) sums[v] = _mm256_setzero_si256();
    _Pragma("GCC unroll 1")
    for (int k = 0; k < kStep / 2; ++k, p += 2 * stride) {
      next.advance(kIntegerCols);
      next.advance(kIntegerCols);
      HIJAX_UNROLL
      for (int v = 0; v < 8; v += 2) {
        const __m128i a = load_16(p + 8 * v), b = load_16(p + stride + 8 * v);
        const __m256i first = _mm256_cvtepi8_epi16(_mm_unpacklo_epi8(a, b));
        const __m256i second = _mm256_cvtepi8_epi16(_mm_unpackhi_epi8(a, b));
        sums[v] = _mm256_add_epi32(sums[v], _mm256_madd_epi16(first, pairs_[k]));
        sums[v + 1] = _mm256_add_epi32(sums[v + 1], _mm256_madd_epi16(second, pairs_[k]));
      }
    }
  }

 private:
  __m256i pairs_[kStep / 2];
};

template <>
class RowStep<Format::kInt4> {
 public:
  static constexpr Index kByteRows = kStep / 2;

  explicit RowStep(const std::int8_t* x) {
    for (int k = 0; k < kStep; k += 4) {
      low_[k / 4] = _mm256_unpacklo_epi8(_mm256_set1_epi8(x[k]), _mm256_set1_epi8(x[k + 2]));
      high_[k / 4] = _mm256_unpacklo_epi8(_mm256_set1_epi8(x[k + 1]), _mm256_set1_epi8(x[k + 3]));
    }
    // A step's sum lies in [-32512, 32768]. One less fits in 16 bits, whatever wraps on the way.
    int start = -1;
    for (int k = 0; k < kStep; ++k) start -= 8 * x[k];
    start_ = _mm256_set1_epi16(static_cast<std::int16_t>(start));
  }

  HIJAX_INLINE void multiply(const std::uint8_t* p, Index stride, Lookahead& next,
                             __m256i* sums) const {
    __m256i narrow[4] = {start_, start_, start_, start_};
    _Pragma("GCC unroll 1")
    for (int k = 0; k < kStep / 4; ++k, p += 2 * stride) {
      next.advance(kIntegerCols);
      next.advance(kIntegerCols);
      HIJAX_UNROLL
      for (int v = 0; v < 4; v += 2) {
        const __m256i a = load_32(p + 16 * v), b = load_32(p + stride + 16 * v);
        const __m256i first = multiply_nibbles(_mm256_unpacklo_epi8(a, b), low_[k], high_[k]);
        const __m256i second = multiply_nibbles(_mm256_unpackhi_epi8(a, b), low_[k], high_[k]);
        narrow[v] = _mm256_add_epi16(narrow[v], first);
        narrow[v + 1] = _mm256_add_epi16(narrow[v + 1], second);
      }
    }
    HIJAX_UNROLL
    for (int v = 0; v < 8; ++v) {
      // Unpacking left columns 0-7 and 16-23 in one register, and 8-15 and 24-31 in the next.
      const __m256i both = narrow[v / 4 * 2 + v % 2];
      const __m128i half = v & 2 ? _mm256_extracti128_si256(both, 1) : _mm256_castsi256_si128(both);
      sums[v] = _mm256_add_epi32(_mm256_cvtepi16_epi32(half), _mm256_set1_epi32(1));
    }
  }

 private:
  __m256i low_[kStep / 4], high_[kStep / 4], start_;
};

// The task has a multiple of kStep rows.
template <Format format>
void integer_contract_rows(const Weight& w, const Task& t) {
  const bool shared = w.block_cols != 1;
  const Index stride = w.code_stride;
  for (Index r = t.row0; r < t.row1; r += kStep) {
    const float* scales = w.scale + r / w.block_rows * w.scale_stride;
    for (Index i = 0; i < t.m; ++i) {
      const RowStep<format> step(integer_row(t, i) + r);
      const __m256 x_scale = _mm256_set1_ps(integer_row_scales(t, i)[r / t.source->block]);
      float* out = t.out + i * t.out_stride;
      Lookahead next(code_at(w, r, t.col0), step.kByteRows * stride, t.col1 - t.col0, stride);
      for (Index c = t.col0; c < t.col1; c += kIntegerCols) {
        __m256i sums[8];
        prefetch_next_scales(w, scales, c, kIntegerCols);
        step.multiply(code_at(w, r, c), stride, next, sums);
        HIJAX_UNROLL
        for (int v = 0; v < 8; ++v, out += 8) {
          const __m256 scale =
              shared ? _mm256_set1_ps(*scales) : _mm256_loadu_ps(scales + c + 8 * v);
          const __m256 dot = _mm256_cvtepi32_ps(sums[v]) * x_scale;
          _mm256_storeu_ps(out, _mm256_fmadd_ps(dot, scale, _mm256_loadu_ps(out)));
        }
      }
    }
  }
}

// Two steps of x, arranged for the columns of W that they multiply. `multiply` leaves partial sums
// of the first step in the lower half of its result, and of the second in the upper half.
template <Format format>
class ColumnSteps;

template <>
class ColumnSteps<Format::kInt8> {
 public:
  static constexpr Index kBytes = 2 * kStep;

  explicit ColumnSteps(const std::int8_t* x) {
    for (int v = 0; v < 4; ++v) x_[v] = _mm256_cvtepi8_epi16(load_16(x + 16 * v));
  }

  HIJAX_INLINE __m256i multiply(const std::uint8_t* p) const {
    __m256i parts[4];
    HIJAX_UNROLL
    for (int v = 0; v < 4; ++v) {
      parts[v] = _mm256_madd_epi16(_mm256_cvtepi8_epi16(load_16(p + 16 * v)), x_[v]);
    }
    const __m256i first = _mm256_add_epi32(parts[0], parts[1]);
    const __m256i second = _mm256_add_epi32(parts[2], parts[3]);
    return _mm256_add_epi32(_mm256_blend_epi32(first, second, 0xF0),
                            _mm256_permute2x128_si256(first, second, 0x21));
  }

 private:
  __m256i x_[4];
};

template <>
class ColumnSteps<Format::kInt4> {
 public:
  static constexpr Index kBytes = kStep;

  explicit ColumnSteps(const std::int8_t* x) {
    std::int8_t even[kStep], odd[kStep];
    for (int k = 0; k < kStep; ++k) even[k] = x[2 * k], odd[k] = x[2 * k + 1];
    even_ = load_32(even);
    odd_ = load_32(odd);
    bias_ = multiply_nibbles(_mm256_setzero_si256(), even_, odd_);
  }

  HIJAX_INLINE __m256i multiply(const std::uint8_t* p) const {
    const __m256i sums = _mm256_sub_epi16(multiply_nibbles(load_32(p), even_, odd_), bias_);
    return _mm256_madd_epi16(sums, _mm256_set1_epi16(1));
  }

 private:
  __m256i even_, odd_, bias_;
};

HIJAX_INLINE __m256 halves(float lower, float upper) {
  return _mm256_blend_ps(_mm256_set1_ps(lower), _mm256_set1_ps(upper), 0xF0);
}

// The task has a multiple of kDotRows rows.
template <Format format>
void integer_contract_cols(const Weight& w, const Task& t) {
  constexpr Index kBytes = ColumnSteps<format>::kBytes;
  struct __attribute__((may_alias)) Prepared {
    ColumnSteps<format> x;
    __m256 x_scale;
  };
  static_assert(sizeof(Prepared) <= kIntegerCols * sizeof(float));
  Prepared* prepared = reinterpret_cast<Prepared*>(t.scratch);
  const Index count = (t.col1 - t.col0) / kIntegerCols, stride = w.code_stride;
  for (Index i = 0; i < t.m; ++i) {
    const float* x_scales = integer_row_scales(t, i);
    ScaleSteps steps(t.source->block, t.col0, 1);
    for (Index s = 0; s < count; ++s) {
      const Index first = steps.next(), second = steps.next();
      prepared[i * count + s] = {ColumnSteps<format>(integer_row(t, i) + t.col0 + s * kIntegerCols),
                                 halves(x_scales[first], x_scales[second])};
    }
  }

  const ScaleSteps first_step(w.block_cols, t.col0, 1);
  ScaleRows scale_rows(w, t.row0);
  for (Index r = t.row0; r < t.row1; r += kDotRows) {
    const float* scales[kDotRows];
    for (auto& row : scales) row = scale_rows.next();
    const std::uint8_t* codes = code_at(w, r, t.col0);
    for (Index i = 0; i < t.m; ++i) {
      ScaleSteps steps = first_step;
      __m256 sums[kDotRows] = {};
      for (Index s = 0; s < count; ++s) {
        const Prepared& p = prepared[i * count + s];
        const Index first = steps.next(), second = steps.next();
        prefetch_next_rows<kBytes>(codes, stride, s * kBytes);
        prefetch(scales[0], sizeof(float) * kDotRows * (w.scale_stride + first));
        HIJAX_UNROLL
        for (int j = 0; j < kDotRows; ++j) {
          const __m256 dot = _mm256_cvtepi32_ps(p.x.multiply(codes + j * stride + s * kBytes));
          const __m256 scale = halves(scales[j][first], scales[j][second]);
          sums[j] = _mm256_fmadd_ps(dot * p.x_scale, scale, sums[j]);
        }
      }
      HIJAX_UNROLL
      for (int j = 0; j < kDotRows; ++j) t.out[i * t.out_stride + (r - t.row0) + j] += sum(sums[j]);
    }
  }
}

// The integer kernel for this product, or null where the float kernels must or should compute it.
inline Kernel integer_kernel(const Weight& w, const Activations& x, int contract) {
  const bool bytes = w.format == Format::kInt8, integers = bytes || w.format == Format::kInt4;
  if (x.type != Activations::Type::kInt8 || !integers || w.asymmetric) return nullptr;
  if (x.m > (bytes ? 4 : kMaxDotBatch)) return nullptr;
  if (x.block % kStep != 0 && x.block != x.k) return nullptr;
  if (contract == 1) {
    if (!can_fuse_cols(w)) return nullptr;
    return bytes ? integer_contract_cols<Format::kInt8> : integer_contract_cols<Format::kInt4>;
  }
  if (!can_fuse_rows(w) || (w.block_rows % kStep != 0 && w.block_rows != w.rows)) return nullptr;
  return bytes ? integer_contract_rows<Format::kInt8> : integer_contract_rows<Format::kInt4>;
}

#else

inline Kernel integer_kernel(const Weight&, const Activations&, int) { return nullptr; }

#endif

}  // namespace hijax::HIJAX_ISA
