/* The extension module. Its Python interface is described in _native.pyi. */

#define TW_IMPORTS_NUMPY
#include "calls.h"
#include "gpu.h"

PyObject *tw_error;
PyTypeObject *tw_library_type, *tw_launcher_type, *tw_host_program_type;

void tw_free_object(PyObject *self) {
  PyTypeObject *type = Py_TYPE(self);
  ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
  Py_DECREF((PyObject *)type);
}

static PyTypeObject *add_type(PyObject *module, PyType_Spec *spec) {
  PyTypeObject *type = (PyTypeObject *)PyType_FromSpec(spec);
  return type && PyModule_AddType(module, type) == 0 ? type : NULL;
}

static PyObject *borrow_threads(PyObject *Py_UNUSED(module), PyObject *address) {
  tw_team team = (tw_team)PyLong_AsVoidPtr(address);
  if (PyErr_Occurred()) return NULL;
  PyThreadState *state = PyEval_SaveThread();
  tw_borrow_threads(team);
  PyEval_RestoreThread(state);
  return Py_NewRef(Py_None);
}

static PyObject *cpu_quota(PyObject *Py_UNUSED(module), PyObject *root) {
  const char *path = PyBytes_AsString(root);
  if (!path) return NULL;
  int quota = tw_cpu_quota(path);
  return quota == INT_MAX ? Py_NewRef(Py_None) : PyLong_FromLong(quota);
}

static PyObject *usable_cpus(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
  return PyLong_FromLong(tw_usable_cpus());
}

static PyMethodDef functions[] = {
    {"borrow_threads", borrow_threads, METH_O, NULL},
    {"cpu_quota", cpu_quota, METH_O, NULL},
    {"open_shared_object", tw_open_shared_object, METH_O, NULL},
    {"distribution", tw_distribution, METH_VARARGS, NULL},
    {"is_met", tw_is_met, METH_VARARGS, NULL},
    {"usable_cpus", usable_cpus, METH_NOARGS, NULL},
    {0},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "tilewright.runtime._native",
    .m_doc = "Loads kernels, validates calls and runs them on a thread pool or a GPU.",
    .m_size = -1,
    .m_methods = functions,
};

PyMODINIT_FUNC PyInit__native(void) {
  import_array();
  PyObject *errors = PyImport_ImportModule("tilewright.errors");
  tw_error = errors ? PyObject_GetAttrString(errors, "Error") : NULL;
  Py_XDECREF(errors);
  PyObject *module = tw_error && tw_prepare_interrupts() ? PyModule_Create(&definition) : NULL;
  if (module && (tw_library_type = add_type(module, &tw_library_spec)) &&
      (tw_launcher_type = add_type(module, &tw_launcher_spec)) && add_type(module, &tw_dispatcher_spec) &&
      add_type(module, &tw_chain_spec) && (tw_host_program_type = add_type(module, &tw_host_program_spec)) &&
      !PyModule_AddFunctions(module, tw_dlpack_functions) && !PyModule_AddFunctions(module, tw_driver_functions) &&
      !PyModule_AddFunctions(module, tw_memory_functions))
    return module;
  Py_XDECREF(module);
  return NULL;
}
