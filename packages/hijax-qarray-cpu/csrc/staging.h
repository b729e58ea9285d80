// Presents any stored weight to the float kernels, a region at a time.
#pragma once

#include "isa.h"

namespace hijax {

// A view of `w` that is valid inside `region`, until this thread's next call. The region starts at
// multiples of kStep. What the float kernels cannot read as it is stored is converted: integers of
// other widths to bytes, scales to float32, and offsets to zero points.
Weight stage(const ByteKernels& kernels, const Stored& w, const Region& region, bool literal);

// Whether that converts the codes, and whether it converts the scales.
bool stages_codes(const Stored& w);
bool stages_scales(const Stored& w);

// The same view of no region, which tells only of formats and blocks.
Weight outline(const Stored& w);

}  // namespace hijax
