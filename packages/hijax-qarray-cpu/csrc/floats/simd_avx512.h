// AVX-512F, where one permutation looks up 16 codes in a table of 16 floats. See simd.h.
#pragma once

#include "x86.h"

namespace hijax::avx512 {

using Vec = __m512;
constexpr int kLanes = 16;
constexpr int kRegisters = 32;
constexpr int kPanelVecs = 4;

HIJAX_INLINE Vec splat(float x) { return _mm512_set1_ps(x); }
HIJAX_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }

HIJAX_INLINE __m128i load_bytes(const std::uint8_t* p) {
  return _mm_loadu_si128(reinterpret_cast<const __m128i*>(p));
}

HIJAX_INLINE Vec load_int8(const std::uint8_t* p) {
  return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(load_bytes(p)));
}

using Halves = std::uint16_t __attribute__((vector_size(32)));
HIJAX_INLINE Halves load_halves(const std::uint8_t* p) {
  return Halves(_mm256_cvtepi8_epi16(load_bytes(p)));
}
HIJAX_INLINE Vec from_halves(Halves h) { return _mm512_cvtph_ps(__m256i(h)); }

template <Format format>
class Nibbles {
 public:
  explicit Nibbles(const float* table)
      : table_(format == Format::kTable
                   ? _mm512_loadu_ps(table)
                   : Vec{0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1}) {}

  HIJAX_INLINE void in_order(const std::uint8_t* p, Vec* w) const {
    const __m128i low = load_bytes(p), high = _mm_srli_epi16(low, 4);
    w[0] = look_up(_mm512_cvtepi8_epi32(_mm_unpacklo_epi8(low, high)));
    w[1] = look_up(_mm512_cvtepi8_epi32(_mm_unpackhi_epi8(low, high)));
  }

  HIJAX_INLINE void split(const std::uint8_t* p, Vec* w) const {
    const __m512i bytes = _mm512_cvtepi8_epi32(load_bytes(p));
    w[0] = look_up(bytes);
    w[1] = look_up(_mm512_srli_epi32(bytes, 4));
  }

  static constexpr float kLowFactor = 1.0f, kHighFactor = 1.0f;
  HIJAX_INLINE void split_fast(const std::uint8_t* p, Vec* w) const { split(p, w); }

 private:
  // Only the low four bits of each lane count.
  HIJAX_INLINE Vec look_up(__m512i codes) const { return _mm512_permutexvar_ps(codes, table_); }

  Vec table_;
};

}  // namespace hijax::avx512
