// The custom call for attention. _attention.py describes its operands and attributes.
#pragma once

#include <optional>

#include "attention.h"
#include "calls/arguments.h"

namespace hijax {
namespace {

// How an offset in a buffer follows the index along one axis of the queries.
struct Follower {
  Index repeats = 1, stride = 0;
};
using Followers = std::vector<Follower>;

Index stride_of(Ints sizes, Index axis) {
  Index stride = 1;
  for (Index later = axis + 1; later < Index(sizes.size()); ++later) stride *= sizes[later];
  return sizes[axis] == 1 ? 0 : stride;
}

Follower follow(const char* name, Ints sizes, Index axis, Index size) {
  if (size % sizes[axis] == 0) return {size / sizes[axis], stride_of(sizes, axis)};
  reject(std::string(name) + " of shape " + describe(sizes) +
         " cannot be repeated to fit the queries");
}

Buffer next_filled(Operands& operands, const char* name) {
  const Buffer buffer = operands.next(name);
  if (buffer.dimensions().size() == 0 || buffer.element_count() == 0) {
    reject(std::string(name) + " must have an axis, and no empty one");
  }
  return buffer;
}

struct Cache {
  Head head;
  Index length;
  Followers entries, scales;
};

// A positive `block` says that the entries are int8, and that their scales follow.
Cache parse_cache(Operands& operands, const char* name, Ints axes, Index block, Ints queries) {
  const Buffer entries = next_filled(operands, name);
  const Ints sizes = entries.dimensions();
  const Index last = sizes.size() - 1, rank = queries.size() - 1;
  std::vector<bool> is_used(last);
  bool fits = Index(axes.size()) == rank + 1 && axes[rank] >= 0;
  for (const Index axis : axes) {
    fits = fits && axis >= -1 && axis < last && (axis < 0 || !is_used[axis]);
    if (fits && axis >= 0) is_used[axis] = true;
  }
  if (!fits) reject(describe(axes) + " are no axes for " + name + " of shape " + describe(sizes));

  Cache cache{{}, sizes[axes[rank]], Followers(rank), Followers(rank)};
  Head& head = cache.head;
  head.width = sizes[last], head.stride = stride_of(sizes, axes[rank]);
  for (Index a = 0; a < rank; ++a) {
    if (axes[a] >= 0) cache.entries[a] = follow(name, sizes, axes[a], queries[a]);
  }
  if (block <= 0) {
    head.entries = parse_numbers(name, entries, false);
    return cache;
  }
  check_dtype(name, entries, ffi::S8, "int8 when they have scales");
  head.entries = {Numbers::Type::kInt8, entries.untyped_data()};
  head.block = min(block, head.width);
  const Buffer scales = next_filled(operands, "scales");
  const Ints own = scales.dimensions();
  fits = own.size() == sizes.size() && own[last] == ceil_div(head.width, head.block);
  for (Index axis = 0; fits && axis < last; ++axis)
    fits = own[axis] == sizes[axis] || own[axis] == 1;
  if (!fits) reject("scales of shape " + describe(own) + " do not fit " + describe(sizes));
  head.scales = parse_numbers("scales", scales, false);
  head.scale_stride = stride_of(own, axes[rank]);
  for (Index a = 0; a < rank; ++a) {
    if (axes[a] >= 0) cache.scales[a] = follow("scales", own, axes[a], queries[a]);
  }
  return cache;
}

ffi::Error call_attention(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::Result<Buffer> out,
                          Ints key_axes, Index key_block, Ints value_axes, Index value_block,
                          bool has_bias, bool has_mask, float fill, Index isa) {
  return reported([&] {
    Operands operands(args);
    const Buffer queries = next_filled(operands, "queries");
    check_dtype("queries", queries, ffi::F32, "float32");
    const Ints sizes = queries.dimensions();
    const Index rank = sizes.size() - 1, count = queries.element_count() / sizes[rank];
    const Cache keys = parse_cache(operands, "keys", key_axes, key_block, sizes);
    const Cache values = parse_cache(operands, "values", value_axes, value_block, sizes);
    if (keys.head.width != sizes[rank]) reject("keys and queries must have the same last axis");
    if (keys.length != values.length) reject("keys and values must have the same positions");

    Attention a{};
    a.queries = static_cast<const float*>(queries.untyped_data());
    a.keys = keys.head, a.values = values.head, a.length = keys.length;
    a.maskings = 1, a.fill = fill;
    Followers maskings(rank);
    std::optional<Ints> shared;
    const auto next_masking = [&](const char* name, ffi::DataType dtype, const char* dtype_name) {
      const Buffer buffer = next_filled(operands, name);
      check_dtype(name, buffer, dtype, dtype_name);
      const Ints own = buffer.dimensions();
      if (own.size() != sizes.size() || own[rank] != a.length || (shared && !(own == *shared))) {
        reject("the bias and the mask must have one shape: the queries' axes, with positions last");
      }
      shared = own, a.maskings = buffer.element_count() / a.length;
      for (Index axis = 0; axis < rank; ++axis) {
        maskings[axis] = follow(name, Ints(own.begin(), rank), axis, sizes[axis]);
      }
      return buffer.untyped_data();
    };
    if (has_bias) a.bias = static_cast<const float*>(next_masking("bias", ffi::F32, "float32"));
    if (has_mask)
      a.mask = static_cast<const std::uint8_t*>(next_masking("mask", ffi::PRED, "bool"));
    operands.finish();
    check_dtype("the result", *out, ffi::F32, "float32");
    check_merged_shape("the result", *out, {count, values.head.width});
    a.out = static_cast<float*>(out->untyped_data());

    // Each axis, from the last, repeats the rows so far with further offsets.
    a.rows.reserve(count);
    a.rows.push_back({});
    for (Index axis = rank - 1; axis >= 0; --axis) {
      const Index inner = a.rows.size();
      for (Index i = 1; i < sizes[axis]; ++i) {
        const auto offset = [&](const Followers& f) {
          return i / f[axis].repeats * f[axis].stride;
        };
        const Query by{offset(keys.entries), offset(keys.scales), offset(values.entries),
                       offset(values.scales), offset(maskings)};
        for (Index r = 0; r < inner; ++r) {
          const Query q = a.rows[r];
          a.rows.push_back({q.keys + by.keys, q.key_scales + by.key_scales, q.values + by.values,
                            q.value_scales + by.value_scales, q.masking + by.masking});
        }
      }
    }
    attend(*parse_isa(isa).attention, pool.num_threads(), a);
  });
}

}  // namespace
}  // namespace hijax
