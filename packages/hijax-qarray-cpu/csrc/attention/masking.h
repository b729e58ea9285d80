// What a row of the mask and of the bias does to the scores.
#pragma once

#include "attention/interface.h"
#include "floats/simd.h"

namespace hijax::HIJAX_ISA::attention {

using Words = std::int32_t __attribute__((vector_size(sizeof(Vec))));
constexpr float kInfinity = __builtin_inff();

// A position that is held back by this much more than another has no weight, whatever its key. That
// would be untrue only of scores so large that float32 cannot tell them from the next integer.
constexpr float kHopeless = 1e8f;

HIJAX_INLINE Vec larger(Vec a, Vec b) { return a > b ? a : b; }

HIJAX_INLINE float largest(Vec v) {
  float most = v[0];
  for (int i = 1; i < kLanes; ++i) most = v[i] > most ? v[i] : most;
  return most;
}

HIJAX_INLINE bool all(Words flags) {
  std::uint64_t parts[sizeof flags / 8], both = ~std::uint64_t{0};
  std::memcpy(parts, &flags, sizeof flags);
  for (const std::uint64_t part : parts) both &= part;
  return both == ~std::uint64_t{0};
}

HIJAX_INLINE float logit(const Masking& m, Index at, float score) {
  return m.mask && !m.mask[at] ? m.fill : m.bias ? score + m.bias[at] : score;
}

// The logits that scores of zero would have at kLanes positions.
HIJAX_INLINE Vec handicaps(const Masking& m, Index at) {
  const Vec bias = m.bias ? load(m.bias + at) : Vec{};
  return m.mask ? (load_int8(m.mask + at) == 0 ? splat(m.fill) : bias) : bias;
}

inline void measure(Masking* masking, Index length) {
  const Masking m = *masking;
  Vec tops = splat(-kInfinity);
  Index at = 0;
  for (; at + kLanes <= length; at += kLanes) tops = larger(handicaps(m, at), tops);
  for (; at < length; ++at) tops = larger(splat(logit(m, at, 0)), tops);
  // If every position is masked, none is below the others, and all are computed.
  const float floor = largest(tops) - kHopeless;

  Index first = 0, end = length;
  while (first + kLanes <= end && all(handicaps(m, first) < floor)) first += kLanes;
  while (first < end && logit(m, first, 0) < floor) ++first;
  while (first + kLanes <= end && all(handicaps(m, end - kLanes) < floor)) end -= kLanes;
  while (first < end && logit(m, end - 1, 0) < floor) --end;

  at = first;
  if (!m.mask || m.fill != 0) {
    while (at + kLanes <= end && all(handicaps(m, at) == 0)) at += kLanes;
    while (at < end && logit(m, at, 0) == 0) ++at;
  }
  masking->first = first, masking->plain_end = at, masking->end = end;
}

// Turns the scores of positions [first, end), which lie `stride` apart, into logits.
HIJAX_INLINE void apply(const Masking& m, Index first, Index end, float* scores, Index stride) {
  const auto change = [&](Index from, Index to) {
    for (Index at = from; at < to; ++at) {
      float& score = scores[(at - first) * stride];
      score = logit(m, at, score);
    }
  };
  change(first, min(m.first, end));
  change(max(m.plain_end, first), end);
}

}  // namespace hijax::HIJAX_ISA::attention
