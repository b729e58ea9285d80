// Sizes and positions.
#pragma once

#include <cstdint>

#define HIJAX_INLINE inline __attribute__((always_inline))
// Accumulators stay in registers only if the loops over them are unrolled.
#define HIJAX_UNROLL _Pragma("GCC unroll 16")

namespace hijax {

using Index = std::int64_t;

constexpr Index kCacheLine = 64;

// These are static so that code compiled for one instruction set never links to another's copy.
static constexpr Index min(Index a, Index b) { return a < b ? a : b; }
static constexpr Index max(Index a, Index b) { return a < b ? b : a; }
static constexpr Index ceil_div(Index a, Index b) { return a / b + (a % b != 0); }
static constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// The size of the pieces that cut `size` evenly into about `parts`, as a multiple of `unit`.
static constexpr Index piece(Index size, Index parts, Index unit) {
  return round_up(ceil_div(size, max(parts, 1)), unit);
}

// The address `count` elements after `p`, which may lie outside the buffer.
template <class T>
static HIJAX_INLINE T* displaced(T* p, Index count) {
  return reinterpret_cast<T*>(reinterpret_cast<std::uintptr_t>(p) + count * sizeof(T));
}

// Starts fetching the memory `bytes` after `p`.
static HIJAX_INLINE void prefetch(const void* p, Index bytes) {
  __builtin_prefetch(displaced(static_cast<const char*>(p), bytes), 0, 2);
}

}  // namespace hijax
