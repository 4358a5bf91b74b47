/* A work-stealing pool, whose threads are divided evenly among the calls that run at once.

   A job takes a range of seats: the caller stands in for the first, and the workers of the others help it. The job is
   cut into chunks, and each thread is handed a contiguous share of them. It takes its own from the front and then
   steals the others' from the back. Claiming a chunk is the only way to join a job, so a worker that is asleep or
   descheduled delays no one, and a job's description stays valid for any thread that holds a chunk. */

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
  STACK_BYTES = 8 << 20, /* LAPACK may expect as much as a main thread has */
  LINE_BYTES = 128,
  ALWAYS_SPIN_NANOSECONDS = 5000,
  YIELD_AFTER_NANOSECONDS = 20000,
  WAKE_UP_NANOSECONDS = 100000,
  MOST_SPIN_NANOSECONDS = 1000000,
  NAP_NANOSECONDS = 50000000,
  TURN_NANOSECONDS = 16000000,
};

#define NO_FAILURE UINT64_MAX

/* The unclaimed chunks [next, stop) of one thread, and the first seat of their job. */
typedef struct {
  _Alignas(8) uint16_t next;
  uint16_t stop;
  uint32_t job;
} share;

_Static_assert(TW_MAX_THREADS * CHUNKS_PER_THREAD <= UINT16_MAX, "a chunk's number must fit a share");

/* Seat 0 has no worker. */
static struct seat {
  _Alignas(LINE_BYTES) _Atomic share share;
  atomic_bool asleep;
  pthread_mutex_t lock;
  pthread_cond_t alarm;
} seats[TW_MAX_THREADS];

/* By their first seats. */
static struct job {
  _Alignas(LINE_BYTES) tw_task task;
  void *closure;
  int64_t start, length, longer; /* every chunk has `length` iterations, and the first `longer` have one more */
  int threads, callers;
  _Atomic uint64_t failure; /* the first chunk that failed, above its result */
  _Alignas(LINE_BYTES) atomic_int unfinished;
  struct seat caller;
} jobs[TW_MAX_THREADS];

static struct {
  _Alignas(LINE_BYTES) atomic_bool is_locked; /* whoever sets it may take seats, and change `seated` */
  int seated;
  atomic_bool is_taken[TW_MAX_THREADS];
  _Alignas(LINE_BYTES) _Atomic uint64_t callers; /* a bit for each running call that has had a job */
  _Alignas(LINE_BYTES) _Atomic tw_team team;
  atomic_int workers;
  bool is_child;
} pool;

/* This thread's bit among the callers, or 0. */
static _Thread_local uint64_t own_bit;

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

/* A caller waits for the end of its job, and a worker, which passes no job, for chunks. */
static inline bool is_due(struct seat *seat, struct job *job) {
  if (job) return atomic_load(&job->unfinished) == 0;
  share own = atomic_load(&seat->share);
  return own.next < own.stop;
}

/* A worker gives up early if there are more callers than at its last job, since one of them may need its CPU. */
static bool spin(struct seat *seat, struct job *job, int callers) {
  for (int64_t start = 0;;) {
    for (int round = 0; round < 64; round++) {
      if (is_due(seat, job)) return true;
      relax();
    }
    int64_t now = nanoseconds();
    if (!start) start = now;
    if (now - start > MOST_SPIN_NANOSECONDS) return false;
    if (!job && now - start > ALWAYS_SPIN_NANOSECONDS)
      if (now - start > spinning.limit || __builtin_popcountll(pool.callers) > callers) return false;
    /* The thread that this one waits for may need this very CPU. */
    if (now - start > YIELD_AFTER_NANOSECONDS) sched_yield();
  }
}

/* May return early. No wake-up is lost: this sets `asleep` before it looks, and `wake` is called after the change. */
static void doze(struct seat *seat, struct job *job, bool briefly) {
  pthread_mutex_lock(&seat->lock);
  atomic_store(&seat->asleep, true);
  if (!is_due(seat, job) && briefly) {
    struct timespec end;
    clock_gettime(CLOCK_REALTIME, &end);
    end.tv_sec += (end.tv_nsec + NAP_NANOSECONDS) / 1000000000;
    end.tv_nsec = (end.tv_nsec + NAP_NANOSECONDS) % 1000000000;
    pthread_cond_timedwait(&seat->alarm, &seat->lock, &end);
  } else if (!is_due(seat, job)) {
    pthread_cond_wait(&seat->alarm, &seat->lock);
  }
  atomic_store(&seat->asleep, false);
  pthread_mutex_unlock(&seat->lock);
}

static void wake(struct seat *seat) {
  if (!atomic_load(&seat->asleep) || !atomic_exchange(&seat->asleep, false)) return;
  /* Once the lock is free, the sleeper is inside pthread_cond_wait or has seen the change. */
  pthread_mutex_lock(&seat->lock);
  pthread_mutex_unlock(&seat->lock);
  pthread_cond_signal(&seat->alarm);
}

static void wait_for_workers(const tw_pool *request, struct job *job) {
  if (spin(&job->caller, job, 0)) return;
  while (!is_due(&job->caller, job)) {
    if (request->while_waiting) request->while_waiting();
    doze(&job->caller, job, request->while_waiting);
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
  if (!own_bit) return;
  atomic_fetch_and(&pool.callers, ~own_bit);
  own_bit = 0;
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

static struct seat *seat_of(struct job *job, int thread) { return thread ? &seats[job - jobs + thread] : &job->caller; }

/* Takes a chunk from one end of a share. Returns its number and its job, or -1. */
static int claim(struct seat *seat, bool from_front, struct job **job) {
  share seen = atomic_load(&seat->share);
  while (seen.next < seen.stop) {
    share rest = seen;
    int chunk = from_front ? rest.next++ : --rest.stop;
    if (atomic_compare_exchange_weak(&seat->share, &seen, rest)) {
      *job = &jobs[seen.job];
      return chunk;
    }
  }
  return -1;
}

static int64_t chunk_start(const struct job *job, int64_t chunk) {
  return job->start + chunk * job->length + (chunk < job->longer ? chunk : job->longer);
}

/* Chunks after one that failed are skipped, and those before it still run, so the same error is always reported. */
static void run_chunk(struct job *job, int chunk, int thread) {
  uint64_t rank = (uint64_t)chunk << 32, first = atomic_load(&job->failure);
  if (first < rank) return;
  int result = job->task(job->closure, chunk_start(job, chunk), chunk_start(job, chunk + 1), thread);
  while (result && rank < first && !atomic_compare_exchange_weak(&job->failure, &first, rank | (uint32_t)result)) {
  }
}

/* Runs chunks until none is left. The job lasts meanwhile: this is its caller or its team, or has `done` one chunk. */
static void work(struct job *job, int thread, int done) {
  for (int step = 0, chunk; step < job->threads; step++) {
    struct seat *owner = seat_of(job, (thread + step) % job->threads);
    for (; (chunk = claim(owner, !step, &job)) >= 0; done++) run_chunk(job, chunk, thread);
  }
  if (done && atomic_fetch_sub(&job->unfinished, done) == done && thread) wake(&job->caller);
}

static void *serve(void *data) {
  struct seat *seat = data;
  fesetenv(FE_DFL_ENV);
  for (int callers = 1;;) {
    while (!spin(seat, NULL, callers)) doze(seat, NULL, false);
    if (atomic_load(&pool.team)) break;
    struct job *job;
    int chunk = claim(seat, true, &job);
    if (chunk < 0) continue;
    int thread = (int)((seat - seats) - (job - jobs));
    callers = job->callers;
    run_chunk(job, chunk, thread);
    work(job, thread, 1);
  }
  atomic_fetch_sub(&pool.workers, 1);
  return NULL;
}

typedef struct {
  const tw_pool *request;
  struct job *job;
  pthread_t caller;
  atomic_int joined;
} visit;

/* A member of a borrowed team takes the next seat. The team may be smaller than was asked for. */
static void join(void *data) {
  visit *own = data;
  fenv_t before;
  fegetenv(&before);
  fesetenv(FE_DFL_ENV);
  int thread = pthread_equal(pthread_self(), own->caller) ? 0 : atomic_fetch_add(&own->joined, 1) + 1;
  if (thread < own->job->threads) work(own->job, thread, 0);
  if (thread == 0) wait_for_workers(own->request, own->job);
  fesetenv(&before);
}

/* Starting */

/* OpenMP's threads do not survive a fork, and it would wait for them. */
void tw_borrow_threads(tw_team team) {
  if (pool.is_child || !team || atomic_load(&pool.team)) return;
  while (atomic_exchange(&pool.is_locked, true)) sched_yield();
  for (int number = 0; number < pool.seated; number++)
    while (atomic_load(&pool.is_taken[number])) sched_yield();
  if (!atomic_exchange(&pool.team, team)) {
    /* A share that is not empty makes each worker look up, and leave. */
    for (int number = 1; number < pool.seated; number++) {
      atomic_store(&seats[number].share, ((share){0, 1, 0}));
      wake(&seats[number]);
    }
    while (atomic_load(&pool.workers)) sched_yield();
  }
  atomic_store(&pool.is_locked, false);
}

/* Only the thread that forked lives on in the child, which starts workers of its own when it needs them. */
static void forget_workers(void) {
  memset(&pool, 0, sizeof pool);
  pool.is_child = true;
  own_bit = 0;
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

/* Returns how many of the wanted seats exist. */
static int add_seats(int wanted) {
  for (; pool.seated < wanted; pool.seated++) {
    struct seat *seat = &seats[pool.seated];
    *seat = (struct seat){.lock = PTHREAD_MUTEX_INITIALIZER, .alarm = PTHREAD_COND_INITIALIZER};
    jobs[pool.seated].caller = (struct seat){.lock = PTHREAD_MUTEX_INITIALIZER, .alarm = PTHREAD_COND_INITIALIZER};
    if (!pool.seated || atomic_load(&pool.team)) continue;
    if (!tw_start_thread(serve, seat)) return pool.seated;
    atomic_fetch_add(&pool.workers, 1);
  }
  return wanted;
}

/* Counts this thread among the callers, if there is room, and returns the bits of all. */
static uint64_t join_callers(void) {
  uint64_t callers = atomic_load(&pool.callers);
  while (!own_bit && ~callers) {
    uint64_t lowest_free = ~callers & (callers + 1);
    if (atomic_compare_exchange_weak(&pool.callers, &callers, callers | lowest_free)) own_bit = lowest_free;
  }
  return callers | own_bit;
}

/* Takes this caller's part of the seats, or as many as there are iterations. Returns NULL if that leaves it no worker,
   or if an earlier job still has one of them. Where the parts differ in size, the callers take turns. */
static struct job *take_seats(int threads, int64_t iterations) {
  uint64_t bits = join_callers();
  int callers = __builtin_popcountll(bits), rank = __builtin_popcountll(bits & (own_bit - 1));
  if (!own_bit || callers >= threads || iterations < 2) return NULL;
  if (threads % callers) rank = (int)((rank + nanoseconds() / TURN_NANOSECONDS) % callers);
  int first = rank * threads / callers, stop = (rank + 1) * threads / callers;
  if (stop - first > iterations) stop = first + (int)iterations;
  if (stop - first < 2 || atomic_exchange(&pool.is_locked, true)) return NULL;
  stop = add_seats(stop);
  bool is_free = stop - first >= 2;
  for (int number = first; number < stop; number++) is_free = is_free && !atomic_load(&pool.is_taken[number]);
  if (is_free) {
    for (int number = first; number < stop; number++)
      atomic_store_explicit(&pool.is_taken[number], true, memory_order_relaxed);
    jobs[first].threads = stop - first;
    jobs[first].callers = callers;
  }
  atomic_store_explicit(&pool.is_locked, false, memory_order_release);
  return is_free ? &jobs[first] : NULL;
}

/* Runs `count` iterations from the job's start, and frees its seats. */
static int run_job(const tw_pool *request, struct job *job, int64_t count) {
  int threads = job->threads, first = (int)(job - jobs);
  int chunks = count < threads * CHUNKS_PER_THREAD ? (int)count : threads * CHUNKS_PER_THREAD;
  note_job();
  job->length = count / chunks;
  job->longer = count % chunks;
  atomic_store_explicit(&job->failure, NO_FAILURE, memory_order_relaxed);
  atomic_store_explicit(&job->unfinished, chunks, memory_order_relaxed);
  for (int thread = 0; thread < threads; thread++) {
    share own = {(uint16_t)(thread * chunks / threads), (uint16_t)((thread + 1) * chunks / threads), (uint32_t)first};
    atomic_store_explicit(&seat_of(job, thread)->share, own, memory_order_release);
  }
  atomic_thread_fence(memory_order_seq_cst);
  tw_team team = atomic_load(&pool.team);
  if (team) {
    team(join, &(visit){request, job, pthread_self(), 0}, (unsigned)threads, 0);
  } else {
    for (int thread = 1; thread < threads; thread++) wake(seat_of(job, thread));
    work(job, 0, 0);
    wait_for_workers(request, job);
  }
  uint64_t failure = atomic_load(&job->failure);
  for (int number = first; number < first + threads; number++)
    atomic_store_explicit(&pool.is_taken[number], false, memory_order_release);
  return failure == NO_FAILURE ? 0 : (int)(uint32_t)failure;
}

/* A caller that gets no workers goes on alone, and asks again after each piece. */
int tw_parallel_for(tw_pool *request, int64_t count, tw_task task, void *closure) {
  if (count <= 0) return 0;
  if (count == 1 || request->threads <= 1) return task(closure, 0, count, 0);
  int threads = request->threads < TW_MAX_THREADS ? request->threads : TW_MAX_THREADS, status = 0;
  int64_t piece = (count - 1) / CHUNKS_PER_THREAD + 1;
  for (int64_t start = 0; start < count && !status; start += piece) {
    struct job *job = take_seats(threads, count - start);
    if (job) {
      job->task = task;
      job->closure = closure;
      job->start = start;
      return run_job(request, job, count - start);
    }
    status = task(closure, start, piece < count - start ? start + piece : count, 0);
  }
  return status;
}
