/* Lets Python's signal handlers run during a kernel on the main thread, and stops the kernel if one raises.

   Kernels do not poll. A watchdog thread sends the main thread a signal of our own whenever one call has lasted a
   whole tick. Generated code allocates nothing and holds no lock, so when the signal finds the thread there, our
   handler may call into Python, and may jump out of the kernel. Workers are sent the same signal, and jump out of
   their chunks. The pool's own code and the functions that a kernel calls out to are never left that way: there, the
   handlers run at the next `must_stop`.

   Nothing here replaces the application's handlers, and a call makes no system call for it. */

#include "native.h"

#include <errno.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <time.h>

enum { TICK_NANOSECONDS = 100000000, IDLE_TICKS = 50 };

#define RELAXED memory_order_relaxed

/* The threads that work for the main thread's call, by their numbers in the pool. */
static struct runner {
  _Alignas(128) pthread_t id;
  sigjmp_buf *_Atomic exit; /* set only while the thread is in code that it may jump out of */
} runners[TW_MAX_THREADS];

/* A worker's entry there, while it runs a chunk. */
static _Thread_local struct runner *worker;

/* The main thread's outermost call. One that a Python handler makes meanwhile runs to its end. */
static struct {
  _Alignas(128) int depth;
  PyThreadState *state;
  sigjmp_buf *kernel_exit;
  atomic_uint phase; /* odd while the call is away from Python */
  atomic_bool is_due, is_watched;
  _Alignas(128) atomic_bool is_stopped;
  pthread_t thread;
  int signal;
} call;

static bool is_main_thread(void) { return pthread_equal(pthread_self(), call.thread); }

static void next_phase(void) { atomic_store_explicit(&call.phase, atomic_load_explicit(&call.phase, RELAXED) + 1, RELAXED); }

/* Orders the change with the thread's own signal handler, and with its id for other threads. */
static void set_exit(struct runner *runner, sigjmp_buf *exit) {
  atomic_store_explicit(&runner->exit, exit, memory_order_release);
  atomic_signal_fence(memory_order_seq_cst);
}

/* Signals */

static void on_signal(int number);

/* Takes our signal, unless the application has taken it. */
static bool claim_signal(int number) {
  struct sigaction action;
  if (sigaction(number, NULL, &action)) return false;
  if (action.sa_handler != SIG_DFL) return action.sa_handler == on_signal;
  action = (struct sigaction){.sa_handler = on_signal, .sa_flags = SA_RESTART | SA_NODEFER};
  return !sigaction(number, &action, NULL);
}

static void send_signal(pthread_t thread) {
  if (claim_signal(call.signal)) pthread_kill(thread, call.signal);
}

/* Debuggers pass SIGURG on silently, and one that comes late is ignored. */
static int free_signal(void) {
#ifdef SIGRTMIN
  struct sigaction action;
  if (!sigaction(SIGURG, NULL, &action) && action.sa_handler != SIG_DFL) return SIGRTMAX - 4;
#endif
  return SIGURG;
}

/* On the main thread, at a point where it may call Python. Runs the handlers if that is due. */
static bool must_stop(void) {
  if (atomic_load_explicit(&call.is_due, RELAXED) && !atomic_load(&call.is_stopped)) {
    atomic_store(&call.is_due, false);
    next_phase();
    PyEval_RestoreThread(call.state);
    atomic_store(&call.is_stopped, PyErr_CheckSignals() < 0);
    PyEval_SaveThread();
    next_phase();
  }
  return atomic_load_explicit(&call.is_stopped, RELAXED);
}

static struct runner *own_runner(void) {
  for (struct runner *runner = runners; runner < runners + TW_MAX_THREADS; runner++)
    if (atomic_load(&runner->exit) && pthread_equal(runner->id, pthread_self())) return runner;
  return NULL;
}

static void on_signal(int Py_UNUSED(number)) {
  int error = errno;
  struct runner *runner = own_runner();
  sigjmp_buf *exit = runner ? atomic_exchange(&runner->exit, NULL) : NULL;
  if (!exit) return;
  if (runner == runners ? must_stop() : atomic_load(&call.is_stopped)) siglongjmp(*exit, 1);
  set_exit(runner, exit);
  errno = error;
}

/* The watchdog */

static unsigned phase_after_tick(void) {
  nanosleep(&(struct timespec){.tv_nsec = TICK_NANOSECONDS}, NULL);
  return atomic_load(&call.phase);
}

/* It leaves when no calls come. One may have begun unseen just then, so it looks once more. */
static void *watch(void *Py_UNUSED(data)) {
  unsigned seen = atomic_load(&call.phase);
  do {
    for (int idle = 0; idle < IDLE_TICKS;) {
      unsigned phase = phase_after_tick();
      if (phase == seen && phase % 2) {
        atomic_store(&call.is_due, true);
        send_signal(call.thread);
      }
      idle = phase == seen && !(phase % 2) ? idle + 1 : 0;
      seen = phase;
    }
    atomic_store(&call.is_watched, false);
  } while (phase_after_tick() != seen && !atomic_exchange(&call.is_watched, true));
  return NULL;
}

static void keep_watched(void) {
  if (!atomic_load_explicit(&call.is_watched, RELAXED) && !atomic_exchange(&call.is_watched, true) &&
      !tw_start_thread(watch, NULL))
    atomic_store(&call.is_watched, false);
}

/* Parallel loops */

typedef struct {
  tw_task task;
  void *closure;
  bool can_unwind;
} loop;

/* The pool's workers block every signal until they first work for the main thread. */
static void enlist(struct runner *runner) {
  if (pthread_equal(runner->id, pthread_self())) return;
  runner->id = pthread_self();
  sigset_t own;
  sigemptyset(&own);
  sigaddset(&own, call.signal);
  pthread_sigmask(SIG_UNBLOCK, &own, NULL);
}

static int run_chunk(void *data, int64_t first, int64_t stop, int thread) {
  const loop *own = data;
  if (thread ? atomic_load_explicit(&call.is_stopped, RELAXED) : must_stop()) return TW_INTERRUPTED;
  sigjmp_buf exit;
  enlist(&runners[thread]);
  worker = &runners[thread];
  int status = TW_INTERRUPTED;
  if (!sigsetjmp(exit, 0)) {
    if (own->can_unwind) set_exit(&runners[thread], &exit);
    status = own->task(own->closure, first, stop, thread);
    set_exit(&runners[thread], NULL);
  }
  worker = NULL;
  return status;
}

/* A worker that misses one signal gets the next. */
static void while_waiting(void) {
  if (!must_stop()) return;
  for (struct runner *runner = runners + 1; runner < runners + TW_MAX_THREADS; runner++)
    if (atomic_load(&runner->exit)) send_signal(runner->id);
}

static int parallel_for(tw_pool *pool, int64_t count, tw_task task, void *closure) {
  sigjmp_buf *exit = atomic_load_explicit(&runners->exit, RELAXED);
  set_exit(runners, NULL);
  int status = tw_parallel_for(pool, count, run_chunk, &(loop){task, closure, exit != NULL});
  if (must_stop()) siglongjmp(*call.kernel_exit, 1);
  set_exit(runners, exit);
  return status;
}

/* Calls */

PyThreadState *tw_begin_call(void) {
  PyThreadState *state = PyEval_SaveThread();
  if (is_main_thread() && !call.depth++) {
    call.state = state;
    next_phase();
    keep_watched();
  }
  return state;
}

int tw_run_kernel(tw_entry_point entry, void **arguments, const int64_t *sizes, void *workspace, tw_pool *pool,
                  bool can_unwind) {
  pool->parallel_for = tw_parallel_for;
  if (!is_main_thread() || call.depth != 1) return entry(arguments, sizes, workspace, pool);
  pool->parallel_for = parallel_for;
  pool->while_waiting = while_waiting;
  sigjmp_buf exit;
  if (must_stop()) return TW_INTERRUPTED;
  if (sigsetjmp(exit, 0)) return TW_INTERRUPTED;
  call.kernel_exit = &exit;
  if (can_unwind) set_exit(runners, &exit);
  int status = entry(arguments, sizes, workspace, pool);
  set_exit(runners, NULL);
  return status;
}

tw_guard tw_hold_interrupts(void) {
  struct runner *runner = is_main_thread() ? runners : worker;
  sigjmp_buf *exit = runner ? atomic_load_explicit(&runner->exit, RELAXED) : NULL;
  if (exit) set_exit(runner, NULL);
  return exit;
}

/* A loop that spends its time between the two would miss most signals, so this looks for them. */
bool tw_allow_interrupts(tw_guard guard) {
  if (!guard) return true;
  if (is_main_thread() ? must_stop() : atomic_load_explicit(&call.is_stopped, RELAXED)) return false;
  set_exit(is_main_thread() ? runners : worker, guard);
  return true;
}

void tw_end_call(PyThreadState *state) {
  tw_pause_jobs();
  if (is_main_thread() && !--call.depth) {
    next_phase();
    if (atomic_load_explicit(&call.is_stopped, RELAXED)) atomic_store(&call.is_stopped, false);
  }
  PyEval_RestoreThread(state);
}

/* The thread that has forked is the child's main thread, and its only one. */
static void after_fork(void) {
  if (!is_main_thread()) {
    call.depth = 0;
    atomic_store(&call.phase, 0);
    atomic_store(&call.is_stopped, false);
  }
  memset(runners, 0, sizeof runners);
  runners->id = call.thread = pthread_self();
  atomic_store(&call.is_watched, false);
}

bool tw_prepare_interrupts(void) {
  PyObject *threading = PyImport_ImportModule("threading");
  PyObject *thread = threading ? PyObject_CallMethod(threading, "main_thread", NULL) : NULL;
  PyObject *id = thread ? PyObject_GetAttrString(thread, "ident") : NULL;
  if (id) runners->id = call.thread = (pthread_t)PyLong_AsVoidPtr(id);
  Py_XDECREF(threading);
  Py_XDECREF(thread);
  Py_XDECREF(id);
  call.signal = free_signal();
  pthread_atfork(NULL, NULL, after_fork);
  return !PyErr_Occurred();
}
