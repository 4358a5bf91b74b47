/* What an exported function needs besides the pool: its weights, their packing, and a workspace for each call. */

#include <stdlib.h>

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

#define TW_PACK(module, pack, sizes, ...)                                                   \
  if (!pack) {                                                                              \
    char *workspace = tw_borrow(0, tw_workspace_##module(sizes, tw_threads.threads));       \
    if (workspace && (pack = tw_allocate(tw_packed_##module(sizes))))                       \
      tw_pack_##module((void *[]){__VA_ARGS__, pack}, sizes, workspace, &tw_threads);       \
    if (workspace) tw_give_back(workspace);                                                 \
    if (!pack) return -1;                                                                   \
  }

#define TW_RUN(module, first_failure, sizes, workspace, ...)                                                 \
  if (!tw_status && (tw_status = tw_kernel_##module((void *[]){__VA_ARGS__}, sizes, workspace, &tw_threads))) \
  tw_status += first_failure

enum { TW_ALIGNMENT = 64 };

static tw_pool tw_threads = {tw_parallel_for, 1, NULL};

/* The latest call's workspace, whose pages are already mapped. Its size comes before its first byte. */
static _Atomic(char *) tw_spare;

static void *tw_allocate(int64_t bytes) {
  void *memory;
  return posix_memalign(&memory, TW_ALIGNMENT, (size_t)bytes + TW_ALIGNMENT) ? NULL : memory;
}

/* A negative size is one that cannot be counted. */
static inline void tw_need(int64_t *most, int64_t bytes) {
  if (*most >= 0 && (bytes < 0 || bytes > *most)) *most = bytes;
}

static char *tw_borrow(int64_t arena, int64_t workspace) {
  if (workspace < 0) return NULL;
  char *memory = atomic_exchange(&tw_spare, NULL);
  if (!memory || *(int64_t *)memory < arena + workspace) {
    free(memory);
    if (!(memory = tw_allocate(arena + workspace + TW_ALIGNMENT))) return NULL;
    *(int64_t *)memory = arena + workspace;
  }
  return memory + TW_ALIGNMENT;
}

static void tw_give_back(char *workspace) { free(atomic_exchange(&tw_spare, workspace - TW_ALIGNMENT)); }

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
