// The kernels that work on bytes: they read codes and scales, round x, and multiply integers.
#pragma once

#include "operands.h"

namespace hijax {

// The numbers of a region of blocks, as floats with `stride` between rows. `shift` may be null.
struct ScaleTile {
  float *scale, *shift;
  Index stride;
};

// The rows of x in one of AMX's tiles.
constexpr Index kTileRows = 16;

// How an integer product is done.
struct IntegerPlan {
  enum class Method {
    kDots,    // a few rows of x, along the rows of W
    kSweep,   // a few rows of x, down the columns of W
    kPanels,  // many rows of x, with pieces of W rearranged for them
    kTiles,   // the same with AMX, for which x is arranged kTileRows rows at a time
  };
  enum class Codes { kBytes, kNibbles, kNibbleTable, kStream };
  enum class Span { kSmall, kNarrow, kWide };  // levels need up to 5, 7 or 8 bits

  Method method;
  Codes codes;
  Span span;
  int contract;
  int bias;           // what is added to each level, to suit the instruction that multiplies it
  std::uint8_t flip;  // the bits of a code to flip, which adds the bias
  std::uint8_t table[16];  // for kNibbleTable, the levels with their bias
  int unit_log;            // runs of 2^unit_log along the contracted axis share a scale
  Index bands;             // a task in the first of this many bands of results does each band
  Index width;             // tasks start at multiples of this many results
  Index row_bytes;         // of a row of x, once it is arranged
};

// out = x W[region], or the same with that region transposed. `out` points at the region's first
// result. The region starts at a multiple of kRoundingBlock along the contracted axis.
struct IntegerTask {
  Region region;
  const std::uint8_t* x;  // whole arranged rows
  Index m;
  float* out;
  Index out_stride;
};

struct ByteKernels {
  // The scales and shifts of these blocks. They last until the thread's next call.
  ScaleTile (*read_scales)(const Stored&, const Region& blocks);
  // Writes integer codes as signed bytes, those of uint8 less 128, with `stride` between rows. The
  // region starts at multiples of 8, and `stride` leaves room for a multiple of 64 columns.
  void (*unpack)(const Stored&, const Region&, std::uint8_t* to, Index stride);
  // Writes a row of x as whole blocks of kRoundingBlock codes, and their scales.
  void (*round_row)(const Activations&, Index row, std::int8_t* codes, float* scales);
  bool (*has_outlier)(const Activations&, Index row);
  bool (*all_finite)(const float* values, Index rows, Index cols, Index stride);

  // Returns false if this product cannot be done in integers.
  bool (*plan)(const Stored&, int contract, Index m, IntegerPlan*);
  // Prepares a row of x, whose codes are not -128, for `multiply`. `to` is where all rows begin.
  void (*arrange)(const Stored&, const IntegerPlan&, const Activations&, Index row,
                  std::uint8_t* to);
  // An entry that overflows the weight's dtype, or a sum that overflows, gives no finite result.
  void (*multiply)(const Stored&, const IntegerPlan&, const IntegerTask&);
};

}  // namespace hijax
