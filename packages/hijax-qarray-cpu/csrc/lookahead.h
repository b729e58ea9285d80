// Fetches the codes that a kernel will read next, while it works on those before them.
//
// A CPU's own prefetcher follows each page apart, and only a little way ahead. So one run of
// addresses gets about half of the bandwidth that a core can have, and eight at once get it all.
#pragma once

#include "index.h"

namespace hijax::HIJAX_ISA {

class Lookahead {
 public:
  static constexpr Index kRuns = 8, kPage = 4096;

  // How many rows to stay ahead by, so that each run has a page.
  static HIJAX_INLINE Index rows_for(Index width) { return kRuns * ceil_div(kPage, max(width, 1)); }

  // It fetches `width` bytes of each of `rows` rows from `p` on, then of as many more, and so on.
  Lookahead(const void* p, Index rows, Index width, Index stride) : p_(p) {
    if (width >= stride) width = stride = piece(rows * stride, kRuns, kCacheLine), rows = kRuns;
    end_ = width_ = width, stride_ = stride;
    last_ = apart_ = ceil_div(rows, kRuns) * stride;
  }

  // Keeps pace with a kernel that has read this many more bytes.
  HIJAX_INLINE void advance(Index bytes) {
    for (owed_ += bytes; owed_ > 0; owed_ -= kRuns * kCacheLine) {
      const char* p = displaced(static_cast<const char*>(p_), at_);
      HIJAX_UNROLL
      for (int run = 0; run < kRuns; ++run) prefetch(p, run * apart_);
      if (__builtin_expect((at_ += kCacheLine) >= end_, 0)) next_row();
    }
  }

 private:
  HIJAX_INLINE void next_row() {
    at_ = end_ - width_ + stride_;
    if (at_ >= last_) at_ += (kRuns - 1) * apart_, last_ += kRuns * apart_;
    end_ = at_ + width_;
  }

  const void* p_;
  Index width_, stride_, apart_;
  // In the first run: the next byte, and the ends of its row and of the run.
  Index at_ = 0, end_, last_;
  Index owed_ = 0;
};

}  // namespace hijax::HIJAX_ISA
