// The number formats. Every kernel decides what to do from these traits, and never from a name.
#pragma once

namespace hijax {

enum class Code { kSigned, kUnsigned, kTable, kFloat };

struct Traits {
  const char* name;
  int bits;
  Code code;
  // The number that each code stands for. It is null for integers, and where the caller says.
  const float* levels;
  // Every level times this is an integer that fits in a byte. It is 0 if no factor does that.
  int whole;
  int mantissa_bits;  // of a float
};

// The traits of the format of this name, or null.
const Traits* find_format(const char* name);

}  // namespace hijax
