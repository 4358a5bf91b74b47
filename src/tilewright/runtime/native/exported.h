/* What every exported function needs: its weights, its kernels' declarations, and arithmetic. */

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

#define TW_STOP(status) \
  do {                  \
    tw_status = status; \
    goto tw_done;       \
  } while (0)

static inline void tw_alternate(char **pair) {
  char *first = pair[0];
  pair[0] = pair[1];
  pair[1] = first;
}

static inline void tw_copy(intptr_t target, intptr_t source, int64_t bytes) {
  if (bytes) __builtin_memcpy((void *)target, (const void *)source, (uintptr_t)bytes);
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
