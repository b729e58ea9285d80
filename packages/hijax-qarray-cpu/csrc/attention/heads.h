// Keys and values as float32, some positions at a time.
#pragma once

#include "attention/interface.h"
#include "floats/simd.h"
#include "half.h"
#include "scratch.h"

namespace hijax::HIJAX_ISA::attention {

// So many positions stay in the first-level cache.
constexpr Index kRun = 48;

HIJAX_INLINE Index bytes_of(Numbers::Type type) {
  return type == Numbers::Type::kFloat32 ? 4 : type == Numbers::Type::kInt8 ? 1 : 2;
}

HIJAX_INLINE const std::uint8_t* address(const Head& head, Index position) {
  const Index bytes = (head.first + position * head.stride) * bytes_of(head.entries.type);
  return displaced(static_cast<const std::uint8_t*>(head.entries.data), bytes);
}

// Starts fetching a position, which may lie beyond the buffer.
HIJAX_INLINE void fetch(const Head& head, Index position) {
  const std::uint8_t* p = address(head, position);
  for (Index b = 0; b < head.width * bytes_of(head.entries.type); b += kCacheLine) prefetch(p, b);
}

HIJAX_INLINE float from_bfloat16(std::uint16_t half) {
  const std::uint32_t bits = std::uint32_t{half} << 16;
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

HIJAX_INLINE float float_at(const Numbers& numbers, Index at) {
  if (numbers.type == Numbers::Type::kFloat32) return static_cast<const float*>(numbers.data)[at];
  const std::uint16_t half = static_cast<const std::uint16_t*>(numbers.data)[at];
  return numbers.type == Numbers::Type::kFloat16 ? from_half(half) : from_bfloat16(half);
}

HIJAX_INLINE void decode(const Head& head, Index position, float* __restrict to) {
  const std::uint8_t* p = address(head, position);
  const Index width = head.width;
  if (head.entries.type == Numbers::Type::kInt8) {
    Index scale_at = head.first_scale + position * head.scale_stride;
    for (Index i = 0; i < width;) {
      const float scale = float_at(head.scales, scale_at++);
      const Index end = min(i + head.block, width);
      for (; i + kLanes <= end; i += kLanes) store(to + i, load_int8(p + i) * scale);
      for (; i < end; ++i) to[i] = static_cast<std::int8_t>(p[i]) * scale;
    }
  } else if (head.entries.type == Numbers::Type::kBfloat16) {
    const auto* __restrict halves = reinterpret_cast<const std::uint16_t*>(p);
    for (Index i = 0; i < width; ++i) to[i] = from_bfloat16(halves[i]);
  } else {
    Index i = 0;
    for (; head.entries.type == Numbers::Type::kFloat16 && i + kLanes <= width; i += kLanes) {
      Halves halves;
      std::memcpy(&halves, p + 2 * i, sizeof halves);
      store(to + i, from_halves(halves));
    }
    for (; i < width; ++i) to[i] = float_at({head.entries.type, p}, i);
  }
}

struct Rows {
  const float* data;
  Index stride;
};

// Up to kRun positions, each padded with zeros to whole vectors. They last until the next call.
inline Rows read(const Head& head, Index first, Index count) {
  const Index padded = round_up(head.width, kLanes);
  if (head.entries.type == Numbers::Type::kFloat32 && padded == head.width) {
    return {reinterpret_cast<const float*>(address(head, first)), head.stride};
  }
  float* copy = scratch<float>(Purpose::kSourceRow, kRun * padded);
  for (Index i = 0; i < count; ++i) {
    store(copy + (i + 1) * padded - kLanes, Vec{});
    decode(head, first + i, copy + i * padded);
  }
  return {copy, padded};
}

}  // namespace hijax::HIJAX_ISA::attention
