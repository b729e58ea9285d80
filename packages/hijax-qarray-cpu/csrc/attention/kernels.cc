// The attention kernels of one instruction set. The build compiles this file once for each, with
// HIJAX_ISA naming the namespace.
//
// Nothing here may use an inline function from outside that namespace, the standard library's
// included: the linker keeps one copy of each, and could keep the one that needs the widest CPU.
#include "attention/heads.h"
#include "attention/masking.h"

namespace hijax::HIJAX_ISA::attention {
namespace {

// exp(x) for x <= 0, to two units in the last place. What would be subnormal is zero.
HIJAX_INLINE Vec exponential(Vec x) {
  // Adding this rounds to an integer, which is then in the low bits.
  const Vec rounder = splat(0x1.8p23f), shifted = fma(x, splat(1.44269504f), rounder);
  const Vec n = shifted - rounder;
  // x = n log(2) + r, with log(2) in two parts so that the first product is exact.
  const Vec r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), x));
  Vec series = splat(1.0f / 5040);
  constexpr float kTerms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
  HIJAX_UNROLL
  for (const float term : kTerms) series = fma(series, r, splat(term));
  using Bits = std::uint32_t __attribute__((vector_size(sizeof(Vec))));
  return x < -87.0f ? Vec{} : series * Vec((Bits(shifted) + 127) << 23);
}

// What to subtract from logits. If all are -inf, their weights must be zero, and not NaN.
HIJAX_INLINE Vec shift_for(Vec greatest) { return greatest == -kInfinity ? Vec{} : greatest; }

// c[i] += sum over t of a[i * across + t * along] * b[t], where rows of b and c are `vecs` vectors.
struct Sum {
  const float* a;
  Index across, along;
  Rows b;
  Index terms;
  float* c;
  Index c_stride;
  bool is_first;  // whether c counts as zero
};

template <int rows, int vecs>
void accumulate(Sum s, Index count) {
  for (; count >= rows; count -= rows, s.a += rows * s.across, s.c += rows * s.c_stride) {
    Vec c[rows][vecs];
    HIJAX_UNROLL
    for (int i = 0; i < rows; ++i) {
      HIJAX_UNROLL
      for (int v = 0; v < vecs; ++v) {
        c[i][v] = s.is_first ? Vec{} : load(s.c + i * s.c_stride + v * kLanes);
      }
    }
    for (Index t = 0; t < s.terms; ++t) {
      HIJAX_UNROLL
      for (int i = 0; i < rows; ++i) {
        const Vec a = splat(s.a[i * s.across + t * s.along]);
        HIJAX_UNROLL
        for (int v = 0; v < vecs; ++v) {
          c[i][v] = fma(a, load(s.b.data + t * s.b.stride + v * kLanes), c[i][v]);
        }
      }
    }
    HIJAX_UNROLL
    for (int i = 0; i < rows; ++i) {
      HIJAX_UNROLL
      for (int v = 0; v < vecs; ++v) store(s.c + i * s.c_stride + v * kLanes, c[i][v]);
    }
  }
  if constexpr (rows > 1) {
    if (count) accumulate<rows - 1, vecs>(s, count);
  }
}

// Decoding: a few rows

using Quad = float __attribute__((vector_size(16)));

// The sum of the lanes of each of four vectors.
HIJAX_INLINE Quad sums(const Vec* v) {
  Quad q[4];
  HIJAX_UNROLL
  for (int i = 0; i < 4; ++i) {
    Quad parts[kLanes / 4];
    std::memcpy(parts, v + i, sizeof parts);
    q[i] = parts[0];
    for (int part = 1; part < kLanes / 4; ++part) q[i] += parts[part];
  }
  const auto pairs = [](Quad a, Quad b) {
    return Quad{a[0], a[2], b[0], b[2]} + Quad{a[1], a[3], b[1], b[3]};
  };
  return pairs(pairs(q[0], q[1]), pairs(q[2], q[3]));
}

// The scores of `count` rows with four keys.
template <int rows>
HIJAX_INLINE void score(Rows queries, Index count, const float* const* keys, float* to,
                        Index stride) {
  for (; count >= rows; count -= rows, queries.data += rows * queries.stride, to += rows * stride) {
    Vec c[rows][4] = {};
    for (Index d = 0; d < queries.stride; d += kLanes) {
      HIJAX_UNROLL
      for (int i = 0; i < 4 * rows; ++i) {
        const Vec query = load(queries.data + i % rows * queries.stride + d);
        c[i % rows][i / rows] = fma(query, load(keys[i / rows] + d), c[i % rows][i / rows]);
      }
    }
    HIJAX_UNROLL
    for (int i = 0; i < rows; ++i) {
      const Quad scores = sums(c[i]);
      std::memcpy(to + i * stride, &scores, sizeof scores);
    }
  }
  if constexpr (rows > 1) {
    if (count) score<rows - 1>(queries, count, keys, to, stride);
  }
}

void attend_few(const AttentionTask& t) {
  constexpr Index kAhead = 16;
  const Index count = t.end - t.first, stride = round_up(count, kLanes);
  const Index depth = round_up(t.keys.width, kLanes), width = round_up(t.values.width, kLanes);
  float* const queries = scratch<float>(Purpose::kTile, t.rows * (depth + width + stride));
  float *const mixed = queries + t.rows * depth, *const scores = mixed + t.rows * width;
  for (Index r = 0; r < t.rows; ++r) {
    store(queries + (r + 1) * depth - kLanes, Vec{});
    std::memcpy(queries + r * depth, t.queries + r * t.keys.width, t.keys.width * sizeof(float));
  }

  for (Index at = 0; at < count; at += kRun) {
    const Index run = min(kRun, count - at);
    const Rows keys = read(t.keys, t.first + at, run);
    const Index ahead = t.keys.entries.type == Numbers::Type::kFloat32 ? kAhead : kRun;
    for (Index s = 0; s < run; s += 4) {
      const float* four[4];
      for (int j = 0; j < 4; ++j) {
        four[j] = keys.data + min(s + j, run - 1) * keys.stride;
        fetch(t.keys, t.first + at + s + j + ahead), fetch(t.values, t.first + at + s + j);
      }
      score<3>({queries, depth}, t.rows, four, scores + at + s, stride);
    }
  }

  for (Index r = 0; r < t.rows; ++r) {
    float* own = scores + r * stride;
    apply(*t.maskings[r], t.first, t.end, own, 1);
    for (Index s = count; s < stride; ++s) own[s] = -kInfinity;
    Vec greatest = splat(-kInfinity), total{};
    for (Index s = 0; s < stride; s += kLanes) greatest = larger(load(own + s), greatest);
    const Vec shift = shift_for(splat(t.greatest[r] = largest(greatest)));
    for (Index s = 0; s < stride; s += kLanes) {
      const Vec weights = exponential(load(own + s) - shift);
      store(own + s, weights), total += weights;
    }
    t.total[r] = sum(total);
  }

  for (Index at = 0; at < count; at += kRun) {
    const Index run = min(kRun, count - at);
    const Rows values = read(t.values, t.first + at, run);
    for (Index e = 0; e < width;) {
      const Sum s{scores + at, stride,    1,     {values.data + e, values.stride},
                  run,         mixed + e, width, !at};
      const bool is_wide = e + 4 * kLanes <= width;
      is_wide ? accumulate<3, 4>(s, t.rows) : accumulate<3, 1>(s, t.rows);
      e += is_wide ? 4 * kLanes : kLanes;
    }
  }
  for (Index r = 0; r < t.rows; ++r) {
    std::memcpy(t.mixed + r * t.values.width, mixed + r * width, t.values.width * sizeof(float));
  }
}

// A prompt: each row has a lane, so every array here is transposed, and no sum crosses lanes.

constexpr int kVecs = kRegisters > 16 ? 3 : 2;
constexpr Index kMostRows = kVecs * kLanes;
static_assert(kMostRows >= kFewQueries);

void attend_many(const AttentionTask& t) {
  const Index count = t.end - t.first, depth = t.keys.width, width = t.values.width;
  float* const queries = scratch<float>(Purpose::kTile, kMostRows * (depth + width + count));
  float *const mixed = queries + kMostRows * depth, *const scores = mixed + kMostRows * width;
  if (t.rows < kMostRows) std::memset(queries, 0, kMostRows * depth * sizeof(float));
  for (Index r = 0; r < t.rows; ++r) {
    for (Index d = 0; d < depth; ++d) queries[d * kMostRows + r] = t.queries[r * depth + d];
  }

  for (Index at = 0; at < count; at += kRun) {
    const Index run = min(kRun, count - at);
    const Rows keys = read(t.keys, t.first + at, run);
    float* to = scores + at * kMostRows;
    accumulate<6, kVecs>(
        {keys.data, keys.stride, 1, {queries, kMostRows}, depth, to, kMostRows, true}, run);
  }

  for (Index r = 0; r < t.rows; ++r) apply(*t.maskings[r], t.first, t.end, scores + r, kMostRows);
  for (Index r = 0; r < t.rows; r += kLanes) {
    float* const own = scores + r;
    Vec greatest = splat(-kInfinity), total{};
    for (Index s = 0; s < count; ++s) greatest = larger(load(own + s * kMostRows), greatest);
    const Vec shift = shift_for(greatest);
    for (Index s = 0; s < count; ++s) {
      const Vec weights = exponential(load(own + s * kMostRows) - shift);
      store(own + s * kMostRows, weights), total += weights;
    }
    for (Index i = 0; i < min(kLanes, t.rows - r); ++i) {
      t.greatest[r + i] = greatest[i], t.total[r + i] = total[i];
    }
  }

  for (Index at = 0; at < count; at += kRun) {
    const Index run = min(kRun, count - at);
    const Rows values = read(t.values, t.first + at, run),
               weights{scores + at * kMostRows, kMostRows};
    accumulate<6, kVecs>({values.data, 1, values.stride, weights, run, mixed, kMostRows, !at},
                         width);
  }
  for (Index r = 0; r < t.rows; ++r) {
    for (Index e = 0; e < width; ++e) t.mixed[r * width + e] = mixed[e * kMostRows + r];
  }
}

void attend(const AttentionTask& t) { t.rows <= kFewQueries ? attend_few(t) : attend_many(t); }

}  // namespace

extern const AttentionKernels kKernels;
const AttentionKernels kKernels = {measure, attend, kMostRows};

}  // namespace hijax::HIJAX_ISA::attention
