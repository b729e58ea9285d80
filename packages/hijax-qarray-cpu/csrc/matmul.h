// Divides a product into tasks and runs them.
#pragma once

#include "parallel.h"
#include "problem.h"

namespace hijax {

// Writes x W (contract 0) or x W^T (contract 1) to the row-major `out`. The order of the additions
// depends on the shapes and the instruction set, and not on the threads.
void matmul(const Kernels& kernels, const Pool& pool, const Activations& x, const Weight& w,
            int contract, float* out);

}  // namespace hijax
