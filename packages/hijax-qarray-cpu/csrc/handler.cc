// The library's entry points: XLA's custom calls, and two queries. The calls are in headers because
// XLA's own header is slow to compile.
#include "calls/attention_call.h"
#include "calls/matmul_call.h"

#pragma GCC visibility push(default)

extern "C" int hijax_has_isa(int isa) {
  using hijax::Isa;
  return isa >= 0 && isa < static_cast<int>(Isa::kCount) && is_available(static_cast<Isa>(isa));
}

// -1 for an unknown format, and otherwise whether its levels can be multiplied as integers.
extern "C" int hijax_is_whole(const char* format) {
  const hijax::Traits* traits = hijax::find_format(format);
  return traits ? traits->whole != 0 : -1;
}

extern "C" XLA_FFI_Error* hijax_matmul(XLA_FFI_CallFrame* frame);
extern "C" XLA_FFI_Error* hijax_attention(XLA_FFI_CallFrame* frame);

#pragma GCC visibility pop

XLA_FFI_DEFINE_HANDLER_SYMBOL(hijax_matmul, hijax::call_matmul,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::ThreadPool>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<hijax::Ints>("shape")
                                  .Attr<hijax::Name>("format")
                                  .Attr<hijax::Ints>("blocks")
                                  .Attr<std::int64_t>("packed_axis")
                                  .Attr<std::int64_t>("contract")
                                  .Attr<hijax::Levels>("table")
                                  .Attr<hijax::Name>("scale_format")
                                  .Attr<std::int64_t>("scale_block")
                                  .Attr<hijax::Levels>("scale_table")
                                  .Attr<bool>("paired")
                                  .Attr<bool>("has_shift")
                                  .Attr<hijax::Name>("shift_format")
                                  .Attr<std::int64_t>("shift_block")
                                  .Attr<hijax::Levels>("shift_table")
                                  .Attr<bool>("additive")
                                  .Attr<float>("overflow")
                                  .Attr<bool>("saturates")
                                  .Attr<std::int64_t>("x_block")
                                  .Attr<bool>("rounds")
                                  .Attr<hijax::Ints>("stack")
                                  .Attr<hijax::Name>("select")
                                  .Attr<std::int64_t>("isa"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(hijax_attention, hijax::call_attention,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::ThreadPool>()
                                  .RemainingArgs()
                                  .Ret<hijax::Buffer>()
                                  .Attr<hijax::Ints>("key_axes")
                                  .Attr<std::int64_t>("key_block")
                                  .Attr<hijax::Ints>("value_axes")
                                  .Attr<std::int64_t>("value_block")
                                  .Attr<bool>("has_bias")
                                  .Attr<bool>("has_mask")
                                  .Attr<float>("fill")
                                  .Attr<std::int64_t>("isa"));
