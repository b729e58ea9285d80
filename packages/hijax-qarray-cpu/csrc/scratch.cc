#include "scratch.h"

#include <new>

namespace hijax {
namespace {

constexpr std::align_val_t kAlignment{kCacheLine};
constexpr Index kMostKept = 8 << 20;

struct Buffer {
  void* data = nullptr;
  Index size = 0;

  void release() {
    ::operator delete(data, kAlignment);
    data = nullptr, size = 0;
  }
  ~Buffer() { release(); }
};

thread_local Buffer buffers[static_cast<int>(Purpose::kCount)];

}  // namespace

void* scratch_bytes(Purpose purpose, Index bytes) {
  Buffer& buffer = buffers[static_cast<int>(purpose)];
#if defined(__SANITIZE_ADDRESS__)
  buffer.release();  // Room to spare would hide an overrun.
#endif
  if (bytes > buffer.size) {
    buffer.release();
    buffer.data = ::operator new(bytes, kAlignment);
    buffer.size = bytes;
  }
  return buffer.data;
}

void trim_scratch() {
  for (Buffer& buffer : buffers) {
    if (buffer.size > kMostKept) buffer.release();
  }
}

}  // namespace hijax
