#include <algorithm>
#include <cstring>

#include "parallel.h"
#include "product.h"
#include "scratch.h"
#include "staging.h"

namespace hijax {
namespace {

// The part of x that is converted to float32 at once: rows [m0, m0 + m), columns [k0, k0 + k).
struct Slab {
  Index m0, m, k0, k;
};
constexpr Index kSlabFloats = kMaxBatch * 2048;

// Writes x[row, k0:k0 + count] to `to` as float32.
void read_row(const Activations& x, Index row, Index k0, Index count, float* to) {
  const Index start = row * x.k + k0;
  if (x.type == Activations::Type::kFloat32) {
    std::copy_n(static_cast<const float*>(x.data) + start, count, to);
  } else if (x.type == Activations::Type::kBfloat16) {
    const auto* from = static_cast<const std::uint16_t*>(x.data) + start;
    for (Index i = 0; i < count; ++i) {
      const std::uint32_t bits = std::uint32_t{from[i]} << 16;
      std::memcpy(to + i, &bits, sizeof bits);
    }
  } else {
    const auto* from = static_cast<const std::int8_t*>(x.data) + start;
    const float* scale = x.scale + row * ceil_div(x.k, x.block);
    for (Index i = 0, block = k0 / x.block; i < count; ++block) {
      const float s = scale[block];
      for (const Index end = min(count, (block + 1) * x.block - k0); i < end; ++i) {
        to[i] = from[i] * s;
      }
    }
  }
}

// The size of a task: rows of x, length of the contracted axis, and columns of the result.
struct Cut {
  Index height, depth, width;
};

// One call of `multiply_floats`.
struct FloatProduct : Product {
  bool literal;
  Index n, workers;

  // The task that multiplies x[:, k0:k1] into out[:, n0:n1], without its x and its out.
  Task task(Index k0, Index k1, Index n0, Index n1) const {
    Task t{};
    static_cast<Region&>(t) = region(k0, k1, n0, n1);
    t.scratch = scratch<float>(Purpose::kTile, kScratchFloats);
    return t;
  }

  // What has to be converted for a few rows of x is taken in pieces that stay in cache.
  void run(Kernel kernel, const Task& whole) const {
    Index rows = whole.row1 - whole.row0;
    if (whole.m <= kSmallBatch && whole.panel == 0 && (stages_codes(w) || stages_scales(w))) {
      // The cuts change the order of a sum, so they cannot follow a width that the threads decide.
      const Index width = contract == 0 ? min(n, 4096) : whole.col1 - whole.col0;
      rows = round_up(ceil_div(stages_codes(w) ? 1 << 14 : 1 << 16, width), kStep);
    }
    for (Index r = whole.row0; r < whole.row1; r += rows) {
      Task t = whole;
      t.row0 = r, t.row1 = min(r + rows, whole.row1);
      t.x += contract == 0 ? r - whole.row0 : 0;
      t.out += contract == 0 ? 0 : r - whole.row0;
      kernel(stage(*kernels.bytes, w, t, literal), t);
    }
  }

  Index copy_workers(const Slab& s) const { return s.m * s.k < (1 << 16) ? 1 : workers; }

  // The size of the tasks that contract the rows of W.
  Cut cut_rows(const Slab& s) const {
    if (s.m > kSmallBatch) {
      // Every task dequantizes for itself, so x is cut only if W is too narrow to share out.
      const Index parts = min(8 / ceil_div(n, kTileShort), s.m / 48);
      return {piece(s.m, parts, 12), s.k, kTileShort};
    }
    // Memory sets the pace, and is fastest when read in long runs. So tasks are wide and shallow,
    // and their results are added afterwards. Those take at most 1/32 byte for each weight.
    const Index depth = piece(s.k, min(s.k / (128 * s.m), 16), 64);
    const Index for_threads = min(n / 512, ceil_div(2 * workers, ceil_div(s.k, depth)));
    return {s.m, depth, piece(n, max(ceil_div(n, 4096), for_threads), kTileShort)};
  }

  // The size of the tasks that contract the columns of W.
  Cut cut_cols(const Slab& s) const {
    constexpr Index kWeightsPerTask = 1 << 19;
    return {s.m, s.k, piece(n, max(n * s.k / kWeightsPerTask, 4 * workers), kStep)};
  }

  // Multiplies with x in rows.
  void by_rows(const Slab& s) const {
    // The extra cache line keeps the rows out of each other's cache sets.
    const Index stride = round_up(s.k, kStep) + 16;
    float* const rows = scratch<float>(Purpose::kArranged, s.m * stride);
    parallel_for(copy_workers(s), s.m, [&](Index i) {
      float* row = rows + i * stride;
      read_row(x, s.m0 + i, s.k0, s.k, row);
      std::fill(row + s.k, row + stride, 0.0f);
    });

    const Cut cut = contract == 0 ? cut_rows(s) : cut_cols(s);
    const Index height = cut.height, depth = cut.depth, width = cut.width;
    const Index parts = ceil_div(s.k, depth), strips = ceil_div(n, width);
    float* const partial = scratch<float>(Purpose::kPartialSums, (parts - 1) * s.m * n);
    const Kernel kernel =
        contract == 0 ? kernels.floats->contract_rows : kernels.floats->contract_cols;

    const Index tasks = ceil_div(s.m, height) * parts * strips;
    parallel_for(workers, tasks, [&](Index i) {
      const Index n0 = i % strips * width, n1 = min(n0 + width, n);
      const Index part = i / strips % parts, k0 = part * depth;
      const Index m0 = i / strips / parts * height;
      Task t = task(s.k0 + k0, s.k0 + min(k0 + depth, s.k), n0, n1);
      t.m = min(height, s.m - m0);
      t.x = rows + m0 * stride + k0;
      t.x_stride = stride;
      t.out = (part == 0 ? out + s.m0 * n : partial + (part - 1) * s.m * n) + m0 * n + n0;
      t.out_stride = n;
      if (part > 0 || s.k0 == 0) clear(t, n1 - n0);
      run(kernel, t);
    });

    if (parts > 1) add_partial_sums(partial, parts - 1, s.m * n, workers, out + s.m0 * n);
  }

  // Contracts the columns of W with x transposed, so that a vector holds several rows of x.
  void by_panels(const Slab& s) const {
    const Index panel = kernels.floats->panel_width(s.m), stride = s.k * panel;
    const Index panels = ceil_div(s.m, panel);
    float* const transposed = scratch<float>(Purpose::kArranged, panels * stride);
    parallel_for(copy_workers(s), panels, [&](Index p) {
      float run[64];
      for (Index k = 0; k < s.k; k += 64) {
        const Index count = min(64, s.k - k);
        float* to = transposed + p * stride + k * panel;
        for (Index i = 0; i < panel; ++i) {
          if (p * panel + i < s.m) {
            read_row(x, s.m0 + p * panel + i, s.k0 + k, count, run);
          } else {
            std::fill_n(run, count, 0.0f);
          }
          for (Index j = 0; j < count; ++j) to[j * panel + i] = run[j];
        }
      }
    });

    const Index strips = ceil_div(n, kMaxTransposedRows);
    const Index height = piece(s.m, workers / strips, panel);
    parallel_for(workers, ceil_div(s.m, height) * strips, [&](Index i) {
      const Index n0 = i % strips * kMaxTransposedRows, n1 = min(n0 + kMaxTransposedRows, n);
      const Index m0 = i / strips * height;
      Task t = task(s.k0, s.k0 + s.k, n0, n1);
      t.m = min(height, s.m - m0);
      t.panel = panel;
      t.x = transposed + m0 / panel * stride;
      t.x_stride = stride;
      t.out = out + (s.m0 + m0) * n + n0;
      t.out_stride = n;
      if (s.k0 == 0) clear(t, n1 - n0);
      run(kernels.floats->contract_cols_transposed, t);
    });
  }

  static void clear(const Task& t, Index width) {
    for (Index i = 0; i < t.m; ++i) std::fill_n(t.out + i * t.out_stride, width, 0.0f);
  }
};

}  // namespace

void multiply_floats(const Product& given, bool literal) {
  const FloatProduct product{given, literal, given.n(), given.workers()};
  const Activations& x = given.x;
  const int contract = given.contract;
  const Index height = x.m <= kMaxBatch ? x.m : piece(x.m, ceil_div(x.m, kMaxBatch), 64);
  const bool transpose = contract == 1 && x.m > given.kernels.floats->dot_batch(outline(given.w));
  const Index floats = contract == 1 && !transpose ? kMaxDotFloats : kSlabFloats;
  const Index depth = piece(x.k, ceil_div(x.k, floats / height / kTileLong * kTileLong), kTileLong);
  for (Index m0 = 0; m0 < x.m; m0 += height) {
    for (Index k0 = 0; k0 < x.k; k0 += depth) {
      const Slab slab{m0, min(height, x.m - m0), k0, min(depth, x.k - k0)};
      if (transpose) {
        product.by_panels(slab);
      } else {
        product.by_rows(slab);
      }
    }
  }
}

}  // namespace hijax
