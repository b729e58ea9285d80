// float16, where the instruction set cannot convert it.
#pragma once

#include <cstring>

#include "index.h"

namespace hijax {

static HIJAX_INLINE float from_half(std::uint16_t half) {
  const std::uint32_t size = half & 0x7FFFu;
  const float subnormal = static_cast<std::int32_t>(size) * 0x1p-24f;
  std::uint32_t bits;
  std::memcpy(&bits, &subnormal, sizeof bits);
  if (size >= 0x400) bits = (size << 13) + ((size >= 0x7C00 ? 224u : 112u) << 23);
  bits |= (half & 0x8000u) << 16;
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

}  // namespace hijax
