// The byte kernels of one instruction set. The build compiles this file once for each, with
// HIJAX_ISA naming the namespace.
//
// Nothing here may use an inline function from outside that namespace, the standard library's
// included: the linker keeps one copy of each, and could keep the one that needs the widest CPU.
#include "bytes/rounding.h"
#include "bytes/scales.h"
#if !defined(HIJAX_NO_DOT)
#include "bytes/few_rows.h"
#include "bytes/many_rows.h"
#endif

namespace hijax::HIJAX_ISA::bytes {
namespace {

bool all_finite(const float* values, Index rows, Index cols, Index stride) {
  constexpr std::int32_t kExponent = 0x7F800000;
  Ints most{};
  for (Index r = 0; r < rows; ++r, values += stride) {
    Index c = 0;
    for (; c + kLanes <= cols; c += kLanes) {
      const Ints exponents = load<Ints>(values + c) & kExponent;
      most = exponents > most ? exponents : most;
    }
    for (; c < cols; ++c) {
      if ((load<std::int32_t>(values + c) & kExponent) == kExponent) return false;
    }
  }
  return largest(most)[0] != kExponent;
}

#if defined(HIJAX_NO_DOT)

bool make_plan(const Stored&, int, Index, IntegerPlan*) { return false; }
constexpr decltype(ByteKernels::arrange) arrange = nullptr;
constexpr decltype(ByteKernels::multiply) multiply = nullptr;

#else

using Method = IntegerPlan::Method;

// Beyond this many rows of x, decoding W again for each costs more than making panels.
constexpr Index kFewRows = 2;
// With fewer rows than this, too much of a tile is empty.
constexpr Index kTiledRows = 7;

bool make_plan(const Stored& w, int contract, Index m, IntegerPlan* plan) {
  const Traits& format = *w.format;
  const Index k = contract ? w.cols : w.rows, block = contract ? w.block_cols : w.block_rows;
  if (!format.whole || w.packing == (contract ? Packing::kRows : Packing::kColumns)) return false;
  if (block % 16 != 0 && block != k) return false;

  *plan = {};
  plan->contract = contract;
  plan->method = m > kFewRows ? Method::kPanels : contract ? Method::kDots : Method::kSweep;
  plan->unit_log = block == k ? 64 - __builtin_clzll(k | 31) : __builtin_ctzll(block);
  const int low = w.low * format.whole, high = w.high * format.whole;
  if (kHasTiles && m >= kTiledRows && high <= 127) plan->method = Method::kTiles;
  const bool is_integer = format.code == Code::kSigned || format.code == Code::kUnsigned;
  plan->span = is_integer && format.bits < 8 ? Span::kNarrow : Span::kWide;
  if (high - low < 32) plan->span = Span::kSmall;
  plan->bias = plan->span == Span::kWide && kSignedWide ? (high > 127 ? -128 : 0) : -low;
  if (is_integer) {
    plan->codes = format.bits == 8   ? Codes::kBytes
                  : format.bits == 4 ? Codes::kNibbles
                                     : Codes::kStream;
    plan->flip = plan->bias;
  } else {
    plan->codes = Codes::kNibbleTable;
    for (int i = 0; i < 16; ++i) plan->table[i] = int(w.levels[i] * format.whole) + plan->bias;
  }
  plan->bands = plan->method == Method::kDots ? kBands : 1;
  plan->width = !contract ? kWidth : plan->method == Method::kDots ? 1 : kPanelWidth;
  plan->row_bytes = arranged_bytes(*plan, k);
  return true;
}

template <Codes codes, Span span>
void multiply_as(const Stored& w, const IntegerPlan& plan, const IntegerTask& t) {
  // Most instruction sets multiply all levels alike, and then need only one copy of a kernel.
  constexpr Span kSpan = kSpanMatters ? span : Span::kWide;
  const auto panels = plan.contract ? panels_across<codes> : panels_down<codes>;
  switch (plan.method) {
    case Method::kDots:
      return dots<codes, kSpan>(w, plan, t);
    case Method::kSweep:
      return sweep<codes, kSpan>(w, plan, t);
    case Method::kPanels:
      return panels(w, plan, t);
    case Method::kTiles:
#if defined(HIJAX_AMX)
      const Tiles tiles(group_log(plan));
      panels(w, plan, t);
#endif
      return;
  }
}

void multiply(const Stored& w, const IntegerPlan& plan, const IntegerTask& t) {
  switch (plan.codes) {
    case Codes::kBytes:
      return multiply_as<Codes::kBytes, Span::kWide>(w, plan, t);
    case Codes::kNibbles:
      return multiply_as<Codes::kNibbles, Span::kSmall>(w, plan, t);
    case Codes::kNibbleTable:
      return plan.span == Span::kWide ? multiply_as<Codes::kNibbleTable, Span::kWide>(w, plan, t)
                                      : multiply_as<Codes::kNibbleTable, Span::kSmall>(w, plan, t);
    case Codes::kStream:
      return plan.span == Span::kSmall ? multiply_as<Codes::kStream, Span::kSmall>(w, plan, t)
                                       : multiply_as<Codes::kStream, Span::kNarrow>(w, plan, t);
  }
}

#endif

}  // namespace

extern const ByteKernels kKernels;
const ByteKernels kKernels = {read_scales, unpack,    round_row, has_outlier,
                              all_finite,  make_plan, arrange,   multiply};

}  // namespace hijax::HIJAX_ISA::bytes
