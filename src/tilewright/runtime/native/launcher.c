/* Launcher: the quick way into one kernel.

   It accepts only calls that runtime/arguments.py would accept, and leaves every doubtful one to that file, which
   also explains the refusals. The structures here mirror the tuples in runtime/launcher.py, and borrow from them. */

#include "gpu.h"

#include <string.h>

enum { ARRAY, REPEATED_ARRAY, SCALAR, INTEGER_SIZE, NEGATED_SIZE, FIXED, GUARD, BOUNDED_INTEGER, GENERATOR };
enum { AS_ARRAY, AS_NUMPY_SCALAR, AS_PYTHON_SCALAR, AS_FLAG, AS_CONSTANT };

#define MAX_SIZE (INT64_C(1) << 47)

typedef struct {
  int kind, position, slot, written;
  PyObject *owner, *name, *expected, *path;
  const int64_t *geometry;
} check;

typedef struct {
  int check, axis, is_stride;
} size_source;

typedef struct {
  int form, slot, check;
  PyObject *content;
  const int64_t *shape; /* NULL for a result on the heap */
  int geometry;         /* the slot that describes a view, or negative */
  npy_intp geometry_length;
} result;

typedef struct {
  PyObject_HEAD
  PyObject *description, *library, *result_form; /* the last is None, or is called on the results */
  check *checks;
  size_source *sizes;
  result *results;
  const int64_t *condition; /* a count of formulas, of which one is not negative for the sizes to take */
  int check_count, size_count, result_count, slot_count, returns_tuple;
  bool is_on_gpu; /* whether the library is a HostProgram */
} launcher;

/* One call. `values` are owned, since another thread may rebind a captured array while the kernel runs.
   For an array on a GPU, the value is a view with its address and geometry, and `given` has the array itself. */
typedef struct {
  PyObject **values, **given;
  int fetched;
  int64_t *sizes, (*scalars)[2];
  void **pointers;
  tw_stream stream;
} frame;

/* Values */

static PyObject *fetch(const check *check, PyObject *const *arguments, Py_ssize_t count) {
  if (check->position >= count) return NULL;
  if (check->position >= 0) {
    PyObject *value = arguments[check->position];
    for (Py_ssize_t n = 0; n < Py_SIZE(check->path); n++)
      value = PyTuple_GetItem(value, PyLong_AsSsize_t(PyTuple_GetItem(check->path, n)));
    return Py_NewRef(value);
  }
  if (PyDict_CheckExact(check->owner)) {
    PyObject *value = PyDict_GetItemWithError(check->owner, check->name);
    return Py_NewRef(value ? value : Py_None);
  }
  if (PyDict_Check(check->owner)) return PyObject_CallMethod(check->owner, "get", "O", check->name);
  return PyObject_GetAttr(check->owner, check->name);
}

/* Stores a Python or NumPy number of up to sixteen bytes as C holds it. */
static bool unbox(PyObject *value, int64_t *bits) {
  bits[0] = bits[1] = 0;
  if (PyFloat_CheckExact(value)) {
    double number = PyFloat_AsDouble(value);
    memcpy(bits, &number, sizeof number);
  } else if (PyLong_CheckExact(value)) {
    int overflow;
    *bits = PyLong_AsLongLongAndOverflow(value, &overflow);
    return !overflow;
  } else if (PyComplex_CheckExact(value)) {
    double parts[] = {PyComplex_RealAsDouble(value), PyComplex_ImagAsDouble(value)};
    memcpy(bits, parts, sizeof parts);
  } else if (PyBool_Check(value)) {
    memset(bits, value == Py_True, 1);
  } else if (PyArray_IsScalar(value, Generic)) {
    PyArray_Descr *dtype = PyArray_DescrFromScalar(value);
    bool fits = dtype && !PyDataType_ISFLEXIBLE(dtype) && !PyDataType_ISDATETIME(dtype) && PyDataType_ELSIZE(dtype) <= 16;
    Py_XDECREF((PyObject *)dtype);
    if (fits) PyArray_ScalarAsCtype(value, bits);
    return fits;
  } else {
    return false;
  }
  return true;
}

/* Numbers are compared by their bits, which keeps -0.0 apart from 0.0 and NaN equal to itself.
   Inside a tuple, `...` matches anything. */
static bool is_same(PyObject *value, PyObject *expected) {
  if (value == expected) return true;
  if (Py_TYPE(value) != Py_TYPE(expected)) return false;
  if (PyUnicode_CheckExact(value)) return PyUnicode_Compare(value, expected) == 0;
  if (PyTuple_Check(value)) {
    Py_ssize_t length = PyTuple_Size(value);
    if (length != PyTuple_Size(expected)) return false;
    while (length--) {
      PyObject *item = PyTuple_GetItem(expected, length);
      if (item != Py_Ellipsis && !is_same(PyTuple_GetItem(value, length), item)) return false;
    }
    return true;
  }
  int64_t bits[2], expected_bits[2];
  return unbox(value, bits) && unbox(expected, expected_bits) && !memcmp(bits, expected_bits, sizeof bits);
}

static bool is_usable_array(PyObject *value, const check *check) {
  if (!PyArray_CheckExact(value)) return false;
  PyArrayObject *array = (PyArrayObject *)value;
  PyArray_Descr *dtype = PyArray_DESCR(array), *expected = (PyArray_Descr *)check->expected;
  return PyArray_CHKFLAGS(array, NPY_ARRAY_ALIGNED | (check->written ? NPY_ARRAY_WRITEABLE : 0)) &&
         (dtype == expected || (dtype->kind == expected->kind && PyArray_EquivTypes(dtype, expected)));
}

/* Checks all but an array's geometry, and notes where the kernel finds the value. */
static bool admit(const check *check, PyObject *value, frame *frame, int64_t *scalar) {
  switch (check->kind) {
  case ARRAY:
    if (!is_usable_array(value, check)) return false;
    frame->pointers[check->slot] = PyArray_DATA((PyArrayObject *)value);
    return true;
  case REPEATED_ARRAY:
    return is_usable_array(value, check) && PyArray_SIZE((PyArrayObject *)value) &&
           frame->pointers[check->slot] == PyArray_DATA((PyArrayObject *)value);
  case SCALAR:
    frame->pointers[check->slot] = scalar;
    return (PyObject *)Py_TYPE(value) == check->expected && unbox(value, scalar);
  case BOUNDED_INTEGER: {
    tw_formulas bounds = {check->geometry, NULL, false};
    frame->pointers[check->slot] = scalar;
    return (PyObject *)Py_TYPE(value) == check->expected && unbox(value, scalar) && tw_evaluate(&bounds) <= *scalar &&
           *scalar <= tw_evaluate(&bounds);
  }
  case INTEGER_SIZE:
    return (PyObject *)Py_TYPE(value) == check->expected && unbox(value, scalar);
  case GENERATOR:
    return (PyObject *)Py_TYPE(value) == check->expected;
  case NEGATED_SIZE:
    return (PyObject *)Py_TYPE(value) == check->expected && unbox(value, scalar) &&
           !__builtin_sub_overflow(0, *scalar, scalar);
  default:
    return is_same(value, check->expected);
  }
}

/* Matching a call */

static bool admit_values(launcher *self, frame *frame, PyObject *const *arguments, Py_ssize_t count, int stop) {
  while (frame->fetched < stop) {
    int n = frame->fetched;
    if (!(frame->values[n] = fetch(&self->checks[n], arguments, count))) return false;
    frame->given[frame->fetched++] = NULL;
    if (self->is_on_gpu && self->checks[n].kind <= REPEATED_ARRAY && !PyArray_Check(frame->values[n])) {
      frame->given[n] = frame->values[n];
      if (!(frame->values[n] = tw_device_view(frame->given[n], &frame->stream))) return false;
    }
    if (!admit(&self->checks[n], frame->values[n], frame, frame->scalars[n])) return false;
  }
  return true;
}

static int64_t read_size(const size_source *source, const frame *frame) {
  if (source->axis < 0) return *frame->scalars[source->check];
  PyArrayObject *array = (PyArrayObject *)frame->values[source->check];
  if (source->axis >= PyArray_NDIM(array)) return -1;
  if (!source->is_stride) return PyArray_DIM(array, source->axis);
  return PyArray_STRIDE(array, source->axis) > 0 ? PyArray_STRIDE(array, source->axis) / PyArray_ITEMSIZE(array) : 0;
}

static bool match_geometry(launcher *self, frame *frame) {
  for (int n = 0; n < self->size_count; n++) {
    frame->sizes[n] = read_size(&self->sizes[n], frame);
    if (frame->sizes[n] < 0 || frame->sizes[n] > MAX_SIZE) return false;
  }
  for (int n = 0; n < frame->fetched; n++) {
    tw_formulas formulas = {self->checks[n].geometry, frame->sizes, false};
    if (self->checks[n].kind <= REPEATED_ARRAY && !tw_has_geometry((PyArrayObject *)frame->values[n], &formulas))
      return false;
  }
  tw_formulas condition = {self->condition, frame->sizes, false};
  for (int64_t options = tw_evaluate(&condition); options; options--)
    if (tw_evaluate(&condition) >= 0) return !condition.overflowed;
  return false;
}

static bool are_apart(launcher *self, const frame *frame, int parameter_count) {
  tw_span spans[parameter_count + 1];
  for (int n = 0; n < parameter_count; n++) {
    spans[n] = (tw_span){0, 0};
    if (self->checks[n].kind != ARRAY) continue;
    PyArrayObject *array = (PyArrayObject *)frame->values[n];
    if (self->checks[n].written && tw_may_overlap_itself(array)) return false;
    spans[n] = tw_span_of(array);
    for (int other = 0; other < n; other++)
      if (spans[n].start < spans[other].stop && spans[other].start < spans[n].stop &&
          (self->checks[n].written || self->checks[other].written))
        return false;
  }
  return true;
}

/* Guards come last, as they seldom tell one kernel of a function from another. */
static bool match(launcher *self, frame *frame, PyObject *const *arguments, Py_ssize_t count) {
  int parameter_count = self->check_count;
  while (parameter_count && self->checks[parameter_count - 1].kind == GUARD) parameter_count--;
  return admit_values(self, frame, arguments, count, parameter_count) && match_geometry(self, frame) &&
         are_apart(self, frame, parameter_count) && admit_values(self, frame, arguments, count, self->check_count);
}

/* Results */

static PyObject *allocate(const result *result, const frame *frame) {
  tw_formulas formulas = {result->shape, frame->sizes, false};
  int rank = (int)tw_evaluate(&formulas);
  npy_intp shape[rank + 1];
  for (int axis = 0; axis < rank; axis++)
    if ((shape[axis] = tw_evaluate(&formulas)) < 0) shape[axis] = 0;
  if (formulas.overflowed) return PyErr_NoMemory();
  if (frame->stream.owner && result->form == AS_ARRAY) return tw_empty_like_owner(&frame->stream, rank, shape, result->content);
  return PyArray_Empty(rank, shape, (PyArray_Descr *)Py_NewRef(result->content), 0);
}

static const void *data_of(const result *result, const frame *frame, PyObject **allocated) {
  PyArrayObject *array = (PyArrayObject *)allocated[result->slot];
  return array ? PyArray_DATA(array) : frame->pointers[result->slot];
}

static PyObject *number_at(const void *data, const result *result) {
  PyArray_Descr *dtype = (PyArray_Descr *)result->content;
  if (result->form == AS_NUMPY_SCALAR) return PyArray_Scalar((void *)data, dtype, NULL);
  if (dtype->type_num == NPY_INT64) return PyLong_FromLongLong(*(const int64_t *)data);
  if (dtype->type_num == NPY_FLOAT64) return PyFloat_FromDouble(*(const double *)data);
  if (dtype->type_num == NPY_BOOL) return PyBool_FromLong(*(const uint8_t *)data);
  PyObject *scalar = PyArray_Scalar((void *)data, dtype, NULL);
  PyObject *number = scalar ? PyObject_CallMethod(scalar, "item", NULL) : NULL;
  Py_XDECREF(scalar);
  return number;
}

static PyObject *present(const result *result, const frame *frame, PyObject **allocated) {
  if (result->form == AS_CONSTANT) return Py_NewRef(result->content);
  if (result->check >= 0 && frame->given[result->check]) return Py_NewRef(frame->given[result->check]);
  PyObject *holder = result->check >= 0 ? frame->values[result->check] : allocated[result->slot];
  if (result->geometry >= 0) return tw_view(holder, result->content, (PyArrayObject *)allocated[result->geometry]);
  if (result->form == AS_ARRAY || (holder && !PyArray_Check(holder))) return Py_NewRef(holder);
  return number_at(data_of(result, frame, allocated), result);
}

/* Moves past the alternatives for one returned value, each after its flag, and past the result that ends them. */
static const result *next_chosen(const result **next, const frame *frame, PyObject **allocated) {
  const result *chosen = NULL;
  for (; (*next)->form == AS_FLAG; *next += 2)
    if (!chosen && *(const bool *)data_of(*next, frame, allocated)) chosen = *next + 1;
  const result *last = (*next)++;
  return chosen ? chosen : last;
}

static PyObject *present_all(launcher *self, const frame *frame, PyObject **allocated) {
  int count = self->result_count;
  for (int n = 0; n < self->result_count; n++)
    if (self->results[n].form == AS_FLAG) count -= 2;
  PyObject *tuple = self->returns_tuple ? PyTuple_New(count) : NULL;
  if (self->returns_tuple && !tuple) return NULL;
  const result *next = self->results;
  for (int n = 0; n < count; n++) {
    PyObject *value = present(next_chosen(&next, frame, allocated), frame, allocated);
    if (!tuple) return value;
    if (!value || PyTuple_SetItem(tuple, n, value)) {
      Py_DECREF(tuple);
      return NULL;
    }
  }
  return tuple ? tuple : Py_NewRef(Py_None);
}

static bool run_on_cpu(launcher *self, frame *frame, PyObject **allocated) {
  for (int slot = 0; slot < self->slot_count; slot++)
    if (allocated[slot]) frame->pointers[slot] = PyArray_DATA((PyArrayObject *)allocated[slot]);
  PyObject *generators[self->check_count + 1], **next = generators;
  for (int n = 0; n < self->check_count; n++)
    if (self->checks[n].kind == GENERATOR) *next++ = frame->values[n];
  return tw_library_run(self->library, frame->pointers, self->slot_count, frame->sizes, generators);
}

static bool run_on_gpu(launcher *self, frame *frame, PyObject **allocated) {
  tw_argument arguments[self->slot_count + 1];
  for (int n = 0; n < self->check_count; n++) {
    int slot = self->checks[n].slot;
    if (slot >= 0) arguments[slot] = (tw_argument){frame->pointers[slot], frame->given[n]};
  }
  for (int slot = 0; slot < self->slot_count; slot++) {
    if (!allocated[slot]) continue;
    PyObject *keeper = tw_locate(allocated[slot], &frame->stream, &arguments[slot]);
    if (!keeper) return false;
    Py_DECREF(keeper); /* a new array keeps its memory */
  }
  return tw_host_program_run(self->library, arguments, frame->sizes, &frame->stream, NULL);
}

static PyObject *run(launcher *self, frame *frame) {
  PyObject *allocated[self->slot_count + 1], *value = NULL;
  memset(allocated, 0, sizeof allocated);
  _Alignas(16) char numbers[self->slot_count + 1][16]; /* an array for each would take longer than a short kernel */
  bool ready = true;
  for (int n = 0; ready && n < self->result_count; n++) {
    const result *result = &self->results[n];
    if (!result->shape)
      frame->pointers[result->slot] = NULL;
    else if (result->form != AS_CONSTANT && result->check < 0 && !allocated[result->slot]) {
      if (result->form == AS_ARRAY || self->is_on_gpu)
        ready = (allocated[result->slot] = allocate(result, frame));
      else
        frame->pointers[result->slot] = numbers[result->slot];
    }
    if (ready && result->geometry >= 0 && !allocated[result->geometry])
      ready = (allocated[result->geometry] = PyArray_SimpleNew(1, &result->geometry_length, NPY_INT64));
  }
  if (ready && (self->is_on_gpu ? run_on_gpu : run_on_cpu)(self, frame, allocated)) {
    for (const result *result = self->results; result < self->results + self->result_count; result++)
      if (!result->shape) allocated[result->slot] = frame->pointers[result->slot];
    value = present_all(self, frame, allocated);
  }
  for (int slot = 0; slot < self->slot_count; slot++) Py_XDECREF(allocated[slot]);
  if (!value || self->result_form == Py_None) return value;
  return PyObject_CallFunction(self->result_form, "(N)", value);
}

PyObject *tw_launcher_try(PyObject *object, PyObject *const *arguments, Py_ssize_t count) {
  launcher *self = (launcher *)object;
  PyObject *values[self->check_count + 1], *given[self->check_count + 1], *value = NULL;
  int64_t sizes[self->size_count + 1], scalars[self->check_count + 1][2];
  void *pointers[self->slot_count + 2];
  frame frame = {values, given, 0, sizes, scalars, pointers};
  if (match(self, &frame, arguments, count))
    value = run(self, &frame);
  else if (PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_Exception))
    PyErr_Clear();
  while (frame.fetched--) {
    Py_XDECREF(values[frame.fetched]);
    Py_XDECREF(given[frame.fetched]);
  }
  return value;
}

/* The type */

static bool read_check(PyObject *tuple, void *target) {
  check *c = target;
  Py_ssize_t length;
  return PyArg_ParseTuple(tuple, "iiOUOipy#O!", &c->kind, &c->position, &c->owner, &c->name, &c->expected, &c->slot,
                          &c->written, &c->geometry, &length, &PyTuple_Type, &c->path);
}

static bool read_size_source(PyObject *tuple, void *target) {
  size_source *s = target;
  return PyArg_ParseTuple(tuple, "iip", &s->check, &s->axis, &s->is_stride);
}

static bool read_result(PyObject *tuple, void *target) {
  result *r = target;
  Py_ssize_t length;
  return PyArg_ParseTuple(tuple, "iiiOz#in", &r->form, &r->slot, &r->check, &r->content, &r->shape, &length,
                          &r->geometry, &r->geometry_length);
}

static void *read_all(PyObject *tuples, size_t item_bytes, bool (*read)(PyObject *, void *), int *count) {
  *count = (int)PyTuple_Size(tuples);
  char *items = PyMem_Calloc((size_t)*count, item_bytes);
  if (!items) return PyErr_NoMemory();
  for (int n = 0; n < *count; n++) {
    if (read(PyTuple_GetItem(tuples, n), items + (size_t)n * item_bytes)) continue;
    PyMem_Free(items);
    return NULL;
  }
  return items;
}

static PyObject *launcher_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
  launcher *self = (launcher *)PyType_GenericAlloc(type, 0);
  if (!self) return NULL;
  self->description = Py_NewRef(args);
  PyObject *checks, *sizes, *results;
  Py_ssize_t length;
  self->is_on_gpu = PyTuple_Size(args) && Py_IS_TYPE(PyTuple_GetItem(args, 0), tw_host_program_type);
  PyTypeObject *runner = self->is_on_gpu ? tw_host_program_type : tw_library_type;
  if (!PyArg_ParseTuple(args, "O!iO!O!O!py#O", runner, &self->library, &self->slot_count, &PyTuple_Type, &checks,
                        &PyTuple_Type, &sizes, &PyTuple_Type, &results, &self->returns_tuple, &self->condition, &length,
                        &self->result_form) ||
      !(self->checks = read_all(checks, sizeof(check), read_check, &self->check_count)) ||
      !(self->sizes = read_all(sizes, sizeof(size_source), read_size_source, &self->size_count)) ||
      !(self->results = read_all(results, sizeof(result), read_result, &self->result_count)))
    Py_CLEAR(self);
  return (PyObject *)self;
}

static int launcher_traverse(launcher *self, visitproc visit, void *arg) {
  Py_VISIT(self->description);
  Py_VISIT((PyObject *)Py_TYPE((PyObject *)self));
  return 0;
}

static void launcher_dealloc(launcher *self) {
  PyObject_GC_UnTrack(self);
  PyMem_Free(self->checks);
  PyMem_Free(self->sizes);
  PyMem_Free(self->results);
  Py_XDECREF(self->description);
  tw_free_object((PyObject *)self);
}

PyType_Spec tw_launcher_spec = {
    .name = "tilewright.runtime._native.Launcher",
    .basicsize = sizeof(launcher),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .slots = (PyType_Slot[]){{Py_tp_new, launcher_new},
                             {Py_tp_traverse, launcher_traverse},
                             {Py_tp_dealloc, launcher_dealloc},
                             {0}},
};
