// Rounds activations to int8, as hijax-qarray defines it.
#pragma once

#include "bytes/vector.h"

namespace hijax::HIJAX_ISA::bytes {

// Returns the block's scale.
HIJAX_INLINE float round_block(const float* x, std::int8_t* codes) {
  // As integers, magnitudes keep their order, and NaN is the greatest.
  Ints sizes{};
  HIJAX_UNROLL
  for (int i = 0; i < kRoundingBlock; i += kLanes) {
    const Ints size = load<Ints>(x + i) & 0x7FFFFFFF;
    sizes = size > sizes ? size : sizes;
  }
  const Floats most = Floats(largest(sizes));
  if (!(most[0] > 0 && most[0] <= __FLT_MAX__)) {
    std::memset(codes, 0, kRoundingBlock);
    return most[0] == 0 ? 0.0f : __builtin_nanf("");
  }
  HIJAX_UNROLL
  for (int i = 0; i < kRoundingBlock; i += kLanes) {
    store_rounded(codes + i, load<Floats>(x + i) / most * 127.0f);
  }
  return most[0] / 127;
}

inline bool has_outlier(const Activations& x, Index row) {
  if (x.k <= kOutlierTimes) return false;
  const bool is_half = x.type == Activations::Type::kBfloat16;
  const Byte* p = static_cast<const Byte*>(x.data) + row * x.k * (is_half ? 2 : 4);
  Floats sums{};
  Ints sizes{};
  const auto add = [&](Ints bits) __attribute__((always_inline)) {
    bits &= 0x7FFFFFFF;
    sums += Floats(bits), sizes = bits > sizes ? bits : sizes;
  };
  for (Index left = x.k * (is_half ? 2 : 4); left > 0; left -= kWidth, p += kWidth) {
    Byte copy[kWidth];
    const Ints bits = load<Ints>(readable(p, kWidth, p + left, copy));
    if (is_half) add(Ints(Words(bits) << 16));
    add(is_half ? bits & ~0xFFFF : bits);
  }
  float sum = 0;
  for (int i = 0; i < kLanes; ++i) sum += sums[i];
  const float share = kOutlierTimes / x.k;
  return Floats(largest(sizes))[0] > sum * (share > kOutlierShare ? share : kOutlierShare);
}

inline void round_row(const Activations& x, Index row, std::int8_t* codes, float* scales) {
  for (Index k = 0; k < x.k; k += kRoundingBlock) {
    const Index at = row * x.k + k, count = min(kRoundingBlock, x.k - k);
    float copy[kRoundingBlock];
    const float* block = copy;
    if (x.type == Activations::Type::kBfloat16) {
      const auto* from = static_cast<const std::uint16_t*>(x.data) + at;
      for (Index i = 0; i < count; ++i) store(copy + i, std::uint32_t{from[i]} << 16);
    } else if (count < kRoundingBlock) {
      std::memcpy(copy, static_cast<const float*>(x.data) + at, count * sizeof(float));
    } else {
      block = static_cast<const float*>(x.data) + at;
    }
    for (Index i = count; i < kRoundingBlock; ++i) copy[i] = 0;
    *scales++ = round_block(block, codes + k);
  }
}

}  // namespace hijax::HIJAX_ISA::bytes
