/* The threads of a block, as fibers. Each warp runs until all its lanes wait at a barrier or have ended. */

#undef _FORTIFY_SOURCE /* which forbids jumps between stacks */
#define _XOPEN_SOURCE 700
#define _DEFAULT_SOURCE
#define _DARWIN_C_SOURCE
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <ucontext.h>
#include "simulator.h"

enum { STACK_BYTES = 256 << 10, STEPS_PER_POLL = 4096, POLLS_PER_SECOND = 5, WANTS_POLL = 2 };

/* The functions of Python's C API with which a launch releases the GIL and runs signal handlers. */
struct python { void *(*save_thread)(void); void (*restore_thread)(void *); int (*check_signals)(void); };

struct thread *threads, *running;
struct counts *counts;

static jmp_buf scheduler, launcher;
static char problem[512];
static tw_triple block, block_shape, grid_shape;
static unsigned thread_count, fiber_count;
static void (*kernel)(void **);
static void **parameters;
static const struct python *python;
static void *python_state;

tw_triple tw_position(int which) {
  unsigned n = running - threads;
  tw_triple own = {n % block_shape.x, n / block_shape.x % block_shape.y, n / block_shape.x / block_shape.y};
  return which == 0 ? own : which == 1 ? block : which == 2 ? block_shape : grid_shape;
}

void fail(const char *format, ...) {
  va_list values;
  va_start(values, format);
  int length = vsnprintf(problem, sizeof problem / 2, format, values);
  va_end(values);
  tw_triple own = tw_position(0);
  sprintf(problem + length, ", in thread (%u, %u, %u) of block (%u, %u, %u)", own.x, own.y, own.z, block.x, block.y, block.z);
  _longjmp(launcher, 1);
}

int is_on_stack(const void *address) { return (size_t)((const char *)address - running->stack) < STACK_BYTES; }

static void pause_thread(int state, void *site) {
  running->state = state, running->waits_at = site;
  if (!_setjmp(running->place)) _longjmp(scheduler, 1);
}

/* Python's handlers need more stack than a fiber has, so the scheduler runs them. */
void tw_step(void) {
  static unsigned steps;
  if (++steps % STEPS_PER_POLL) return;
  if (!_setjmp(running->place)) _longjmp(scheduler, WANTS_POLL);
}

/* Ends the launch if a signal handler raises. */
static void poll_signals(void) {
  static long long last;
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  long long tick = (long long)now.tv_sec * POLLS_PER_SECOND + now.tv_nsec / (1000000000 / POLLS_PER_SECOND);
  if (tick == last) return;
  last = tick;
  python->restore_thread(python_state);
  int status = python->check_signals();
  python->save_thread();
  if (status) _longjmp(launcher, 1);
}

static void fiber(void) {
  for (;;) {
    pause_thread(DONE, NULL);
    tw_step();
    kernel(parameters);
  }
}

static void add_fiber(void) {
  ucontext_t context;
  running = &threads[fiber_count];
  if (getcontext(&context) || !(running->stack = malloc(STACK_BYTES))) fail("there is no memory for a stack");
  fiber_count++;
  context.uc_stack = (stack_t){.ss_sp = running->stack, .ss_size = STACK_BYTES};
  makecontext(&context, fiber, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
}

struct thread *meet(unsigned long long *operands, void *site) {
  struct thread *first = threads + (running - threads) / WARP * WARP;
  if (first + WARP > threads + thread_count) fail("an instruction for a whole warp is run by a partial one");
  running->operands = operands;
  for (struct thread *other = first; other < first + WARP; other++)
    if (other != running && (other->state != IN_WARP || other->waits_at != site)) {
      pause_thread(IN_WARP, site);
      return NULL;
    }
  for (int lane = 0; lane < WARP; lane++) first[lane].state = READY;
  return first;
}

void tw_barrier(int is_warp) {
  if (!is_warp) pause_thread(AT_BARRIER, __builtin_return_address(0));
  else if (meet(NULL, __builtin_return_address(0))) order_accesses((running - threads) / WARP);
}

int atomicCAS(int *place, int expected, int value) {
  int old = *place;
  if (old == expected) *place = value;
  return old;
}

/* Only a thread that has reported a failure exits, after which no result matters. */
void tw_ptx_exit(unsigned long long *operands) { _longjmp(launcher, 1); }

static void resume(struct thread *thread) {
  running = thread;
  switch (_setjmp(scheduler)) {
  case WANTS_POLL:
    poll_signals(); /* falls through */
  case 0:
    _longjmp(running->place, 1);
  }
}

static void run_warp(struct thread *first, struct thread *end) {
  for (int has_moved = 1; has_moved--;)
    for (struct thread *thread = first; thread < end; thread++)
      if (thread->state == READY) resume(thread), has_moved = 1;
  for (running = first; running < end; running++)
    if (running->state == IN_WARP) fail("divergent warp: not all lanes come to an instruction that needs them all");
  count_requests();
}

static void run_block(void) {
  start_block();
  for (unsigned n = 0; n < thread_count; n++) threads[n].copy_count = threads[n].group = 0;
  do {
    for (unsigned n = 0; n < thread_count; n++) threads[n].state = READY;
    for (unsigned n = 0; n < thread_count; n += WARP)
      run_warp(threads + n, threads + (n + WARP < thread_count ? n + WARP : thread_count));
    for (running = threads; running < threads + thread_count; running++)
      if (running->waits_at != threads->waits_at) fail("divergent barrier: not all threads of the block come to it");
    order_accesses(-1);
  } while (threads->state != DONE);
}

void tw_release(void) {
  while (fiber_count--) free(threads[fiber_count].stack), free(threads[fiber_count].copies);
  free(threads);
  threads = NULL, fiber_count = 0;
}

/* Returns what is wrong with the kernel, or an empty text. It is called with the GIL. */
const char *tw_launch(void (*entry)(void **), void **values, const tw_triple shape[2], size_t shared_bytes,
                      const struct region *regions, size_t region_count, struct counts *totals,
                      const struct python *api) {
  kernel = entry, parameters = values, grid_shape = shape[0], block_shape = shape[1], counts = totals;
  thread_count = block_shape.x * block_shape.y * block_shape.z, problem[0] = 0;
  if (!threads && !(threads = calloc(MAX_THREADS, sizeof *threads))) return "there is no memory for the threads";
  python = api;
  python_state = python->save_thread();
  if (_setjmp(launcher)) {
    tw_release();
  } else {
    while (fiber_count < thread_count) add_fiber();
    running = threads;
    open_memory(regions, region_count, shared_bytes);
    for (block.z = 0; block.z < grid_shape.z; block.z++)
      for (block.y = 0; block.y < grid_shape.y; block.y++)
        for (block.x = 0; block.x < grid_shape.x; block.x++) run_block();
  }
  close_memory();
  python->restore_thread(python_state);
  return problem;
}
