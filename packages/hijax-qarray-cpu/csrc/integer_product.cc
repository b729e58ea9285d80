#include <algorithm>
#include <atomic>
#include <vector>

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

// One product's share of the tasks.
struct Share {
  Cut cut;
  Index band, parts, strips;
  Index first_task, first_partial;
};

// Rows [row, row + m) of x, which are arranged once for all the products. Returns whether the
// results are finite.
bool multiply_slab(const Product* products, Index count, const IntegerPlan& plan, Index row,
                   Index m) {
  const ByteKernels& kernels = *products->kernels.bytes;
  const Activations x = rows_of(products->x, row, m);
  const Index k = x.k;
  std::vector<Share> shares(count);
  Index tasks = 0, partials = 0, workers = 0;
  for (Index i = 0; i < count; ++i) {
    Product slab = products[i];
    slab.x = x;
    const Cut cut = cut_for(slab, plan);
    const Index band = ceil_div(slab.n(), plan.bands);
    const Index parts = ceil_div(k, cut.depth), strips = ceil_div(band, cut.width);
    shares[i] = {cut, band, parts, strips, tasks, partials};
    tasks += ceil_div(m, cut.height) * parts * strips, partials += (parts - 1) * m * slab.n();
    workers = min(workers + slab.workers(), slab.threads);
  }

  // The rows that fill out the last tile give results that are dropped.
  const Index room = plan.method == Method::kTiles ? round_up(m, kTileRows) : m;
  auto* arranged = scratch<std::uint8_t>(Purpose::kArranged, room * plan.row_bytes);
  if (room > m) {
    std::fill_n(arranged + (room - kTileRows) * plan.row_bytes, kTileRows * plan.row_bytes, 0);
  }
  parallel_for(m * k < (1 << 13) ? 1 : workers, ceil_div(m, kTileRows), [&](Index run) {
    for (Index i = run * kTileRows; i < min(m, (run + 1) * kTileRows); ++i) {
      kernels.arrange(products->w, plan, x, i, arranged);
    }
  });

  const auto checks_each = [&](const Share& s) { return s.parts == 1 && plan.bands == 1; };
  float* partial = scratch<float>(Purpose::kPartialSums, partials);
  std::atomic<bool> finite{true};
  parallel_for(workers, tasks, [&](Index i) {
    Index which = count - 1;
    while (shares[which].first_task > i) --which;
    const Product& p = products[which];
    const Share& s = shares[which];
    i -= s.first_task;
    const Index n = p.n(), n0 = i % s.strips * s.cut.width, n1 = min(n0 + s.cut.width, s.band);
    const Index part = i / s.strips % s.parts, k0 = part * s.cut.depth;
    const Index m0 = i / s.strips / s.parts * s.cut.height;
    float* out = part == 0 ? p.out + row * n : partial + s.first_partial + (part - 1) * m * n;
    const IntegerTask t{p.region(k0, min(k0 + s.cut.depth, k), n0, n1),
                        arranged + m0 * plan.row_bytes, min(s.cut.height, m - m0),
                        out + m0 * n + n0, n};
    kernels.multiply(p.w, plan, t);
    if (checks_each(s) && !kernels.all_finite(t.out, t.m, n1 - n0, n)) finite = false;
  });
  for (Index i = 0; i < count; ++i) {
    const Share& s = shares[i];
    const Index size = m * products[i].n();
    float* out = products[i].out + row * products[i].n();
    if (s.parts > 1) add_partial_sums(partial + s.first_partial, s.parts - 1, size, workers, out);
    if (!checks_each(s) && !kernels.all_finite(out, 1, size, 0)) return false;
  }
  return finite;
}

}  // namespace

Outcome multiply_integers(const Product* products, Index count) {
  constexpr Index kMostRows = 512;
  const Product& first = *products;
  const Index m = first.x.m, height = piece(m, ceil_div(m, kMostRows), 1);
  IntegerPlan plan;
  if (!suits(first.x) || !first.kernels.bytes->plan(first.w, first.contract, m, &plan)) {
    return Outcome::kUnsuited;
  }
  for (Index row = 0; row < m; row += height) {
    if (!multiply_slab(products, count, plan, row, min(height, m - row))) {
      return Outcome::kNotFinite;
    }
  }
  return Outcome::kFinite;
}

}  // namespace hijax
