// Arm's NEON with dot products. See vector.h.
#pragma once

#include <arm_neon.h>

namespace hijax::HIJAX_ISA::bytes {

constexpr bool kSignedWide = true, kSpanMatters = false;

HIJAX_INLINE Bytes look_up(Bytes table, Bytes i) {
  return Bytes(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(i)));
}
HIJAX_INLINE Bytes narrowed(Shorts a, Shorts b) {
  return Bytes(vuzp1q_u8(uint8x16_t(a), uint8x16_t(b)));
}
HIJAX_INLINE Bytes quarters(const Byte* p, Index) { return load<Bytes>(p); }
HIJAX_INLINE Floats permute(Floats v, Ints i) {
  return Floats(look_up(Bytes(v), Bytes(i * 0x04040404 + 0x03020100)));
}
HIJAX_INLINE Floats halves(const void* p) { return Floats(vcvt_f32_f16(load<float16x4_t>(p))); }
HIJAX_INLINE Ints largest(Ints v) { return Ints{} + vmaxvq_s32(int32x4_t(v)); }

HIJAX_INLINE void store_rounded(void* p, Floats v) {
  const int16x4_t shorts = vmovn_s32(vcvtnq_s32_f32(float32x4_t(v)));
  store(p, vget_lane_s32(vreinterpret_s32_s8(vmovn_s16(vcombine_s16(shorts, shorts))), 0));
}

HIJAX_INLINE Floats pick(const float* p, Ints i) { return permute(load<Floats>(p), i); }

template <int bits>
HIJAX_INLINE void zip(Bytes& a, Bytes& b) {
#define HIJAX_ZIP(n, type)                                      \
  if constexpr (bits == n) {                                    \
    const type x = type(a), y = type(b);                        \
    a = Bytes(vzip1q_u##n(x, y)), b = Bytes(vzip2q_u##n(x, y)); \
  }
  HIJAX_ZIP(8, uint8x16_t)
  HIJAX_ZIP(16, uint16x8_t) HIJAX_ZIP(32, uint32x4_t) HIJAX_ZIP(64, uint64x2_t)
#undef HIJAX_ZIP
}

template <Span, int count>
HIJAX_INLINE Ints dot(Ints sum, const Bytes (&w)[count], const Bytes (&x)[count]) {
  HIJAX_UNROLL
  for (int i = 0; i < count; ++i) {
    sum = Ints(vdotq_s32(int32x4_t(sum), int8x16_t(w[i]), int8x16_t(x[i])));
  }
  return sum;
}

}  // namespace hijax::HIJAX_ISA::bytes
