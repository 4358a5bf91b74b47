/* Library: a loaded kernel, with its packed arrays. It trusts its arguments. */

#include "calls.h"

#include <dlfcn.h>
#include <fenv.h>
#include <stdio.h>
#include <structmember.h>

typedef struct {
  PyObject_HEAD
  tw_entry_point kernel, pack;
  int64_t (*workspace_bytes)(const int64_t *sizes, int threads);
  int64_t (*packed_bytes)(const int64_t *sizes);
  int64_t (*block_count)(int threads); /* only if the kernel uses the heap */
  int threads, can_unwind;
  PyObject *handle, *name, *failures;
  PyObject *packed; /* an array, if the kernel packs */
  tw_callees callees;
} library;

static void *packed_address(const library *self) {
  return self->packed ? PyArray_DATA((PyArrayObject *)self->packed) : NULL;
}

/* Whether this thread rounds another way or flushes subnormals, as some libraries arrange for their own sake. */
static inline bool has_unusual_floats(void) {
#if defined(__x86_64__)
  unsigned control;
  __asm__ volatile("stmxcsr %0" : "=m"(control));
  return (control & ~0x3Fu) != 0x1F80;
#elif defined(__aarch64__)
  uint64_t control;
  __asm__ volatile("mrs %0, fpcr" : "=r"(control));
  return control != 0;
#else
  return true;
#endif
}

/* The caller computes as the workers do, or results would depend on which thread took which chunk. */
static int enter(const library *self, tw_entry_point entry, void **arguments, const int64_t *sizes, void *workspace,
                 tw_host *host) {
  tw_pool pool = {.threads = self->threads};
  tw_draw draws[self->callees.count + 1];
  tw_offer_calls(&pool, host, draws);
  fenv_t own;
  bool is_unusual = has_unusual_floats();
  if (is_unusual) {
    fegetenv(&own);
    fesetenv(FE_DFL_ENV);
  }
  int status = tw_run_kernel(entry, arguments, sizes, workspace, &pool, self->can_unwind);
  if (is_unusual) fesetenv(&own);
  return status;
}

void tw_library_raise(PyObject *self, int status) {
  if (status == TW_OUT_OF_MEMORY) PyErr_NoMemory();
  if (status == TW_WRONG_SHAPES)
    PyErr_Format(tw_error, "%U calls a function with arrays whose shapes do not agree", ((library *)self)->name);
  if (status < 0) return;
  PyObject *failure = PyTuple_GetItem(((library *)self)->failures, status - 1);
  PyObject *exception = failure ? PyObject_CallMethod(failure, "exception", NULL) : NULL;
  if (exception) PyErr_SetObject((PyObject *)Py_TYPE(exception), exception);
  Py_XDECREF(exception);
}

static bool call(library *self, tw_entry_point entry, void **arguments, Py_ssize_t count, const int64_t *sizes,
                 PyObject *const *generators) {
  tw_region workspace;
  if (!tw_borrow_workspace(&workspace, self->workspace_bytes(sizes, self->threads), self->name)) return false;
  arguments[count] = packed_address(self);
  tw_generator opened[self->callees.passed + self->callees.made + 1];
  tw_host host = {entry == self->pack ? &(tw_callees){0} : &self->callees, opened};
  int64_t block_count = self->block_count ? self->block_count(self->threads) : 0;
  tw_heap_block *blocks = arguments[count + 1] = block_count ? tw_open_heap(block_count) : NULL;
  int status = TW_INTERRUPTED;
  if (tw_open_generators(&host, generators) && (blocks || !block_count || PyErr_NoMemory())) {
    PyThreadState *state = tw_begin_call();
    status = enter(self, entry, arguments, sizes, workspace.address, &host);
    tw_end_call(state);
  }
  tw_close_generators(&host);
  tw_return_workspace(&workspace);
  if (blocks && !tw_close_heap(blocks, block_count, arguments, status ? 0 : count)) status = TW_INTERRUPTED;
  if (status) tw_library_raise((PyObject *)self, status);
  return !status;
}

bool tw_library_run(PyObject *self, void **arguments, Py_ssize_t count, const int64_t *sizes,
                    PyObject *const *generators) {
  return call((library *)self, ((library *)self)->kernel, arguments, count, sizes, generators);
}

int64_t tw_library_workspace_bytes(PyObject *object, const int64_t *sizes) {
  library *self = (library *)object;
  return self->workspace_bytes(sizes, self->threads);
}

int tw_library_enter(PyObject *object, void **arguments, Py_ssize_t count, const int64_t *sizes, void *workspace) {
  library *self = (library *)object;
  arguments[count] = packed_address(self);
  return enter(self, self->kernel, arguments, sizes, workspace, &(tw_host){&self->callees});
}

static PyObject *call_on_arrays(library *self, PyObject *args, bool packing) {
  int passed = packing ? 0 : self->callees.passed;
  PyObject *given[2 + passed];
  if (PyTuple_Size(args) != 2 + passed) return PyErr_Format(tw_error, "%U needs its generators", self->name);
  for (int n = 0; n < 2 + passed; n++) given[n] = PyTuple_GetItem(args, n);
  PyObject *arrays = given[0], *numbers = given[1];
  if (!PyTuple_Check(arrays) || !PyTuple_Check(numbers)) return PyErr_Format(PyExc_TypeError, "expected two tuples");
  Py_ssize_t count = PyTuple_Size(arrays);
  void *arguments[count + 2];
  int64_t sizes[PyTuple_Size(numbers) + 1];
  if (!tw_read_sizes(numbers, sizes)) return NULL;
  for (Py_ssize_t n = 0; n < count; n++) {
    PyObject *array = PyTuple_GetItem(arrays, n);
    arguments[n] = PyArray_Check(array) ? PyArray_DATA((PyArrayObject *)array) : NULL;
  }
  if (packing) {
    Py_CLEAR(self->packed);
    if (!(self->packed = tw_new_bytes(self->packed_bytes(sizes), self->name))) return NULL;
  }
  if (!call(self, packing ? self->pack : self->kernel, arguments, count, sizes, given + 2)) return NULL;
  if (!self->block_count) return Py_NewRef(Py_None);
  PyObject *after = PyTuple_New(count);
  for (Py_ssize_t n = 0; n < count; n++) {
    PyObject *array = PyTuple_GetItem(arrays, n);
    array = arguments[n] && !PyArray_Check(array) ? arguments[n] : Py_NewRef(array);
    if (after) PyTuple_SetItem(after, n, array);
  }
  return after;
}

static PyObject *library_run(library *self, PyObject *args) { return call_on_arrays(self, args, false); }

static PyObject *library_pack(library *self, PyObject *args) {
  return self->pack && self->packed_bytes ? call_on_arrays(self, args, true) : Py_NewRef(Py_None);
}

static PyObject *library_workspace_bytes(library *self, PyObject *args) {
  PyObject *numbers;
  if (!PyArg_ParseTuple(args, "O!", &PyTuple_Type, &numbers)) return NULL;
  int64_t sizes[PyTuple_Size(numbers) + 1];
  return tw_read_sizes(numbers, sizes) ? PyLong_FromLongLong(self->workspace_bytes(sizes, self->threads)) : NULL;
}

static void *find_symbol(library *self, const char *prefix, const char *name) {
  char symbol[64];
  snprintf(symbol, sizeof symbol, "%s%s", prefix, name);
  return dlsym(PyCapsule_GetPointer(self->handle, NULL), symbol);
}

static bool find_entry_points(library *self, const char *prefix) {
  self->pack = (tw_entry_point)find_symbol(self, prefix, "pack");
  self->block_count = (int64_t(*)(int))find_symbol(self, prefix, "block_count");
  self->packed_bytes = (int64_t(*)(const int64_t *))find_symbol(self, prefix, "packed");
  if ((self->kernel = (tw_entry_point)find_symbol(self, prefix, "kernel")) &&
      (self->workspace_bytes = (int64_t(*)(const int64_t *, int))find_symbol(self, prefix, "workspace")))
    return true;
  PyErr_Format(PyExc_OSError, "%s", dlerror());
  return false;
}

static void close_handle(PyObject *handle) { dlclose(PyCapsule_GetPointer(handle, NULL)); }

/* Keeps the GIL, so that no other Python thread forks while the loader's lock is held. */
PyObject *tw_open_shared_object(PyObject *Py_UNUSED(module), PyObject *path) {
  const char *text = PyBytes_AsString(path);
  if (!text) return NULL;
  void *handle = dlopen(text, RTLD_NOW | RTLD_LOCAL);
  return handle ? PyCapsule_New(handle, NULL, close_handle) : PyErr_Format(PyExc_OSError, "%s", dlerror());
}

static PyObject *library_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
  PyObject *handle, *name, *failures, *callees;
  const char *prefix;
  int threads, can_unwind;
  if (!PyArg_ParseTuple(args, "OsUO!ipO", &handle, &prefix, &name, &PyTuple_Type, &failures, &threads, &can_unwind,
                        &callees))
    return NULL;
  library *self = (library *)PyType_GenericAlloc(type, 0);
  if (!self) return NULL;
  self->handle = Py_NewRef(handle);
  self->name = Py_NewRef(name);
  self->failures = Py_NewRef(failures);
  self->threads = threads;
  self->can_unwind = can_unwind;
  if (!find_entry_points(self, prefix) || !tw_read_callees(callees, &self->callees)) Py_CLEAR(self);
  return (PyObject *)self;
}

static void library_dealloc(library *self) {
  Py_XDECREF(self->handle);
  Py_XDECREF(self->packed);
  /* This may have been the only kernel that needed a large one. */
  tw_drop_idle_workspaces();
  Py_XDECREF(self->name);
  Py_XDECREF(self->failures);
  tw_free_callees(&self->callees);
  tw_free_object((PyObject *)self);
}

static PyMethodDef methods[] = {
    {"run", (PyCFunction)library_run, METH_VARARGS, NULL},
    {"pack", (PyCFunction)library_pack, METH_VARARGS, NULL},
    {"workspace_bytes", (PyCFunction)library_workspace_bytes, METH_VARARGS, NULL},
    {0},
};

static PyMemberDef members[] = {{"packed", T_OBJECT_EX, offsetof(library, packed), 0, NULL}, {0}};

PyType_Spec tw_library_spec = {
    .name = "tilewright.runtime._native.Library",
    .basicsize = sizeof(library),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .slots = (PyType_Slot[]){{Py_tp_new, library_new},
                             {Py_tp_dealloc, library_dealloc},
                             {Py_tp_methods, methods},
                             {Py_tp_members, members},
                             {0}},
};
