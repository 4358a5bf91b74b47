/* Arrays on a GPU, through DLPack. runtime/cuda/device_arrays.py says what is particular to each library. */

#include "gpu.h"

/* The structures of DLPack 1, as far as they are used. */

typedef struct {
  char *data;
  int32_t device, ordinal, rank;
  uint8_t kind, bits;
  uint16_t lanes;
  int64_t *shape, *strides;
  uint64_t offset;
} tensor;

typedef struct {
  uint32_t major, minor;
  void *manager[2];
  uint64_t flags;
  tensor tensor;
} versioned_tensor;

typedef struct {
  uint32_t major, minor;
  void *unused[4];
  int (*describe)(PyObject *value, tensor *result);
  int (*current_stream)(int32_t device, int32_t ordinal, uint64_t *stream);
} exchange_api;

enum { HOST = 1, CUDA = 2, CUDA_MANAGED = 13, READ_ONLY = 1 };

/* The fields of a `Producer`. */
enum { EXCHANGE_API, LOCATE, CHECK, EMPTY, MARK_CHANGED };

static PyObject *producer_of, *dtype_of, *exported;

/* Returns a field that the cache of `producer_of` keeps alive. */
static PyObject *field_of(PyObject *value, int field) {
  PyObject *producer = PyObject_CallFunctionObjArgs(producer_of, (PyObject *)Py_TYPE(value), NULL);
  PyObject *found = producer ? PyTuple_GetItem(producer, field) : NULL;
  Py_XDECREF(producer);
  return found;
}

/* Calls one of a producer's functions, if it has that. */
static bool notify(PyObject *value, int field) {
  PyObject *function = field_of(value, field);
  if (!function || function == Py_None) return function;
  PyObject *result = PyObject_CallFunctionObjArgs(function, value, NULL);
  Py_XDECREF(result);
  return result;
}

/* Takes in an array whose library works in the stream `own`, which is zero if it is not known. */
static bool join(tw_stream *stream, PyObject *value, int ordinal, uint64_t own) {
  if (!stream->owner) *stream = (tw_stream){value, ordinal, own ? own : TW_LEGACY_STREAM, stream->waits};
  stream->waits |= own != stream->handle;
  if (ordinal == stream->ordinal) return true;
  PyErr_Format(tw_error, "the arrays of one call must share a GPU, but it has some on GPU %d and some on GPU %d",
               stream->ordinal, ordinal);
  return false;
}

/* Asks for a capsule, whereupon the library makes the stream wait for its own work on the array. */
static PyObject *read_capsule(PyObject *value, const tw_stream *stream, tensor *result, bool *is_writable) {
  PyObject *capsule = PyObject_CallFunction(exported, "OK", value, (unsigned long long)stream->handle);
  if (!capsule) return NULL;
  if (PyCapsule_IsValid(capsule, "dltensor_versioned")) {
    const versioned_tensor *versioned = PyCapsule_GetPointer(capsule, "dltensor_versioned");
    if (versioned->major == 1) {
      *result = versioned->tensor;
      *is_writable = !(versioned->flags & READ_ONLY);
      return capsule;
    }
  } else if (PyCapsule_IsValid(capsule, "dltensor")) {
    *result = *(tensor *)PyCapsule_GetPointer(capsule, "dltensor");
    return capsule;
  }
  Py_DECREF(capsule);
  return PyErr_Format(PyExc_BufferError, "its __dlpack__ method gives no tensor of DLPack 1");
}

/* Describes an array on a GPU, and returns what keeps the description valid. For any other value it returns None. */
static PyObject *describe(PyObject *value, tw_stream *stream, tensor *result, bool *is_writable) {
  PyObject *table = field_of(value, EXCHANGE_API);
  if (!table) return NULL;
  const exchange_api *api = table == Py_None ? NULL : PyCapsule_GetPointer(table, "dlpack_exchange_api");
  if (PyErr_Occurred()) return NULL;
  *is_writable = true;
  if (api && api->major == 1 && api->describe) {
    uint64_t own = 0;
    if (api->describe(value, result)) return NULL;
    if (result->device != CUDA && result->device != CUDA_MANAGED) return Py_NewRef(Py_None);
    if (api->current_stream(result->device, result->ordinal, &own)) return NULL;
    own = own ? own : TW_LEGACY_STREAM;
    if (!join(stream, value, result->ordinal, own)) return NULL;
    return own == stream->handle ? Py_NewRef(value) : read_capsule(value, stream, result, is_writable);
  }
  PyObject *locate = field_of(value, LOCATE), *place = locate ? PyObject_CallFunctionObjArgs(locate, value, NULL) : NULL;
  if (!place || place == Py_None) return place;
  int ordinal;
  unsigned long long own;
  bool joined = PyArg_ParseTuple(place, "iK", &ordinal, &own) && join(stream, value, ordinal, own);
  Py_DECREF(place);
  return joined ? read_capsule(value, stream, result, is_writable) : NULL;
}

static PyObject *view_of(const tensor *source, bool is_writable) {
  if (source->rank > NPY_MAXDIMS) return PyErr_Format(PyExc_BufferError, "it has too many axes");
  npy_intp strides[NPY_MAXDIMS];
  bool is_empty = false;
  for (int axis = 0; axis < source->rank; axis++) {
    is_empty |= !source->shape[axis];
    if (source->strides) strides[axis] = source->strides[axis] * (source->bits / 8);
  }
  if (!source->data && !is_empty) return PyErr_Format(PyExc_BufferError, "it has no memory of its own");
  PyObject *dtype = PyObject_CallFunction(dtype_of, "iii", source->kind, source->bits, source->lanes);
  if (!dtype) return NULL;
  /* For a null pointer, NumPy would allocate. */
  void *address = source->data ? source->data + source->offset : (void *)256;
  return PyArray_NewFromDescr(&PyArray_Type, (PyArray_Descr *)dtype, source->rank, (npy_intp *)source->shape,
                              source->strides ? strides : NULL, address, is_writable ? NPY_ARRAY_WRITEABLE : 0, NULL);
}

PyObject *tw_device_view(PyObject *value, tw_stream *stream) {
  tensor found;
  bool is_writable;
  PyObject *keeper = describe(value, stream, &found, &is_writable);
  if (!keeper || keeper == Py_None) return keeper;
  PyObject *view = view_of(&found, is_writable);
  if (!view)
    Py_DECREF(keeper);
  else if (PyArray_SetBaseObject((PyArrayObject *)view, keeper) || !notify(value, CHECK))
    Py_CLEAR(view);
  return view;
}

PyObject *tw_locate(PyObject *value, tw_stream *stream, tw_argument *argument) {
  *argument = (tw_argument){PyArray_Check(value) ? PyArray_DATA((PyArrayObject *)value) : NULL, NULL};
  if (PyArray_Check(value) || value == Py_None) return Py_NewRef(value);
  tensor found = {0};
  bool is_writable;
  PyObject *keeper = describe(value, stream, &found, &is_writable);
  if (keeper == Py_None && found.device != HOST) {
    Py_DECREF(keeper);
    return PyErr_Format(tw_error, "expected an array on a GPU, but got one of type %R", (PyObject *)Py_TYPE(value));
  }
  if (keeper) *argument = (tw_argument){(void *)(TW_AT(found.data) + found.offset), keeper == Py_None ? NULL : value};
  return keeper;
}

PyObject *tw_empty_like_owner(const tw_stream *stream, int rank, const npy_intp *shape, PyObject *dtype) {
  PyObject *empty = field_of(stream->owner, EMPTY);
  PyObject *extents = empty ? PyArray_IntTupleFromIntp(rank, shape) : NULL;
  PyObject *array = extents ? PyObject_CallFunctionObjArgs(empty, stream->owner, extents, dtype, NULL) : NULL;
  Py_XDECREF(extents);
  return array;
}

bool tw_mark_changed(PyObject *owner) { return notify(owner, MARK_CHANGED); }

static PyObject *device_view(PyObject *Py_UNUSED(module), PyObject *value) {
  return tw_device_view(value, &(tw_stream){0});
}

static PyObject *use_producers(PyObject *Py_UNUSED(module), PyObject *args) {
  if (!PyArg_ParseTuple(args, "OOO", &producer_of, &dtype_of, &exported)) return NULL;
  Py_INCREF(args);
  return Py_NewRef(Py_None);
}

PyMethodDef tw_dlpack_functions[] = {
    {"device_view", device_view, METH_O, NULL},
    {"use_producers", use_producers, METH_VARARGS, NULL},
    {0},
};
