// Plain loops. With no instruction that multiplies bytes, floats are faster. See vector.h.
#pragma once

#include "half.h"

#define HIJAX_NO_DOT

namespace hijax::HIJAX_ISA::bytes {

HIJAX_INLINE Bytes look_up(Bytes table, Bytes i) {
  Bytes found;
  for (int j = 0; j < kWidth; ++j) found[j] = table[i[j]];
  return found;
}

HIJAX_INLINE Bytes quarters(const Byte* p, Index) { return load<Bytes>(p); }
HIJAX_INLINE Floats permute(Floats v, Ints i) { return Floats{v[i[0]], v[i[1]], v[i[2]], v[i[3]]}; }

HIJAX_INLINE Floats halves(const void* p) {
  Floats values;
  for (int j = 0; j < kLanes; ++j) values[j] = from_half(static_cast<const std::uint16_t*>(p)[j]);
  return values;
}

HIJAX_INLINE Ints largest(Ints v) {
  return Ints{} + static_cast<std::int32_t>(max(max(v[0], v[1]), max(v[2], v[3])));
}

HIJAX_INLINE void store_rounded(void* p, Floats v) {
  for (int j = 0; j < kLanes; ++j) static_cast<std::int8_t*>(p)[j] = __builtin_lrintf(v[j]);
}

}  // namespace hijax::HIJAX_ISA::bytes
