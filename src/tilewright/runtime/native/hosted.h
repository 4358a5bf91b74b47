/* Gives an exported function its threads, and its memory from the heap. */

#include <stdlib.h>
#include <string.h>

#define TW_PACK(module, pack, sizes, ...)                                             \
  if (!pack) {                                                                        \
    char *workspace = tw_allocate(tw_workspace_##module(sizes, tw_threads.threads));  \
    if (workspace && (pack = tw_allocate(tw_packed_##module(sizes))))                 \
      tw_pack_##module((void *[]){__VA_ARGS__, pack}, sizes, workspace, &tw_threads); \
    free(workspace);                                                                  \
    if (!pack) return -1;                                                             \
  }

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

static void tw_finish(char **blocks) {
  tw_pause_jobs();
  for (int n = 0; n < TW_BLOCK_COUNT; n++)
    if (blocks[n]) tw_free_block(atomic_exchange(&tw_spares[n], blocks[n]));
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
