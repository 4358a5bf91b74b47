/* Runs each call of a chip at once, with plain loops. `firmware.py` writes the templates that use these macros. */
#include <assert.h>
#include <math.h>
#include <string.h>

typedef uint8_t bool_t;
typedef float float32_t;
typedef double float64_t;
#ifdef __FLT16_MAX__
typedef _Float16 float16_t;
#endif

/* Each file of an export has its own memories and flags, since no kernel leaves anything there for the next. */
static int core_now;
__attribute__((weak)) int calls;
static char flags[16][16][64];

#define EACH(planes, rows, count) \
  assert((planes) > 0 && (rows) > 0 && (count) > 0); \
  for (int64_t P = 0; P < (planes); P++) for (int64_t R = 0; R < (rows); R++) for (int64_t N = 0; N < (count); N++)
#define INSIDE(memory, offset, size) \
  (assert((offset) >= 0 && (offset) + (size) <= sizeof memory[0] && (offset) % (size) == 0), memory[core_now] + (offset))
#define NUMBER(type, value) _Generic((type){0}, HALF(value) default: (value))
#ifdef __FLT16_MAX__
#define HALF(value) _Float16: (union { uint16_t bits; _Float16 number; }){(uint16_t)(value)}.number,
#else
#define HALF(value)
#endif
#define SET(source, target, id) assert(!flags[source][target][id]++)
#define WAIT(source, target, id) assert(flags[source][target][id]--)
#define BARRIER()
#define LAUNCH(task, argument, cores) for (core_now = cores; core_now--;) task(argument, core_now)

#define OP_copy(a) (a)
#define OP_cast(a) (a)
#define OP_neg(a) (-(a))
#define OP_not(a) (!(a))
#define OP_abs(a) ((a) < 0 ? -(a) : (a) + 0)
#define OP_rint(a) rint(a)
#define OP_sqrt(a) sqrt(a)
#define OP_exp(a) exp(a)
#define OP_erf(a) erf(a)
#define OP_tanh(a) tanh(a)
#define OP_isnan(a) ((a) != (a))
#define OP_add(a, b) ((a) + (b))
#define OP_sub(a, b) ((a) - (b))
#define OP_mul(a, b) ((a) * (b))
#define OP_div(a, b) ((a) / (b))
#define OP_min(a, b) ((b) < (a) ? (b) : (a))
#define OP_max(a, b) ((b) > (a) ? (b) : (a))
#define OP_minimum(a, b) ((b) != (b) ? (b) : OP_min(a, b))
#define OP_maximum(a, b) ((b) != (b) ? (b) : OP_max(a, b))
#define OP_fmin(a, b) fmin(a, b)
#define OP_fmax(a, b) fmax(a, b)
#define OP_pow(a, b) pow(a, b)
#define OP_floordiv(a, b) floor((double)(a) / (b))
#define OP_mod(a, b) ((a) - (b) * OP_floordiv(a, b))
#define OP_rshift(a, b) ((int64_t)(a) >> (int)(b))
#define OP_bitand(a, b) ((int64_t)(a) & (int64_t)(b))
#define OP_bitor(a, b) ((int64_t)(a) | (int64_t)(b))
#define OP_bitxor(a, b) ((int64_t)(a) ^ (int64_t)(b))
#define OP_and(a, b) ((a) && (b))
#define OP_or(a, b) ((a) || (b))
#define OP_lt(a, b) ((a) < (b))
#define OP_le(a, b) ((a) <= (b))
#define OP_gt(a, b) ((a) > (b))
#define OP_ge(a, b) ((a) >= (b))
#define OP_eq(a, b) ((a) == (b))
#define OP_ne(a, b) ((a) != (b))
#define OP_select(a, b, c) ((a) ? (b) : (c))
