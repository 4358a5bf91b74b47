/* The heap of one call, for the arrays whose sizes depend on data. lower/heap.py decides what lies there.

   A kernel only asks for a block to grow. Whatever way it ends, all its blocks are freed here, or become results. */

#include "native.h"

#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { ALIGNMENT = 64, LEAST_BYTES = 896, PAGE = 4 << 10, HUGE_PAGES_FROM = 4 << 20 };

static char *aligned(char *address, uintptr_t unit) { return address + -(uintptr_t)address % unit; }

static bool reallocate(tw_heap_block *block, size_t bytes) {
  ptrdiff_t lead = block->address - block->allocation;
  char *allocation = realloc(block->allocation, bytes + ALIGNMENT);
  if (!allocation) return false;
  char *address = aligned(allocation, ALIGNMENT);
  if (address != allocation + lead) memmove(address, allocation + lead, (size_t)block->bytes);
#ifdef MADV_HUGEPAGE
  if (bytes >= HUGE_PAGES_FROM) madvise(allocation - (uintptr_t)allocation % PAGE, bytes + PAGE, MADV_HUGEPAGE);
#endif
  *block = (tw_heap_block){address, (double)bytes, block->grow, allocation};
  return true;
}

/* At least doubles a block, so that appending takes constant time on average. Returns a kernel's status. */
static int grow(tw_heap_block *block, double bytes, int failure) {
  if (bytes > 0x1p47) return failure;
  double wanted = 2 * block->bytes < LEAST_BYTES ? LEAST_BYTES : 2 * block->bytes;
  tw_guard guard = tw_hold_interrupts();
  bool has_grown = (wanted > bytes && reallocate(block, (size_t)wanted)) || reallocate(block, (size_t)bytes);
  return !tw_allow_interrupts(guard) ? TW_INTERRUPTED : has_grown ? 0 : failure;
}

tw_heap_block *tw_open_heap(int64_t count) {
  tw_heap_block *blocks = malloc((size_t)count * sizeof *blocks);
  for (int64_t n = 0; blocks && n < count; n++) blocks[n] = (tw_heap_block){.grow = grow};
  return blocks;
}

static void free_allocation(PyObject *owner) { free(PyCapsule_GetPointer(owner, NULL)); }

/* Returns an array of a block's bytes, which takes them over. */
static PyObject *array_of(tw_heap_block *block) {
  PyObject *owner = PyCapsule_New(block->allocation, NULL, free_allocation);
  if (!owner) return NULL;
  block->allocation = NULL;
  npy_intp bytes = (npy_intp)block->bytes;
  PyObject *array = PyArray_New(&PyArray_Type, 1, &bytes, NPY_UINT8, NULL, block->address, 0, NPY_ARRAY_CARRAY, NULL);
  if (!array)
    Py_DECREF(owner);
  else if (PyArray_SetBaseObject((PyArrayObject *)array, owner))
    Py_CLEAR(array);
  return array;
}

bool tw_close_heap(tw_heap_block *blocks, int64_t count, void **arguments, Py_ssize_t kept) {
  bool is_complete = true;
  for (int64_t n = 0; n < count; n++) {
    if (n < kept && blocks[n].allocation && !(arguments[n] = array_of(&blocks[n]))) is_complete = false;
    free(blocks[n].allocation);
  }
  for (int64_t n = 0; !is_complete && n < kept && n < count; n++)
    if (blocks[n].address) Py_XDECREF((PyObject *)arguments[n]);
  free(blocks);
  return is_complete;
}

PyObject *tw_view(PyObject *holder, PyObject *dtype, PyArrayObject *geometry) {
  const int64_t *given = PyArray_DATA(geometry);
  int rank = (int)(PyArray_SIZE(geometry) - 2) / 2;
  const npy_intp *shape = (const npy_intp *)given + 2, *strides = shape + rank;
  PyArrayObject *whole = (PyArrayObject *)holder;
  if (holder && holder != Py_None) {
    int flags = given[0] && PyArray_ISWRITEABLE(whole) ? NPY_ARRAY_WRITEABLE : 0;
    PyArrayObject *view = (PyArrayObject *)PyArray_NewFromDescr(&PyArray_Type, (PyArray_Descr *)Py_NewRef(dtype), rank,
                                                                shape, strides, PyArray_BYTES(whole) + given[1], flags, NULL);
    if (!view || PyArray_SetBaseObject(view, Py_NewRef(holder))) {
      Py_XDECREF((PyObject *)view);
      return NULL;
    }
    tw_span own = tw_span_of(view), room = tw_span_of(whole);
    if (PyArray_SIZE(view) && room.start <= own.start && own.stop <= room.stop) return (PyObject *)view;
    Py_DECREF((PyObject *)view);
  }
  return PyArray_Empty(rank, shape, (PyArray_Descr *)Py_NewRef(dtype), 0);
}
