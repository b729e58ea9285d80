// AVX2 with FMA. See simd.h.
#pragma once

#include "x86.h"

namespace hijax::avx2 {

using Vec = __m256;
constexpr int kLanes = 8;
constexpr int kRegisters = 16;
constexpr int kPanelVecs = 2;

HIJAX_INLINE Vec splat(float x) { return _mm256_set1_ps(x); }
HIJAX_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }

// Eight signed bytes, one in each lane.
HIJAX_INLINE __m256i widen(const std::uint8_t* p) {
  return _mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(p)));
}

HIJAX_INLINE Vec load_int8(const std::uint8_t* p) { return _mm256_cvtepi32_ps(widen(p)); }

using Halves = std::uint16_t __attribute__((vector_size(16)));
HIJAX_INLINE Halves load_halves(const std::uint8_t* p) {
  return Halves(_mm_cvtepi8_epi16(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(p))));
}
HIJAX_INLINE Vec from_halves(Halves h) { return _mm256_cvtph_ps(__m128i(h)); }

template <Format format>
class Nibbles {
 public:
  explicit Nibbles(const float*) {}

  HIJAX_INLINE void in_order(const std::uint8_t* p, Vec* w) const {
    // Lane i shifts nibble i to the top, and back down with its sign.
    const __m256i shifts = _mm256_setr_epi32(28, 24, 20, 16, 12, 8, 4, 0);
    HIJAX_UNROLL
    for (int v = 0; v < 4; ++v) {
      float word;  // a broadcast of floats, unlike one of integers, needs no shuffle unit on Zen
      std::memcpy(&word, p + 4 * v, sizeof word);
      const __m256i top = _mm256_sllv_epi32(_mm256_castps_si256(splat(word)), shifts);
      w[v] = _mm256_cvtepi32_ps(_mm256_srai_epi32(top, 28));
    }
  }

  HIJAX_INLINE void split(const std::uint8_t* p, Vec* w) const {
    HIJAX_UNROLL
    for (int v = 0; v < 2; ++v) {
      const __m256i bytes = widen(p + 8 * v);
      w[v] = _mm256_cvtepi32_ps(_mm256_srai_epi32(_mm256_slli_epi32(bytes, 28), 28));
      w[2 + v] = _mm256_cvtepi32_ps(_mm256_srai_epi32(bytes, 4));
    }
  }

  // Shifts are the scarce operation, so this leaves each nibble wherever it has its sign.
  static constexpr float kLowFactor = 0x1p-28f, kHighFactor = 0x1p-4f;
  HIJAX_INLINE void split_fast(const std::uint8_t* p, Vec* w) const {
    HIJAX_UNROLL
    for (int v = 0; v < 2; ++v) {
      const __m256i bytes = widen(p + 8 * v);
      w[v] = _mm256_cvtepi32_ps(_mm256_slli_epi32(bytes, 28));
      w[2 + v] = _mm256_cvtepi32_ps(_mm256_and_si256(bytes, _mm256_set1_epi32(~15)));
    }
  }
};

// AVX2 cannot index 16 floats, but it can index 16 bytes, 32 times at once. So the table is kept as
// four planes, one for each byte of a float, and the bytes looked up are woven together. Shuffles
// stay within each half of a register, so the codes first move to the half where they must end.
template <>
class Nibbles<Format::kTable> {
 public:
  explicit Nibbles(const float* table) {
    const auto* bytes = reinterpret_cast<const std::uint8_t*>(table);
    for (int plane = 0; plane < 4; ++plane) {
      std::uint8_t entries[16];
      for (int code = 0; code < 16; ++code) entries[code] = bytes[4 * code + plane];
      planes_[plane] = load_twice(entries);
    }
  }

  HIJAX_INLINE void in_order(const std::uint8_t* p, Vec* w) const {
    // Each byte gets a 16-bit lane, whose upper byte then receives the high nibble.
    const __m256i order =
        _mm256_setr_epi8(0, -1, 1, -1, 4, -1, 5, -1, 8, -1, 9, -1, 12, -1, 13, -1,  //
                         2, -1, 3, -1, 6, -1, 7, -1, 10, -1, 11, -1, 14, -1, 15, -1);
    const __m256i bytes = _mm256_shuffle_epi8(load_twice(p), order);
    look_up(_mm256_or_si256(bytes, _mm256_slli_epi16(bytes, 4)), w);
  }

  HIJAX_INLINE void split(const std::uint8_t* p, Vec* w) const {
    // Each half gets eight bytes twice, and shifts the second copy down to its high nibbles.
    const __m256i order = _mm256_setr_epi8(0, 1, 2, 3, 8, 9, 10, 11, 0, 1, 2, 3, 8, 9, 10, 11,  //
                                           4, 5, 6, 7, 12, 13, 14, 15, 4, 5, 6, 7, 12, 13, 14, 15);
    const __m256i bytes = _mm256_shuffle_epi8(load_twice(p), order);
    look_up(_mm256_srlv_epi64(bytes, _mm256_setr_epi64x(0, 4, 0, 4)), w);
  }

  static constexpr float kLowFactor = 1.0f, kHighFactor = 1.0f;
  HIJAX_INLINE void split_fast(const std::uint8_t* p, Vec* w) const { split(p, w); }

 private:
  // The 16 bytes at `p`, in both halves of a register.
  static HIJAX_INLINE __m256i load_twice(const std::uint8_t* p) {
    return _mm256_broadcastsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(p)));
  }

  // w[i] receives the values of the low nibbles of bytes 4i to 4i + 3 of each half.
  HIJAX_INLINE void look_up(__m256i bytes, Vec* w) const {
    const __m256i codes = _mm256_and_si256(bytes, _mm256_set1_epi8(15));
    const __m256i b0 = _mm256_shuffle_epi8(planes_[0], codes);
    const __m256i b1 = _mm256_shuffle_epi8(planes_[1], codes);
    const __m256i b2 = _mm256_shuffle_epi8(planes_[2], codes);
    const __m256i b3 = _mm256_shuffle_epi8(planes_[3], codes);
    const __m256i lower0 = _mm256_unpacklo_epi8(b0, b1), lower1 = _mm256_unpackhi_epi8(b0, b1);
    const __m256i upper0 = _mm256_unpacklo_epi8(b2, b3), upper1 = _mm256_unpackhi_epi8(b2, b3);
    w[0] = _mm256_castsi256_ps(_mm256_unpacklo_epi16(lower0, upper0));
    w[1] = _mm256_castsi256_ps(_mm256_unpackhi_epi16(lower0, upper0));
    w[2] = _mm256_castsi256_ps(_mm256_unpacklo_epi16(lower1, upper1));
    w[3] = _mm256_castsi256_ps(_mm256_unpackhi_epi16(lower1, upper1));
  }

  __m256i planes_[4];
};

}  // namespace hijax::avx2
