/* What an exported function needs besides the pool: its weights, their packing, memory for each call, and arithmetic. */

#include <stdlib.h>
#include <string.h>

/* Named only to the linker, the function cannot collide with anything in this file. */
#define TW_TEXT(x) #x
#define TW_PREFIX(x) TW_TEXT(x)
#define TW_SYMBOL(name) TW_PREFIX(__USER_LABEL_PREFIX__) name

#ifdef TW_WEIGHTS_SYMBOL
/* The weights lie beside this file, wherever it is compiled from. */
#ifdef __APPLE__
#define TW_SECTION ".pushsection __TEXT,__const\n"
#else
#define TW_SECTION ".pushsection .rodata\n"
#endif
__asm__(TW_SECTION ".balign 64\n" TW_WEIGHTS_SYMBOL ":\n.incbin \"" __FILE__ ".weights\"\n.popsection");
extern const char tw_weights[] __asm__(TW_WEIGHTS_SYMBOL) __attribute__((visibility("hidden")));
#define TW_WEIGHTS tw_weights
#endif

#define TW_DECLARE(module)                                               \
  int tw_kernel_##module(void **, const int64_t *, void *, tw_pool *); \
  int tw_pack_##module(void **, const int64_t *, void *, tw_pool *);   \
  int64_t tw_workspace_##module(const int64_t *, int), tw_packed_##module(const int64_t *);

#define TW_PACK(module, pack, sizes, ...)                                             \
  if (!pack) {                                                                        \
    char *workspace = tw_allocate(tw_workspace_##module(sizes, tw_threads.threads));  \
    if (workspace && (pack = tw_allocate(tw_packed_##module(sizes))))                 \
      tw_pack_##module((void *[]){__VA_ARGS__, pack}, sizes, workspace, &tw_threads); \
    free(workspace);                                                                  \
    if (!pack) return -1;                                                             \
  }

#define TW_STOP(status) \
  do {                  \
    tw_status = status; \
    goto tw_done;       \
  } while (0)

#define TW_RESERVE(variable, block, bytes) \
  if (!(variable = (intptr_t)tw_reserve(tw_blocks, block, bytes))) TW_STOP(-1)

#define TW_ALLOCATE(result, bytes) \
  if (!(result = tw_allocate(bytes))) TW_STOP(-1)

#define TW_RUN(module, first_failure, sizes, ...)                                                \
  if (!tw_reserve(tw_blocks, 0, tw_workspace_##module(sizes, tw_threads.threads))) TW_STOP(-1);  \
  if ((tw_status = tw_kernel_##module((void *[]){__VA_ARGS__}, sizes, tw_blocks[0], &tw_threads))) \
  TW_STOP(tw_status + first_failure)

enum { TW_ALIGNMENT = 64 };

static tw_pool tw_threads = {tw_parallel_for, 1, NULL};

/* The latest call's blocks, whose pages are already mapped. The size of each comes before its first byte. */
static _Atomic(char *) tw_spares[TW_BLOCK_COUNT];

/* A negative size is one that cannot be counted. */
static void *tw_allocate(int64_t bytes) {
  void *memory;
  return bytes < 0 || posix_memalign(&memory, TW_ALIGNMENT, (size_t)bytes + TW_ALIGNMENT) ? NULL : memory;
}

static void tw_free_block(char *block) {
  if (block) free(block - TW_ALIGNMENT);
}

static inline char *tw_reserve(char **blocks, int n, int64_t bytes) {
  if (bytes < 0 || bytes > INT64_MAX / 2) return NULL;
  if (!blocks[n]) blocks[n] = atomic_exchange(&tw_spares[n], NULL);
  if (blocks[n] && *(int64_t *)(blocks[n] - TW_ALIGNMENT) >= bytes) return blocks[n];
  tw_free_block(blocks[n]);
  bytes += bytes / 4;
  char *memory = tw_allocate(bytes + TW_ALIGNMENT);
  if (memory) *(int64_t *)memory = bytes;
  return blocks[n] = memory ? memory + TW_ALIGNMENT : NULL;
}

static inline void tw_alternate(char **pair) {
  char *first = pair[0];
  pair[0] = pair[1];
  pair[1] = first;
}

static inline void tw_copy(intptr_t target, intptr_t source, int64_t bytes) {
  if (bytes) memcpy((void *)target, (const void *)source, (size_t)bytes);
}

static void tw_give_back(int n, char *block) {
  if (block) tw_free_block(atomic_exchange(&tw_spares[n], block));
}

static inline int64_t tw_least(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t tw_greatest(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t tw_quotient(int64_t a, int64_t b) { return b > 1 ? a / b - (a % b < 0) : a; }
static inline int64_t tw_remainder(int64_t a, int64_t b) { return a - tw_quotient(a, b) * tw_greatest(b, 1); }

/* It saturates where no memory would do, and where a sum of such products still fits. */
static inline int64_t tw_times(int64_t a, int64_t b) {
  int64_t product, limit = INT64_C(1) << 52;
  if (__builtin_mul_overflow(a, b, &product)) return (a < 0) == (b < 0) ? limit : -limit;
  return tw_least(tw_greatest(product, -limit), limit);
}

/* The first call counts the processors and packs the weights. If that fails, the next one tries again. */
static int tw_start(int (*prepare)(void)) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  static atomic_bool is_ready;
  if (atomic_load(&is_ready)) return 0;
  int status = 0;
  pthread_mutex_lock(&lock);
  if (!atomic_load(&is_ready)) {
    const char *setting = getenv("TILEWRIGHT_THREADS");
    long count = setting && atol(setting) > 0 ? atol(setting) : tw_usable_cpus();
    tw_threads.threads = count < TW_MAX_THREADS ? (int)count : TW_MAX_THREADS;
    atomic_store(&is_ready, !(status = prepare()));
  }
  pthread_mutex_unlock(&lock);
  return status;
}
