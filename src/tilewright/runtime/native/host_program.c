/* HostProgram: the host's part of a call on a GPU. It stages arrays, and runs the control flow around the launches.

   runtime/cuda/commands.py makes the commands and describes them. All their operands are formulas over one array of
   variables, which starts with an address or a value for each argument, and then the sizes. */

#include "gpu.h"

#include <stdlib.h>
#include <string.h>

enum { STOP, SET, JUMP, ASK, CLEAR, CLOCK, ALLOCATE, COPY, LAUNCH };
enum { UNUSED, BY_VALUE, READ, WRITTEN };

/* The GPU starts on a long loop's first launches while the host prepares the next. */
enum { MAX_BATCH = 1024 };

typedef struct {
  int64_t kind, bytes; /* a value's size, or an array's alignment */
} parameter;

/* Mirrors `Staging` in runtime/cuda/copies.py. */
typedef struct {
  int64_t lead, bytes, counts[2];
  tw_strided_copy copies[];
} staging;

typedef struct {
  PyObject_HEAD
  PyObject *description, *questions, *stage, *load, *loaded;
  const parameter *parameters;
  const int64_t *temporaries, *commands;
  int parameter_count, size_count, variable_count, temporary_count;
  bool is_immortal;
  tw_graphs graphs;
} host_program;

typedef struct {
  host_program *program;
  const tw_argument *arguments;
  PyObject **stagings;
  int64_t *variables;
  double *seconds;
  tw_queue queue;
  tw_batch batch;
  uint64_t *allocated; /* by commands */
  size_t allocated_count;
} call;

/* Commands */

static bool submit(call *call) { return tw_submit(&call->queue, &call->batch, &call->program->graphs); }

static bool add_launch(call *call, tw_formulas *formulas) {
  int64_t map_count = tw_evaluate(formulas), parameter_count = tw_evaluate(formulas), first_number = tw_evaluate(formulas);
  tw_launch *launch = tw_append_launch(&call->batch, map_count, parameter_count);
  if (!launch) return false;
  uint64_t key = tw_mix(call->batch.key, launch->function = tw_evaluate(formulas)), *word = launch->words;
  for (int axis = 0; axis < 6; axis++) key = tw_mix(key, launch->shape[axis] = tw_evaluate(formulas));
  launch->shared_bytes = tw_evaluate(formulas);
  for (; map_count; map_count--, word += TW_TENSOR_MAP_WORDS)
    if (!tw_encode(&call->queue, formulas, word)) return false;
  for (int n = 0; n < parameter_count; n++) word[n] = tw_evaluate(formulas);
  for (int64_t n = first_number; n < parameter_count; n++) key = tw_mix(key, word[n]);
  call->batch.key = key;
  return call->batch.count < MAX_BATCH || submit(call);
}

/* Returns the bytes at an address on the GPU. It may be used only until the question that has got it is answered. */
static PyObject *fetch(PyObject *own, PyObject *args) {
  call *call = PyLong_AsVoidPtr(own);
  unsigned long long address;
  tw_strided_copy copy = {.height = 1};
  if (!PyArg_ParseTuple(args, "KL", &address, &copy.width)) return NULL;
  PyObject *bytes = PyBytes_FromStringAndSize(NULL, copy.width);
  if (bytes && !(tw_copy(&call->queue, TW_TO_HOST, TW_AT(PyBytes_AsString(bytes)), address, &copy) && tw_wait(&call->queue)))
    Py_CLEAR(bytes);
  return bytes;
}

static bool ask(call *call, int64_t variable, int64_t question) {
  static PyMethodDef definition = {"fetch", fetch, METH_VARARGS, NULL};
  host_program *program = call->program;
  PyObject *own = submit(call) ? PyLong_FromVoidPtr(call) : NULL;
  if (!own) return false;
  PyObject *answer = PyObject_CallFunction(PyTuple_GetItem(program->questions, question), "y#N", (char *)call->variables,
                                           (Py_ssize_t)(program->variable_count * sizeof(int64_t)),
                                           PyCFunction_New(&definition, own));
  if (answer) call->variables[variable] = PyLong_AsLongLong(answer);
  Py_XDECREF(answer);
  Py_DECREF(own);
  return !PyErr_Occurred();
}

static bool clear(call *call, uint64_t address) {
  static const int32_t zero;
  return submit(call) && tw_copy(&call->queue, TW_TO_DEVICE, address, TW_AT(&zero), &(tw_strided_copy){0, sizeof zero, 1});
}

static bool allocate(call *call, int64_t variable, int64_t bytes) {
  tw_queue *queue = &call->queue;
  uint64_t *list = PyMem_Realloc(call->allocated, (call->allocated_count + 1) * sizeof *list);
  if (!list) return PyErr_NoMemory();
  call->allocated = list;
  if (!TW_CALL(queue, cuMemAllocFromPoolAsync, TW_AT(&call->variables[variable]), bytes, queue->context->pool, queue->stream))
    return false;
  list[call->allocated_count++] = call->variables[variable];
  return true;
}

static bool copy(call *call, uint64_t target, uint64_t source, int64_t bytes) {
  return !bytes || (submit(call) && tw_copy(&call->queue, TW_ON_DEVICE, target, source, &(tw_strided_copy){0, bytes, 1}));
}

static bool read_clock(call *call, int64_t step, bool is_start) {
  if (!call->seconds) return true;
  if (!submit(call) || !tw_wait(&call->queue)) return false;
  call->seconds[step] += is_start ? -tw_now() : tw_now();
  return true;
}

static bool run_commands(call *call) {
  const int64_t *commands = call->program->commands;
  tw_formulas formulas = {commands, call->variables, false};
  for (bool succeeded = true; succeeded;) {
    int64_t command = *formulas.next++;
    if (command == STOP) return submit(call);
    if (command == LAUNCH) {
      succeeded = add_launch(call, &formulas);
      continue;
    }
    int64_t target = *formulas.next++, value = tw_evaluate(&formulas);
    if (formulas.overflowed) return PyErr_Format(tw_error, "the sizes of this call are too large for any memory");
    switch (command) {
    case SET:
      call->variables[target] = value;
      break;
    case JUMP:
      if (value >= 0) break;
      succeeded = commands + target >= formulas.next || !PyErr_CheckSignals();
      formulas.next = commands + target;
      break;
    case ASK:
      succeeded = ask(call, target, value);
      break;
    case CLEAR:
      succeeded = clear(call, value);
      break;
    case ALLOCATE:
      succeeded = allocate(call, target, value);
      break;
    case COPY:
      succeeded = copy(call, call->variables[target], value, tw_evaluate(&formulas));
      break;
    default:
      succeeded = read_clock(call, target, value);
    }
  }
  return false;
}

/* Arguments */

static const staging *staging_of(const call *call, int n) {
  return call->stagings[n] ? (const staging *)PyBytes_AsString(call->stagings[n]) : NULL;
}

/* Sets an argument's variable, or else adds the allocation of its copy. */
static bool place(call *call, int n, tw_allocation **next) {
  const host_program *program = call->program;
  const parameter *own = &program->parameters[n];
  const tw_argument *argument = &call->arguments[n];
  if (own->kind == BY_VALUE) memcpy(&call->variables[n], argument->address, (size_t)own->bytes);
  if (own->kind < READ) return true;
  if (own->kind == WRITTEN && argument->owner && !tw_mark_changed(argument->owner)) return false;
  if (argument->owner && !(TW_AT(argument->address) & (own->bytes - 1))) {
    call->variables[n] = (int64_t)TW_AT(argument->address);
    return true;
  }
  call->stagings[n] = PyObject_CallFunction(program->stage, "iy#", n, (char *)(call->variables + program->parameter_count),
                                            (Py_ssize_t)(program->size_count * sizeof(int64_t)));
  const staging *plan = staging_of(call, n);
  if (plan) *(*next)++ = (tw_allocation){plan->bytes, &call->variables[n]};
  return plan;
}

/* Copies the staged arrays in or out. */
static bool transfer(call *call, bool is_out) {
  for (int n = 0; n < call->program->parameter_count; n++) {
    const staging *plan = staging_of(call, n);
    if (!plan) continue;
    const tw_argument *argument = &call->arguments[n];
    uint64_t ends[] = {TW_AT(argument->address), call->variables[n]};
    tw_direction direction = argument->owner ? TW_ON_DEVICE : is_out ? TW_TO_HOST : TW_TO_DEVICE;
    const tw_strided_copy *copy = plan->copies + (is_out ? plan->counts[0] : 0);
    for (int64_t left = plan->counts[is_out]; left; left--)
      if (!tw_copy(&call->queue, direction, ends[!is_out], ends[is_out], copy++)) return false;
  }
  return true;
}

/* Moves each staged array's variable from the start of its memory to its first element, or back. */
static void skip_leads(call *call, int sign) {
  for (int n = 0; n < call->program->parameter_count; n++)
    if (call->stagings[n]) call->variables[n] += sign * staging_of(call, n)->lead;
}

static bool run_on(call *call, tw_context *context, const tw_stream *stream) {
  host_program *program = call->program;
  tw_allocation allocations[program->parameter_count + program->temporary_count + 1], *next = allocations;
  bool waits = stream->waits || !stream->owner;
  for (int n = 0; n < program->parameter_count; n++) {
    if (!place(call, n, &next)) return false;
    waits |= call->stagings[n] && !call->arguments[n].owner;
  }
  tw_formulas formulas = {program->temporaries, call->variables, false};
  for (int n = 0; n < program->temporary_count; n++, next++) {
    next->address = &call->variables[tw_evaluate(&formulas)];
    next->bytes = tw_evaluate(&formulas);
  }
  if (formulas.overflowed) return PyErr_NoMemory();
  int count = (int)(next - allocations);
  if (tw_open_queue(&call->queue, context, stream->owner ? stream->handle : TW_LEGACY_STREAM) &&
      tw_allocate(&call->queue, allocations, count)) {
    skip_leads(call, 1);
    if (transfer(call, false) && run_commands(call)) transfer(call, true);
    skip_leads(call, -1);
  }
  /* Nothing tells when the user's graph is gone, and it needs the kernels and the frozen arrays. */
  if (call->queue.is_captured && !program->is_immortal) program->is_immortal = Py_NewRef((PyObject *)program);
  return tw_close_queue(&call->queue, allocations, count, call->allocated, call->allocated_count, waits);
}

/* Returns a GPU's context and the first value of each variable there, as a borrowed pair. */
static PyObject *loaded_on(host_program *program, const tw_stream *stream) {
  PyObject *ordinal = stream->owner ? PyLong_FromLong(stream->ordinal) : Py_NewRef(Py_None);
  PyObject *pair = ordinal ? PyDict_GetItemWithError(program->loaded, ordinal) : NULL;
  if (ordinal && !pair) {
    PyObject *made = PyObject_CallFunctionObjArgs(program->load, ordinal, NULL);
    pair = made ? PyObject_CallMethod(program->loaded, "setdefault", "ON", ordinal, made) : NULL;
    Py_XDECREF(pair);
  }
  Py_XDECREF(ordinal);
  return pair;
}

bool tw_host_program_run(PyObject *object, const tw_argument *arguments, const int64_t *sizes, tw_stream *stream,
                         double *seconds) {
  host_program *program = (host_program *)object;
  PyObject *loaded = loaded_on(program, stream);
  if (!loaded) return false;
  int64_t *variables = PyMem_Calloc((size_t)(program->variable_count + program->parameter_count + 1), sizeof(int64_t));
  if (!variables) return PyErr_NoMemory();
  memcpy(variables, PyBytes_AsString(PyTuple_GetItem(loaded, 1)), program->variable_count * sizeof(int64_t));
  memcpy(variables + program->parameter_count, sizes, program->size_count * sizeof(int64_t));
  call call = {program, arguments, (PyObject **)(variables + program->variable_count), variables, seconds};
  bool succeeded = run_on(&call, PyCapsule_GetPointer(PyTuple_GetItem(loaded, 0), NULL), stream);
  for (int n = 0; n < program->parameter_count; n++) Py_XDECREF(call.stagings[n]);
  free(call.batch.words);
  PyMem_Free(call.allocated);
  PyMem_Free(variables);
  return succeeded;
}

/* The type */

static PyObject *host_program_run(host_program *self, PyObject *args) {
  PyObject *arrays, *numbers, *times = Py_None;
  if (!PyArg_ParseTuple(args, "O!O!|O", &PyTuple_Type, &arrays, &PyTuple_Type, &numbers, &times)) return NULL;
  if (PyTuple_Size(arrays) != self->parameter_count || PyTuple_Size(numbers) != self->size_count)
    return PyErr_Format(PyExc_TypeError, "expected %d arrays and %d sizes", self->parameter_count, self->size_count);
  tw_argument arguments[self->parameter_count + 1];
  PyObject *keepers[self->parameter_count + 1];
  int64_t sizes[self->size_count + 1];
  tw_stream stream = {0};
  int located = 0;
  for (int n = 0; n < self->size_count; n++) sizes[n] = PyLong_AsLongLong(PyTuple_GetItem(numbers, n));
  for (; located < self->parameter_count && !PyErr_Occurred(); located++)
    keepers[located] = tw_locate(PyTuple_GetItem(arrays, located), &stream, &arguments[located]);
  double *seconds = PyArray_Check(times) ? PyArray_DATA((PyArrayObject *)times) : NULL;
  bool succeeded = !PyErr_Occurred() && tw_host_program_run((PyObject *)self, arguments, sizes, &stream, seconds);
  while (located) Py_XDECREF(keepers[--located]);
  return succeeded ? Py_NewRef(Py_None) : NULL;
}

static PyObject *host_program_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
  host_program *self = (host_program *)PyType_GenericAlloc(type, 0);
  if (!self) return NULL;
  self->description = Py_NewRef(args);
  Py_ssize_t parameter_bytes, length;
  if (PyArg_ParseTuple(args, "y#iiiy#y#O!OO", &self->parameters, &parameter_bytes, &self->size_count, &self->variable_count,
                       &self->temporary_count, &self->temporaries, &length, &self->commands, &length, &PyTuple_Type,
                       &self->questions, &self->stage, &self->load) &&
      (self->loaded = PyDict_New()))
    self->parameter_count = (int)(parameter_bytes / sizeof(parameter));
  else
    Py_CLEAR(self);
  return (PyObject *)self;
}

static void host_program_dealloc(host_program *self) {
  for (int n = 0; n < TW_KEPT_GRAPHS; n++) tw_drop_graph(&self->graphs.kept[n]);
  Py_XDECREF(self->loaded);
  Py_XDECREF(self->description);
  tw_free_object((PyObject *)self);
}

static PyMethodDef methods[] = {{"run", (PyCFunction)host_program_run, METH_VARARGS, NULL}, {0}};

PyType_Spec tw_host_program_spec = {
    .name = "tilewright.runtime._native.HostProgram",
    .basicsize = sizeof(host_program),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = (PyType_Slot[]){{Py_tp_new, host_program_new}, {Py_tp_dealloc, host_program_dealloc}, {Py_tp_methods, methods}, {0}},
};
