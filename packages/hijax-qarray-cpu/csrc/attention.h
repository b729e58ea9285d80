// Attention for every row of the queries, divided into tasks.
#pragma once

#include <vector>

#include "isa.h"

namespace hijax {

// A row of the queries: its keys and values, as offsets of a `Head`, and its row of the masks.
struct Query {
  Index keys, key_scales, values, value_scales, masking;
};

// No size is zero. The order of the additions does not depend on the threads.
struct Attention {
  const float* queries;
  std::vector<Query> rows;
  Head keys, values;
  Index length;
  // Each is null, or has `maskings` rows of `length`.
  const float* bias;
  const std::uint8_t* mask;
  Index maskings;
  float fill;
  float* out;
};

void attend(const AttentionKernels& kernels, Index threads, const Attention& attention);

}  // namespace hijax
