// The vector abstraction that every kernel is written in. The header for an instruction set defines
//
//   Vec, kLanes         a vector of floats, with the usual arithmetic operators
//   kRegisters          how many vector registers a kernel can count on
//   kPanelVecs          how many vectors wide a six-row block of accumulators can be
//   splat(x)            x in every lane
//   fma(a, b, c)        a * b + c
//   load_int8(p)        kLanes signed bytes as floats
//   Nibbles<format>     made from the nf4 table; decodes 16 bytes into 32 floats, either
//     .in_order(p, w)     as low, high, low, high, ..., or
//     .split(p, w)        as the 16 low nibbles followed by the 16 high ones, or
//     .split_fast(p, w)   the same, except that they are still to be multiplied by the powers of
//                         two kLowFactor and kHighFactor.
#pragma once

#include <cstdint>
#include <cstring>

#include "problem.h"

#define HIJAX_INLINE inline __attribute__((always_inline))
// Accumulators stay in registers only if the loops over them are unrolled.
#define HIJAX_UNROLL _Pragma("GCC unroll 16")

#include HIJAX_SIMD_HEADER

namespace hijax::HIJAX_ISA {

constexpr int kStepVecs = kStep / kLanes;
constexpr Index kCacheLine = 64;

template <Format format>
struct FormatConstant {
  static constexpr Format value = format;
};

// Calls `f` with the weight's format as a constant. A format with no case here does not compile.
template <class F>
HIJAX_INLINE auto with_format(const Weight& w, F f) {
  switch (w.format) {
    case Format::kInt8:
      return f(FormatConstant<Format::kInt8>{});
    case Format::kInt4:
      return f(FormatConstant<Format::kInt4>{});
    case Format::kNf4:
      return f(FormatConstant<Format::kNf4>{});
  }
  __builtin_trap();
}

HIJAX_INLINE Vec load(const float* p) {
  Vec v;
  std::memcpy(&v, p, sizeof v);
  return v;
}

HIJAX_INLINE void store(float* p, Vec v) { std::memcpy(p, &v, sizeof v); }

// Separates kLanes interleaved pairs.
HIJAX_INLINE void load_pairs(const float* p, Vec& first, Vec& second) {
  float parts[2][kLanes];
  for (int i = 0; i < kLanes; ++i) parts[0][i] = p[2 * i], parts[1][i] = p[2 * i + 1];
  first = load(parts[0]);
  second = load(parts[1]);
}

template <class Vector>
HIJAX_INLINE float sum(Vector v) {
  using Quad = float __attribute__((vector_size(16)));
  constexpr int kQuads = sizeof(Vector) / sizeof(Quad);
  Quad quads[kQuads];
  std::memcpy(quads, &v, sizeof v);
  for (int i = 1; i < kQuads; ++i) quads[0] += quads[i];
  return (quads[0][0] + quads[0][2]) + (quads[0][1] + quads[0][3]);
}

// Starts fetching the memory `bytes` after `p`, which may lie outside the buffer.
HIJAX_INLINE void prefetch(const void* p, Index bytes) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(p) + bytes), 0,
                     2);
}

// Decodes the kStep codes that start at `p`, when they lie side by side in one row.
template <Format format>
HIJAX_INLINE void decode_step(const Nibbles<format>& nibbles, const std::uint8_t* p, Vec* w) {
  if constexpr (format == Format::kInt8) {
    HIJAX_UNROLL
    for (int v = 0; v < kStepVecs; ++v) w[v] = load_int8(p + v * kLanes);
  } else {
    nibbles.in_order(p, w);
  }
}

}  // namespace hijax::HIJAX_ISA
