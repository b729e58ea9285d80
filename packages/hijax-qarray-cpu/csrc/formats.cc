#include "formats.h"

#include <array>
#include <cstring>
#include <limits>

namespace hijax {
namespace {

// The values of a small float. Its last `special` magnitudes are NaN, after one infinity if
// several.
template <int bits>
constexpr std::array<float, 1 << bits> float_levels(int mantissa_bits, float least, int special) {
  constexpr int kHalf = 1 << (bits - 1);
  using Limits = std::numeric_limits<float>;
  std::array<float, 1 << bits> levels{};
  float value = 0, step = least;
  for (int code = 0; code < kHalf; ++code, value += step) {
    const int beyond = code - (kHalf - special);
    levels[code] = value;
    if (beyond >= 0)
      levels[code] = beyond || special == 1 ? Limits::quiet_NaN() : Limits::infinity();
    levels[kHalf + code] = -levels[code];
    if (code >> mantissa_bits >= 2 && code % (1 << mantissa_bits) == 0) step *= 2;
  }
  return levels;
}

constexpr auto kE2M1 = float_levels<4>(1, 0x1p-1f, 0);
constexpr auto kE4M3 = float_levels<8>(3, 0x1p-9f, 1);
constexpr auto kE5M2 = float_levels<8>(2, 0x1p-16f, 4);
constexpr float kIq4[] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};

constexpr Traits kFormats[] = {
    {"int2", 2, Code::kSigned, nullptr, 1, 0},
    {"int3", 3, Code::kSigned, nullptr, 1, 0},
    {"int4", 4, Code::kSigned, nullptr, 1, 0},
    {"int5", 5, Code::kSigned, nullptr, 1, 0},
    {"int6", 6, Code::kSigned, nullptr, 1, 0},
    {"int7", 7, Code::kSigned, nullptr, 1, 0},
    {"int8", 8, Code::kSigned, nullptr, 1, 0},
    {"uint2", 2, Code::kUnsigned, nullptr, 1, 0},
    {"uint3", 3, Code::kUnsigned, nullptr, 1, 0},
    {"uint4", 4, Code::kUnsigned, nullptr, 1, 0},
    {"uint5", 5, Code::kUnsigned, nullptr, 1, 0},
    {"uint6", 6, Code::kUnsigned, nullptr, 1, 0},
    {"uint7", 7, Code::kUnsigned, nullptr, 1, 0},
    {"uint8", 8, Code::kUnsigned, nullptr, 1, 0},
    {"nf4", 4, Code::kTable, nullptr, 0, 0},
    {"table4", 4, Code::kTable, nullptr, 0, 0},
    {"table8", 8, Code::kTable, nullptr, 0, 0},  // only for scales
    {"iq4_nl", 4, Code::kTable, kIq4, 1, 0},
    {"fp4", 4, Code::kFloat, kE2M1.data(), 2, 1},
    {"mxfp4", 4, Code::kFloat, kE2M1.data(), 2, 1},
    {"nvfp4", 4, Code::kFloat, kE2M1.data(), 2, 1},
    {"fp8_e4m3", 8, Code::kFloat, kE4M3.data(), 0, 3},
    {"mxfp8", 8, Code::kFloat, kE4M3.data(), 0, 3},
    {"fp8_e5m2", 8, Code::kFloat, kE5M2.data(), 0, 2},
};

}  // namespace

const Traits* find_format(const char* name) {
  for (const Traits& traits : kFormats) {
    if (std::strcmp(traits.name, name) == 0) return &traits;
  }
  return nullptr;
}

}  // namespace hijax
