// The kernels of attention: softmax(where(mask, q K^T + bias, fill)) V, for some rows q.
#pragma once

#include "operands.h"

namespace hijax {

// The keys or the values of one head: a run of `width` entries for each position.
struct Head {
  Numbers entries;
  Index first, stride, width;
  // For int8, each run of `block` entries has a scale.
  Numbers scales;
  Index first_scale, scale_stride, block;
};

// One row of the bias and of the mask. Either may be null.
struct Masking {
  const float* bias;
  const std::uint8_t* mask;
  float fill;
  // Only positions [first, end) can have any weight, and before `plain_end` their scores stand.
  Index first, plain_end, end;
};

// Rows that share their keys and values, at positions [first, end).
struct AttentionTask {
  Head keys, values;
  const float* queries;
  const Masking* const* maskings;
  Index rows, first, end;
  // For each row: the greatest logit; and with exp(logit - greatest) for weights, their sum and
  // the weighted sum of the values.
  float *greatest, *total, *mixed;
};

// Up to this many rows, a vector holds entries of one key. With more, it holds one of each row.
constexpr Index kFewQueries = 8;

struct AttentionKernels {
  // Sets the three positions, for a row of `length`.
  void (*measure)(Masking*, Index length);
  void (*attend)(const AttentionTask&);
  Index most_rows;  // in a task
};

}  // namespace hijax
