// The vectors that the byte kernels are written in. A *quarter* is 16 bytes of one. The header for
// an instruction set defines
//
//   look_up(table, i)     each byte i from its own quarter of `table`
//   quarters(p, stride)   quarter q loaded from p + q * stride
//   permute(v, i)         the floats v[i]
//   halves(p)             kLanes float16 numbers
//   largest(v)            the greatest of some integers, in every lane
//   store_rounded(p, v)   kLanes floats, rounded to signed bytes
//
// and, unless it defines HIJAX_NO_DOT,
//
//   pick(p, i)            the floats p[i], where each i is below kLanes / 2; it may read kLanes
//   narrowed(a, b)        16-bit numbers below 256 as bytes: in each quarter a's, and then b's
//   zip<bits>(a, b)       interleaves elements within each quarter, the first halves into `a`
//   dot<span>(sum, w, x)  adds four products of bytes to each lane, for each of up to four pairs of
//                         vectors; x is signed, and not -128
//   kSignedWide           whether a wide w is signed. Any other is unsigned.
//   kSpanMatters          whether `dot` depends on the span at all
#pragma once

#include <cstring>

#include "bytes/interface.h"
#include "scratch.h"

namespace hijax::HIJAX_ISA::bytes {

#if defined(__AVX512BW__)
constexpr int kWidth = 64;
#elif defined(__AVX2__)
constexpr int kWidth = 32;
#else
constexpr int kWidth = 16;
#endif
constexpr int kLanes = kWidth / 4;

using Span = IntegerPlan::Span;
using Byte = std::uint8_t;
using Bytes = Byte __attribute__((vector_size(kWidth)));
using Shorts = std::uint16_t __attribute__((vector_size(kWidth)));
using Ints = std::int32_t __attribute__((vector_size(kWidth)));
using Words = std::uint32_t __attribute__((vector_size(kWidth)));
using Floats = float __attribute__((vector_size(kWidth)));

template <class T>
HIJAX_INLINE T load(const void* p) {
  T v;
  std::memcpy(&v, p, sizeof v);
  return v;
}

template <class T>
HIJAX_INLINE void store(void* p, T v) {
  std::memcpy(p, &v, sizeof v);
}

HIJAX_INLINE Floats splat(float x) { return x - Floats{}; }
HIJAX_INLINE Floats to_floats(Ints v) { return __builtin_convertvector(v, Floats); }

HIJAX_INLINE Ints lane_numbers() {
  static constexpr std::int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(kNumbers);
}

// `p`, or if fewer than `span` bytes lie between it and `end`, a copy that is padded with zeros.
// Kernels read whole vectors from it, and what lies beyond an edge of W meets a zero or is dropped.
HIJAX_INLINE const Byte* readable(const Byte* p, Index span, const Byte* end, Byte* copy) {
  if (__builtin_expect(end - p >= span, 1)) return p;
  std::memcpy(copy, p, end - p);
  std::memset(copy + (end - p), 0, span - (end - p));
  return copy;
}

HIJAX_INLINE const Byte* readable(const Byte* p, Index span, const Byte* end, Purpose purpose) {
  return end - p >= span ? p : readable(p, span, end, scratch<Byte>(purpose, span));
}

}  // namespace hijax::HIJAX_ISA::bytes

#if defined(__AVX2__)
#include "bytes/vector_x86.h"
#elif defined(__ARM_FEATURE_DOTPROD)
#include "bytes/vector_neon.h"
#else
#include "bytes/vector_portable.h"
#endif
