/* A work-stealing pool with one job at a time.

   A job is cut into chunks, and each thread is handed a contiguous share of them. It takes its own from the
   front and then steals the others' from the back. Claiming a chunk is the only way to join a job, so a
   worker that is asleep or descheduled delays no one, and a job's description stays valid for any thread
   that holds a chunk. */

#include "pool.h"

#include <fenv.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <string.h>
#include <time.h>

enum {
  CHUNKS_PER_THREAD = 32,
  STACK_BYTES = 4 << 20,
  LINE_BYTES = 128,
  ALWAYS_SPIN_NANOSECONDS = 5000,
  YIELD_AFTER_NANOSECONDS = 20000,
  WAKE_UP_NANOSECONDS = 100000,
  MOST_SPIN_NANOSECONDS = 1000000,
  NAP_NANOSECONDS = 50000000,
};

#define NO_FAILURE UINT64_MAX

/* The unclaimed chunks [next, stop) of one thread, and how many threads the job admits. */
typedef struct {
  _Alignas(8) uint16_t next;
  uint16_t stop;
  uint32_t threads;
} share;

_Static_assert(TW_MAX_THREADS * CHUNKS_PER_THREAD <= UINT16_MAX, "a chunk's number must fit a share");

/* Thread 0 is the caller. */
static struct seat {
  _Alignas(LINE_BYTES) _Atomic share share;
  atomic_bool asleep;
  pthread_mutex_t lock;
  pthread_cond_t alarm;
} seats[TW_MAX_THREADS];

static struct {
  _Alignas(LINE_BYTES) tw_task task;
  void *closure;
  int64_t length, longer; /* every chunk has `length` iterations, and the first `longer` have one more */
  _Atomic uint64_t failure; /* the first chunk that failed, above its result */
  _Alignas(LINE_BYTES) atomic_int unfinished;
} job;

static struct {
  _Alignas(LINE_BYTES) atomic_bool busy;
  int seated; /* belongs to whoever set `busy` */
  _Atomic tw_team team;
  atomic_int workers;
  bool is_child;
} pool;

/* How long idle workers spin. Calls from several threads may mix these up, which costs only time. */
static struct {
  _Alignas(LINE_BYTES) _Atomic int64_t limit;
  _Alignas(LINE_BYTES) _Atomic int64_t began; /* the first job of the running call, or 0 between calls */
  _Atomic int64_t ended, gaps[2];             /* the end of the last call, and the last two pauses between calls */
} spinning;

/* Waiting */

static inline void relax(void) {
#if defined(__x86_64__)
  __asm__ volatile("pause");
#elif defined(__aarch64__)
  __asm__ volatile("isb");
#endif
}

static int64_t nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

/* The caller waits for the end of its job, and a worker for chunks. */
static inline bool is_due(int thread) {
  if (thread == 0) return atomic_load(&job.unfinished) == 0;
  share own = atomic_load(&seats[thread].share);
  return own.next < own.stop;
}

static bool spin(int thread) {
  for (int64_t start = 0;;) {
    for (int round = 0; round < 64; round++) {
      if (is_due(thread)) return true;
      relax();
    }
    int64_t now = nanoseconds();
    if (!start) start = now;
    if (now - start > MOST_SPIN_NANOSECONDS) return false;
    if (thread && now - start > ALWAYS_SPIN_NANOSECONDS && now - start > spinning.limit) return false;
    /* The thread that this one waits for may need this very CPU. */
    if (now - start > YIELD_AFTER_NANOSECONDS) sched_yield();
  }
}

/* May return early. No wake-up is lost: this sets `asleep` before it looks, and `wake` is called after the change. */
static void doze(int thread, bool briefly) {
  struct seat *seat = &seats[thread];
  pthread_mutex_lock(&seat->lock);
  atomic_store(&seat->asleep, true);
  if (!is_due(thread) && briefly) {
    struct timespec end;
    clock_gettime(CLOCK_REALTIME, &end);
    end.tv_sec += (end.tv_nsec + NAP_NANOSECONDS) / 1000000000;
    end.tv_nsec = (end.tv_nsec + NAP_NANOSECONDS) % 1000000000;
    pthread_cond_timedwait(&seat->alarm, &seat->lock, &end);
  } else if (!is_due(thread)) {
    pthread_cond_wait(&seat->alarm, &seat->lock);
  }
  atomic_store(&seat->asleep, false);
  pthread_mutex_unlock(&seat->lock);
}

static void wake(int thread) {
  struct seat *seat = &seats[thread];
  if (!atomic_load(&seat->asleep) || !atomic_exchange(&seat->asleep, false)) return;
  /* Once the lock is free, the sleeper is inside pthread_cond_wait or has seen the change. */
  pthread_mutex_lock(&seat->lock);
  pthread_mutex_unlock(&seat->lock);
  pthread_cond_signal(&seat->alarm);
}

static void wait_for_chunks(int thread) {
  while (!spin(thread)) doze(thread, false);
}

static void wait_for_workers(const tw_pool *request) {
  if (spin(0)) return;
  while (!is_due(0)) {
    if (request->while_waiting) request->while_waiting();
    doze(0, request->while_waiting);
  }
}

/* Within a call, workers spin for the longest time. */
static void note_job(void) {
  if (atomic_load_explicit(&spinning.began, memory_order_relaxed)) return;
  int64_t now = nanoseconds();
  atomic_store_explicit(&spinning.began, now, memory_order_relaxed);
  atomic_store_explicit(&spinning.gaps[1], spinning.gaps[0], memory_order_relaxed);
  atomic_store_explicit(&spinning.gaps[0], now - spinning.ended, memory_order_relaxed);
  atomic_store_explicit(&spinning.limit, MOST_SPIN_NANOSECONDS, memory_order_relaxed);
}

/* Spinning is worth about as long as the call has worked, plus a wake-up, and only if a recent pause was that short. */
void tw_pause_jobs(void) {
  int64_t began = atomic_load_explicit(&spinning.began, memory_order_relaxed);
  if (!began) return;
  int64_t now = nanoseconds(), worth = WAKE_UP_NANOSECONDS + now - began;
  if (worth > MOST_SPIN_NANOSECONDS) worth = MOST_SPIN_NANOSECONDS;
  bool pays = spinning.gaps[0] < worth || spinning.gaps[1] < worth;
  atomic_store_explicit(&spinning.limit, pays ? worth : 0, memory_order_relaxed);
  atomic_store_explicit(&spinning.ended, now, memory_order_relaxed);
  atomic_store_explicit(&spinning.began, 0, memory_order_relaxed);
}

/* Working */

/* Takes a chunk of `owner`'s share for `thread`. Returns its number, or -1. */
static int claim(int owner, int thread, int *threads) {
  share seen = atomic_load(&seats[owner].share);
  while (seen.next < seen.stop && (uint32_t)thread < seen.threads) {
    share rest = seen;
    int chunk = owner == thread ? rest.next++ : --rest.stop;
    if (atomic_compare_exchange_weak(&seats[owner].share, &seen, rest)) {
      *threads = (int)seen.threads;
      return chunk;
    }
  }
  return -1;
}

static int64_t chunk_start(int64_t chunk) { return chunk * job.length + (chunk < job.longer ? chunk : job.longer); }

/* Chunks after one that failed are skipped, and those before it still run, so the same error is always reported. */
static void run_chunk(int chunk, int thread) {
  uint64_t rank = (uint64_t)chunk << 32, first = atomic_load(&job.failure);
  if (first < rank) return;
  int result = job.task(job.closure, chunk_start(chunk), chunk_start(chunk + 1), thread);
  while (result && rank < first && !atomic_compare_exchange_weak(&job.failure, &first, rank | (uint32_t)result)) {
  }
}

/* A worker passes 1 for `threads`, and learns the real number from its first chunk. */
static void work(int thread, int threads) {
  int done = 0, chunk;
  for (int step = 0; step < threads; step++) {
    int owner = step ? (thread + step) % threads : thread;
    for (; (chunk = claim(owner, thread, &threads)) >= 0; done++) run_chunk(chunk, thread);
  }
  if (done && atomic_fetch_sub(&job.unfinished, done) == done && thread) wake(0);
}

static void *serve(void *seat) {
  int thread = (int)((struct seat *)seat - seats);
  fesetenv(FE_DFL_ENV);
  for (;;) {
    wait_for_chunks(thread);
    if (atomic_load(&pool.team)) break;
    work(thread, 1);
  }
  atomic_fetch_sub(&pool.workers, 1);
  return NULL;
}

typedef struct {
  const tw_pool *request;
  pthread_t caller;
  int threads;
  atomic_int joined;
} visit;

/* A member of a borrowed team takes the next seat. The team may be smaller than was asked for. */
static void join(void *data) {
  visit *own = data;
  fenv_t before;
  fegetenv(&before);
  fesetenv(FE_DFL_ENV);
  int thread = pthread_equal(pthread_self(), own->caller) ? 0 : atomic_fetch_add(&own->joined, 1) + 1;
  if (thread < own->threads) work(thread, own->threads);
  if (thread == 0) wait_for_workers(own->request);
  fesetenv(&before);
}

/* Starting */

/* OpenMP's threads do not survive a fork, and it would wait for them. */
void tw_borrow_threads(tw_team team) {
  if (pool.is_child || !team) return;
  while (atomic_exchange(&pool.busy, true)) sched_yield();
  if (!atomic_exchange(&pool.team, team)) {
    /* A share that admits no thread makes each worker look up, and leave. */
    for (int thread = 1; thread < pool.seated; thread++) {
      atomic_store(&seats[thread].share, ((share){0, 1, 0}));
      wake(thread);
    }
    while (atomic_load(&pool.workers)) sched_yield();
  }
  atomic_store(&pool.busy, false);
}

/* Only the thread that forked lives on in the child, which starts workers of its own when it needs them. */
static void forget_workers(void) {
  memset(seats, 0, sizeof seats);
  pool.seated = 0;
  pool.is_child = true;
  atomic_store(&pool.workers, 0);
  atomic_store(&pool.team, NULL);
  atomic_store(&pool.busy, false);
}

__attribute__((constructor)) static void watch_for_forks(void) { pthread_atfork(NULL, NULL, forget_workers); }

bool tw_start_thread(void *(*routine)(void *), void *data) {
  pthread_attr_t attributes;
  if (pthread_attr_init(&attributes)) return false;
  pthread_attr_setstacksize(&attributes, STACK_BYTES);
  pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  pthread_t thread;
  bool started = !pthread_create(&thread, &attributes, routine, data);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  pthread_attr_destroy(&attributes);
  return started;
}

/* Returns how many of the wanted threads exist. */
static int seat_threads(int wanted) {
  if (wanted > TW_MAX_THREADS) wanted = TW_MAX_THREADS;
  for (; pool.seated < wanted; pool.seated++) {
    struct seat *seat = &seats[pool.seated];
    *seat = (struct seat){.lock = PTHREAD_MUTEX_INITIALIZER, .alarm = PTHREAD_COND_INITIALIZER};
    if (!pool.seated) continue;
    if (!tw_start_thread(serve, seat)) return pool.seated;
    atomic_fetch_add(&pool.workers, 1);
  }
  return wanted;
}

int tw_parallel_for(tw_pool *request, int64_t count, tw_task task, void *closure) {
  if (count <= 0) return 0;
  int threads = count < request->threads ? (int)count : request->threads;
  if (threads <= 1 || atomic_exchange(&pool.busy, true)) return task(closure, 0, count, 0);

  tw_team team = atomic_load(&pool.team);
  int seated = seat_threads(team ? 1 : threads);
  threads = !team ? seated : threads < TW_MAX_THREADS ? threads : TW_MAX_THREADS;
  note_job();
  int chunks = count < threads * CHUNKS_PER_THREAD ? (int)count : threads * CHUNKS_PER_THREAD;
  job.task = task;
  job.closure = closure;
  job.length = count / chunks;
  job.longer = count % chunks;
  atomic_store_explicit(&job.failure, NO_FAILURE, memory_order_relaxed);
  atomic_store_explicit(&job.unfinished, chunks, memory_order_relaxed);
  for (int thread = 0; thread < threads; thread++) {
    share own = {(uint16_t)(thread * chunks / threads), (uint16_t)((thread + 1) * chunks / threads), (uint32_t)threads};
    atomic_store_explicit(&seats[thread].share, own, memory_order_release);
  }
  atomic_thread_fence(memory_order_seq_cst);
  if (team) {
    team(join, &(visit){request, pthread_self(), threads, 0}, (unsigned)threads, 0);
  } else {
    for (int thread = 1; thread < threads; thread++) wake(thread);
    work(0, threads);
    wait_for_workers(request);
  }
  uint64_t failure = atomic_load(&job.failure);
  atomic_store_explicit(&pool.busy, false, memory_order_release);
  return failure == NO_FAILURE ? 0 : (int)(uint32_t)failure;
}
