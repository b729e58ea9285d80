#include <algorithm>
#include <atomic>

#include "parallel.h"
#include "product.h"
#include "scratch.h"

namespace hijax {
namespace {

using Method = IntegerPlan::Method;

// The size of a task: rows of x, length of the contracted axis, and columns of the result.
struct Cut {
  Index height, depth, width;
};

Cut cut_for(const Product& p, const IntegerPlan& plan) {
  const Index m = p.x.m, k = p.x.k, n = p.n();
  if (plan.method == Method::kDots) {
    // Small tasks let the threads finish together.
    constexpr Index kBytesPerTask = 48 << 10;
    const Index tasks = round_up(ceil_div(n * p.w.code_stride, kBytesPerTask), p.workers());
    return {m, k, piece(ceil_div(n, plan.bands), tasks, plan.width)};
  }
  if (p.contract == 0 && m <= kSmallBatch) {
    // Memory sets the pace, and is fastest when read in long runs. So tasks are wide and shallow,
    // and their results are added afterwards.
    const Index parts = round_up(min(k / (64 * (m + 1)), 16), 2);
    return {m, piece(k, parts, kRoundingBlock), piece(n, ceil_div(n, 4096), plan.width)};
  }
  // Every task makes its own panels, so x is cut only to fit in cache, or if W is narrow.
  constexpr Index kCachedBytes = 512 << 10;
  const Index parts = max(m * plan.row_bytes / kCachedBytes + 1, n < 1024 && m >= 96 ? 2 : 1);
  return {piece(m, parts, plan.method == Method::kTiles ? kTileRows : 12), k, plan.width};
}

bool suits(const Activations& x) {
  if (x.type != Activations::Type::kInt8) return x.rounds;
  if (x.block % kRoundingBlock != 0 && x.block != x.k) return false;
  const auto* codes = static_cast<const std::int8_t*>(x.data);
  return std::count(codes, codes + x.m * x.k, std::int8_t{-128}) == 0;
}

// Returns whether the results are finite.
bool multiply_slab(const Product& p, const IntegerPlan& plan) {
  const ByteKernels& kernels = *p.kernels.bytes;
  const Index m = p.x.m, k = p.x.k, n = p.n(), workers = p.workers();
  // The rows that fill out the last tile give results that are dropped.
  const Index room = plan.method == Method::kTiles ? round_up(m, kTileRows) : m;
  auto* arranged = scratch<std::uint8_t>(Purpose::kArranged, room * plan.row_bytes);
  if (room > m) {
    std::fill_n(arranged + (room - kTileRows) * plan.row_bytes, kTileRows * plan.row_bytes, 0);
  }
  parallel_for(m * k < (1 << 13) ? 1 : workers, ceil_div(m, kTileRows), [&](Index run) {
    for (Index i = run * kTileRows; i < min(m, (run + 1) * kTileRows); ++i) {
      kernels.arrange(p.w, plan, p.x, i, arranged);
    }
  });

  const Cut cut = cut_for(p, plan);
  const Index band = ceil_div(n, plan.bands);
  const Index parts = ceil_div(k, cut.depth), strips = ceil_div(band, cut.width);
  const bool checks_each = parts == 1 && plan.bands == 1;
  float* partial = scratch<float>(Purpose::kPartialSums, (parts - 1) * m * n);
  std::atomic<bool> finite{true};
  parallel_for(workers, ceil_div(m, cut.height) * parts * strips, [&](Index i) {
    const Index n0 = i % strips * cut.width, n1 = min(n0 + cut.width, band);
    const Index part = i / strips % parts, k0 = part * cut.depth;
    const Index m0 = i / strips / parts * cut.height;
    float* out = (part == 0 ? p.out : partial + (part - 1) * m * n) + m0 * n + n0;
    const IntegerTask t{p.region(k0, min(k0 + cut.depth, k), n0, n1),
                        arranged + m0 * plan.row_bytes, min(cut.height, m - m0), out, n};
    kernels.multiply(p.w, plan, t);
    if (checks_each && !kernels.all_finite(out, t.m, n1 - n0, n)) finite = false;
  });
  if (checks_each) return finite;
  if (parts > 1) add_partial_sums(partial, parts - 1, m * n, workers, p.out);
  return kernels.all_finite(p.out, 1, m * n, 0);
}

}  // namespace

Outcome multiply_integers(const Product& product) {
  constexpr Index kMostRows = 512;
  const Index m = product.x.m, height = piece(m, ceil_div(m, kMostRows), 1);
  IntegerPlan plan;
  if (!suits(product.x) || !product.kernels.bytes->plan(product.w, product.contract, m, &plan)) {
    return Outcome::kUnsuited;
  }
  for (Index m0 = 0; m0 < m; m0 += height) {
    Product slab = product;
    slab.x = rows_of(product.x, m0, min(height, m - m0));
    slab.out += m0 * product.n();
    if (!multiply_slab(slab, plan)) return Outcome::kNotFinite;
  }
  return Outcome::kFinite;
}

}  // namespace hijax
