// Products with one matrix, and with several of a stack.
#pragma once

#include <vector>

#include "product.h"

namespace hijax {

// Products of one x with weights that differ only in their buffers and their number of results. Any
// size may be zero.
void matmul(const Product* products, Index count);
inline void matmul(const Product& product) { matmul(&product, 1); }

// Matrices of one shape, stored as [outer, rows, inner, cols]. They count in row-major order.
struct Stack {
  Stored first;
  Index inner;
  Index byte_rows;  // of one matrix

  Stored operator[](Index index) const;
};

// Rows [row, row + rows) of x meet one matrix, for the same rows of the result.
struct Pairing {
  Index matrix, row, rows;
};

// `whole` has all of x and of the result.
void matmul(const Product& whole, const Stack& stack, const std::vector<Pairing>& pairings);

}  // namespace hijax
