// Integer products with a few rows of x. Memory sets the pace, so codes go straight from it to the
// multiplier.
#pragma once

#include "bytes/arranged.h"
#include "lookahead.h"

namespace hijax::HIJAX_ISA::bytes {

// The rows of W that are read side by side. They share the loads of x, and each is in another band
// of W, so that memory serves that many long runs at once. See lookahead.h.
constexpr int kBands = kWidth == 32 ? 4 : 8;

// The sum of the lanes of each of four vectors, in the first four lanes.
HIJAX_INLINE Floats sum_lanes(const Floats* sums) {
  Bytes v[] = {Bytes(sums[0]), Bytes(sums[1]), Bytes(sums[2]), Bytes(sums[3])};
  transpose_lanes(v);
  Floats total = (Floats(v[0]) + Floats(v[1])) + (Floats(v[2]) + Floats(v[3]));
  HIJAX_UNROLL
  for (int step = kLanes / 2; step >= 4; step /= 2) total += permute(total, lane_numbers() ^ step);
  return total;
}

// Contracts whole rows of W: the task's, which are in the first band, and the same of each other.
template <Codes codes, Span level_span>
void dots(const Stored& w, const IntegerPlan& plan, const IntegerTask& t) {
  constexpr int kVectors = vectors_along(codes), kStep = kVectors * kWidth;
  constexpr Index kAhead = 512;
  const Decoder<codes> decoder(w, plan);
  const Index row0 = t.region.row0, count = t.region.row1 - row0, stride = w.code_stride;
  const Index steps = ceil_div(w.cols, kStep), step_bytes = kStep / 8 * decoder.bits();
  const Index units = units_in(plan, w.cols), span = (steps - 1) * step_bytes + kStep;
  const Index band = ceil_div(w.rows, kBands), log = plan.unit_log;
  const Ints which = lane_numbers() * (4 * kVectors) >> int(min(log, 30));

  // The numbers of one row's bands lie `apart`.
  const Index apart = count * units + kSlack;
  const ScaleTile tile = room_for(w, kBands * apart, units);
  for (Index j = 0; j < kBands; ++j) {
    const Index first = min(row0 + j * band, w.rows), end = min(first + count, w.rows);
    const ScaleTile own{tile.scale + j * apart, tile.shift ? tile.shift + j * apart : nullptr, units};
    read_affine(w, {first, end, 0, units}, 1, unit_of(plan), (count - (end - first)) * units, own);
  }

  Byte* const copies = scratch<Byte>(Purpose::kCodes, kBands * span);
  for (Index r = 0; r < count; ++r) {
    const Byte* rows[kBands];
    HIJAX_UNROLL
    for (int j = 0; j < kBands; ++j) {
      const Index row = min(row0 + r + j * band, w.rows - 1);
      rows[j] = readable(w.codes + row * stride, span, w.codes_end, copies + j * span);
    }
    for (Index i = 0; i < t.m; ++i) {
      const auto* x = reinterpret_cast<const Step<kVectors>*>(t.x + i * plan.row_bytes);
      Floats sums[kBands] = {};
      for (Index s = 0, at = 0; s < steps; ++s, ++x, at += step_bytes) {
        const float* scale = tile.scale + r * units + (s * kStep >> log);
        HIJAX_UNROLL
        for (int j = 0; j < kBands; ++j, scale += apart) {
          Bytes levels[kVectors];
          __builtin_prefetch(displaced(rows[j] + at, kAhead));
          decoder.template along<level_span>(rows[j] + at, levels);
          const Ints sum = dot<level_span>(x->start, levels, x->codes);
          sums[j] += to_floats(sum) * x->scale * pick(scale, which);
        }
      }
      for (Index u = 0; tile.shift && u < units; u += kLanes) {
        const Floats totals = load<Floats>(reinterpret_cast<const float*>(x) + u);
        HIJAX_UNROLL
        for (int j = 0; j < kBands; ++j) {
          sums[j] += totals * load<Floats>(tile.shift + j * apart + r * units + u);
        }
      }
      HIJAX_UNROLL
      for (int j = 0; j < kBands; ++j) {
        if (row0 + r + j * band >= w.rows) break;
        t.out[i * t.out_stride + r + j * band] = sum_lanes(sums + j / 4 * 4)[j % 4];
      }
    }
  }
}

// Contracts columns of W, a group of rows at a time.
template <Codes codes, Span level_span>
void sweep(const Stored& w, const IntegerPlan& plan, const IntegerTask& t) {
  const Decoder<codes> decoder(w, plan);
  const Region region = t.region;
  const Index cols = region.col1 - region.col0, padded = round_up(cols, kWidth);
  const Index stride = w.code_stride, bits = decoder.bits(), size = Index{1} << group_log(plan);
  float* const totals = scratch<float>(Purpose::kTile, t.m * padded);
  std::memset(totals, 0, t.m * padded * sizeof(float));

  const Index byte_rows = size / 8 * bits, pace = ceil_div(bits * kWidth, t.m);
  const Index ahead = round_up(Lookahead::rows_for(padded), byte_rows);
  Lookahead next(displaced(w.codes, (region.row0 / 8 * bits + ahead) * stride + region.col0), ahead,
                 padded, stride);
  ScaleTile tile{};
  for (Index r = region.row0; r < region.row1; r += size) {
    if (const Index unit = r >> plan.unit_log; r == region.row0 || r == unit << plan.unit_log) {
      tile = read_affine(w, {unit, unit + 1, region.col0, region.col1}, unit_of(plan), 1, kWidth);
    }
    const Byte* const first = w.codes + r / 8 * bits * stride + region.col0;
    const Byte* const rows =
        readable(first, (byte_rows - 1) * stride + padded, w.codes_end, Purpose::kCodes);
    for (Index i = 0; i < t.m; ++i) {
      const Group& x = reinterpret_cast<const Group*>(t.x + i * plan.row_bytes)[r / size];
      for (Index c = 0; c < cols; c += kWidth) {
        const Ints start = Ints{} + x.start;
        Ints sums[] = {start, start, start, start};
        const Byte* p = rows + c;
        for (Index q = 0; q < size / 4; q += 2, p += bits * stride) {
          next.advance(pace);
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
