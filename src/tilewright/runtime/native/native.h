/* What the files of the extension share. Everything declared here needs the GIL, unless it says otherwise. */
#ifndef TW_NATIVE_H
#define TW_NATIVE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL tw_numpy_api
#ifndef TW_IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>
#include <stdbool.h>
#include <stdint.h>

#include "pool.h"

/* module.c */

extern PyObject *tw_error; /* tilewright.Error */
extern PyTypeObject *tw_library_type, *tw_launcher_type;

/* The last step of every tp_dealloc. */
void tw_free_object(PyObject *self);

/* memory.c: a region is page-aligned, and has no address if it is empty. */

typedef struct {
  void *address;
  size_t bytes;
} tw_region;

/* These two raise, naming the `kernel`, if there is no such memory. The first returns an array of zeros. */
PyObject *tw_new_bytes(int64_t bytes, PyObject *kernel);
bool tw_borrow_workspace(tw_region *region, int64_t bytes, PyObject *kernel);
void tw_unmap_region(tw_region *region);
void tw_return_workspace(tw_region *region);
void tw_drop_idle_workspaces(void);

extern PyMethodDef tw_memory_functions[];

/* interrupts.c */

typedef int (*tw_entry_point)(void **arguments, const int64_t *sizes, void *workspace, tw_pool *pool);

/* The statuses with which the host stops a kernel. With the first, Python code has raised and the exception is set. */
enum { TW_INTERRUPTED = -1, TW_OUT_OF_MEMORY = -2, TW_WRONG_SHAPES = -3 };

bool tw_prepare_interrupts(void);

/* These two release the GIL and take it again. Kernels run between them. */
PyThreadState *tw_begin_call(void);
void tw_end_call(PyThreadState *state);

/* Needs no GIL. Unless the kernel `can_unwind` at any instruction, it stops only between the chunks of its loops. */
int tw_run_kernel(tw_entry_point entry, void **arguments, const int64_t *sizes, void *workspace, tw_pool *pool,
                  bool can_unwind);

/* Between these two, no signal makes the thread jump out of its kernel, so it may take locks. They need no GIL. The
   second returns false if the kernel has to stop. */
typedef void *tw_guard;
tw_guard tw_hold_interrupts(void);
bool tw_allow_interrupts(tw_guard guard);

/* heap.c */

/* Kernels see the first three members. The count of bytes is a double, so that no product of extents overflows. */
typedef struct tw_heap_block {
  char *address;
  double bytes;
  int (*grow)(struct tw_heap_block *, double bytes, int failure);
  char *allocation;
} tw_heap_block;

tw_heap_block *tw_open_heap(int64_t count);
/* Frees the blocks, except that each one in use among the first `kept` becomes an array of bytes in `arguments`. */
bool tw_close_heap(tw_heap_block *blocks, int64_t count, void **arguments, Py_ssize_t kept);
/* Returns the view that a `Result` describes. If the holder lacks its elements, nothing has written them. */
PyObject *tw_view(PyObject *holder, PyObject *dtype, PyArrayObject *geometry);

/* library.c */

extern PyType_Spec tw_library_spec;

PyObject *tw_open_shared_object(PyObject *module, PyObject *path);

/* Runs the kernel on `count` arguments, without the GIL; `arguments` has room for two more. False if it raised.
   A result on the heap is passed as NULL, and is replaced by a new reference to its bytes if it has any. */
bool tw_library_run(PyObject *library, void **arguments, Py_ssize_t count, const int64_t *sizes,
                    PyObject *const *generators);

/* The same in steps, of which the first two need no GIL. The second follows `tw_begin_call`, and returns the status. */
int64_t tw_library_workspace_bytes(PyObject *library, const int64_t *sizes);
int tw_library_enter(PyObject *library, void **arguments, Py_ssize_t count, const int64_t *sizes, void *workspace);
void tw_library_raise(PyObject *library, int status);

/* chain.c */

extern PyType_Spec tw_chain_spec;

/* Returns a monotonic time in seconds. Needs no GIL. */
double tw_now(void);

/* geometry.c: the formulas are made by runtime/formulas.py. */

/* Reads a sequence of formulas over some variables. */
typedef struct {
  const int64_t *next, *variables;
  bool overflowed;
} tw_formulas;

int64_t tw_evaluate(tw_formulas *formulas);
bool tw_read_sizes(PyObject *tuple, int64_t *sizes);
PyObject *tw_is_met(PyObject *module, PyObject *args);

/* The addresses from an array's first byte up to its last. */
typedef struct {
  uintptr_t start, stop;
} tw_span;

/* Whether the array has the rank, and then for each axis the extent and the stride in bytes, that come next. */
bool tw_has_geometry(PyArrayObject *array, tw_formulas *formulas);
tw_span tw_span_of(PyArrayObject *array);
/* True for every view that overlaps itself, and for some that do not. */
bool tw_may_overlap_itself(PyArrayObject *array);

/* launcher.c */

extern PyType_Spec tw_launcher_spec;

/* Runs the kernel if a quick look shows that the arguments suit it. Otherwise returns NULL and raises nothing. */
PyObject *tw_launcher_try(PyObject *launcher, PyObject *const *arguments, Py_ssize_t count);

/* dispatcher.c */

extern PyType_Spec tw_dispatcher_spec;

#endif
