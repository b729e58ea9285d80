#include "attention.h"

#include <algorithm>
#include <cmath>

#include "parallel.h"
#include "scratch.h"

namespace hijax {
namespace {

// With few rows there are few tiles, so their positions are shared out in parts of about this many.
constexpr Index kPart = 256;

// Consecutive rows that share their keys and values.
struct Tile {
  Index row, rows;
  Index first, end, part;  // the positions that any of the rows sees, and how many make a part
  Index sums;              // where the sums of its parts begin, if it has several

  Index parts() const { return ceil_div(end - first, part); }
};

bool share_heads(const Query& a, const Query& b) {
  return a.keys == b.keys && a.values == b.values;
}

// The numbers of a part: `greatest` and `total` for each row, and then `mixed`.
Index sums_size(const Attention& a, const Tile& tile) { return tile.rows * (2 + a.values.width); }

// Each part's weights are relative to its own greatest logit, and are brought to the row's.
void join_parts(const Attention& a, const Tile& tile, const float* sums) {
  const Index width = a.values.width, size = sums_size(a, tile), parts = tile.parts();
  for (Index r = 0; r < tile.rows; ++r) {
    float greatest = sums[r], total = 0, *out = a.out + (tile.row + r) * width;
    for (Index p = 1; p < parts; ++p) greatest = std::max(greatest, sums[p * size + r]);
    std::fill_n(out, width, 0.0f);
    for (const float* own = sums; own < sums + parts * size; own += size) {
      const float factor = std::exp(own[r] - greatest), *mixed = own + 2 * tile.rows + r * width;
      total += factor * own[tile.rows + r];
      for (Index e = 0; e < width; ++e) out[e] += factor * mixed[e];
    }
    for (Index e = 0; e < width; ++e) out[e] /= total;
  }
}

}  // namespace

void attend(const AttentionKernels& kernels, Index threads, const Attention& a) {
  std::vector<Masking> maskings(a.maskings);
  parallel_for(a.maskings * a.length < (1 << 15) ? 1 : threads, a.maskings, [&](Index i) {
    const Index at = i * a.length;
    maskings[i] = {a.bias ? a.bias + at : nullptr, a.mask ? a.mask + at : nullptr, a.fill, 0, 0, 0};
    kernels.measure(&maskings[i], a.length);
  });

  const Index count = a.rows.size(), width = a.values.width;
  std::vector<const Masking*> of_rows(count);
  std::vector<Tile> tiles;
  std::vector<std::pair<Index, Index>> tasks;  // a tile, and one of its parts
  Index room = 0, work = 0;
  for (Index row = 0; row < count;) {
    Tile tile{row, 0, a.length, 0, a.length, room};
    const Index most = min(count, row + kernels.most_rows);
    for (; row < most && share_heads(a.rows[row], a.rows[tile.row]); ++row, ++tile.rows) {
      const Masking* own = of_rows[row] = &maskings[a.rows[row].masking];
      tile.first = min(tile.first, own->first), tile.end = max(tile.end, own->end);
    }
    const Index seen = tile.end - tile.first;
    if (tile.rows <= kFewQueries) tile.part = piece(seen, ceil_div(seen, kPart), 16);
    for (Index p = 0; p < tile.parts(); ++p) tasks.emplace_back(tiles.size(), p);
    if (tile.parts() > 1) room += tile.parts() * sums_size(a, tile);
    work += seen * (a.keys.width + width) * (tile.rows + 3);
    tiles.push_back(tile);
  }

  float* const sums = scratch<float>(Purpose::kPartialSums, room);
  parallel_for(min(threads, 1 + (work >> 15)), tasks.size(), [&](Index i) {
    const Tile& tile = tiles[tasks[i].first];
    const Query& query = a.rows[tile.row];
    const Index part = tasks[i].second, first = tile.first + part * tile.part;
    const bool is_whole = tile.parts() == 1;
    float* own = is_whole ? scratch<float>(Purpose::kScales, 2 * tile.rows)
                          : sums + tile.sums + part * sums_size(a, tile);
    AttentionTask t{a.keys,
                    a.values,
                    a.queries + tile.row * a.keys.width,
                    &of_rows[tile.row],
                    tile.rows,
                    first,
                    min(first + tile.part, tile.end),
                    own,
                    own + tile.rows,
                    is_whole ? a.out + tile.row * width : own + 2 * tile.rows};
    t.keys.first = query.keys, t.keys.first_scale = query.key_scales;
    t.values.first = query.values, t.values.first_scale = query.value_scales;
    kernels.attend(t);
    for (Index r = 0; is_whole && r < tile.rows; ++r) {
      const float factor = 1 / t.total[r];
      for (Index e = 0; e < width; ++e) t.mixed[r * width + e] *= factor;
    }
  });
  for (const Tile& tile : tiles) {
    if (tile.parts() > 1) join_parts(a, tile, sums + tile.sums);
  }
}

}  // namespace hijax
