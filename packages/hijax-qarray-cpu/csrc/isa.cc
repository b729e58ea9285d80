#include "isa.h"

#include <algorithm>

namespace hijax {

// kernels/kernels.cc defines one of these each time that it is compiled.
namespace portable {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}

#if defined(__x86_64__)

Isa best_isa() {
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return Isa::kPortable;
  return __builtin_cpu_supports("avx512f") ? Isa::kAvx512 : Isa::kAvx2;
}

const Kernels& kernels_up_to(Isa cap) {
  switch (std::min(cap, best_isa())) {
    case Isa::kAvx512:
      return avx512::kKernels;
    case Isa::kAvx2:
      return avx2::kKernels;
    default:
      return portable::kKernels;
  }
}

#else

Isa best_isa() { return Isa::kPortable; }
const Kernels& kernels_up_to(Isa) { return portable::kKernels; }

#endif

}  // namespace hijax
