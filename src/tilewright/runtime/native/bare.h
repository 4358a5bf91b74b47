/* Runs an exported function on one core, with its memory in a static array. */

#define TW_PACK(module, pack, sizes, ...) tw_pack_##module((void *[]){__VA_ARGS__, pack}, sizes, tw_memory, &tw_threads)

#define TW_RESERVE(variable, block, bytes) variable = (intptr_t)tw_blocks[block]

#define TW_RUN(module, first_failure, sizes, ...)                                                  \
  if ((tw_status = tw_kernel_##module((void *[]){__VA_ARGS__}, sizes, tw_blocks[0], &tw_threads))) \
  TW_STOP(tw_status + first_failure)

static char tw_memory[TW_MEMORY_BYTES] __attribute__((aligned(64)));

static int tw_in_turn(tw_pool *pool, int64_t count, tw_task task, void *closure) {
  (void)pool;
  return count > 0 ? task(closure, 0, count, 0) : 0;
}

static tw_pool tw_threads = {.parallel_for = tw_in_turn, .threads = 1};

static void tw_finish(char **blocks) { (void)blocks; }

/* The first call packs the weights of what the control core computes itself. */
static int tw_start(int (*prepare)(void)) {
  static bool is_ready;
  if (!is_ready) is_ready = !prepare();
  return 0;
}
