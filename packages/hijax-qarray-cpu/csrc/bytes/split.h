// Unpacks codes of 2 to 7 bits into the even ones and the odd ones, the order that nibbles come in.
// That takes fewer instructions than keeping them in order, as stream.h does.
#pragma once

#include "bytes/vector.h"

namespace hijax::HIJAX_ISA::bytes {

// For each width, how to find the 16 codes at the start of a quarter. Each code gets two bytes that
// hold it, and a factor that moves it to their top. Up to 5 bits, an even code and the next get the
// same two.
struct SplitTables {
  Byte pairs[8][2][16];
  std::uint16_t factors[8][2][8];

  constexpr SplitTables() : pairs(), factors() {
    for (int bits = 2; bits < 8; ++bits) {
      for (int code = 0; code < 16; ++code) {
        const int byte = (bits <= 5 ? code & ~1 : code) * bits / 8;
        pairs[bits][code % 2][code / 2 * 2] = byte;
        pairs[bits][code % 2][code / 2 * 2 + 1] = byte + 1;
        factors[bits][code % 2][code / 2] = 1 << (16 + 8 * byte - (code + 1) * bits);
      }
    }
  }
};
constexpr SplitTables kSplitTables;

// The codes come out with the bits of `flip` flipped.
class Split {
 public:
  Split(int bits, Byte flip) : bits_(bits), flip_(Bytes{} + flip) {
    for (int odd = 0; odd < 2; ++odd) {
      pairs_[odd] = quarters(kSplitTables.pairs[bits % 8][odd], 0);
      factors_[odd] =
          Shorts(quarters(reinterpret_cast<const Byte*>(kSplitTables.factors[bits % 8][odd]), 0));
    }
  }

  // Two vectors from 2 * kWidth consecutive codes. It may read that many bytes.
  template <Span span>
  HIJAX_INLINE void consecutive(const Byte* p, Bytes* codes) const {
    const Bytes first = quarters(p, 4 * bits_), second = quarters(p + 2 * bits_, 4 * bits_);
    HIJAX_UNROLL
    for (int odd = 0; odd < 2; ++odd) {
      const Bytes pairs = pairs_[span == Span::kSmall ? 0 : odd];
      const Shorts a = Shorts(look_up(first, pairs)) * factors_[odd] >> (16 - bits_);
      const Shorts b = Shorts(look_up(second, pairs)) * factors_[odd] >> (16 - bits_);
      codes[odd] = narrowed(a, b) ^ flip_;
    }
  }

 private:
  int bits_;
  Bytes flip_, pairs_[2];
  Shorts factors_[2];
};

}  // namespace hijax::HIJAX_ISA::bytes
