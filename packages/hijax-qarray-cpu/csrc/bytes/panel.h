// A piece of W that is rearranged into quads, and stays in the first-level cache while every row of
// x is multiplied by it.
#pragma once

#include "bytes/arranged.h"

namespace hijax::HIJAX_ISA::bytes {

// A panel has two vectors of results, and is at most this deep.
constexpr Index kPanelWidth = 2 * kLanes, kPanelDepth = 512;

struct __attribute__((may_alias)) Panel {
  Bytes quads[kPanelDepth / 4][2];
  Floats scales[kPanelDepth / 16][2], offsets[kPanelDepth / 16][2];  // for each unit
};

struct Pass {
  const Panel* panel;
  Index groups, quads;  // how many groups, and how many quads in each
  int groups_log;       // 2^groups_log groups make a unit
  bool has_offsets, is_first;
  Index x_stride;
};

// out[some rows, kPanelWidth] += x panel, or the same with = on the first pass.
using Block = void (*)(const Pass&, const Byte* x, float* out, Index out_stride);

}  // namespace hijax::HIJAX_ISA::bytes
