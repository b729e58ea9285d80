#include "matmul.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <memory>
#include <new>

namespace hijax {
namespace {

// Uninitialized floats that start on a cache line.
class Floats {
 public:
  explicit Floats(Index count)
      : data_(static_cast<float*>(::operator new(count * sizeof(float), kAlignment))) {}
  Floats(const Floats&) = delete;
  Floats& operator=(const Floats&) = delete;
  ~Floats() { ::operator delete(data_, kAlignment); }
  float* get() const { return data_; }

 private:
  static constexpr std::align_val_t kAlignment{64};
  float* data_;
};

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

// The size of the pieces that cut `size` evenly into about `parts`, as a multiple of `unit`.
Index piece(Index size, Index parts, Index unit) {
  return round_up(ceil_div(size, max(parts, 1)), unit);
}

// The size of a task: rows of x, length of the contracted axis, and columns of the result.
struct Cut {
  Index height, depth, width;
};

// One call of `matmul`.
struct Product {
  const Kernels& kernels;
  const Pool& pool;
  const Activations& x;
  const Weight& w;
  int contract;
  Index n;
  float* out;
  Index workers;
  float* scratch;

  // The task that multiplies x[:, k0:k1] into out[:, n0:n1], without its x and its out.
  Task region(Index k0, Index k1, Index n0, Index n1, Index worker) const {
    Task t{};
    t.row0 = contract == 0 ? k0 : n0;
    t.row1 = contract == 0 ? k1 : n1;
    t.col0 = contract == 0 ? n0 : k0;
    t.col1 = contract == 0 ? n1 : k1;
    t.scratch = scratch + worker * kScratchFloats;
    return t;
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
    const Floats rows(s.m * stride);
    parallel_for(pool, copy_workers(s), s.m, [&](Index i, Index) {
      float* row = rows.get() + i * stride;
      read_row(x, s.m0 + i, s.k0, s.k, row);
      std::fill(row + s.k, row + stride, 0.0f);
    });

    const Cut cut = contract == 0 ? cut_rows(s) : cut_cols(s);
    const Index height = cut.height, depth = cut.depth, width = cut.width;
    const Index parts = ceil_div(s.k, depth), strips = ceil_div(n, width);
    const Floats partial((parts - 1) * s.m * n);
    const Kernel kernel = contract == 0 ? kernels.contract_rows : kernels.contract_cols;

    const Index tasks = ceil_div(s.m, height) * parts * strips;
    parallel_for(pool, workers, tasks, [&](Index i, Index worker) {
      const Index n0 = i % strips * width, n1 = min(n0 + width, n);
      const Index part = i / strips % parts, k0 = part * depth;
      const Index m0 = i / strips / parts * height;
      Task t = region(s.k0 + k0, s.k0 + min(k0 + depth, s.k), n0, n1, worker);
      t.m = min(height, s.m - m0);
      t.x = rows.get() + m0 * stride + k0;
      t.x_stride = stride;
      t.source = &x;
      t.source_row = s.m0 + m0;
      t.out = (part == 0 ? out + s.m0 * n : partial.get() + (part - 1) * s.m * n) + m0 * n + n0;
      t.out_stride = n;
      if (part > 0 || s.k0 == 0) clear(t, n1 - n0);
      kernel(w, t);
    });

    float* total = out + s.m0 * n;
    for (Index part = 1; part < parts; ++part) {
      const float* addend = partial.get() + (part - 1) * s.m * n;
      for (Index i = 0; i < s.m * n; ++i) total[i] += addend[i];
    }
  }

  // Contracts the columns of W with x transposed, so that a vector holds several rows of x.
  void by_panels(const Slab& s) const {
    const Index panel = kernels.panel_width(s.m), stride = s.k * panel;
    const Index panels = ceil_div(s.m, panel);
    const Floats transposed(panels * stride);
    parallel_for(pool, copy_workers(s), panels, [&](Index p, Index) {
      float run[64];
      for (Index k = 0; k < s.k; k += 64) {
        const Index count = min(64, s.k - k);
        float* to = transposed.get() + p * stride + k * panel;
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
    parallel_for(pool, workers, ceil_div(s.m, height) * strips, [&](Index i, Index worker) {
      const Index n0 = i % strips * kMaxTransposedRows, n1 = min(n0 + kMaxTransposedRows, n);
      const Index m0 = i / strips * height;
      Task t = region(s.k0, s.k0 + s.k, n0, n1, worker);
      t.m = min(height, s.m - m0);
      t.panel = panel;
      t.x = transposed.get() + m0 / panel * stride;
      t.x_stride = stride;
      t.out = out + (s.m0 + m0) * n + n0;
      t.out_stride = n;
      if (s.k0 == 0) clear(t, n1 - n0);
      kernels.contract_cols_transposed(w, t);
    });
  }

  static void clear(const Task& t, Index width) {
    for (Index i = 0; i < t.m; ++i) std::fill_n(t.out + i * t.out_stride, width, 0.0f);
  }
};

void multiply(const Kernels& kernels, const Pool& pool, const Activations& x, const Weight& w,
              int contract, Index n, float* out) {
  // Work counts weights, and each row of x after the first adds about a quarter.
  constexpr Index kWorkPerThread = 1 << 18;
  const Index work = n * x.k * (3 + min(x.m, kMaxBatch)) / 4;
  const Index workers = max(1, min(pool.threads, work / kWorkPerThread));
  const Floats scratch(workers * kScratchFloats);
  const Product product{kernels, pool, x, w, contract, n, out, workers, scratch.get()};

  const Index height = x.m <= kMaxBatch ? x.m : piece(x.m, ceil_div(x.m, kMaxBatch), 64);
  const bool transpose = contract == 1 && x.m > kernels.dot_batch(w, x);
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

// Whether a scale is so large that an entry of a float16 weight may be infinite.
bool may_overflow(const Weight& w) {
  if (std::isinf(w.overflow)) return false;
  float reach = w.format == Format::kInt8 ? 128 : 8;
  for (int i = 0; w.format == Format::kNf4 && i < 16; ++i) {
    reach = std::max(i ? reach : 0.0f, std::abs(w.table[i]));
  }
  const Index count = ceil_div(w.rows, w.block_rows) * w.scale_stride;
  int found = 0;
  if (w.asymmetric) {
    for (Index i = 0; i < count; i += 2) {
      found |= (reach + std::abs(w.scale[i + 1])) * std::abs(w.scale[i]) >= w.overflow;
    }
  } else {
    for (Index i = 0; i < count; ++i) found |= reach * std::abs(w.scale[i]) >= w.overflow;
  }
  return found;
}

bool all_finite(const float* values, Index count) {
  int finite = 1;
  for (Index i = 0; i < count; ++i) finite &= std::abs(values[i]) <= FLT_MAX;
  return finite;
}

}  // namespace

void matmul(const Kernels& kernels, const Pool& pool, const Activations& x, const Weight& weight,
            int contract, float* out) {
  const Index n = contract == 0 ? weight.cols : weight.rows;
  if (x.m == 0 || n == 0 || x.k == 0) {
    std::fill_n(out, x.m * n, 0.0f);
    return;
  }
  Weight w = weight;
  w.literal = may_overflow(w);
  multiply(kernels, pool, x, w, contract, n, out);
  // The kernels for a few rows scale their sums last, and a sum may overflow before it is scaled.
  if (!w.literal && !all_finite(out, x.m * n)) {
    w.literal = true;
    multiply(kernels, pool, x, w, contract, n, out);
  }
}

}  // namespace hijax
