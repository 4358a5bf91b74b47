/* Chain: runs a model's kernels in one call. runtime/instructions.py says what each instruction does.

   The variables start with the sizes, and the addresses of the inputs, the results and the blocks of memory. */

#include "gpu.h"

#include <string.h>
#include <time.h>

/* The codes follow `_Code` in runtime/chains.py. After each but the first come a number and the operands. */
enum {
  STOP,
  ASSIGN,   /* variable, value */
  READ,     /* variable, address, the bytes there */
  RESERVE,  /* block, bytes, whether it alternates */
  ALLOCATE, /* result, the rank, extents */
  REQUIRE,  /* check, slack */
  INVOKE,   /* kernel, the number of sizes, sizes, the number of arguments, addresses */
  JUMP,     /* position, a value that is negative if the jump is taken */
  COPY,     /* nothing, bytes, target, source */
};

typedef struct {
  PyObject_HEAD
  PyObject *description, *name, *dtypes, **libraries;
  const int64_t *code;
  int size_count, input_count, result_count, block_count, variable_count;
} chain;

typedef struct {
  const chain *chain;
  tw_formulas formulas;
  int64_t *variables;
  tw_region workspace, (*blocks)[2]; /* the second of a pair is the one whose turn has ended */
  double *seconds;
  PyObject *results, *exception_of;
  PyThreadState *released; /* set while the run is without the GIL */
} run;

double tw_now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static void hold_gil(run *run) {
  if (run->released) tw_end_call(run->released);
  run->released = NULL;
}

static bool too_large(run *run) {
  hold_gil(run);
  return PyErr_Format(tw_error, "the sizes of this run of %U are too large for any memory", run->chain->name);
}

/* A block has room to spare, or a length that grows from run to run would have its pages mapped anew each time. */
static bool reserve(run *run, tw_region *block, int64_t bytes) {
  if (bytes < 0 || bytes > INT64_MAX / 2) return too_large(run);
  if (block->address && block->bytes >= (size_t)bytes) return true;
  hold_gil(run);
  tw_return_workspace(block);
  int64_t step = (INT64_C(1) << (63 - __builtin_clzll((uint64_t)bytes | 64))) / 4;
  return tw_borrow_workspace(block, (bytes | (step - 1)) + 1, run->chain->name);
}

static void alternate(tw_region *pair) {
  tw_region first = pair[0];
  pair[0] = pair[1];
  pair[1] = first;
}

static void copy(tw_formulas *formulas, int64_t bytes) {
  void *target = (void *)(intptr_t)tw_evaluate(formulas), *source = (void *)(intptr_t)tw_evaluate(formulas);
  if (bytes) memcpy(target, source, (size_t)bytes);
}

static bool allocate(run *run, int64_t result) {
  int rank = (int)*run->formulas.next++;
  npy_intp shape[rank + 1];
  for (int axis = 0; axis < rank; axis++) shape[axis] = tw_evaluate(&run->formulas);
  if (run->formulas.overflowed) return too_large(run);
  hold_gil(run);
  PyObject *array = PyArray_Empty(rank, shape, (PyArray_Descr *)Py_NewRef(PyTuple_GetItem(run->chain->dtypes, result)), 0);
  if (!array) return PyErr_Format(tw_error, "cannot allocate a result of %U, which is too large", run->chain->name);
  run->variables[run->chain->size_count + run->chain->input_count + result] = (intptr_t)PyArray_DATA((PyArrayObject *)array);
  return !PyList_SetItem(run->results, result, array);
}

static bool refuse(run *run, int64_t check) {
  hold_gil(run);
  PyObject *exception = PyObject_CallFunction(run->exception_of, "Ly#", (long long)check, (char *)run->variables,
                                              (Py_ssize_t)(run->chain->variable_count * sizeof(int64_t)));
  if (exception) PyErr_SetObject((PyObject *)Py_TYPE(exception), exception);
  Py_XDECREF(exception);
  return false;
}

static bool invoke(run *run, int64_t kernel) {
  tw_formulas *formulas = &run->formulas;
  int64_t size_count = *formulas->next++, sizes[size_count + 1];
  for (int64_t n = 0; n < size_count; n++) sizes[n] = tw_evaluate(formulas);
  int64_t count = *formulas->next++;
  void *arguments[count + 1];
  for (int64_t n = 0; n < count; n++) arguments[n] = (void *)(intptr_t)tw_evaluate(formulas);
  if (formulas->overflowed) return too_large(run);
  PyObject *library = run->chain->libraries[kernel];
  if (!reserve(run, &run->workspace, tw_library_workspace_bytes(library, sizes))) return false;
  if (!run->released) run->released = tw_begin_call();
  double start = run->seconds ? tw_now() : 0;
  int status = tw_library_enter(library, arguments, count, sizes, run->workspace.address);
  if (run->seconds) run->seconds[kernel] += tw_now() - start;
  if (!status) return true;
  hold_gil(run);
  tw_library_raise(library, status);
  return false;
}

static bool execute(run *run) {
  const chain *self = run->chain;
  tw_formulas *formulas = &run->formulas;
  int64_t *addresses = run->variables + self->size_count + self->input_count + self->result_count;
  for (int64_t code; (code = *formulas->next++) != STOP;) {
    int64_t number = *formulas->next++;
    if (code == INVOKE || code == ALLOCATE) {
      if (!(code == INVOKE ? invoke(run, number) : allocate(run, number))) return false;
      continue;
    }
    int64_t value = tw_evaluate(formulas);
    if (formulas->overflowed) return too_large(run);
    switch (code) {
    case ASSIGN:
      run->variables[number] = value;
      break;
    case READ:
      run->variables[number] = *formulas->next++ == 1 ? *(uint8_t *)(intptr_t)value != 0 : *(int64_t *)(intptr_t)value;
      break;
    case RESERVE:
      if (*formulas->next++) alternate(run->blocks[number]);
      if (!reserve(run, run->blocks[number], value)) return false;
      addresses[number] = (intptr_t)run->blocks[number]->address;
      break;
    case COPY:
      copy(formulas, value);
      break;
    case REQUIRE:
      if (value < 0) return refuse(run, number);
      break;
    default:
      if (value < 0) formulas->next = self->code + number;
    }
  }
  return true;
}

static bool read_arguments(const chain *self, PyObject *inputs, PyObject *sizes, int64_t *variables) {
  if (PyTuple_Size(inputs) != self->input_count || PyTuple_Size(sizes) != self->size_count)
    return PyErr_Format(PyExc_TypeError, "expected %d arrays and %d sizes", self->input_count, self->size_count);
  for (int n = 0; n < self->input_count; n++) {
    tw_argument argument;
    PyObject *keeper = tw_locate(PyTuple_GetItem(inputs, n), &(tw_stream){0}, &argument);
    if (!keeper) return false;
    Py_DECREF(keeper);
    if (argument.owner) return PyErr_Format(PyExc_TypeError, "input %d is on a GPU", n);
    variables[self->size_count + n] = (intptr_t)argument.address;
  }
  return tw_read_sizes(sizes, variables);
}

static PyObject *chain_run(chain *self, PyObject *args) {
  PyObject *inputs, *sizes, *times, *exception_of;
  if (!PyArg_ParseTuple(args, "O!O!OO", &PyTuple_Type, &inputs, &PyTuple_Type, &sizes, &times, &exception_of)) return NULL;
  int64_t variables[self->variable_count + 1];
  tw_region blocks[self->block_count + 1][2];
  memset(variables, 0, sizeof variables);
  memset(blocks, 0, sizeof blocks);
  double *seconds = PyArray_Check(times) ? PyArray_DATA((PyArrayObject *)times) : NULL;
  run run = {self, {self->code, variables}, variables, {0}, blocks, seconds, PyList_New(self->result_count), exception_of};
  /* The blocks go back in the opposite order, so that the next run finds each for the same purpose. */
  bool succeeded = run.results && read_arguments(self, inputs, sizes, variables) &&
                   reserve(&run, &run.workspace, 0) && execute(&run);
  hold_gil(&run);
  for (int n = 2 * self->block_count - 1; n >= 0; n--) tw_return_workspace(&blocks[n / 2][n % 2]);
  tw_return_workspace(&run.workspace);
  if (!succeeded) Py_CLEAR(run.results);
  return run.results;
}

static PyObject *chain_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
  chain *self = (chain *)PyType_GenericAlloc(type, 0);
  if (!self) return NULL;
  self->description = Py_NewRef(args);
  PyObject *libraries;
  Py_ssize_t length;
  if (PyArg_ParseTuple(args, "UO!O!y#iiii", &self->name, &PyTuple_Type, &libraries, &PyTuple_Type, &self->dtypes, &self->code,
                       &length, &self->size_count, &self->input_count, &self->block_count, &self->variable_count) &&
      ((self->libraries = PyMem_New(PyObject *, PyTuple_Size(libraries) + 1)) || PyErr_NoMemory())) {
    for (Py_ssize_t n = 0; n < PyTuple_Size(libraries); n++) self->libraries[n] = PyTuple_GetItem(libraries, n);
    self->result_count = (int)PyTuple_Size(self->dtypes);
  } else {
    Py_CLEAR(self);
  }
  return (PyObject *)self;
}

static void chain_dealloc(chain *self) {
  PyMem_Free(self->libraries);
  Py_XDECREF(self->description);
  tw_free_object((PyObject *)self);
}

static PyMethodDef methods[] = {{"run", (PyCFunction)chain_run, METH_VARARGS, NULL}, {0}};

PyType_Spec tw_chain_spec = {
    .name = "tilewright.runtime._native.Chain",
    .basicsize = sizeof(chain),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = (PyType_Slot[]){{Py_tp_new, chain_new}, {Py_tp_dealloc, chain_dealloc}, {Py_tp_methods, methods}, {0}},
};
