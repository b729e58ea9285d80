// The float kernels of one instruction set. The build compiles this file once for each, with
// HIJAX_ISA naming the namespace.
//
// Nothing here may use an inline function from outside that namespace, the standard library's
// included: the linker keeps one copy of each, and could keep the one that needs the widest CPU.
#include "floats/blocked.h"
#include "floats/fused.h"
#include "floats/tiled.h"

namespace hijax::HIJAX_ISA {
namespace {

// Beyond this many rows of x, decoding the weight again for each costs more than storing it.
constexpr Index fused_batch(Format format) {
  return format == Format::kInt8 ? 4 : format == Format::kInt4 ? 3 : 2;
}

// fp8 does without blocks, since it is rare on a CPU and they are slow to compile.
constexpr bool has_blocks(Format format) { return kHasBlocks && format != Format::kFloat8; }

// Runs `fast` on the largest part of the task that is a multiple of `row_unit` by `col_unit`, and
// `general` on the edges that remain.
void with_edges(const Weight& w, const Task& t, int contract, Index row_unit, Index col_unit,
                Kernel fast, Kernel general) {
  const Index rows = (t.row1 - t.row0) / row_unit * row_unit;
  const Index cols = (t.col1 - t.col0) / col_unit * col_unit;
  const auto run = [&](Kernel kernel, Index r0, Index r1, Index c0, Index c1) {
    if (r0 == r1 || c0 == c1) return;
    Task part = t;
    part.row0 = r0, part.row1 = r1, part.col0 = c0, part.col1 = c1;
    part.x += contract == 0 ? r0 - t.row0 : c0 - t.col0;
    part.out += contract == 0 ? c0 - t.col0 : r0 - t.row0;
    kernel(w, part);
  };
  run(fast, t.row0, t.row0 + rows, t.col0, t.col0 + cols);
  run(general, t.row0, t.row0 + rows, t.col0 + cols, t.col1);
  run(general, t.row0 + rows, t.row1, t.col0, t.col1);
}

template <Format format>
void contract_rows_as(const Weight& w, const Task& t) {
  if constexpr (has_blocks(format)) {
    if (t.m > 1 && t.m <= kSmallBatch && can_fuse_rows(w)) {
      const Kernel blocked =
          w.asymmetric ? blocked_contract_rows<format, true> : blocked_contract_rows<format, false>;
      return with_edges(w, t, 0, 2, kChunk, blocked, tiled_contract_rows);
    }
  }
  if (t.m <= fused_batch(format) && can_fuse_rows(w) &&
      absorbs_factors<format>(t, t.row1 - t.row0)) {
    const Kernel fused =
        w.asymmetric ? fused_contract_rows<format, true> : fused_contract_rows<format, false>;
    with_edges(w, t, 0, 2, kChunk, fused, tiled_contract_rows);
  } else {
    tiled_contract_rows(w, t);
  }
}

template <Format format>
void contract_cols_as(const Weight& w, const Task& t) {
  if constexpr (has_blocks(format)) {
    if (t.m > 1 && can_fuse_cols(w)) {
      const Kernel blocked =
          w.asymmetric ? blocked_contract_cols<format, true> : blocked_contract_cols<format, false>;
      return with_edges(w, t, 1, kDotRows, kStep, blocked, tiled_contract_cols);
    }
  }
  if (t.m <= fused_batch(format) && can_fuse_cols(w) &&
      absorbs_factors<format>(t, t.col1 - t.col0)) {
    const Kernel fused =
        w.asymmetric ? fused_contract_cols<format, true> : fused_contract_cols<format, false>;
    with_edges(w, t, 1, kDotRows, kStep, fused, tiled_contract_cols);
  } else {
    tiled_contract_cols(w, t);
  }
}

void contract_rows(const Weight& w, const Task& t) {
  with_format(w, [&](auto format) { contract_rows_as<decltype(format)::value>(w, t); });
}

void contract_cols(const Weight& w, const Task& t) {
  with_format(w, [&](auto format) { contract_cols_as<decltype(format)::value>(w, t); });
}

Index dot_batch(const Weight& w) {
  return has_blocks(w.format) && can_fuse_cols(w) ? kMaxDotBatch : 4;
}

}  // namespace

extern const FloatKernels kKernels;
const FloatKernels kKernels = {contract_rows, contract_cols, tiled_contract_cols_transposed,
                               panel_width, dot_batch};

}  // namespace hijax::HIJAX_ISA
