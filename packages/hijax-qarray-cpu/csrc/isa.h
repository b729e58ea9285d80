// The choice of instruction set.
#pragma once

#include "attention/interface.h"
#include "bytes/interface.h"
#include "floats/interface.h"

namespace hijax {

// In the order of INSTRUCTION_SETS in _library.py, where a later one is the better.
enum class Isa { kPortable, kAvx2, kAvxVnni, kAvx512, kAvx512Vnni, kAmx, kNeonDot, kCount };

struct Kernels {
  const FloatKernels* floats;
  const ByteKernels* bytes;
  const AttentionKernels* attention;
};

// Whether this CPU and its operating system can run it.
bool is_available(Isa isa);

// The kernels of the best instruction set that can run here and is no later than `cap`.
Kernels kernels_up_to(Isa cap);

}  // namespace hijax
