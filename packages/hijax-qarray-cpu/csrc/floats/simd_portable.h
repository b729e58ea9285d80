// 128-bit vectors in the compiler's generic types: NEON on Arm and SSE2 on x86. See simd.h.
#pragma once

#include "half.h"

namespace hijax::portable {

using Vec = float __attribute__((vector_size(16)));
constexpr int kLanes = 4;
constexpr int kRegisters = 16;
constexpr int kPanelVecs = 2;

HIJAX_INLINE Vec splat(float x) { return Vec{x, x, x, x}; }
HIJAX_INLINE Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }

using Bytes = std::uint8_t __attribute__((vector_size(16)));
using Words = std::int32_t __attribute__((vector_size(16)));
using UnsignedWords = std::uint32_t __attribute__((vector_size(16)));

// Four bytes, each repeated to fill its lane.
HIJAX_INLINE Words spread(const std::uint8_t* p) {
  std::int32_t word;
  std::memcpy(&word, p, sizeof word);
  const Bytes bytes = Bytes(Words{word, 0, 0, 0});
  Bytes twice{bytes[0], bytes[0], bytes[1], bytes[1], bytes[2], bytes[2], bytes[3], bytes[3],
              bytes[4], bytes[4], bytes[5], bytes[5], bytes[6], bytes[6], bytes[7], bytes[7]};
  using Shorts = std::uint16_t __attribute__((vector_size(16)));
  const Shorts h = Shorts(twice);
  return Words(Shorts{h[0], h[0], h[1], h[1], h[2], h[2], h[3], h[3]});
}

HIJAX_INLINE Vec load_int8(const std::uint8_t* p) {
  return __builtin_convertvector(spread(p) >> 24, Vec);
}

using Halves = std::uint16_t __attribute__((vector_size(8)));
HIJAX_INLINE Halves load_halves(const std::uint8_t* p) {
  return __builtin_convertvector(spread(p) >> 24, Halves);
}
__attribute__((noinline)) inline Vec from_halves(Halves h) {
  return Vec{from_half(h[0]), from_half(h[1]), from_half(h[2]), from_half(h[3])};
}

template <Format format>
class Nibbles {
 public:
  explicit Nibbles(const float* table) : table_(table) {}

  HIJAX_INLINE void in_order(const std::uint8_t* p, Vec* w) const {
    HIJAX_UNROLL
    for (int v = 0; v < 4; ++v) {
      Vec low, high;
      decode(p + 4 * v, low, high);
      w[2 * v] = Vec{low[0], high[0], low[1], high[1]};
      w[2 * v + 1] = Vec{low[2], high[2], low[3], high[3]};
    }
  }

  HIJAX_INLINE void split(const std::uint8_t* p, Vec* w) const {
    HIJAX_UNROLL
    for (int v = 0; v < 4; ++v) decode(p + 4 * v, w[v], w[4 + v]);
  }

  static constexpr float kLowFactor = 1.0f, kHighFactor = 1.0f;
  HIJAX_INLINE void split_fast(const std::uint8_t* p, Vec* w) const { split(p, w); }

 private:
  HIJAX_INLINE void decode(const std::uint8_t* p, Vec& low, Vec& high) const {
    if constexpr (format == Format::kTable) {
      low = Vec{table_[p[0] & 15], table_[p[1] & 15], table_[p[2] & 15], table_[p[3] & 15]};
      high = Vec{table_[p[0] >> 4], table_[p[1] >> 4], table_[p[2] >> 4], table_[p[3] >> 4]};
    } else {
      const Words words = spread(p);
      low = __builtin_convertvector(Words(UnsignedWords(words) << 4) >> 28, Vec);
      high = __builtin_convertvector(words >> 28, Vec);
    }
  }

  const float* table_;
};

}  // namespace hijax::portable
