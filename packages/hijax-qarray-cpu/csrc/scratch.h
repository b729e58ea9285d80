// Memory that a thread keeps from one product to the next.
#pragma once

#include "index.h"

namespace hijax {

// Buffers that are in use at the same time have different purposes.
enum class Purpose {
  // Filled by the thread that calls for a product, and shared with its helpers.
  kRounded,
  kArranged,
  kPartialSums,
  // Private to a task.
  kTile,
  kCodes,
  kScales,
  kShifts,
  kSourceRow,
  kPairs,
  kInnerCodes,
  kInnerScales,
  kCount
};

// Uninitialized bytes that start on a cache line, and last until this thread asks again.
void* scratch_bytes(Purpose purpose, Index bytes);

template <class T>
static inline T* scratch(Purpose purpose, Index count) {
  return static_cast<T*>(scratch_bytes(purpose, count * sizeof(T)));
}

// Frees this thread's buffers that are too large to be worth keeping.
void trim_scratch();

}  // namespace hijax
