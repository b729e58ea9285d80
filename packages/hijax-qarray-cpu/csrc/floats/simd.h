// The vector abstraction that every kernel is written in. The header for an instruction set defines
//
//   Vec, kLanes         a vector of floats, with the usual arithmetic operators
//   kRegisters          how many vector registers a kernel can count on
//   kPanelVecs          how many vectors wide a six-row block of accumulators can be
//   splat(x)            x in every lane
//   fma(a, b, c)        a * b + c
//   load_int8(p)        kLanes signed bytes as floats
//   load_halves(p)      the same as Halves, which are integers of 16 bits
//   from_halves(h)      the float16 numbers with those bits
//   Nibbles<format>     made from the table; decodes 16 bytes into 32 floats, either
//     .in_order(p, w)     as low, high, low, high, ..., or
//     .split(p, w)        as the 16 low nibbles followed by the 16 high ones, or
//     .split_fast(p, w)   the same, except that they are still to be multiplied by the powers of
//                         two kLowFactor and kHighFactor.
#pragma once

#include <cstdint>
#include <cstring>

#include "floats/interface.h"

#include HIJAX_SIMD_HEADER

namespace hijax::HIJAX_ISA {

constexpr int kStepVecs = kStep / kLanes;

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
    case Format::kFloat8:
      return f(FormatConstant<Format::kFloat8>{});
    case Format::kInt4:
      return f(FormatConstant<Format::kInt4>{});
    case Format::kTable:
      return f(FormatConstant<Format::kTable>{});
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

// Decodes the codes of a format: bytes if it has 8 bits, and otherwise nibbles.
template <Format format>
class Decoder : public Nibbles<format> {
 public:
  explicit Decoder(const Weight& w)
      : Nibbles<format>(w.table), is_e4m3_(w.stored->format->mantissa_bits == 3) {}

  HIJAX_INLINE Vec bytes(const std::uint8_t* p) const {
    if constexpr (format == Format::kInt8) return load_int8(p);
    // E5M2 is the upper byte of a float16. E4M3 fits in one too, 256 times too small.
    Halves bits = load_halves(p);
    if (!is_e4m3_) return from_halves(bits << 8);
    bits = bits << 7 & 0xBF80;
    return from_halves(bits | Halves((bits & 0x3F80) == 0x3F80)) * splat(256);
  }

 private:
  bool is_e4m3_;
};

// Decodes the kStep codes that start at `p`, when they lie side by side in one row.
template <Format format>
HIJAX_INLINE void decode_step(const Decoder<format>& decoder, const std::uint8_t* p, Vec* w) {
  if constexpr (is_byte(format)) {
    HIJAX_UNROLL
    for (int v = 0; v < kStepVecs; ++v) w[v] = decoder.bytes(p + v * kLanes);
  } else {
    decoder.in_order(p, w);
  }
}

}  // namespace hijax::HIJAX_ISA
