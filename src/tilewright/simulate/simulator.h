/* What the parts of the simulator share. Each library of kernels is linked with a copy of its own. */

#define TW_SIMULATOR
#include <setjmp.h>
#include <stddef.h>
#include <stdint.h>
#include "cuda.h"

#pragma GCC visibility push(hidden)

enum { WARP = 32, MAX_THREADS = 1024, MAX_SHARED = 228 << 10 };

/* As simulate/gpu.py declares them. */
struct region { char *start; uint64_t bytes, element; };
struct counts { uint64_t loaded_bytes, stored_bytes, sectors, least_sectors, shared_requests, bank_conflicts; };

struct copy { char *to; const char *from; unsigned bytes, group; };

struct thread {
  jmp_buf place;
  char *stack;
  enum { READY, AT_BARRIER, IN_WARP, DONE } state;
  void *waits_at;
  unsigned long long *operands;
  struct copy *copies;
  unsigned copy_count, copy_room, group;
};

extern struct thread *threads, *running;
extern struct counts *counts;

_Noreturn void fail(const char *format, ...);
int is_on_stack(const void *address);

/* Returns the first thread of the warp in the last lane that arrives, which does the work of all, and else NULL. */
struct thread *meet(unsigned long long *operands, void *site);

void open_memory(const struct region *regions, size_t count, size_t shared_bytes);
void close_memory(void);
void start_block(void);
void order_accesses(int warp);
void count_requests(void);

enum kind { READ, WRITE, START_COPY, FINISH_COPY };
enum space { ANY, GLOBAL, SHARED };
void check_access(int thread, const void *address, size_t bytes, enum kind kind, enum space space, void *site);

#pragma GCC visibility pop
