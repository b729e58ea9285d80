// The library's entry points: the XLA custom call, which checks its arguments, and one query.
#include <initializer_list>
#include <new>
#include <stdexcept>
#include <string>
#include <string_view>

#include "isa.h"
#include "matmul.h"
#include "xla/ffi/api/ffi.h"

namespace hijax {
namespace {

namespace ffi = xla::ffi;
using Ints = ffi::Span<const std::int64_t>;
using Shape = std::initializer_list<Index>;

[[noreturn]] void reject(const std::string& why) { throw std::invalid_argument(why); }

template <class Sizes>
std::string describe(const Sizes& sizes) {
  std::string text;
  for (Index size : sizes) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

void check_dtype(const char* name, const ffi::AnyBuffer& buffer, ffi::DataType dtype,
                 const char* dtype_name) {
  if (buffer.element_type() != dtype) reject(std::string(name) + " must have dtype " + dtype_name);
}

void check_shape(const char* name, const ffi::AnyBuffer& buffer, Shape shape) {
  if (buffer.dimensions() == Ints(shape.begin(), shape.size())) return;
  reject(std::string(name) + " must have shape " + describe(shape) + ", but has shape " +
         describe(buffer.dimensions()));
}

Format parse_format(std::string_view name) {
  if (name == "int8") return Format::kInt8;
  if (name == "int4") return Format::kInt4;
  if (name == "nf4") return Format::kNf4;
  reject("format must be int8, int4 or nf4, but is '" + std::string(name) + "'");
}

Weight parse_weight(const ffi::AnyBuffer& codes, const ffi::AnyBuffer& scale, Ints shape,
                    std::string_view format, Ints blocks, Index packed_axis,
                    ffi::Span<const float> table) {
  if (shape.size() != 2 || shape[0] < 0 || shape[1] < 0) {
    reject("shape must be two sizes, but is " + describe(shape));
  }
  if (blocks.size() != 2 || blocks[0] < 1 || blocks[1] < 1) {
    reject("blocks must be two positive sizes, but is " + describe(blocks));
  }
  Weight w{};
  w.format = parse_format(format);
  w.rows = shape[0];
  w.cols = shape[1];
  w.block_rows = min(blocks[0], max(w.rows, 1));
  w.block_cols = min(blocks[1], max(w.cols, 1));

  if (w.format == Format::kInt8) {
    w.packing = Packing::kNone;
    check_dtype("codes", codes, ffi::S8, "int8");
  } else {
    if (packed_axis != 0 && packed_axis != 1) reject("packed_axis must be 0 or 1 for 4-bit codes");
    w.packing = packed_axis == 0 ? Packing::kRows : Packing::kColumns;
    check_dtype("codes", codes, ffi::U8, "uint8");
  }
  w.code_stride = ceil_div(w.cols, w.packing == Packing::kColumns ? 2 : 1);
  check_shape("codes", codes,
              {ceil_div(w.rows, w.packing == Packing::kRows ? 2 : 1), w.code_stride});
  w.codes = static_cast<const std::uint8_t*>(codes.untyped_data());

  const Index scale_rows = ceil_div(w.rows, w.block_rows);
  const Index scale_cols = ceil_div(w.cols, w.block_cols);
  w.asymmetric = scale.dimensions().size() == 3;
  check_dtype("scale", scale, ffi::F32, "float32");
  if (w.asymmetric) {
    check_shape("scale", scale, {scale_rows, scale_cols, 2});
  } else {
    check_shape("scale", scale, {scale_rows, scale_cols});
  }
  w.scale = static_cast<const float*>(scale.untyped_data());
  w.scale_stride = scale_cols * (w.asymmetric ? 2 : 1);

  if (w.format == Format::kNf4 && table.size() != 16) {
    reject("table must have 16 entries for nf4, but has " + std::to_string(table.size()));
  }
  w.table = table.begin();
  return w;
}

// `rest` holds x_scale if x is int8, and is empty otherwise.
Activations parse_activations(const ffi::AnyBuffer& buffer, const ffi::RemainingArgs& rest, Index k,
                              Index x_block) {
  if (buffer.dimensions().size() != 2) {
    reject("x must be a matrix, but has shape " + describe(buffer.dimensions()));
  }
  Activations x{};
  x.data = buffer.untyped_data();
  x.m = buffer.dimensions()[0];
  x.k = k;
  check_shape("x", buffer, {x.m, k});
  if (rest.empty()) {
    const bool half = buffer.element_type() == ffi::BF16;
    if (!half) check_dtype("x", buffer, ffi::F32, "float32 or bfloat16, or int8 with an x_scale");
    x.type = half ? Activations::Type::kBfloat16 : Activations::Type::kFloat32;
    return x;
  }
  const auto scale = rest.get<ffi::AnyBuffer>(0);
  if (rest.size() != 1 || !scale.has_value()) reject("the only optional operand is x_scale");
  if (x_block < 1) reject("x_scale needs a positive x_block");
  x.type = Activations::Type::kInt8;
  x.block = min(x_block, max(k, 1));
  check_dtype("x", buffer, ffi::S8, "int8 when there is an x_scale");
  check_dtype("x_scale", *scale, ffi::F32, "float32");
  check_shape("x_scale", *scale, {x.m, ceil_div(k, x.block)});
  x.scale = static_cast<const float*>(scale->untyped_data());
  return x;
}

ffi::Error handle(ffi::ThreadPool threads, ffi::AnyBuffer x_buffer, ffi::AnyBuffer codes,
                  ffi::AnyBuffer scale, ffi::RemainingArgs rest, ffi::Result<ffi::AnyBuffer> out,
                  Ints shape, std::string_view format, Ints blocks, Index packed_axis,
                  Index contract, ffi::Span<const float> table, float overflow, Index x_block,
                  Index isa) {
  try {
    if (contract != 0 && contract != 1) reject("contract must be 0 or 1");
    if (isa < 0 || isa > static_cast<Index>(Isa::kAvx512)) reject("isa must be 0, 1 or 2");
    Weight w = parse_weight(codes, scale, shape, format, blocks, packed_axis, table);
    w.overflow = overflow;
    const Activations x = parse_activations(x_buffer, rest, shape[contract], x_block);
    check_dtype("the result", *out, ffi::F32, "float32");
    check_shape("the result", *out, {x.m, shape[1 - contract]});

    const Pool pool{threads.num_threads(),
                    [&](std::function<void()> task) { threads.Schedule(std::move(task)); }};
    matmul(kernels_up_to(static_cast<Isa>(isa)), pool, x, w, static_cast<int>(contract),
           static_cast<float*>(out->untyped_data()));
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(std::string("hijax-qarray-cpu: ") + error.what());
  } catch (const std::bad_alloc&) {
    return ffi::Error(ffi::ErrorCode::kResourceExhausted, "hijax-qarray-cpu: out of memory");
  }
}

}  // namespace
}  // namespace hijax

#pragma GCC visibility push(default)

extern "C" int hijax_best_isa() { return static_cast<int>(hijax::best_isa()); }

extern "C" XLA_FFI_Error* hijax_matmul(XLA_FFI_CallFrame* frame);

#pragma GCC visibility pop

XLA_FFI_DEFINE_HANDLER_SYMBOL(hijax_matmul, hijax::handle,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::ThreadPool>()
                                  .Arg<xla::ffi::AnyBuffer>()  // x
                                  .Arg<xla::ffi::AnyBuffer>()  // codes
                                  .Arg<xla::ffi::AnyBuffer>()  // scale
                                  .RemainingArgs()             // x_scale
                                  .Ret<xla::ffi::AnyBuffer>()
                                  .Attr<hijax::Ints>("shape")
                                  .Attr<std::string_view>("format")
                                  .Attr<hijax::Ints>("blocks")
                                  .Attr<std::int64_t>("packed_axis")
                                  .Attr<std::int64_t>("contract")
                                  .Attr<xla::ffi::Span<const float>>("table")
                                  .Attr<float>("overflow")
                                  .Attr<std::int64_t>("x_block")
                                  .Attr<std::int64_t>("isa"));
