#include "parallel.h"

#include <atomic>
#include <memory>
#include <new>
#include <thread>

#if defined(__linux__)
#include <sched.h>
#endif

namespace hijax {
namespace {

#if defined(__linux__)

int current_cpu() { return sched_getcpu(); }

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
void leave_cpu(int) {}

#endif

// Shared ownership keeps this alive for a thread that wakes after the loop has returned. Such a
// thread finds no iteration left, and so never touches `body`.
struct Loop {
  const std::function<void(Index, Index)>* body;
  Index count;
  std::atomic<Index> next{0};
  std::atomic<Index> finished{0};

  void work(Index worker) {
    Index done = 0;
    for (Index i; (i = next.fetch_add(1, std::memory_order_relaxed)) < count; ++done) {
      (*body)(i, worker);
    }
    finished.fetch_add(done, std::memory_order_release);
  }
};

}  // namespace

void parallel_for(const Pool& pool, Index workers, Index count,
                  const std::function<void(Index, Index)>& body) {
  workers = min(workers, count);
  if (workers <= 1) {
    for (Index i = 0; i < count; ++i) body(i, 0);
    return;
  }
  auto loop = std::make_shared<Loop>();
  loop->body = &body;
  loop->count = count;
  try {
    for (Index worker = 1; worker < workers; ++worker) {
      pool.schedule([loop, worker, cpu = current_cpu(), caller = std::this_thread::get_id()] {
        if (std::this_thread::get_id() != caller) leave_cpu(cpu);
        loop->work(worker);
      });
    }
  } catch (const std::bad_alloc&) {
    // Threads that were already scheduled use `body`, so the loop must finish, with fewer of them.
  }
  loop->work(0);
  // The wait is at most one iteration long, which is usually less than going to sleep costs.
  while (loop->finished.load(std::memory_order_acquire) < count) std::this_thread::yield();
}

}  // namespace hijax
