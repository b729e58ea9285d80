#include "matmul.h"

#include <algorithm>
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

void matmul(const Product& product) {
  const Index size = product.x.m * product.n();
  if (size == 0 || product.x.k == 0) {
    std::fill_n(product.out, size, 0.0f);
    return;
  }
  const Outcome outcome = multiply_integers(product);
  if (outcome == Outcome::kFinite) return;
  const Product rounded = with_rounded_x(product);
  if (outcome == Outcome::kUnsuited) {
    multiply_floats(rounded, false);
    if (product.kernels.bytes->all_finite(product.out, 1, size, 0)) return;
  }
  // The faster kernels scale their sums last, and a sum may overflow before it is scaled.
  multiply_floats(rounded, true);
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
