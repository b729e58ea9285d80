#include "isa.h"

#include <array>

#if defined(__x86_64__)
#include <cpuid.h>
#if defined(HIJAX_HAS_AMX)
#include <sys/syscall.h>
#include <unistd.h>
#endif
#elif defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

// Each family's kernels.cc defines its own every time that it is compiled.
#define HIJAX_DECLARE(isa)                \
  namespace hijax::isa {                  \
  extern const FloatKernels kKernels;     \
  namespace attention {                   \
  extern const AttentionKernels kKernels; \
  }                                       \
  namespace bytes {                       \
  extern const ByteKernels kKernels;      \
  }                                       \
  }

// The families that multiply floats, which several instruction sets share.
#define HIJAX_FLOATS(isa) {&isa::kKernels, nullptr, &isa::attention::kKernels}

HIJAX_DECLARE(portable)
HIJAX_DECLARE(avx2)
HIJAX_DECLARE(avx_vnni)
HIJAX_DECLARE(avx512)
HIJAX_DECLARE(avx512_vnni)
HIJAX_DECLARE(amx)
HIJAX_DECLARE(neon_dot)

namespace hijax {
namespace {

#if defined(HIJAX_WRITTEN_OUT_VNNI)
constexpr bool kVnniIsWrittenOut = true;
#else
constexpr bool kVnniIsWrittenOut = false;
#endif

using Table = std::array<Kernels, static_cast<int>(Isa::kCount)>;

// The kernels of each instruction set that can run here.
Table detect() {
  Table table{};
  const auto add = [&](Isa isa, Kernels floats, const ByteKernels& bytes) {
    table[static_cast<int>(isa)] = {floats.floats, &bytes, floats.attention};
  };
  add(Isa::kPortable, HIJAX_FLOATS(portable), portable::bytes::kKernels);
#if defined(__x86_64__)
  unsigned a = 0, b = 0, c = 0, d = 0;
  const bool has_f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !has_f16c) return table;
  add(Isa::kAvx2, HIJAX_FLOATS(avx2), avx2::bytes::kKernels);
#if defined(HIJAX_AVX_VNNI)
  if (kVnniIsWrittenOut || (__get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & 1 << 4))) {
    add(Isa::kAvxVnni, HIJAX_FLOATS(avx2), avx_vnni::bytes::kKernels);
  }
#endif
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw")) return table;
  add(Isa::kAvx512, HIJAX_FLOATS(avx512), avx512::bytes::kKernels);
  if (!kVnniIsWrittenOut && !__builtin_cpu_supports("avx512vnni")) return table;
  add(Isa::kAvx512Vnni, HIJAX_FLOATS(avx512), avx512_vnni::bytes::kKernels);
#if defined(HIJAX_HAS_AMX)
  // Linux lets a process use the tiles only once it has asked for them.
  constexpr int kRequestPermission = 0x1023, kTileData = 18, kAmxInt8 = 1 << 25;
  if (__get_cpuid_count(7, 0, &a, &b, &c, &d) && (d & kAmxInt8) &&
      syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0) {
    add(Isa::kAmx, HIJAX_FLOATS(avx512), amx::bytes::kKernels);
  }
#endif
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) {
    add(Isa::kNeonDot, HIJAX_FLOATS(portable), neon_dot::bytes::kKernels);
  }
#elif defined(__aarch64__) && defined(__APPLE__)
  add(Isa::kNeonDot, HIJAX_FLOATS(portable), neon_dot::bytes::kKernels);
#endif
  return table;
}

const Kernels& entry(int isa) {
  static const Table table = detect();
  return table[isa];
}

}  // namespace

bool is_available(Isa isa) { return entry(static_cast<int>(isa)).floats != nullptr; }

Kernels kernels_up_to(Isa cap) {
  int isa = static_cast<int>(cap);
  while (!entry(isa).floats) --isa;
  return entry(isa);
}

}  // namespace hijax
