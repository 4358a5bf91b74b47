/* What a kernel needs in order to call out. Everything declared here needs the GIL, unless it says otherwise. */
#ifndef TW_CALLS_H
#define TW_CALLS_H

#include "native.h"

#include <numpy/random/bitgen.h>

typedef struct tw_callee tw_callee;

/* All that one kernel may call. Of its generators, the first are `passed` and the others are `made` while it runs. */
typedef struct {
  PyObject *description, *state_of;
  tw_callee *all;
  int count, passed, made;
} tw_callees;

/* The second of a pair of normal numbers, as a RandomState holds it. */
typedef struct {
  int is_present;
  double value;
} tw_spare;

/* A generator during a call. It starts with a copy of its bit generator, so NumPy's distributions take it as one. */
typedef struct {
  bitgen_t bits;
  tw_spare *spare, own_spare;
  struct tw_twister *twister; /* the state of Python's generator, which `bits` borrows */
  PyObject *owner, *state;    /* the second is what `state_of` has returned */
} tw_generator;

/* One call of a kernel. */
typedef struct tw_host {
  const tw_callees *callees;
  tw_generator *generators;
  tw_draw *draws;
  PyObject *held; /* the last lock that has been taken */
  bool is_acquired;
} tw_host;

/* calls.c */

bool tw_read_callees(PyObject *description, tw_callees *callees);
void tw_free_callees(tw_callees *callees);

/* Lets a kernel call out through its pool. `draws` has room for each callee. Needs no GIL. */
void tw_offer_calls(tw_pool *pool, tw_host *host, tw_draw *draws);

/* generators.c */

/* Finds and acquires the generators of a call. They have to be closed, even if this fails. */
bool tw_open_generators(tw_host *host, PyObject *const *passed);
void tw_close_generators(tw_host *host);

bool tw_set_generator(tw_host *host, int number, PyObject *owner);
bool tw_acquire_generators(tw_host *host);
void tw_release_generators(tw_host *host);

/* distributions.c */

PyObject *tw_distribution(PyObject *module, PyObject *args);

#endif
