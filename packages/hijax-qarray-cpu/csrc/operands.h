// The operands of a product, as they are stored.
#pragma once

#include "formats.h"
#include "index.h"

namespace hijax {

// The axis along which codes under 8 bits are a stream of bits, the first in the low bits.
enum class Packing { kNone, kRows, kColumns };

// A flat array.
struct Numbers {
  enum class Type { kFloat32, kFloat16, kBfloat16, kE8M0, kInt8, kUint8, kInt16 };
  Type type;
  const void* data;
};

// One number for each block of a weight, in row-major order. If there is a `format`, they are
// quantized in turn, and `numbers` has a scale for each `block` of them, with an offset after each
// if `offsets`.
struct Part {
  Numbers numbers;
  const Traits* format;
  const float* levels;  // unless the codes are integers
  const std::uint8_t *codes, *codes_end;
  Index block;
  bool offsets;
};

enum class Shift { kNone, kZeroPoint, kOffset };

// W[r, c] is (level - zero_point) * scale or level * scale + offset, with the numbers of block
// (r / block_rows, c / block_cols).
struct Stored {
  const Traits* format;
  const float* levels;  // for 4 bits, and for floats
  float low, high;      // the least and the greatest finite level
  Packing packing;
  Index rows, cols;
  Index block_rows, block_cols;
  const std::uint8_t *codes, *codes_end;
  Index code_stride;  // bytes from one row of `codes` to the next
  Shift shift_kind;
  bool paired;  // whether `scale` has each shift after its scale, so that `shift` is unused
  Part scale, shift;
  Index first_block, block_stride;  // where the first row of blocks is, and how far on the next
  float overflow;  // the least magnitude that is infinite in the dtype that W stands for
  bool
      saturates;  // whether an entry that only rounding took that far is the largest number instead
};

// How many values of x share a scale when the kernels round it.
constexpr Index kRoundingBlock = 32;

// A row has an outlier if one magnitude exceeds this share of their sum, and this many times their
// mean. What rounding leaves of such a row is then rounded and multiplied too.
constexpr float kOutlierShare = 0.0625f, kOutlierTimes = 128;

// A row-major [m, k] matrix.
struct Activations {
  enum class Type { kFloat32, kBfloat16, kInt8 };
  Type type;
  const void* data;
  Index m, k;
  const float* scale;  // for int8: [m, ceil(k / block)]
  Index block;
  bool rounds;  // for floats: whether they count as rounded to int8
};

// Rows [first, first + count) of x.
static inline Activations rows_of(Activations x, Index first, Index count) {
  using Type = Activations::Type;
  const Index size = x.type == Type::kFloat32 ? 4 : x.type == Type::kBfloat16 ? 2 : 1;
  x.data = static_cast<const char*>(x.data) + first * x.k * size;
  if (x.type == Type::kInt8) x.scale += first * ceil_div(x.k, x.block);
  x.m = count;
  return x;
}

// Rows [row0, row1) and columns [col0, col1) of a matrix.
struct Region {
  Index row0, row1, col0, col1;
};

}  // namespace hijax
