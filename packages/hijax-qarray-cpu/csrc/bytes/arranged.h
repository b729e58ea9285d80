// A row of x, in the forms in which the integer kernels read it.
//
// A level arrives with a bias, so each sum starts from minus the bias times the sum of x. An offset
// is multiplied by the sum of x itself.
#pragma once

#include "bytes/decoder.h"
#include "bytes/rounding.h"
#include "bytes/scales.h"

namespace hijax::HIJAX_ISA::bytes {

// For kDots, a row is one of these for each step, and then the sum of each unit.
template <int vectors>
struct __attribute__((may_alias)) Step {
  Bytes codes[vectors];
  Ints start;
  Floats scale;
};

// For kSweep and kPanels, it is one of these for each run of x that shares its own and W's scale.
struct __attribute__((may_alias)) Group {
  std::int8_t codes[kRoundingBlock];
  std::int32_t start;
  float scale, sum;
};

// For kTiles, each run of kTileRows rows shares these.
struct __attribute__((may_alias)) TileGroup {
  std::int8_t codes[kTileRows][kRoundingBlock];
  float scale[kTileRows], sum[kTileRows];
};

#if defined(HIJAX_AMX)
constexpr bool kHasTiles = true;
#else
constexpr bool kHasTiles = false;
#endif

HIJAX_INLINE bool uses_tiles(const IntegerPlan& plan) {
  return kHasTiles && plan.method == IntegerPlan::Method::kTiles;
}
HIJAX_INLINE int group_log(const IntegerPlan& plan) { return min(plan.unit_log, 5); }
HIJAX_INLINE Index unit_of(const IntegerPlan& plan) { return Index{1} << plan.unit_log; }
HIJAX_INLINE Index units_in(const IntegerPlan& plan, Index k) {
  return (k + unit_of(plan) - 1) >> plan.unit_log;
}

inline Index steps_bytes(const IntegerPlan& plan, Index k) {
  return vectors_along(plan.codes) == 2 ? ceil_div(k, 2 * kWidth) * sizeof(Step<2>)
                                        : ceil_div(k, kWidth) * sizeof(Step<1>);
}

inline Index arranged_bytes(const IntegerPlan& plan, Index k) {
  if (plan.method == IntegerPlan::Method::kDots) {
    return steps_bytes(plan, k) + round_up(units_in(plan, k), kLanes) * sizeof(float);
  }
  const Index groups = round_up(k, kRoundingBlock) >> group_log(plan);
  if (uses_tiles(plan)) return groups * sizeof(TileGroup) / kTileRows;
  // An odd number of cache lines keeps the rows out of each other's cache sets.
  return round_up(groups * sizeof(Group), kCacheLine) | kCacheLine;
}

template <int count>
HIJAX_INLINE std::int32_t sum_of(const std::int8_t* codes) {
  std::int32_t sum = -128 * count;
  for (int i = 0; i < count; ++i) sum += Byte(codes[i] ^ 0x80);
  return sum;
}

template <int vectors>
void arrange_steps(const Stored& w, const IntegerPlan& plan, const std::int8_t* __restrict codes,
                   const float* scales, Index k, Byte* __restrict to) {
  const Bytes ones = Bytes{} + 1;
  const Ints which = lane_numbers() * (4 * vectors) / int{kRoundingBlock};
  const float factor = 1.0f / w.format->whole;
  auto* step = reinterpret_cast<Step<vectors>*>(to);
  for (Index i = 0; i < k; i += vectors * kWidth, ++step) {
    Byte* own = reinterpret_cast<Byte*>(step->codes);
    for (int j = 0; j < kWidth; ++j) {
      for (int v = 0; v < vectors; ++v) own[v * kWidth + j] = codes[i + j * vectors + v];
    }
    Ints sums{};
    for (const Bytes& part : step->codes) sums = dot<Span::kSmall>(sums, {ones}, {part});
    step->start = sums * -plan.bias;
    step->scale = permute(load<Floats>(scales + i / kRoundingBlock), which) * factor;
  }
  if (w.shift_kind == Shift::kNone) return;
  float* sums = reinterpret_cast<float*>(step);
  std::memset(sums, 0, round_up(units_in(plan, k), kLanes) * sizeof(float));
  for (Index i = 0; i < k; i += 16) {
    sums[i >> plan.unit_log] += sum_of<16>(codes + i) * scales[i / kRoundingBlock];
  }
}

template <int size>
void arrange_groups(const Stored& w, const IntegerPlan& plan, std::int8_t* codes,
                    const float* scales, Index k, Index row, Byte* to) {
  static constexpr Byte kEvenThenOdd[] = {0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15};
  const Bytes order = quarters(kEvenThenOdd, 0);
  for (Index i = 0; are_nibbles(plan.codes) && i < k; i += kWidth) {
    store(codes + i, look_up(load<Bytes>(codes + i), order));
  }
  const float factor = 1.0f / w.format->whole;
  const Index place = row % kTileRows;
  auto* group = reinterpret_cast<Group*>(to + row * plan.row_bytes);
  auto* tile = reinterpret_cast<TileGroup*>(to + (row - place) * plan.row_bytes);
  const bool is_summed = !uses_tiles(plan) || w.shift_kind != Shift::kNone;
  for (Index i = 0, g = 0; i < round_up(k, kRoundingBlock); i += size, ++g) {
    const std::int32_t sum = is_summed ? sum_of<size>(codes + i) : 0;
    const float scale = scales[i / kRoundingBlock];
    if (uses_tiles(plan)) {
      std::memcpy(tile[g].codes[place], codes + i, size);
      tile[g].scale[place] = scale * factor, tile[g].sum[place] = scale * sum;
    } else {
      std::memcpy(group[g].codes, codes + i, size);
      group[g].start = -plan.bias * sum, group[g].scale = scale * factor, group[g].sum = scale * sum;
    }
  }
}

inline void arrange(const Stored& w, const IntegerPlan& plan, const Activations& x, Index row,
                    Byte* to) {
  const Index k = x.k, padded = round_up(k, 2 * kWidth), blocks = ceil_div(k, kRoundingBlock);
  auto* codes = scratch<std::int8_t>(Purpose::kCodes, padded);
  float* scales = scratch<float>(Purpose::kScales, blocks + kSlack);
  if (x.type == Activations::Type::kInt8) {
    std::memcpy(codes, static_cast<const std::int8_t*>(x.data) + row * k, k);
    const float* given = x.scale + row * ceil_div(k, x.block);
    const Index times = ceil_div(x.block, kRoundingBlock);
    for (Index b = 0; b < blocks; ++given) {
      for (const Index end = min(b + times, blocks); b < end; ++b) scales[b] = *given;
    }
  } else {
    round_row(x, row, codes, scales);
  }
  std::memset(codes + k, 0, padded - k);
  store(scales + blocks, Floats{});
  if (plan.method == IntegerPlan::Method::kDots) {
    const auto as_steps = vectors_along(plan.codes) == 2 ? arrange_steps<2> : arrange_steps<1>;
    as_steps(w, plan, codes, scales, k, to + row * plan.row_bytes);
  } else {
    const auto as_groups = group_log(plan) == 4 ? arrange_groups<16> : arrange_groups<32>;
    as_groups(w, plan, codes, scales, k, row, to);
  }
}

// Quad `quad` of a group, in every lane.
HIJAX_INLINE Bytes broadcast(const Group& group, Index quad) {
  return Bytes(Ints{} + load<std::int32_t>(group.codes + 4 * quad));
}

}  // namespace hijax::HIJAX_ISA::bytes
