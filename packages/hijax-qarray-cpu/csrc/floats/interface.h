// The kernels that multiply floats, and the few kinds of weight that they read.
#pragma once

#include "operands.h"

namespace hijax {

// kTable is any 16 levels.
enum class Format { kInt8, kFloat8, kInt4, kTable };

static constexpr bool is_byte(Format format) {
  return format == Format::kInt8 || format == Format::kFloat8;
}

// W[r, c] = (decode(code) - zero_point) * scale, with the scale and the zero point of block
// (r / block_rows, c / block_cols).
struct Weight {
  const Stored* stored;
  Format format;
  Packing packing;
  Index rows, cols;
  Index block_rows, block_cols;
  const std::uint8_t* codes;
  Index code_stride;  // bytes in a row of `codes`
  const float* scale;
  Index scale_stride;  // floats in a row of `scale`
  bool asymmetric;     // whether a zero point follows each scale
  const float* table;  // the 16 levels of kTable
  bool literal;        // whether each entry must be computed in full before it meets x
};

// What an entry stands for, if its `value` has reached the stored weight's `overflow`.
float overflowed(const Weight& w, Index row, Index col, float value);

// Kernels decode this many columns at once.
constexpr Index kStep = 32;

// One thread's share of a product: out += x W[row0:row1, col0:col1], or the same with that region
// transposed. `x` and `out` point at the entries that belong to (row0, col0), and both row0 and
// col0 are multiples of kStep.
struct Task : Region {
  Index m;         // rows of x and of out
  const float* x;  // padded with zeros to a multiple of kStep along the contracted axis
  Index x_stride;
  Index panel;  // for a transposed x, the rows in each panel
  float* out;
  Index out_stride;
  float* scratch;  // kScratchFloats, private to the thread
};

// The most rows of x in a task, and the most rows of W in a task whose x is transposed.
constexpr Index kMaxBatch = 256;
constexpr Index kMaxTransposedRows = 96;

// Up to this many rows of x, reading W takes longer than multiplying by it.
constexpr Index kSmallBatch = 16;

// The most rows, and the most floats, of x in a task for contract_cols.
constexpr Index kMaxDotBatch = 8;
constexpr Index kMaxDotFloats = 32768;

// The largest tile of W that is dequantized at once, and the room that kernels need.
constexpr Index kTileLong = 256;
constexpr Index kTileShort = 128;
constexpr Index kScratchFloats = kMaxTransposedRows * (kTileLong + kMaxBatch);
static_assert(kMaxDotFloats <= kScratchFloats);

using Kernel = void (*)(const Weight&, const Task&);

// The kernels of one instruction set.
struct FloatKernels {
  // Contract the rows or the columns of W with a row-major x.
  Kernel contract_rows;
  Kernel contract_cols;
  // Contracts the columns of W with x stored as [m / panel][k][panel], where x_stride is the
  // distance between panels and panel_width chooses `panel` for a number of rows.
  Kernel contract_cols_transposed;
  Index (*panel_width)(Index m);
  // The most rows of x for which contract_cols is the faster of the two.
  Index (*dot_batch)(const Weight&);
};

}  // namespace hijax
