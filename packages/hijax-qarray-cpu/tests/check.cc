// Checks the kernels without XLA, against sums of doubles. That lets an emulator run the kernels of
// another machine, and ThreadSanitizer see all of the threading. `./nox -s native` does both.
//
//     check [COUNT]    runs this many random products on each instruction set
#include <atomic>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <thread>
#include <vector>

#include "attention.h"
#include "matmul.h"
#include "parallel.h"

namespace {

using namespace hijax;
using Bytes = std::vector<std::uint8_t>;

class Random {
 public:
  explicit Random(int seed) : engine_(seed) {}
  Index below(Index end) { return engine_() % end; }
  float between(float low, float high) { return low + (high - low) * below(1 << 24) / (1 << 24); }
  template <class T>
  T one_of(std::initializer_list<T> choices) {
    return choices.begin()[below(choices.size())];
  }
  Bytes bytes(Index count) {
    Bytes made(count);
    for (auto& byte : made) byte = engine_();
    return made;
  }

 private:
  std::mt19937 engine_;
};

Index packed_size(Index count, int bits) {
  while (count * bits % 8 != 0) ++count;
  return count * bits / 8;
}

// The number that code `index` of a stream stands for. Its bytes are `stride` apart.
double level_at(const Traits& format, const float* levels, const std::uint8_t* p, Index stride,
                Index index) {
  int code = 0;
  for (Index b = 0, at = index * format.bits; b < format.bits; ++b, ++at) {
    code |= (p[at / 8 * stride] >> at % 8 & 1) << b;
  }
  if (format.code == Code::kUnsigned) return code;
  if (format.code == Code::kSigned) return code - (code >> (format.bits - 1) << format.bits);
  return levels[code];
}

// Scales or shifts in some kind of storage, and their values.
struct RandomPart {
  Bytes data, codes;
  std::vector<double> values;
  Part part{};

  RandomPart(Random& random, Index count, bool may_nest) {
    if (!may_nest || random.below(3)) {
      fill(random, count);
      return;
    }
    part.format = find_format(random.one_of({"uint6", "int6", "int8", "uint4", "fp4"}));
    part.levels = part.format->levels;
    part.block = random.one_of({8, 16, 32, 5, 1000});
    part.offsets = random.below(4) == 0;
    codes = random.bytes(packed_size(count, part.format->bits));
    part.codes = codes.data(), part.codes_end = part.codes + codes.size();
    const Index step = 1 + part.offsets;
    fill(random, ceil_div(count, part.block) * step);
    const std::vector<double> inner = values;
    values.resize(count);
    for (Index i = 0; i < count; ++i) {
      const double* own = &inner[i / part.block * step];
      values[i] = level_at(*part.format, part.levels, part.codes, 1, i) * own[0];
      if (part.offsets) values[i] += own[1];
    }
  }

  void fill(Random& random, Index count) {
    using Type = Numbers::Type;
    const Type type = random.one_of({Type::kFloat32, Type::kFloat16, Type::kBfloat16, Type::kE8M0});
    const int size = type == Type::kFloat32 ? 4 : type == Type::kE8M0 ? 1 : 2;
    data.resize(count * size), values.resize(count);
    for (Index i = 0; i < count; ++i) {
      const std::uint32_t sign = type != Type::kE8M0 && random.below(2), exponent = random.below(3);
      const std::uint32_t fraction = type == Type::kE8M0 ? 0 : random.below(128);
      values[i] = std::ldexp((sign ? -1 : 1) * (1 + fraction / 128.0), exponent);
      std::uint32_t bits = sign << 31 | (127 + exponent) << 23 | fraction << 16;
      if (type == Type::kFloat16) bits = sign << 15 | (15 + exponent) << 10 | fraction << 3;
      bits >>= type == Type::kBfloat16 ? 16 : type == Type::kE8M0 ? 23 : 0;
      std::memcpy(&data[i * size], &bits, size);
    }
    part.numbers = {type, data.data()};
  }
};

bool check_product(int seed, Index threads) {
  Random random(seed);
  const Traits& format = *find_format(random.one_of(
      {"int2", "int3", "int4", "int4", "int5", "int6", "int7", "int8", "int8", "uint2", "uint4",
       "uint5", "uint8", "nf4", "iq4_nl", "fp4", "fp8_e4m3", "fp8_e5m2"}));
  const int contract = random.below(2), bits = format.bits;
  const Index m = random.one_of<Index>({1, 1, 2, 3, 1 + random.below(20), 1 + random.below(110)});
  const Index k = random.one_of<Index>({1 + random.below(200), 32 + 32 * random.below(40), 1100});
  const Index n = random.one_of<Index>({1 + random.below(70), 128, m > 20 ? 9 : 330});
  const Index along = min(k, random.one_of<Index>({16, 32, 32, 64, 96, 128, 1024, 10, k, k}));
  const Index across = min(n, random.one_of<Index>({1, 1, 1, 1, 3, 32, n}));
  const Index outer = 1 + random.below(2), inner = 1 + random.below(2);

  Stored w{};
  float table[16];
  for (int i = 0; i < 16; ++i) table[i] = format.code == Code::kTable ? random.between(-1, 1) : i;
  w.format = &format, w.levels = format.levels ? format.levels : table;
  w.rows = contract ? n : k, w.cols = contract ? k : n;
  w.block_rows = contract ? across : along, w.block_cols = contract ? along : across;
  if (bits < 8) w.packing = contract == (random.below(6) > 0) ? Packing::kColumns : Packing::kRows;
  const bool down = w.packing == Packing::kRows;
  const Index byte_rows = down ? packed_size(w.rows, bits) : w.rows;
  const Index byte_cols = down ? w.cols : packed_size(w.cols, bits);
  Bytes codes = random.bytes(outer * byte_rows * inner * byte_cols);
  for (auto& code : codes) code &= format.code == Code::kFloat && bits == 8 ? 0xBF : 0xFF;
  w.codes = codes.data(), w.codes_end = w.codes + codes.size(), w.code_stride = inner * byte_cols;
  for (int code = 0; code < 1 << bits; ++code) {
    const std::uint8_t byte = code;
    const float level = level_at(format, w.levels, &byte, 1, 0);
    if (std::isfinite(level)) w.low = std::fmin(w.low, level), w.high = std::fmax(w.high, level);
  }
  const Index scale_rows = ceil_div(w.rows, w.block_rows),
              scale_cols = ceil_div(w.cols, w.block_cols);
  const Index blocks = outer * scale_rows * (w.block_stride = inner * scale_cols);
  w.shift_kind = random.one_of({Shift::kNone, Shift::kNone, Shift::kZeroPoint, Shift::kOffset});
  w.paired = w.shift_kind != Shift::kNone && random.below(2);
  const RandomPart scale(random, blocks * (1 + w.paired), !w.paired), shift(random, blocks, true);
  w.scale = scale.part, w.shift = shift.part, w.overflow = random.one_of({INFINITY, 1e9f});

  // Each block of x is a little off its grid of 255 levels, so that how it rounds is beyond doubt.
  const Index x_blocks = ceil_div(k, 32), kind = random.below(4);
  std::vector<float> floats(m * k), x_scales(m * x_blocks);
  std::vector<std::int8_t> x_codes(m * k);
  std::vector<double> exact(m * k);
  for (float& each : x_scales) each = random.between(0.5, 2);
  for (Index i = 0; i < m * k; ++i) {
    const bool is_first = i % k % 32 == 0;
    const float step = x_scales[i / k * x_blocks + i % k / 32];
    x_codes[i] = is_first ? random.one_of({-127, 127}) : random.below(253) - 126;
    floats[i] = (x_codes[i] + (is_first ? 0 : random.between(-0.45, 0.45))) * step;
    exact[i] = kind == 0 ? floats[i] : double{step} * x_codes[i];
  }
  Activations x{Activations::Type::kFloat32, floats.data(), m, k, nullptr, 0, kind > 1};
  if (kind == 1) x = {Activations::Type::kInt8, x_codes.data(), m, k, x_scales.data(), 32, false};

  const Index o = random.below(outer), j = random.below(inner);
  std::vector<double> wanted(m * n), sizes(m * n);
  for (Index r = 0; r < w.rows; ++r) {
    for (Index c = 0; c < w.cols; ++c) {
      const std::uint8_t* p = &codes[o * byte_rows * w.code_stride + j * byte_cols];
      const double level = down ? level_at(format, w.levels, p + c, w.code_stride, r)
                                : level_at(format, w.levels, p + r * w.code_stride, 1, c);
      const Index block =
          (o * scale_rows + r / w.block_rows) * w.block_stride + j * scale_cols + c / w.block_cols;
      const double factor = scale.values[block * (1 + w.paired)];
      double added = w.paired ? scale.values[2 * block + 1] : shift.values[block];
      added *= w.shift_kind == Shift::kNone ? 0 : w.shift_kind == Shift::kZeroPoint ? -factor : 1;
      // uint8 is multiplied as int8, with 128 more in its zero point.
      const double size =
          (std::abs(level) + (w.high == 255) * 128) * std::abs(factor) + std::abs(added);
      for (Index i = 0; i < m; ++i) {
        const double left = exact[i * k + (contract ? c : r)];
        wanted[i * n + (contract ? r : c)] += left * (level * factor + added);
        sizes[i * n + (contract ? r : c)] += std::abs(left) * size;
      }
    }
  }

  bool passed = true;
  for (int isa = 0; isa < static_cast<int>(Isa::kCount); ++isa) {
    if (!is_available(static_cast<Isa>(isa))) continue;
    std::vector<float> out(m * n, NAN);
    const Stored matrix = Stack{w, inner, byte_rows}[o * inner + j];
    const Product product{
        kernels_up_to(static_cast<Isa>(isa)), threads, x, matrix, contract, out.data()};
    // `matmul` would hide an integer kernel that gave NaN, by trying again in floats.
    if (multiply_integers(&product, 1) == Outcome::kUnsuited) matmul(product);
    for (Index i = 0; i < m * n; ++i) {
      if (std::abs(out[i] - wanted[i]) <= 2e-6 * sizes[i]) continue;
      std::printf("seed %d, instruction set %d, %s: result %d is %g, not %g\n", seed, isa,
                  format.name, int(i), out[i], wanted[i]);
      passed = false;
      break;
    }
  }
  return passed;
}

// Two heads of int8 keys and float values, with a window of visible positions for each row.
bool check_attention(int seed, Index threads) {
  Random random(seed);
  const Index rows = random.one_of<Index>({1, 3, 8, 1 + random.below(60)});
  const Index length = 1 + random.below(rows > 8 ? 120 : 700);
  const Index depth = random.one_of<Index>({64, 1 + random.below(70)});
  const Index width = random.one_of<Index>({64, 1 + random.below(70)});
  const Index block = random.one_of<Index>({depth, 16, 5}), blocks = ceil_div(depth, block);
  const auto floats = [&](Index count, float most) {
    std::vector<float> values(count);
    for (float& each : values) each = random.between(-most, most);
    return values;
  };
  const Bytes codes = random.bytes(length * 2 * depth);
  const auto scales = floats(length * 2 * blocks, 0.01), values = floats(2 * length * width, 1);
  const auto queries = floats(2 * rows * depth, 1), bias = floats(rows * length, 2);
  Bytes mask(rows * length);
  for (Index r = 0; r < rows; ++r) {
    const Index first = random.below(length), end = first + 1 + random.below(length - first);
    for (Index s = first; s < end; ++s) mask[r * length + s] = s == first || random.below(40);
  }

  using Type = Numbers::Type;
  Attention a{};
  a.queries = queries.data(), a.length = length, a.maskings = rows, a.fill = -INFINITY;
  a.keys = {{Type::kInt8, codes.data()},     0, 2 * depth,  depth,
            {Type::kFloat32, scales.data()}, 0, 2 * blocks, block};
  a.values = {{Type::kFloat32, values.data()}, 0, width, width, {}, 0, 0, 0};
  a.mask = mask.data(), a.bias = random.below(2) ? bias.data() : nullptr;
  std::vector<double> wanted(2 * rows * width);
  for (Index i = 0; i < 2 * rows; ++i) {
    const Index head = i / rows, row = i % rows;
    a.rows.push_back({head * depth, head * blocks, head * length * width, 0, row});
    double total = 0, *sums = &wanted[i * width];
    for (Index s = 0; s < length; ++s) {
      if (!mask[row * length + s]) continue;
      double logit = a.bias ? bias[row * length + s] : 0;
      for (Index d = 0, key = 2 * s + head; d < depth; ++d) {
        const double level = static_cast<std::int8_t>(codes[key * depth + d]);
        logit += level * scales[key * blocks + d / block] * queries[i * depth + d];
      }
      const double weight = std::exp(logit);
      total += weight;
      for (Index e = 0; e < width; ++e) sums[e] += weight * values[(head * length + s) * width + e];
    }
    for (Index e = 0; e < width; ++e) sums[e] /= total;
  }

  for (int isa = 0; isa < static_cast<int>(Isa::kCount); ++isa) {
    if (!is_available(static_cast<Isa>(isa))) continue;
    std::vector<float> out(wanted.size(), NAN);
    a.out = out.data();
    attend(*kernels_up_to(static_cast<Isa>(isa)).attention, threads, a);
    for (std::size_t i = 0; i < out.size(); ++i) {
      if (std::abs(out[i] - wanted[i]) <= 1e-5) continue;
      std::printf("seed %d, instruction set %d: attention %d is %g, not %g\n", seed, isa, int(i),
                  out[i], wanted[i]);
      return false;
    }
  }
  return true;
}

// Short loops from several threads at once, with pauses in which the helpers fall asleep.
bool check_loops(int seed) {
  Random random(seed);
  for (int round = 0; round < 2000; ++round) {
    std::vector<int> calls(random.below(40));
    parallel_for(1 + random.below(6), calls.size(), [&](Index i) { ++calls[i]; });
    if (calls != std::vector<int>(calls.size(), 1)) return false;
    if (round % 100 == 0)
      std::this_thread::sleep_for(std::chrono::microseconds(random.below(3000)));
  }
  try {
    parallel_for(3, 30, [](Index i) { i % 10 == 9 ? throw std::bad_alloc() : void(); });
  } catch (const std::bad_alloc&) {
    return true;
  }
  return false;
}

}  // namespace

int main(int argc, char** argv) {
  const int count = argc > 1 ? std::atoi(argv[1]) : 1000, callers = 3;
  std::atomic<int> failures{0};
  std::vector<std::thread> threads;
  for (int caller = 0; caller < callers; ++caller) {
    threads.emplace_back([&, caller] {
      failures += !check_loops(caller);
      for (int seed = caller; seed < count; seed += callers) {
        failures += !check_product(seed, 4) + !check_attention(seed, 4);
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  std::printf("%d products and attentions on the instruction sets", count);
  for (int isa = 0; isa < static_cast<int>(Isa::kCount); ++isa) {
    if (is_available(static_cast<Isa>(isa))) std::printf(" %d", isa);
  }
  std::printf(": %d failures\n", failures.load());
  return failures != 0;
}
