/* Holds the generators of random numbers while a kernel draws from them. */

#include "calls.h"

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

/* Returns an interned name, which is kept at the place where it is written. */
#define NAME(text)                                           \
  ({                                                         \
    static PyObject *name;                                   \
    name ? name : (name = PyUnicode_InternFromString(text)); \
  })

/* Python's generator */

static bool borrow_twister(tw_generator *own) {
  numpy_twister *copy = own->bits.state;
  memcpy(copy->words, own->twister->words, sizeof copy->words);
  copy->position = own->twister->position;
  PyObject *spare = PyObject_GetAttr(own->owner, NAME("gauss_next"));
  if (spare) *own->spare = (tw_spare){spare != Py_None, spare == Py_None ? 0 : PyFloat_AsDouble(spare)};
  Py_XDECREF(spare);
  return !PyErr_Occurred();
}

static void return_twister(tw_generator *own) {
  const numpy_twister *copy = own->bits.state;
  memcpy(own->twister->words, copy->words, sizeof copy->words);
  own->twister->position = copy->position;
  PyObject *spare = own->spare->is_present ? PyFloat_FromDouble(own->spare->value) : Py_NewRef(Py_None);
  if (spare) PyObject_SetAttr(own->owner, NAME("gauss_next"), spare);
  Py_XDECREF(spare);
}

/* Locks */

static int generator_count(const tw_host *host) { return host->callees->passed + host->callees->made; }

/* Locks are taken by rising address, so two calls never wait for each other, and none is taken twice. */
static PyObject *lock_after(const tw_host *host, const PyObject *last) {
  PyObject *next = NULL;
  for (int n = 0; n < host->callees->passed; n++) {
    PyObject *lock = PyTuple_GetItem(host->generators[n].state, 1);
    if ((uintptr_t)lock > (uintptr_t)last && (!next || (uintptr_t)lock < (uintptr_t)next)) next = lock;
  }
  return next;
}

static bool call_method(PyObject *owner, PyObject *name) {
  PyObject *result = PyObject_CallMethodObjArgs(owner, name, NULL);
  Py_XDECREF(result);
  return result;
}

bool tw_acquire_generators(tw_host *host) {
  for (PyObject *lock; (lock = lock_after(host, host->held)); host->held = lock)
    if (!call_method(lock, NAME("acquire"))) return false;
  for (int n = 0; n < generator_count(host); n++)
    if (host->generators[n].twister && !borrow_twister(&host->generators[n])) return false;
  return host->is_acquired = true;
}

/* It runs no Python code, in which a pending Ctrl-C could keep a lock from being released. */
void tw_release_generators(tw_host *host) {
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  for (int n = 0; host->is_acquired && n < generator_count(host); n++)
    if (host->generators[n].twister) return_twister(&host->generators[n]);
  for (PyObject *lock = NULL; lock != host->held;) call_method(lock = lock_after(host, lock), NAME("release"));
  host->held = NULL;
  host->is_acquired = false;
  PyErr_Restore(type, value, traceback);
}

/* The generators of a call */

/* Remembers the last answer, since asking takes as long as a hundred draws. NumPy's may get another bit generator. */
static PyObject *state_of(const tw_host *host, PyObject *owner) {
  static PyObject *last_owner, *last_state;
  if (owner == last_owner) {
    if (owner == Py_None || PyLong_AsVoidPtr(PyTuple_GetItem(last_state, 3))) return Py_NewRef(last_state);
    PyObject *bits = PyObject_GetAttr(owner, NAME("_bit_generator"));
    Py_XDECREF(bits);
    if (!bits || bits == PyTuple_GetItem(last_state, 4)) return bits ? Py_NewRef(last_state) : NULL;
  }
  PyObject *state = PyObject_CallFunctionObjArgs(host->callees->state_of, owner, NULL);
  if (!state) return NULL;
  PyObject *old_owner = last_owner, *old_state = last_state;
  last_owner = Py_NewRef(owner);
  last_state = Py_NewRef(state);
  Py_XDECREF(old_owner);
  Py_XDECREF(old_state);
  return state;
}

bool tw_set_generator(tw_host *host, int number, PyObject *owner) {
  PyObject *state = state_of(host, owner);
  bitgen_t *bits = state ? PyCapsule_GetPointer(PyTuple_GetItem(state, 0), "BitGenerator") : NULL;
  if (bits) {
    tw_generator *own = &host->generators[number], old = *own;
    tw_spare *spare = PyLong_AsVoidPtr(PyTuple_GetItem(state, 2));
    struct tw_twister *twister = PyLong_AsVoidPtr(PyTuple_GetItem(state, 3));
    *own = (tw_generator){*bits, spare ? spare : &own->own_spare, {0, 0}, twister, Py_NewRef(owner), Py_NewRef(state)};
    Py_XDECREF(old.owner);
    Py_XDECREF(old.state);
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
    Py_XDECREF(host->generators[n].state);
  }
}
