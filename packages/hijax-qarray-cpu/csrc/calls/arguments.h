// Checking the buffers and attributes of a custom call.
#pragma once

#include <initializer_list>
#include <new>
#include <stdexcept>
#include <string>
#include <string_view>

#include "isa.h"
#include "scratch.h"
#include "xla/ffi/api/ffi.h"

namespace hijax {
namespace {

namespace ffi = xla::ffi;
using Buffer = ffi::AnyBuffer;
using Ints = ffi::Span<const std::int64_t>;
using Levels = ffi::Span<const float>;
using Shape = std::initializer_list<Index>;
using Name = std::string_view;

[[noreturn]] void reject(const std::string& why) { throw std::invalid_argument(why); }

template <class Sizes>
std::string describe(const Sizes& sizes) {
  std::string text;
  for (Index size : sizes) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

Index times(Index a, Index b) {
  Index product;
  if (__builtin_mul_overflow(a, b, &product)) reject("the sizes are too large");
  return product;
}

void check_dtype(const char* name, const Buffer& buffer, ffi::DataType dtype,
                 const char* dtype_name) {
  if (buffer.element_type() != dtype) reject(std::string(name) + " must have dtype " + dtype_name);
}

void check_shape(const char* name, const Buffer& buffer, Shape shape) {
  if (buffer.dimensions() == Ints(shape.begin(), shape.size())) return;
  reject(std::string(name) + " must have shape " + describe(shape) + ", but has shape " +
         describe(buffer.dimensions()));
}

// The same, where each size may be that of several axes, or of none. Reshaping a cache that was
// just written would make XLA copy it.
void check_merged_shape(const char* name, const Buffer& buffer, Shape shape) {
  const Ints sizes = buffer.dimensions();
  std::size_t axis = 0;
  Index wanted = 1, found = 1;
  bool fits = true;
  for (Index size : shape) {
    wanted = times(wanted, size);
    while (found < wanted && axis < sizes.size()) found = times(found, sizes[axis++]);
    fits &= found == wanted;
  }
  if (!fits || found != Index(buffer.element_count())) check_shape(name, buffer, shape);
}

void check_pair(const char* name, Ints sizes, Index least) {
  if (sizes.size() == 2 && sizes[0] >= least && sizes[1] >= least) return;
  reject(std::string(name) + " must be two " + (least ? "positive " : "") + "sizes, but is " +
         describe(sizes));
}

// The operands, taken in turn.
class Operands {
 public:
  explicit Operands(const ffi::RemainingArgs& args) : args_(args) {}

  Buffer next(const char* name) {
    if (taken_ == args_.size()) reject(std::string("the operand ") + name + " is missing");
    const auto buffer = args_.get<Buffer>(taken_++);
    if (!buffer.has_value()) reject(std::string(name) + " must be an array");
    return *buffer;
  }

  void finish() const {
    if (taken_ != args_.size()) reject("there are more operands than the attributes call for");
  }

 private:
  const ffi::RemainingArgs& args_;
  std::size_t taken_ = 0;
};

Numbers parse_numbers(const char* name, const Buffer& buffer, bool may_be_whole) {
  using Type = Numbers::Type;
  const void* data = buffer.untyped_data();
  const ffi::DataType dtype = buffer.element_type();
  if (dtype == ffi::F32) return {Type::kFloat32, data};
  if (dtype == ffi::F16) return {Type::kFloat16, data};
  if (dtype == ffi::BF16) return {Type::kBfloat16, data};
  if (may_be_whole && dtype == ffi::S8) return {Type::kInt8, data};
  if (may_be_whole && dtype == ffi::U8) return {Type::kUint8, data};
  if (may_be_whole && dtype == ffi::S16) return {Type::kInt16, data};
  reject(std::string(name) + " must have dtype float32, float16 or bfloat16" +
         (may_be_whole ? ", or int8, uint8 or int16" : ""));
}

Kernels parse_isa(Index isa) {
  if (isa < 0 || isa >= static_cast<Index>(Isa::kCount)) reject("isa is no instruction set");
  return kernels_up_to(static_cast<Isa>(isa));
}

// Runs a call, and gives XLA what it throws.
template <class Call>
ffi::Error reported(const Call& call) {
  try {
    call();
    trim_scratch();
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(std::string("hijax-qarray-cpu: ") + error.what());
  } catch (const std::bad_alloc&) {
    return ffi::Error(ffi::ErrorCode::kResourceExhausted, "hijax-qarray-cpu: out of memory");
  }
}

}  // namespace
}  // namespace hijax
