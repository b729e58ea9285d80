#include "parallel.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <new>
#include <system_error>
#include <thread>

#include "scratch.h"

#if defined(__linux__)
#include <pthread.h>
#include <sched.h>
#endif
#if defined(__x86_64__)
#include <xmmintrin.h>
#else
#include <cfenv>
#endif

namespace hijax {
namespace {

constexpr Index kMaxThreads = 64;
constexpr auto kWakefulness = std::chrono::microseconds(1000);

#if defined(__linux__)

int current_cpu() { return sched_getcpu(); }

void name_thread() { pthread_setname_np(pthread_self(), "hijax-kernels"); }

// In a virtual machine, Linux often wakes a thread on its waker's CPU although another is idle, and
// a loop is over before the scheduler corrects that. Narrowing the thread's affinity for an instant
// moves it at once.
void leave_cpu(int cpu) {
  cpu_set_t allowed;
  if (cpu < 0 || cpu != current_cpu() || sched_getaffinity(0, sizeof allowed, &allowed)) return;
  cpu_set_t others = allowed;
  CPU_CLR(cpu, &others);
  if (CPU_COUNT(&others) > 0 && sched_setaffinity(0, sizeof others, &others) == 0) {
    sched_setaffinity(0, sizeof allowed, &allowed);
  }
}

#else

int current_cpu() { return -1; }
void name_thread() {}
void leave_cpu(int) {}

#endif

// XLA flushes subnormal numbers to zero, and a result must not depend on the thread that computes
// it.
#if defined(__x86_64__)
using FloatMode = unsigned;
FloatMode float_mode() { return _mm_getcsr(); }
void set_float_mode(FloatMode mode) { _mm_setcsr(mode); }
#else
using FloatMode = std::fenv_t;
FloatMode float_mode() {
  FloatMode mode;
  std::fegetenv(&mode);
  return mode;
}
void set_float_mode(const FloatMode& mode) { std::fesetenv(&mode); }
#endif

// Waits for a microsecond or two at most, and returns whether `ready` came true.
template <class Ready>
bool spin(const Ready& ready) {
  for (int i = 0; i < 64; ++i) {
    if (ready()) return true;
#if defined(__x86_64__)
    _mm_pause();
#elif defined(__aarch64__)
    __asm__ __volatile__("isb");
#endif
  }
  return false;
}

// Each thread starts on a run of consecutive iterations, since those read consecutive memory, and
// then helps with the others' runs.
struct Loop {
  struct alignas(kCacheLine) Run {
    std::atomic<Index> next;
    Index end;
  };

  void (*call)(const void*, Index);
  const void* body;
  Index threads;
  FloatMode mode;
  std::atomic<Index> joined{0}, left{0};
  std::atomic<bool> out_of_memory{false};
  Run runs[kMaxThreads];

  void work(Index thread) {
    try {
      for (Index n = 0; n < threads; ++n) {
        Run& run = runs[(thread + n) % threads];
        for (Index i; (i = run.next.fetch_add(1, std::memory_order_relaxed)) < run.end;) {
          call(body, i);
        }
      }
    } catch (const std::bad_alloc&) {
      out_of_memory = true;
    }
  }
};

class alignas(kCacheLine) Helper {
 public:
  // Returns false if it is another loop's.
  bool offer(Loop* loop, int cpu) {
    void* idle = nullptr;
    if (!offered_.compare_exchange_strong(idle, loop)) return false;
    caller_cpu_.store(cpu, std::memory_order_relaxed);
    if (asleep_.load()) {
      std::unique_lock<std::mutex> lock(mutex_);
      asleep_ = false;
      lock.unlock();
      alarm_.notify_one();
    }
    return true;
  }

  // Returns false if it has taken up the offer, and so will count itself in `loop->left`.
  bool withdraw(Loop* loop) {
    void* offer = loop;
    return offered_.compare_exchange_strong(offer, nullptr);
  }

  [[noreturn]] void serve() {
    name_thread();
    for (;;) {
      void* offer = wait();
      if (!offered_.compare_exchange_strong(offer, this)) continue;
      Loop* loop = static_cast<Loop*>(offer);
      set_float_mode(loop->mode);
      loop->work(++loop->joined);
      offered_ = nullptr;
      ++loop->left;  // The loop may be gone after this.
    }
  }

 private:
  void* wait() {
    using Clock = std::chrono::steady_clock;
    void* offer;
    const auto is_offered = [&] { return (offer = offered_.load()) != nullptr; };
    for (;;) {
      for (const auto until = Clock::now() + kWakefulness; Clock::now() < until;) {
        leave_cpu(caller_cpu_.load(std::memory_order_relaxed));
        if (spin(is_offered)) return offer;
        std::this_thread::yield();
      }
      trim_scratch();
      std::unique_lock<std::mutex> lock(mutex_);
      asleep_ = true;
      if (is_offered()) asleep_ = false;
      alarm_.wait(lock, [&] { return !asleep_; });
    }
  }

  // Null, a loop that is on offer, or this helper itself while it works.
  std::atomic<void*> offered_{nullptr};
  std::atomic<int> caller_cpu_{-1};
  std::atomic<bool> asleep_{false};
  std::mutex mutex_;
  std::condition_variable alarm_;
};

struct Pool {
  Helper helpers[kMaxThreads - 1];
  std::atomic<Index> started{0};
  std::mutex starting;

  // Returns how many of the helpers that are wanted exist.
  Index start(Index wanted) {
    if (started >= wanted) return wanted;
    const std::lock_guard<std::mutex> lock(starting);
    try {
      for (; started < wanted; ++started) std::thread(&Helper::serve, &helpers[started]).detach();
    } catch (const std::system_error&) {
      // The system allows no more threads, and the loop does with fewer.
    }
    return min(started, wanted);
  }
};

}  // namespace

void run_loop(Index threads, Index count, void (*call)(const void*, Index), const void* body) {
  threads = min(min(threads, count), kMaxThreads);
  if (threads <= 1) {
    for (Index i = 0; i < count; ++i) call(body, i);
    return;
  }
  static Pool& pool = *new Pool;  // Its threads outlive the program's destructors.
  const Index helpers = pool.start(threads - 1);

  Loop loop;
  loop.call = call, loop.body = body, loop.threads = threads, loop.mode = float_mode();
  for (Index t = 0; t < threads; ++t) {
    loop.runs[t].next.store(count * t / threads, std::memory_order_relaxed);
    loop.runs[t].end = count * (t + 1) / threads;
  }
  bool offered[kMaxThreads];
  const int cpu = current_cpu();
  for (Index h = 0; h < helpers; ++h) offered[h] = pool.helpers[h].offer(&loop, cpu);
  loop.work(0);

  Index working = 0;
  for (Index h = 0; h < helpers; ++h) working += offered[h] && !pool.helpers[h].withdraw(&loop);
  // The wait is at most one iteration long, which is usually less than going to sleep costs.
  for (int tries = 0; !spin([&] { return loop.left == working; }); ++tries) {
    if (tries >= 16) std::this_thread::yield();
  }
  if (loop.out_of_memory) throw std::bad_alloc();
}

}  // namespace hijax
