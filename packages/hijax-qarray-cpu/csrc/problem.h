// What the handler, the scheduler and the kernels tell each other.
#pragma once

#include <cstdint>

namespace hijax {

using Index = std::int64_t;

// These are static so that code compiled for one instruction set never links to another's copy.
static constexpr Index min(Index a, Index b) { return a < b ? a : b; }
static constexpr Index max(Index a, Index b) { return a < b ? b : a; }
static constexpr Index ceil_div(Index a, Index b) { return a / b + (a % b != 0); }
static constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

enum class Format { kInt8, kInt4, kNf4 };

// The axis along which two codes share a byte. The low nibble is the even index.
enum class Packing { kNone, kRows, kColumns };

// W[r, c] = (decode(code) - zero_point) * scale, with the scale and the zero point of block
// (r / block_rows, c / block_cols).
struct Weight {
  Format format;
  Packing packing;
  Index rows, cols;
  Index block_rows, block_cols;
  const std::uint8_t* codes;
  Index code_stride;  // bytes in a row of `codes`
  const float* scale;
  Index scale_stride;  // floats in a row of `scale`
  bool asymmetric;     // whether a zero point follows each scale
  const float* table;  // the 16 values of nf4
  float overflow;      // the least magnitude that is infinite in the dtype that W stands for
  bool literal;        // whether each entry must be computed in full before it meets x
};

// Kernels decode this many columns at once.
constexpr Index kStep = 32;

// A row-major [m, k] matrix.
struct Activations {
  enum class Type { kFloat32, kBfloat16, kInt8 };
  Type type;
  const void* data;
  Index m, k;
  const float* scale;  // for int8: [m, ceil(k / block)]
  Index block;
};

// One thread's share of a product: out += x W[row0:row1, col0:col1], or the same with that region
// transposed. `x` and `out` point at the entries that belong to (row0, col0), and both row0 and
// col0 are multiples of kStep.
struct Task {
  Index row0, row1, col0, col1;
  Index m;         // rows of x and of out
  const float* x;  // padded with zeros to a multiple of kStep along the contracted axis
  Index x_stride;
  Index panel;  // for a transposed x, the rows in each panel
  float* out;
  Index out_stride;
  const Activations* source;  // x as it was given, for the integer kernels
  Index source_row;           // the row of `source` where `x` starts
  float* scratch;             // kScratchFloats, private to the thread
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
struct Kernels {
  // Contract the rows or the columns of W with a row-major x.
  Kernel contract_rows;
  Kernel contract_cols;
  // Contracts the columns of W with x stored as [m / panel][k][panel], where x_stride is the
  // distance between panels and panel_width chooses `panel` for a number of rows.
  Kernel contract_cols_transposed;
  Index (*panel_width)(Index m);
  // The most rows of x for which contract_cols is the faster of the two.
  Index (*dot_batch)(const Weight&, const Activations&);
};

}  // namespace hijax
