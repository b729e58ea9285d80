// The choice of instruction set.
#pragma once

#include "problem.h"

namespace hijax {

// In the order of INSTRUCTION_SETS in _library.py. Each needs all that the previous one needs.
enum class Isa { kPortable, kAvx2, kAvx512 };

// The widest instruction set that this CPU and its operating system can run.
Isa best_isa();

// The kernels of the widest instruction set that can run here and is no wider than `cap`.
const Kernels& kernels_up_to(Isa cap);

}  // namespace hijax
