// The custom call for products. _matmul.py describes its operands and attributes.
#pragma once

#include <algorithm>
#include <cmath>

#include "calls/arguments.h"
#include "matmul.h"

namespace hijax {
namespace {

const Traits& parse_format(Name name) {
  const Traits* traits = find_format(std::string(name).c_str());
  if (!traits) reject("there is no format named '" + std::string(name) + "'");
  return *traits;
}

// The levels of a format that is not one of integers.
const float* parse_levels(const Traits& format, Levels table) {
  if (format.code != Code::kTable || format.levels) return format.levels;
  if (table.size() != std::size_t{1} << format.bits) {
    reject("table must have " + std::to_string(1 << format.bits) + " entries for " + format.name +
           ", but has " + std::to_string(table.size()));
  }
  return table.begin();
}

const std::uint8_t* parse_codes(const char* name, const Buffer& codes, const Traits& format) {
  const bool is_signed = format.bits == 8 && format.code == Code::kSigned;
  check_dtype(name, codes, is_signed ? ffi::S8 : ffi::U8, is_signed ? "int8" : "uint8");
  return static_cast<const std::uint8_t*>(codes.untyped_data());
}

// The bytes that codes take, in whole runs of the fewest that fill their bytes.
Index packed_size(Index count, int bits) {
  const int common = bits & -bits;
  return ceil_div(count, 8 / common) * (bits / common);
}

// How scales or shifts are stored.
struct Storage {
  const char* name;
  Name format;
  Index block;
  Levels table;
  bool may_be_whole;
};

// With `paired`, plain numbers have a last axis of two.
Part parse_part(Operands& operands, const Storage& storage, Index rows, Index cols, bool paired) {
  Part part{};
  const char* name = storage.name;
  const Buffer first = operands.next(name);
  if (storage.format == "e8m0") {
    check_dtype(name, first, ffi::U8, "uint8");
    check_merged_shape(name, first, {rows, cols});
    part.numbers = {Numbers::Type::kE8M0, first.untyped_data()};
  } else if (storage.format.empty()) {
    part.numbers = parse_numbers(name, first, storage.may_be_whole);
    paired ? check_merged_shape(name, first, {rows, cols, 2})
           : check_merged_shape(name, first, {rows, cols});
  } else {
    if (storage.block < 1) reject(std::string("a quantized ") + name + " needs a positive block");
    const Index count = times(rows, cols), blocks = ceil_div(count, storage.block);
    part.format = &parse_format(storage.format);
    part.levels = parse_levels(*part.format, storage.table);
    part.block = min(storage.block, max(count, 1));
    part.codes = parse_codes(name, first, *part.format);
    check_merged_shape(name, first, {packed_size(count, part.format->bits)});
    part.codes_end = part.codes + first.size_bytes();
    name = "the scale of quantized numbers";
    const Buffer inner = operands.next(name);
    part.numbers = parse_numbers(name, inner, false);
    part.offsets = inner.dimensions().size() == 2;
    part.offsets ? check_shape(name, inner, {blocks, 2}) : check_shape(name, inner, {blocks});
  }
  return part;
}

void set_levels(Stored& w, Levels table) {
  static constexpr float kCounting[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const int count = 1 << w.format->bits;
  w.levels = parse_levels(*w.format, table);
  if (!w.levels) {
    w.low = w.format->code == Code::kSigned ? -count / 2 : 0;
    w.high = w.low + count - 1;
    w.levels = kCounting;
    return;
  }
  if (w.format->code == Code::kTable && count != 16) reject("a weight's table must have 16 levels");
  w.low = w.high = w.levels[0];
  for (int i = 1; i < count; ++i) {
    if (!std::isfinite(w.levels[i])) continue;
    w.low = std::min(w.low, w.levels[i]), w.high = std::max(w.high, w.levels[i]);
  }
}

// Everything but the scales and shifts.
Stack parse_stack(const Buffer& codes, Ints shape, Name format, Ints blocks, Index packed_axis,
                  Levels table, Ints sizes) {
  check_pair("shape", shape, 0), check_pair("blocks", blocks, 1), check_pair("stack", sizes, 1);
  Stored w{};
  w.format = &parse_format(format);
  set_levels(w, table);
  w.rows = shape[0], w.cols = shape[1];
  w.block_rows = min(blocks[0], max(w.rows, 1));
  w.block_cols = min(blocks[1], max(w.cols, 1));
  const int bits = w.format->bits;
  if (bits < 8) {
    if (packed_axis != 0 && packed_axis != 1) reject("packed_axis must be 0 or 1 under 8 bits");
    w.packing = packed_axis == 0 ? Packing::kRows : Packing::kColumns;
  }
  const Index byte_rows = packed_size(w.rows, w.packing == Packing::kRows ? bits : 8);
  w.code_stride = times(sizes[1], packed_size(w.cols, w.packing == Packing::kColumns ? bits : 8));
  w.block_stride = times(sizes[1], ceil_div(w.cols, w.block_cols));
  w.codes = parse_codes("codes", codes, *w.format);
  check_merged_shape("codes", codes, {times(sizes[0], byte_rows), w.code_stride});
  w.codes_end = w.codes + codes.size_bytes();
  return {w, sizes[1], byte_rows};
}

Activations parse_activations(Operands& operands, Index k, Index x_block, bool rounds) {
  const Buffer buffer = operands.next("x");
  if (buffer.dimensions().size() != 2) {
    reject("x must be a matrix, but has shape " + describe(buffer.dimensions()));
  }
  Activations x{};
  x.data = buffer.untyped_data();
  x.m = buffer.dimensions()[0];
  x.k = k;
  check_shape("x", buffer, {x.m, k});
  if (x_block < 0) {
    const bool half = buffer.element_type() == ffi::BF16;
    if (!half) check_dtype("x", buffer, ffi::F32, "float32 or bfloat16, or int8 with an x_scale");
    x.type = half ? Activations::Type::kBfloat16 : Activations::Type::kFloat32;
    x.rounds = rounds;
    return x;
  }
  const Buffer scale = operands.next("x_scale");
  if (x_block == 0) reject("x_scale needs a positive x_block");
  x.type = Activations::Type::kInt8;
  x.block = min(x_block, max(k, 1));
  check_dtype("x", buffer, ffi::S8, "int8 when there is an x_scale");
  check_dtype("x_scale", scale, ffi::F32, "float32");
  check_shape("x_scale", scale, {x.m, ceil_div(k, x.block)});
  x.scale = static_cast<const float*>(scale.untyped_data());
  return x;
}

const std::int32_t* parse_integers(const char* name, const Buffer& buffer, Index count) {
  check_dtype(name, buffer, ffi::S32, "int32");
  check_shape(name, buffer, {count});
  return static_cast<const std::int32_t*>(buffer.untyped_data());
}

// Consecutive runs of x, one for each matrix. They stop at the end of x.
std::vector<Pairing> by_sizes(const Buffer& buffer, Index matrices, Index m) {
  const std::int32_t* sizes = parse_integers("sizes", buffer, matrices);
  std::vector<Pairing> pairings;
  for (Index matrix = 0, row = 0; matrix < matrices; ++matrix) {
    const Index rows = min(sizes[matrix], m - row);
    if (rows > 0) pairings.push_back({matrix, row, rows}), row += rows;
  }
  return pairings;
}

// Equal runs of x, one for each index. Indices are clamped.
std::vector<Pairing> by_indices(const Buffer& buffer, Index matrices, Index m) {
  const Index count = buffer.element_count();
  const std::int32_t* indices = parse_integers("indices", buffer, count);
  if (count == 0 || m % count != 0) {
    reject("indices must divide x into equal runs");
  }
  std::vector<Pairing> pairings;
  for (Index i = 0, rows = m / count; i < count; ++i) {
    pairings.push_back({min(max(indices[i], 0), matrices - 1), i * rows, rows});
  }
  return pairings;
}

ffi::Error call_matmul(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets results,
                       Ints shape, Name format, Ints blocks, Index packed_axis, Index contract,
                       Levels table, Name scale_format, Index scale_block, Levels scale_table,
                       bool paired, bool has_shift, Name shift_format, Index shift_block,
                       Levels shift_table, bool additive, float overflow, bool saturates,
                       Index x_block, bool rounds, Ints stack_sizes, Name select, Index isa) {
  return reported([&] {
    if (contract != 0 && contract != 1) reject("contract must be 0 or 1");
    const Index count = results.size();
    if (count < 1 || Index(shape.size()) != 2 * count) {
      reject("shape must be two sizes for each result, but is " + describe(shape));
    }
    if (paired && !scale_format.empty()) reject("only plain scales can be paired with shifts");
    if (has_shift && paired) reject("a scale with a last axis of two has its shifts already");
    const Storage scale{"scale", scale_format, scale_block, scale_table, false};
    const Storage shift{"shift", shift_format, shift_block, shift_table, true};
    Operands operands(args);
    std::vector<Stack> stacks;
    for (Index i = 0; i < count; ++i) {
      const Ints own(shape.begin() + 2 * i, 2);
      if (own[contract] != shape[contract]) reject("the weights must agree on the contracted axis");
      const Buffer codes = operands.next("codes");
      stacks.push_back(parse_stack(codes, own, format, blocks, packed_axis, table, stack_sizes));
      Stored& w = stacks.back().first;
      w.overflow = overflow, w.saturates = saturates, w.paired = paired;
      const Index rows = times(stack_sizes[0], ceil_div(w.rows, w.block_rows));
      w.scale = parse_part(operands, scale, rows, w.block_stride, paired);
      if (has_shift) w.shift = parse_part(operands, shift, rows, w.block_stride, false);
      if (has_shift || paired) w.shift_kind = additive ? Shift::kOffset : Shift::kZeroPoint;
    }

    const Activations x = parse_activations(operands, shape[contract], x_block, rounds);
    const Index matrices = times(stack_sizes[0], stack_sizes[1]);
    std::vector<Pairing> pairings;
    if (select == "indices") {
      pairings = by_indices(operands.next("indices"), matrices, x.m);
    } else if (select == "sizes") {
      pairings = by_sizes(operands.next("sizes"), matrices, x.m);
    } else if (!select.empty() || matrices != 1) {
      reject("a stack needs indices or sizes");
    }
    operands.finish();
    if (count > 1 && !select.empty()) reject("only single matrices can share a call");

    std::vector<Product> products;
    for (Index i = 0; i < count; ++i) {
      auto out = results.get<Buffer>(i);
      if (!out.has_value()) reject("the result must be an array");
      check_dtype("the result", **out, ffi::F32, "float32");
      check_shape("the result", **out, {x.m, shape[2 * i + 1 - contract]});
      products.push_back({parse_isa(isa), pool.num_threads(), x, stacks[i].first,
                          static_cast<int>(contract), static_cast<float*>((*out)->untyped_data())});
    }
    const Product& first = products[0];
    select.empty() ? matmul(products.data(), count) : matmul(first, stacks[0], pairings);
    if (select == "sizes") {
      const Index used = pairings.empty() ? 0 : pairings.back().row + pairings.back().rows;
      std::fill(first.out + used * first.n(), first.out + x.m * first.n(), 0.0f);
    }
  });
}

}  // namespace
}  // namespace hijax
