/* The thread pool, as generated kernels see it. */
#ifndef TW_POOL_H
#define TW_POOL_H

#include <stdbool.h>
#include <stdint.h>

enum { TW_MAX_THREADS = 512 };

typedef int (*tw_task)(void *closure, int64_t first, int64_t stop, int thread);

/* A distribution of random numbers, and the generator that a kernel passes to it. */
typedef struct {
  void *function, *generator;
} tw_draw;

/* All that a kernel gets from its host. */
typedef struct tw_pool {
  int (*parallel_for)(struct tw_pool *, int64_t count, tw_task task, void *closure);
  int threads;
  void (*while_waiting)(void); /* if set, the caller runs it now and then while it waits for the workers */
  int (*call)(struct tw_pool *, int callee, const int64_t *operands); /* returns 0, 1 if that fails, or a status */
  const tw_draw *draws;                                               /* by the numbers of the callees */
  struct tw_host *host;
} tw_pool;

/* Covers [0, count) with calls of `task` on disjoint ranges. Tasks that run at the same time get different
   values of `thread`, below `pool->threads`; the caller's is 0. Returns 0, or the result of the first range that
   failed. */
int tw_parallel_for(tw_pool *pool, int64_t count, tw_task task, void *closure);

/* Marks the end of a call, whose jobs follow each other closely. Its part of the workers goes to the other calls. If
   there are none, they spin only if the next call is likely to come soon. */
void tw_pause_jobs(void);

/* Starts a detached thread that blocks every signal, which leaves signals to the application's threads. */
bool tw_start_thread(void *(*routine)(void *), void *data);

/* GNU OpenMP's GOMP_parallel. From now until a fork, jobs run on its threads. */
typedef void (*tw_team)(void (*work)(void *), void *data, unsigned threads, unsigned flags);
void tw_borrow_threads(tw_team team);

/* cpus.c: the processors that a container's quota is worth, or INT_MAX. /proc and /sys are looked for under `root`. */
int tw_cpu_quota(const char *root);
int tw_usable_cpus(void);

#endif
