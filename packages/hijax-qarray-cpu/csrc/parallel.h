// A parallel loop on a thread pool that belongs to someone else.
#pragma once

#include <functional>

#include "problem.h"

namespace hijax {

struct Pool {
  Index threads;
  std::function<void(std::function<void()>)> schedule;
};

// Calls body(i, worker) for each i below `count`, and returns when all calls have returned.
// Calls that overlap in time have different values of `worker`, all below `workers`.
//
// The calling thread takes part, and waits only for iterations that another thread has begun.
// The loop therefore finishes even if the pool never runs anything.
void parallel_for(const Pool& pool, Index workers, Index count,
                  const std::function<void(Index i, Index worker)>& body);

}  // namespace hijax
