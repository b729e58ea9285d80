#include "matmul.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "parallel.h"
#include "scratch.h"

namespace hijax {
namespace {

// The same product, with x as int8 if it asks to be rounded.
Product with_rounded_x(Product p) {
  if (!p.x.rounds) return p;
  const Activations x = p.x;
  const Index blocks = ceil_div(x.k, kRoundingBlock);
  float* scales = scratch<float>(Purpose::kRounded, x.m * blocks + ceil_div(x.m * x.k, 4));
  auto* codes = reinterpret_cast<std::int8_t*>(scales + x.m * blocks);
  parallel_for(x.m * x.k < (1 << 13) ? 1 : p.workers(), x.m, [&](Index i) {
    auto* row = scratch<std::int8_t>(Purpose::kCodes, blocks * kRoundingBlock);
    p.kernels.bytes->round_row(x, i, row, scales + i * blocks);
    std::memcpy(codes + i * x.k, row, x.k);
  });
  p.x = {Activations::Type::kInt8, codes, x.m, x.k, scales, kRoundingBlock, false};
  return p;
}

void multiply_once(const Product* products, Index count) {
  const auto is_empty = [](const Product& p) { return !p.x.m || !p.x.k || !p.n(); };
  const bool is_filled = std::none_of(products, products + count, is_empty);
  const Outcome outcome = is_filled ? multiply_integers(products, count) : Outcome::kUnsuited;
  if (outcome == Outcome::kFinite) return;
  if (count > 1) {
    for (Index i = 0; i < count; ++i) multiply_once(products + i, 1);
    return;
  }
  const Index size = products->x.m * products->n();
  if (!is_filled) {
    std::fill_n(products->out, size, 0.0f);
    return;
  }
  const Product rounded = with_rounded_x(*products);
  if (outcome == Outcome::kUnsuited) {
    multiply_floats(rounded, false);
    if (rounded.kernels.bytes->all_finite(rounded.out, 1, size, 0)) return;
  }
  // The faster kernels scale their sums last, and a sum may overflow before it is scaled.
  multiply_floats(rounded, true);
}

float entry(const Activations& x, Index at) {
  if (x.type == Activations::Type::kFloat32) return static_cast<const float*>(x.data)[at];
  const std::uint32_t bits = std::uint32_t{static_cast<const std::uint16_t*>(x.data)[at]} << 16;
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

// Adds the products of what rounding has left of these rows of x. Few rows need it.
void add_remainders(const Product* products, Index count, const std::vector<Index>& rows) {
  const Activations& x = products->x;
  const Index m = rows.size(), blocks = ceil_div(x.k, kRoundingBlock);
  std::vector<float> remainders(m * x.k), scales(blocks);
  std::vector<std::int8_t> codes(blocks * kRoundingBlock);
  for (Index r = 0; r < m; ++r) {
    products->kernels.bytes->round_row(x, rows[r], codes.data(), scales.data());
    for (Index i = 0; i < x.k; ++i) {
      remainders[r * x.k + i] = entry(x, rows[r] * x.k + i) - codes[i] * scales[i / kRoundingBlock];
    }
  }
  for (const Product* p = products; p < products + count; ++p) {
    const Index n = p->n();
    std::vector<float> terms(m * n);
    Product again = *p;
    again.x = {Activations::Type::kFloat32, remainders.data(), m, x.k, nullptr, 0, true};
    again.out = terms.data();
    multiply_once(&again, 1);
    for (Index r = 0; r < m; ++r) {
      float* out = p->out + rows[r] * n;
      // An infinite weight has had its say, and a remainder of zero would make that NaN.
      for (Index i = 0; i < n; ++i) out[i] += std::isfinite(out[i]) ? terms[r * n + i] : 0;
    }
  }
}

}  // namespace

void add_partial_sums(const float* partial, Index parts, Index size, Index threads, float* total) {
  constexpr Index kRun = 2048;
  parallel_for(parts * size < 8 * kRun ? 1 : threads, ceil_div(size, kRun), [&](Index run) {
    const Index end = min(size, (run + 1) * kRun);
    for (Index part = 0; part < parts; ++part) {
      for (Index i = run * kRun; i < end; ++i) total[i] += partial[part * size + i];
    }
  });
}

void matmul(const Product* products, Index count) {
  multiply_once(products, count);
  const Activations& x = products->x;
  if (!x.rounds) return;
  std::vector<Index> rows;
  for (Index row = 0; row < x.m; ++row) {
    if (products->kernels.bytes->has_outlier(x, row)) rows.push_back(row);
  }
  if (!rows.empty()) add_remainders(products, count, rows);
}

Stored Stack::operator[](Index index) const {
  const Index outer = index / inner, within = index % inner;
  Stored w = first;
  w.codes += outer * byte_rows * w.code_stride + within * (w.code_stride / inner);
  w.first_block =
      outer * ceil_div(w.rows, w.block_rows) * w.block_stride + within * (w.block_stride / inner);
  return w;
}

void matmul(const Product& whole, const Stack& stack, const std::vector<Pairing>& pairings) {
  // Small matrices go to a thread each, and large ones are shared in turn.
  constexpr Index kSmallMatrix = 1 << 18;
  const Index count = pairings.size();
  const bool apart = whole.w.rows * whole.w.cols <= kSmallMatrix && count >= whole.threads;
  parallel_for(apart ? whole.threads : 1, count, [&](Index i) {
    const Pairing& pairing = pairings[i];
    matmul({whole.kernels, apart ? 1 : whole.threads, rows_of(whole.x, pairing.row, pairing.rows),
            stack[pairing.matrix], whole.contract, whole.out + pairing.row * whole.n()});
  });
}

}  // namespace hijax
