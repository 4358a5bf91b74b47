/* The distributions that NumPy or Python has only as methods, and quicker ways to two of NumPy's. They need no GIL. */

#include "calls.h"

#include <math.h>
#include <string.h>

static double next_double(tw_generator *own) { return own->bits.next_double(own->bits.state); }

static double take_spare(tw_spare *spare) {
  double value = spare->value;
  *spare = (tw_spare){0, 0};
  return value;
}

/* Marsaglia's polar method, as in `RandomState`. */
static double legacy_gauss(tw_generator *own) {
  if (own->spare->is_present) return take_spare(own->spare);
  double x, y, square;
  do {
    x = 2 * next_double(own) - 1;
    y = 2 * next_double(own) - 1;
    square = x * x + y * y;
  } while (square >= 1 || square == 0);
  double scale = sqrt(-2 * log(square) / square);
  *own->spare = (tw_spare){1, scale * x};
  return scale * y;
}

/* The method of Box and Muller, as in `random.gauss`. */
static double python_gauss(tw_generator *own) {
  if (own->spare->is_present) return take_spare(own->spare);
  double angle = next_double(own) * (2 * M_PI);
  double radius = sqrt(-2 * log(1 - next_double(own)));
  *own->spare = (tw_spare){1, sin(angle) * radius};
  return cos(angle) * radius;
}

static double legacy_exponential(tw_generator *own) { return -log(1 - next_double(own)); }

/* The method of Marsaglia and Tsang, or a rejection for small shapes, as in `RandomState`. */
static double legacy_gamma(tw_generator *own, double shape) {
  if (shape == 0 || shape == 1) return shape ? legacy_exponential(own) : 0;
  while (shape < 1) {
    double uniform = next_double(own), limit = legacy_exponential(own);
    double tail = uniform <= 1 - shape ? 0 : -log((1 - uniform) / shape);
    double x = pow(uniform <= 1 - shape ? uniform : 1 - shape + shape * tail, 1 / shape);
    if (x <= limit + tail) return x;
  }
  for (double d = shape - 1. / 3, c = 1 / sqrt(9 * d);;) {
    double x = legacy_gauss(own), root = 1 + c * x, cube = root * root * root;
    if (root <= 0) continue;
    double uniform = next_double(own);
    if (uniform < 1 - 0.0331 * (x * x) * (x * x) || log(uniform) < 0.5 * x * x + d * (1 - cube + log(cube)))
      return d * cube;
  }
}

/* As `random.getrandbits`, for up to 63 bits. */
static int64_t python_bits(tw_generator *own, int64_t count) {
  if (count <= 0) return 0;
  uint64_t low = own->bits.next_uint32(own->bits.state);
  if (count <= 32) return (int64_t)(low >> (32 - count));
  return (int64_t)(low | (uint64_t)own->bits.next_uint32(own->bits.state) >> ((64 - count) & 31) << 32);
}

/* As `random.randrange`. */
static int64_t python_below(tw_generator *own, int64_t count) {
  int64_t drawn = 0;
  while (count > 0 && (drawn = python_bits(own, 64 - __builtin_clzll((uint64_t)count))) >= count) {
  }
  return drawn;
}

/* As NumPy's `random_interval`, which takes six steps for the mask, after each mispredicted rejection too. */
static uint64_t masked_interval(tw_generator *own, uint64_t most) {
  if (!most) return 0;
  uint64_t drawn, mask = UINT64_MAX >> __builtin_clzll(most);
  do drawn = mask & (most >> 32 ? own->bits.next_uint64(own->bits.state) : own->bits.next_uint32(own->bits.state));
  while (drawn > most);
  return drawn;
}

/* NumPy's normal distribution

   It is a ziggurat, which nearly always takes one word: 8 bits for the layer, one for the sign, and 52 for a position
   that it scales. But it branches on that sign, which triples its time. So the usual case is done here, with tables
   that are read off NumPy's function, and that function gets each other word handed back to it. */

static struct {
  double (*function)(bitgen_t *);
  uint64_t limits[256];
  double widths[256];
} ziggurat;

typedef struct {
  uint64_t word;
  const bitgen_t *source; /* of the further draws, or NULL if any will do */
  int draws;
} replay;

static uint64_t replayed_word(void *state) {
  replay *own = state;
  return !own->draws++ ? own->word : own->source ? own->source->next_uint64(own->source->state) : 0;
}

static double replayed_double(void *state) {
  replay *own = state;
  own->draws++;
  return own->source ? own->source->next_double(own->source->state) : 0.5;
}

static __attribute__((noinline)) double numpy_normal(replay *own) {
  return ziggurat.function(&(bitgen_t){.state = own, .next_uint64 = replayed_word, .next_double = replayed_double});
}

static double standard_normal(tw_generator *own) {
  uint64_t word = own->bits.next_uint64(own->bits.state), position = word << 3 >> 12, bits;
  if (position >= ziggurat.limits[word & 255]) return numpy_normal(&(replay){word, &own->bits, 0});
  double value = (double)(int64_t)position * ziggurat.widths[word & 255];
  memcpy(&bits, &value, sizeof bits);
  bits |= word >> 8 << 63;
  memcpy(&value, &bits, sizeof bits);
  return value;
}

static void read_ziggurat(void *function) {
  ziggurat.function = function;
  for (uint64_t layer = 0; layer < 256; layer++) {
    ziggurat.widths[layer] = numpy_normal(&(replay){.word = 1 << 9 | layer});
    for (uint64_t step = UINT64_C(1) << 51; step; step >>= 1) {
      replay probe = {.word = (ziggurat.limits[layer] + step - 1) << 9 | layer};
      numpy_normal(&probe);
      if (probe.draws == 1) ziggurat.limits[layer] += step;
    }
  }
}

PyObject *tw_distribution(PyObject *Py_UNUSED(module), PyObject *args) {
  static const struct {
    const char *name;
    void *function;
  } all[] = {{"legacy_gauss", legacy_gauss},       {"legacy_exponential", legacy_exponential},
             {"legacy_gamma", legacy_gamma},       {"python_gauss", python_gauss},
             {"python_bits", python_bits},         {"python_below", python_below},
             {"masked_interval", masked_interval}, {"random_standard_normal", standard_normal}};
  const char *name;
  unsigned long long address;
  if (!PyArg_ParseTuple(args, "sK", &name, &address)) return NULL;
  void *function = (void *)(uintptr_t)address;
  if (!strcmp(name, "random_standard_normal") && !ziggurat.function) read_ziggurat(function);
  for (size_t n = 0; n < sizeof all / sizeof *all; n++)
    if (!strcmp(name, all[n].name)) function = all[n].function;
  return PyLong_FromVoidPtr(function);
}
