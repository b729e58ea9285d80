// AVX2 and AVX-512, each with or without VNNI. See vector.h.
#pragma once

#include "x86.h"

namespace hijax::HIJAX_ISA::bytes {

HIJAX_INLINE __m256i two_quarters(const Byte* p, Index stride) {
  return _mm256_inserti128_si256(_mm256_castsi128_si256(load<__m128i>(p)),
                                 load<__m128i>(p + stride), 1);
}

#if defined(__AVX512BW__)

using Raw = __m512i;
#define HIJAX_MM(name) _mm512_##name

HIJAX_INLINE Bytes quarters(const Byte* p, Index stride) {
  return Bytes(_mm512_inserti64x4(_mm512_castsi256_si512(two_quarters(p, stride)),
                                  two_quarters(p + 2 * stride, stride), 1));
}
HIJAX_INLINE Floats permute(Floats v, Ints i) { return _mm512_permutexvar_ps(Raw(i), v); }
HIJAX_INLINE Floats pick(const float* p, Ints i) { return permute(load<Floats>(p), i); }
HIJAX_INLINE Floats halves(const void* p) { return _mm512_cvtph_ps(load<__m256i>(p)); }
HIJAX_INLINE void store_rounded(void* p, Floats v) {
  store(p, _mm512_cvtepi32_epi8(_mm512_cvtps_epi32(v)));
}
// x, negated where w is negative.
HIJAX_INLINE Raw with_sign(Raw x, Raw w) {
  return _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(w), Raw{}, x);
}

#else

using Raw = __m256i;
#define HIJAX_MM(name) _mm256_##name

HIJAX_INLINE Bytes quarters(const Byte* p, Index stride) { return Bytes(two_quarters(p, stride)); }
HIJAX_INLINE Floats permute(Floats v, Ints i) { return _mm256_permutevar8x32_ps(v, Raw(i)); }
// On Zen, a shuffle within each half is several times as fast as one across them.
HIJAX_INLINE Floats pick(const float* p, Ints i) {
  return _mm256_permutevar_ps(_mm256_broadcast_ps(reinterpret_cast<const __m128*>(p)), Raw(i));
}
HIJAX_INLINE Floats halves(const void* p) { return _mm256_cvtph_ps(load<__m128i>(p)); }
HIJAX_INLINE void store_rounded(void* p, Floats v) {
  const Raw ints = _mm256_cvtps_epi32(v);
  const __m128i shorts =
      _mm_packs_epi32(_mm256_castsi256_si128(ints), _mm256_extracti128_si256(ints, 1));
  store(p, _mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts)));
}
HIJAX_INLINE Raw with_sign(Raw x, Raw w) { return _mm256_sign_epi8(x, w); }

#endif

HIJAX_INLINE Bytes look_up(Bytes table, Bytes i) {
  return Bytes(HIJAX_MM(shuffle_epi8)(Raw(table), Raw(i)));
}

HIJAX_INLINE Bytes narrowed(Shorts a, Shorts b) {
  return Bytes(HIJAX_MM(packus_epi16)(Raw(a), Raw(b)));
}

HIJAX_INLINE Ints largest(Ints v) {
  HIJAX_UNROLL
  for (int step = kLanes / 2; step > 0; step /= 2) {
    v = Ints(HIJAX_MM(max_epi32)(Raw(v), Raw(permute(Floats(v), lane_numbers() ^ step))));
  }
  return v;
}

template <int bits>
HIJAX_INLINE void zip(Bytes& a, Bytes& b) {
  const Raw x = Raw(a), y = Raw(b);
#define HIJAX_ZIP(n)                                                                        \
  if constexpr (bits == n) {                                                                \
    a = Bytes(HIJAX_MM(unpacklo_epi##n)(x, y)), b = Bytes(HIJAX_MM(unpackhi_epi##n)(x, y)); \
  }
  HIJAX_ZIP(8) HIJAX_ZIP(16) HIJAX_ZIP(32) HIJAX_ZIP(64)
#undef HIJAX_ZIP
}

#if defined(HIJAX_VNNI)

#if defined(HIJAX_WRITTEN_OUT_VNNI)
// What vpdpbusd does, so that a machine without it can test the code around it.
inline __attribute__((noinline)) Ints dpbusd(Ints sum, Bytes w, Bytes x) {
  for (int i = 0; i < kWidth; ++i) sum[i / 4] += w[i] * static_cast<std::int8_t>(x[i]);
  return sum;
}
#else
HIJAX_INLINE Ints dpbusd(Ints sum, Bytes w, Bytes x) {
#if defined(__AVX512BW__)
  return Ints(_mm512_dpbusd_epi32(Raw(sum), Raw(w), Raw(x)));
#else
  return Ints(_mm256_dpbusd_avx_epi32(Raw(sum), Raw(w), Raw(x)));
#endif
}
#endif

constexpr bool kSignedWide = false, kSpanMatters = false;
template <Span, int count>
HIJAX_INLINE Ints dot(Ints sum, const Bytes (&w)[count], const Bytes (&x)[count]) {
  HIJAX_UNROLL
  for (int i = 0; i < count; ++i) sum = dpbusd(sum, w[i], x[i]);
  return sum;
}

#else

// Pairs of products saturate at 16 bits, so the unsigned operand must be at most 128. Four pairs
// with small levels fit too, and are widened together.
constexpr bool kSignedWide = true, kSpanMatters = true;
template <Span span, int count>
HIJAX_INLINE Ints dot(Ints sum, const Bytes (&w)[count], const Bytes (&x)[count]) {
  static_assert(count * 2 * 31 * 127 < 1 << 15);
  Shorts pairs{};
  HIJAX_UNROLL
  for (int i = 0; i < count; ++i) {
    Raw left = Raw(w[i]), right = Raw(x[i]);
    if (span == Span::kWide) right = with_sign(right, left), left = HIJAX_MM(abs_epi8)(left);
    pairs += Shorts(HIJAX_MM(maddubs_epi16)(left, right));
    if (span == Span::kSmall && i + 1 < count) continue;
    sum += Ints(HIJAX_MM(madd_epi16)(Raw(pairs), HIJAX_MM(set1_epi16)(1)));
    pairs = Shorts{};
  }
  return sum;
}

#endif

#undef HIJAX_MM

}  // namespace hijax::HIJAX_ISA::bytes
