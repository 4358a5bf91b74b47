/* Dispatcher: a callable that offers each call to its launchers, and to its Python subclass if none takes it. */

#include "native.h"

typedef struct {
  PyObject_HEAD
  /* (launchers, keywords, defaults, positional), replaced as a whole so that a running call can hold on to it */
  PyObject *routes;
} dispatcher;

enum { LAUNCHERS, KEYWORDS, DEFAULTS, POSITIONAL };

/* Puts keywords and defaults in place. False if Python would refuse the call. */
static bool arrange(PyObject *routes, PyObject *args, PyObject *keywords, PyObject **arguments, Py_ssize_t count) {
  Py_ssize_t given = PyTuple_Size(args), unused = keywords ? PyDict_Size(keywords) : 0;
  if (given > count || given > PyLong_AsSsize_t(PyTuple_GetItem(routes, POSITIONAL))) return false;
  for (Py_ssize_t n = 0; n < given; n++) arguments[n] = PyTuple_GetItem(args, n);
  for (Py_ssize_t n = given; n < count; n++) {
    PyObject *name = PyTuple_GetItem(PyTuple_GetItem(routes, KEYWORDS), n);
    if (unused && (arguments[n] = PyDict_GetItem(keywords, name)))
      unused--;
    else if (!(arguments[n] = PyDict_GetItem(PyTuple_GetItem(routes, DEFAULTS), name)))
      return false;
  }
  return !unused;
}

static PyObject *offer(PyObject *routes, PyObject *args, PyObject *keywords) {
  PyObject *launchers = PyTuple_GetItem(routes, LAUNCHERS);
  Py_ssize_t count = PyTuple_Size(PyTuple_GetItem(routes, KEYWORDS));
  PyObject *arguments[count + 1];
  if (!arrange(routes, args, keywords, arguments, count)) return NULL;
  for (Py_ssize_t n = 0; n < PyTuple_Size(launchers); n++) {
    PyObject *value = tw_launcher_try(PyTuple_GetItem(launchers, n), arguments, count);
    if (value || PyErr_Occurred()) return value;
  }
  return NULL;
}

static PyObject *dispatcher_call(dispatcher *self, PyObject *args, PyObject *keywords) {
  if (self->routes) {
    PyObject *routes = Py_NewRef(self->routes), *value = offer(routes, args, keywords);
    Py_DECREF(routes);
    if (value || PyErr_Occurred()) return value;
  }
  return PyObject_CallMethod((PyObject *)self, "_call_slowly", "ON", args, keywords ? Py_NewRef(keywords) : PyDict_New());
}

static PyObject *dispatcher_route(dispatcher *self, PyObject *routes) {
  PyObject *launchers, *keywords, *defaults;
  Py_ssize_t positional;
  if (!PyArg_ParseTuple(routes, "O!O!O!n", &PyTuple_Type, &launchers, &PyTuple_Type, &keywords, &PyDict_Type, &defaults,
                        &positional))
    return NULL;
  for (Py_ssize_t n = 0; n < PyTuple_Size(launchers); n++)
    if (!Py_IS_TYPE(PyTuple_GetItem(launchers, n), tw_launcher_type))
      return PyErr_Format(PyExc_TypeError, "expected launchers, but got %R", launchers);
  PyObject *before = self->routes;
  self->routes = Py_NewRef(routes);
  Py_XDECREF(before);
  return Py_NewRef(Py_None);
}

static int dispatcher_traverse(dispatcher *self, visitproc visit, void *arg) {
  Py_VISIT(self->routes);
  Py_VISIT((PyObject *)Py_TYPE((PyObject *)self));
  return 0;
}

static int dispatcher_clear(dispatcher *self) {
  Py_CLEAR(self->routes);
  return 0;
}

static void dispatcher_dealloc(dispatcher *self) {
  PyObject_GC_UnTrack(self);
  dispatcher_clear(self);
  tw_free_object((PyObject *)self);
}

static PyMethodDef methods[] = {{"_route", (PyCFunction)dispatcher_route, METH_VARARGS, NULL}, {0}};

PyType_Spec tw_dispatcher_spec = {
    .name = "tilewright.runtime._native.Dispatcher",
    .basicsize = sizeof(dispatcher),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
    .slots = (PyType_Slot[]){{Py_tp_new, PyType_GenericNew},
                             {Py_tp_call, dispatcher_call},
                             {Py_tp_methods, methods},
                             {Py_tp_traverse, dispatcher_traverse},
                             {Py_tp_clear, dispatcher_clear},
                             {Py_tp_dealloc, dispatcher_dealloc},
                             {0}},
};
