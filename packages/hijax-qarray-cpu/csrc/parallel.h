// A parallel loop whose helpers are awake for the next one.
//
// A model's step is hundreds of products that each take less time than waking a thread. So a helper
// keeps looking for work for a short while, giving way to any other thread that wants its CPU, and
// then sleeps.
#pragma once

#include "index.h"

namespace hijax {

void run_loop(Index threads, Index count, void (*call)(const void* body, Index i),
              const void* body);

// Calls body(i) for each i below `count`, on up to `threads` threads, and returns when all calls
// have returned. The only exception that `body` may throw is std::bad_alloc.
//
// The calling thread takes part, and waits only for iterations that another thread has begun. So
// the loop finishes even if no helper ever runs, and any number of threads may call this at once.
template <class Body>
void parallel_for(Index threads, Index count, const Body& body) {
  const auto call = [](const void* body, Index i) { (*static_cast<const Body*>(body))(i); };
  run_loop(threads, count, call, &body);
}

}  // namespace hijax
