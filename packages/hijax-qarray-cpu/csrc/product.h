// The two ways to multiply by one matrix. Each divides the product into tasks, and runs them.
#pragma once

#include "isa.h"

namespace hijax {

// x W (contract 0) or x W^T (contract 1), for the row-major `out`. No size is zero. The order of
// the additions depends on the shapes and the instruction set, and not on the threads.
struct Product {
  Kernels kernels;
  Index threads;
  Activations x;
  const Stored& w;
  int contract;
  float* out;

  Index n() const { return contract == 0 ? w.cols : w.rows; }

  // The part of W for positions [k0, k1) of the contracted axis, and results [n0, n1).
  Region region(Index k0, Index k1, Index n0, Index n1) const {
    return contract == 0 ? Region{k0, k1, n0, n1} : Region{n0, n1, k0, k1};
  }

  // As many threads as repay the microsecond that joining them takes.
  Index workers() const {
    // Work counts weights, and each row of x after the first adds about a quarter.
    constexpr Index kWorkPerThread = 1 << 15;
    return max(1, min(threads, n() * x.k / 4 * (3 + min(x.m, 256)) / kWorkPerThread));
  }
};

// Any product, where x does not ask to be rounded. With `literal`, each entry of W is computed in
// full before it meets x. Otherwise a sum may overflow before it is scaled.
void multiply_floats(const Product& product, bool literal);

enum class Outcome { kUnsuited, kFinite, kNotFinite };

// Products of one x that is int8 or asks to be rounded, with weights that differ only in their
// buffers and their number of results. Only finite results can be relied on.
Outcome multiply_integers(const Product* products, Index count);

// Adds `parts` arrays of `size` floats to `total`, in order.
void add_partial_sums(const float* partial, Index parts, Index size, Index threads, float* total);

}  // namespace hijax
