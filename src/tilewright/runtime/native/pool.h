/* The thread pool, as generated kernels see it. */
#ifndef TW_POOL_H
#define TW_POOL_H

#include <stdint.h>

typedef int (*tw_task)(void *closure, int64_t first, int64_t stop, int thread);

typedef struct tw_pool {
  int (*parallel_for)(struct tw_pool *, int64_t count, tw_task task, void *closure);
  int threads;
} tw_pool;

/* Covers [0, count) with calls of `task` on disjoint ranges. Tasks that run at the same time get different
   values of `thread`, below `pool->threads`. Returns 0, or the result of the first range that failed. */
int tw_parallel_for(tw_pool *pool, int64_t count, tw_task task, void *closure);

/* GNU OpenMP's GOMP_parallel. From now until a fork, jobs run on its threads. */
typedef void (*tw_team)(void (*work)(void *), void *data, unsigned threads, unsigned flags);
void tw_borrow_threads(tw_team team);

#endif
