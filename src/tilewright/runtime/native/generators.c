/* Holds the generators of random numbers while a kernel draws from them, and has the distributions that NumPy lacks. */

#include "calls.h"

#include <math.h>
#include <string.h>

enum { TWISTER_WORDS = 624 };

/* The Mersenne Twister's state, as Python and as NumPy lay it out. */
struct tw_twister {
  int position;
  uint32_t words[TWISTER_WORDS];
};

typedef struct {
  uint32_t words[TWISTER_WORDS];
  int position;
} numpy_twister;

/* Distributions */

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

PyObject *tw_own_distribution(PyObject *Py_UNUSED(module), PyObject *name) {
#define OFFER(function) \
  if (!PyUnicode_CompareWithASCIIString(name, #function)) return PyLong_FromVoidPtr(function)
  OFFER(legacy_gauss);
  OFFER(legacy_exponential);
  OFFER(legacy_gamma);
  OFFER(python_gauss);
  OFFER(python_bits);
  OFFER(python_below);
  return PyLong_FromLong(0);
}

/* Python's generator */

static bool borrow_twister(tw_generator *own) {
  numpy_twister *copy = own->bits.state;
  memcpy(copy->words, own->twister->words, sizeof copy->words);
  copy->position = own->twister->position;
  PyObject *spare = PyObject_GetAttrString(own->owner, "gauss_next");
  if (spare) *own->spare = (tw_spare){spare != Py_None, spare == Py_None ? 0 : PyFloat_AsDouble(spare)};
  Py_XDECREF(spare);
  return !PyErr_Occurred();
}

static void return_twister(tw_generator *own) {
  const numpy_twister *copy = own->bits.state;
  memcpy(own->twister->words, copy->words, sizeof copy->words);
  own->twister->position = copy->position;
  PyObject *spare = own->spare->is_present ? PyFloat_FromDouble(own->spare->value) : Py_NewRef(Py_None);
  if (spare) PyObject_SetAttrString(own->owner, "gauss_next", spare);
  Py_XDECREF(spare);
}

/* Locks */

static int generator_count(const tw_host *host) { return host->callees->passed + host->callees->made; }

/* Locks are taken by rising address, so two calls never wait for each other, and none is taken twice. */
static PyObject *lock_after(const tw_host *host, const PyObject *last) {
  PyObject *next = NULL;
  for (int n = 0; n < host->callees->passed; n++) {
    PyObject *lock = host->generators[n].lock;
    if ((uintptr_t)lock > (uintptr_t)last && (!next || (uintptr_t)lock < (uintptr_t)next)) next = lock;
  }
  return next;
}

static bool call_method(PyObject *owner, const char *text, PyObject **name) {
  if (!*name && !(*name = PyUnicode_InternFromString(text))) return false;
  PyObject *result = PyObject_CallMethodObjArgs(owner, *name, NULL);
  Py_XDECREF(result);
  return result;
}

bool tw_acquire_generators(tw_host *host) {
  static PyObject *name;
  for (PyObject *lock; (lock = lock_after(host, host->held)); host->held = lock)
    if (!call_method(lock, "acquire", &name)) return false;
  for (int n = 0; n < generator_count(host); n++)
    if (host->generators[n].twister && !borrow_twister(&host->generators[n])) return false;
  return host->is_acquired = true;
}

/* It runs no Python code, in which a pending Ctrl-C could keep a lock from being released. */
void tw_release_generators(tw_host *host) {
  static PyObject *name;
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  for (int n = 0; host->is_acquired && n < generator_count(host); n++)
    if (host->generators[n].twister) return_twister(&host->generators[n]);
  for (PyObject *lock = NULL; lock != host->held;) call_method(lock = lock_after(host, lock), "release", &name);
  host->held = NULL;
  host->is_acquired = false;
  PyErr_Restore(type, value, traceback);
}

/* The generators of a call */

bool tw_set_generator(tw_host *host, int number, PyObject *owner) {
  PyObject *state = PyObject_CallFunctionObjArgs(host->callees->state_of, owner, NULL);
  bitgen_t *bits = state ? PyCapsule_GetPointer(PyTuple_GetItem(state, 0), "BitGenerator") : NULL;
  if (bits) {
    tw_generator *own = &host->generators[number], old = *own;
    tw_spare *spare = PyLong_AsVoidPtr(PyTuple_GetItem(state, 2));
    struct tw_twister *twister = PyLong_AsVoidPtr(PyTuple_GetItem(state, 3));
    PyObject *lock = Py_NewRef(PyTuple_GetItem(state, 1));
    *own = (tw_generator){*bits, spare ? spare : &own->own_spare, {0, 0}, twister, Py_NewRef(owner), lock};
    Py_XDECREF(old.owner);
    Py_XDECREF(old.lock);
  }
  Py_XDECREF(state);
  return bits;
}

bool tw_open_generators(tw_host *host, PyObject *const *passed) {
  if (!generator_count(host)) return true;
  memset(host->generators, 0, (size_t)generator_count(host) * sizeof(tw_generator));
  for (int n = 0; n < generator_count(host); n++)
    if (!tw_set_generator(host, n, n < host->callees->passed ? passed[n] : Py_None)) return false;
  return tw_acquire_generators(host);
}

void tw_close_generators(tw_host *host) {
  if (generator_count(host)) tw_release_generators(host);
  for (int n = 0; n < generator_count(host); n++) {
    Py_XDECREF(host->generators[n].owner);
    Py_XDECREF(host->generators[n].lock);
  }
}
