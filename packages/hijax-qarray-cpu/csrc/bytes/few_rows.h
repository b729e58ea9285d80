// Integer products with a few rows of x. Memory sets the pace, so codes go straight from it to the
// multiplier.
#pragma once

#include "bytes/arranged.h"

namespace hijax::HIJAX_ISA::bytes {

// The rows of W that are read side by side, so that they share the loads of x.
constexpr int kDotRows = 4;

// Writes the sum of the lanes of each of the first `count` vectors.
HIJAX_INLINE void store_sums(const Floats* sums, Index count, float* out) {
  using Quarter = float __attribute__((vector_size(16)));
  Bytes v[] = {Bytes(sums[0]), Bytes(sums[1]), Bytes(sums[2]), Bytes(sums[3])};
  transpose_lanes(v);
  Floats total = (Floats(v[0]) + Floats(v[1])) + (Floats(v[2]) + Floats(v[3]));
  HIJAX_UNROLL
  for (int step = kLanes / 2; step >= 4; step /= 2) total += permute(total, lane_numbers() ^ step);
  const Quarter first = load<Quarter>(&total);
  if (count >= kDotRows) return store(out, first);
  for (Index j = 0; j < count; ++j) out[j] = first[j];
}

// Contracts whole rows of W.
template <Codes codes, Span level_span>
void dots(const Stored& w, const IntegerPlan& plan, const IntegerTask& t) {
  constexpr int kVectors = Decoder<codes>::kVectors, kStep = kVectors * kWidth;
  const Decoder<codes> decoder(w, plan);
  const Index row0 = t.region.row0, row1 = t.region.row1, stride = w.code_stride;
  const Index steps = ceil_div(w.cols, kStep), step_bytes = kStep / 8 * decoder.bits();
  const Index units = units_in(plan, w.cols), span = (steps - 1) * step_bytes + kWidth;
  const Index ahead = max(kDotRows * stride, 4096);
  const int log = plan.unit_log;
  const ScaleTile tile =
      read_affine(w, {row0, row1, 0, units}, 1, unit_of(plan),
                  round_up(row1 - row0, kDotRows) * units - (row1 - row0) * units);
  const Ints which = lane_numbers() * (4 * kVectors) >> int(min(log, 30));

  for (Index r = row0; r < row1; r += kDotRows) {
    const Byte* const first = w.codes + r * stride;
    const Byte* const rows =
        readable(first, (kDotRows - 1) * stride + span, w.codes_end, Purpose::kCodes);
    const float* scales = tile.scale + (r - row0) * units;
    for (Index i = 0; i < t.m; ++i) {
      const auto* x = reinterpret_cast<const Step<kVectors>*>(t.x + i * plan.row_bytes);
      const Byte *p = rows, *next = displaced(first, ahead);
      Floats sums[kDotRows] = {};
      for (Index s = 0; s < steps; ++s, ++x, p += step_bytes) {
        const float* scale = scales + (s * kStep >> log);
        HIJAX_UNROLL
        for (int b = 0; b < kDotRows * kWidth; b += kCacheLine) prefetch(next, b);
        next = displaced(next, kDotRows * step_bytes);
        HIJAX_UNROLL
        for (int j = 0; j < kDotRows; ++j) {
          Bytes levels[kVectors];
          decoder.along(p + j * stride, levels);
          const Ints sum = dot<level_span>(x->start, levels, x->codes);
          sums[j] += to_floats(sum) * x->scale * permute(load<Floats>(scale + j * units), which);
        }
      }
      for (Index u = 0; tile.shift && u < units; u += kLanes) {
        const Floats totals = load<Floats>(reinterpret_cast<const float*>(x) + u);
        HIJAX_UNROLL
        for (int j = 0; j < kDotRows; ++j) {
          sums[j] += totals * load<Floats>(tile.shift + (r - row0 + j) * units + u);
        }
      }
      store_sums(sums, row1 - r, t.out + i * t.out_stride + (r - row0));
    }
  }
}

// Fetches a region of codes in the order of its addresses, which memory serves fastest, while a
// kernel jumps from row to row in the region before it.
class Lookahead {
 public:
  Lookahead(const Byte* p, Index width, Index stride)
      : p_(p), at_(0), end_(width), width_(width), stride_(stride) {}

  HIJAX_INLINE void advance(Index bytes) {
    prefetch(p_, at_);
    at_ += bytes;
    if (__builtin_expect(at_ >= end_, 0)) end_ += stride_, at_ = end_ - width_;
  }

 private:
  const Byte* p_;
  Index at_, end_, width_, stride_;
};

// Contracts columns of W, a group of rows at a time.
template <Codes codes, Span level_span>
void sweep(const Stored& w, const IntegerPlan& plan, const IntegerTask& t) {
  const Decoder<codes> decoder(w, plan);
  const Region region = t.region;
  const Index cols = region.col1 - region.col0, padded = round_up(cols, kWidth);
  const Index stride = w.code_stride, bits = decoder.bits(), size = Index{1} << group_log(plan);
  float* const totals = scratch<float>(Purpose::kTile, t.m * padded);
  std::memset(totals, 0, t.m * padded * sizeof(float));

  ScaleTile tile{};
  for (Index r = region.row0; r < region.row1; r += size) {
    if (const Index unit = r >> plan.unit_log; r == region.row0 || r == unit << plan.unit_log) {
      tile = read_affine(w, {unit, unit + 1, region.col0, region.col1}, unit_of(plan), 1, kWidth);
    }
    const Index byte_rows = size / 8 * bits;
    const Byte* const first = w.codes + r / 8 * bits * stride + region.col0;
    const Byte* const rows =
        readable(first, (byte_rows - 1) * stride + padded, w.codes_end, Purpose::kCodes);
    for (Index i = 0; i < t.m; ++i) {
      const Group& x = reinterpret_cast<const Group*>(t.x + i * plan.row_bytes)[r / size];
      Lookahead next(displaced(first, byte_rows * stride), padded, stride);
      for (Index c = 0; c < cols; c += kWidth) {
        const Ints start = Ints{} + x.start;
        Ints sums[] = {start, start, start, start};
        const Byte* p = rows + c;
        for (Index q = 0; q < size / 4; q += 2, p += bits * stride) {
          for (Index b = 0; b < bits; ++b) next.advance(kWidth);
          Bytes quads[2][4];
          decoder.down(p, stride, quads);
          HIJAX_UNROLL
          for (int v = 0; v < 4; ++v) {
            sums[v] = dot<level_span>(sums[v], {quads[0][v], quads[1][v]},
                                      {broadcast(x, q), broadcast(x, q + 1)});
          }
        }
        HIJAX_UNROLL
        for (int v = 0; v < 4; ++v) {
          const Index at = c + v * kLanes;
          Floats total = load<Floats>(totals + i * padded + at);
          total += to_floats(sums[v]) * x.scale * load<Floats>(tile.scale + at);
          if (tile.shift) total += x.sum * load<Floats>(tile.shift + at);
          store(totals + i * padded + at, total);
        }
      }
    }
  }
  for (Index i = 0; i < t.m; ++i) {
    std::memcpy(t.out + i * t.out_stride, totals + i * padded, cols * sizeof(float));
  }
}

}  // namespace hijax::HIJAX_ISA::bytes
