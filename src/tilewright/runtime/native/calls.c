/* Makes the calls of a running kernel: to NumPy's sorts and ufuncs' loops in C, and to anything else through Python.

   The structures mirror the tuples in runtime/callees.py, and borrow from them. An operand arrives as its address, its
   extents and its strides in bytes. */

#include "calls.h"

#include <fenv.h>
#include <numpy/ufuncobject.h>
#include <stdlib.h>
#include <string.h>

enum { PYTHON, SORT, ARGSORT, UFUNC, DRAW };
enum { FAILED = 1, MOST_DIMENSIONS = 4, MOST_STEPS = 24 };

typedef struct {
  PyArray_Descr *dtype;
  int rank, is_written;
} formal;

struct tw_callee {
  int route, variant, can_fail, lesser, filled, generator, count;
  PyObject *target, *note;
  void *function;
  formal *formals;
};

typedef struct {
  char *data;
  npy_intp shape[NPY_MAXDIMS];
  const int64_t *strides;
} operand;

static void next_operand(const int64_t **words, int rank, operand *own) {
  own->data = (char *)(intptr_t)*(*words)++;
  for (int axis = 0; axis < rank; axis++, ++*words) own->shape[axis] = **words > 0 ? **words : 0;
  own->strides = *words;
  *words += rank;
}

/* Sorting */

static void copy_items(char *to, int64_t to_stride, const char *from, int64_t from_stride, npy_intp count, size_t size) {
  for (; count--; to += to_stride, from += from_stride)
    size == 8 ? memcpy(to, from, 8) : size == 4 ? memcpy(to, from, 4) : memcpy(to, from, size);
}

/* NumPy sorts adjacent items, so it copies any other row, as this does. */
static int sort(const tw_callee *callee, const int64_t *words) {
  operand keys, order = {0};
  next_operand(&words, 1, &keys);
  npy_intp count = keys.shape[0], size = PyDataType_ELSIZE(callee->formals->dtype);
  if (callee->route == ARGSORT) next_operand(&words, 1, &order);
  if (callee->route == ARGSORT && order.shape[0] != count) return TW_WRONG_SHAPES;
  if (!count) return 0;
  bool moves_keys = keys.strides[0] != size, moves_order = order.strides && order.strides[0] != sizeof(npy_intp);
  char *items = moves_keys ? malloc((size_t)(count * size)) : keys.data;
  npy_intp *places = moves_order ? malloc((size_t)count * sizeof *places) : (npy_intp *)order.data;
  int status = items && (places || !moves_order) ? 0 : -1;
  if (!status && moves_keys) copy_items(items, size, keys.data, keys.strides[0], count, (size_t)size);
  if (!status && callee->route == SORT) {
    status = ((PyArray_SortFunc *)callee->function)(items, count, NULL);
    if (moves_keys) copy_items(keys.data, keys.strides[0], items, size, count, (size_t)size);
  } else if (!status) {
    for (npy_intp n = 0; n < count; n++) places[n] = n;
    status = ((PyArray_ArgSortFunc *)callee->function)(items, places, count, NULL);
    if (moves_order) copy_items(order.data, order.strides[0], (char *)places, sizeof *places, count, sizeof *places);
  }
  if (moves_keys) free(items);
  if (moves_order) free(places);
  return status ? TW_OUT_OF_MEMORY : 0;
}

/* Linear algebra and Fourier transforms */

/* Runs the inner loop of a generalized ufunc, over a first axis that operands have besides their core ones. LAPACK's
   loops report a failure as an invalid operation. */
static int run_ufunc(const tw_callee *callee, const int64_t *words) {
  const PyUFuncObject *ufunc = (PyUFuncObject *)callee->target;
  char *data[callee->count];
  npy_intp extents[1 + MOST_DIMENSIONS] = {-1, -1, -1, -1, -1}, steps[MOST_STEPS] = {0}, *core = extents + 1;
  for (int n = 0, position = 0; n < callee->count; n++) {
    operand own;
    next_operand(&words, callee->formals[n].rank, &own);
    data[n] = own.data;
    for (int axis = 0; axis < callee->formals[n].rank; axis++) {
      bool is_core = axis >= callee->formals[n].rank - ufunc->core_num_dims[n];
      npy_intp *extent = is_core ? &core[ufunc->core_dim_ixs[position]] : extents;
      if (*extent >= 0 && *extent != own.shape[axis]) return TW_WRONG_SHAPES;
      *extent = own.shape[axis];
      steps[is_core ? callee->count + position++ : n] = own.strides[axis];
    }
  }
  if (!(extents[0] = extents[0] < 0 ? 1 : extents[0])) return 0;
  if (callee->filled && !core[callee->filled]) return TW_WRONG_SHAPES;
  if (callee->lesser && core[callee->lesser] != (core[0] < core[1] ? core[0] : core[1])) return TW_WRONG_SHAPES;
  if (fetestexcept(FE_INVALID)) feclearexcept(FE_INVALID);
  ufunc->functions[callee->variant](data, extents, steps, ufunc->data ? ufunc->data[callee->variant] : NULL);
  return callee->can_fail && fetestexcept(FE_INVALID) ? FAILED : 0;
}

/* Random numbers */

static void point_draws(const tw_host *host) {
  for (int n = 0; n < host->callees->count; n++) {
    const tw_callee *callee = &host->callees->all[n];
    if (callee->route != DRAW) continue;
    tw_generator *own = &host->generators[callee->generator];
    host->draws[n] = callee->variant ? (tw_draw){own->bits.next_double, own->bits.state} : (tw_draw){callee->function, own};
  }
}

/* Python */

static PyObject *as_object(const formal *formal, const int64_t **words) {
  operand own;
  next_operand(words, formal->rank, &own);
  PyObject *array = PyArray_NewFromDescr(&PyArray_Type, (PyArray_Descr *)Py_NewRef((PyObject *)formal->dtype),
                                         formal->rank, own.shape, (const npy_intp *)own.strides,
                                         own.data ? own.data : (char *)formal, /* an empty workspace has no address */
                                         formal->is_written ? NPY_ARRAY_WRITEABLE : 0, NULL);
  if (!array || formal->rank || formal->is_written) return array;
  PyObject *number = PyArray_GETITEM((PyArrayObject *)array, own.data);
  Py_DECREF(array);
  return number;
}

/* Drops the frames of the exception, whose arrays lie in memory that is about to be reused, and names the line. */
static void detach_exception(PyObject *note) {
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  PyErr_NormalizeException(&type, &value, &traceback);
  Py_XDECREF(traceback);
  PyException_SetTraceback(value, Py_None);
  PyException_SetContext(value, NULL);
  PyException_SetCause(value, NULL);
  Py_XDECREF(PyObject_CallMethod(value, "add_note", "O", note));
  PyErr_Restore(type, value, NULL);
}

/* A generator's own methods take its lock, so all are given back meanwhile. */
static bool call_python(tw_host *host, const tw_callee *callee, const int64_t *words) {
  bool is_random = callee->generator >= 0;
  PyObject *args = PyTuple_New(1 + callee->count), *item = args;
  if (args) PyTuple_SetItem(args, 0, Py_NewRef(is_random ? host->generators[callee->generator].owner : Py_None));
  for (int n = 0; item && n < callee->count; n++)
    if ((item = as_object(&callee->formals[n], &words))) PyTuple_SetItem(args, 1 + n, item);
  if (item && is_random) tw_release_generators(host);
  PyObject *value = item ? PyObject_Call(callee->target, args, NULL) : NULL;
  bool is_done = value && (!callee->variant || tw_set_generator(host, callee->generator, value)) &&
                 (!is_random || tw_acquire_generators(host));
  if (is_done && callee->variant) point_draws(host);
  if (!is_done) detach_exception(callee->note);
  Py_XDECREF(value);
  Py_XDECREF(args);
  return is_done;
}

/* Only the thread that has called the kernel enters Python, so an exception is set where that call ends. */
static int call(tw_pool *pool, int number, const int64_t *words) {
  const tw_callee *callee = &pool->host->callees->all[number];
  tw_guard guard = tw_hold_interrupts();
  int status;
  if (callee->route == PYTHON) {
    PyGILState_STATE state = PyGILState_Ensure();
    status = call_python(pool->host, callee, words) ? 0 : TW_INTERRUPTED;
    PyGILState_Release(state);
    if (status) return status;
  } else {
    status = callee->route == UFUNC ? run_ufunc(callee, words) : sort(callee, words);
  }
  return tw_allow_interrupts(guard) ? status : TW_INTERRUPTED;
}

/* A kernel's callees */

static bool read_callee(PyObject *tuple, tw_callee *own) {
  PyObject *formals;
  if (!PyArg_ParseTuple(tuple, "iOi(pii)iO!U", &own->route, &own->target, &own->variant, &own->can_fail, &own->lesser,
                        &own->filled, &own->generator, &PyTuple_Type, &formals, &own->note))
    return false;
  own->count = (int)PyTuple_Size(formals);
  if (!(own->formals = PyMem_Calloc((size_t)own->count, sizeof(formal)))) return PyErr_NoMemory();
  for (int n = 0; n < own->count; n++) {
    formal *each = &own->formals[n];
    if (!PyArg_ParseTuple(PyTuple_GetItem(formals, n), "Oip", &each->dtype, &each->rank, &each->is_written)) return false;
  }
  NPY_SORTKIND kind = own->variant ? NPY_STABLESORT : NPY_QUICKSORT;
  if (own->route == SORT) own->function = PyDataType_GetArrFuncs(own->formals->dtype)->sort[kind];
  if (own->route == ARGSORT) own->function = PyDataType_GetArrFuncs(own->formals->dtype)->argsort[kind];
  if (own->route == DRAW) own->function = PyLong_AsVoidPtr(own->target);
  return true;
}

bool tw_read_callees(PyObject *description, tw_callees *callees) {
  PyObject *entries;
  callees->description = Py_NewRef(description);
  if (!PyArg_ParseTuple(description, "O!iiO", &PyTuple_Type, &entries, &callees->passed, &callees->made,
                        &callees->state_of))
    return false;
  if (!(callees->all = PyMem_Calloc((size_t)PyTuple_Size(entries), sizeof(tw_callee)))) return PyErr_NoMemory();
  while (callees->count < PyTuple_Size(entries)) {
    int n = callees->count++;
    if (!read_callee(PyTuple_GetItem(entries, n), &callees->all[n])) return false;
  }
  return true;
}

void tw_free_callees(tw_callees *callees) {
  for (int n = 0; n < callees->count; n++) PyMem_Free(callees->all[n].formals);
  PyMem_Free(callees->all);
  Py_XDECREF(callees->description);
}

void tw_offer_calls(tw_pool *pool, tw_host *host, tw_draw *draws) {
  pool->call = call;
  pool->host = host;
  pool->draws = host->draws = draws;
  point_draws(host);
}
