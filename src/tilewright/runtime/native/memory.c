/* Memory for weights and workspaces. Workspaces are kept between calls, so that a call faults no pages in. */

#include "native.h"

#include <sys/mman.h>

enum {
  HUGE_PAGE = 2 << 20,
  LARGEST_PAGE = 64 << 10,
  LARGE_WORKSPACE = 128 << 10,
  MAX_IDLE = 64,
};

static tw_region idle[MAX_IDLE];
static int idle_count;

static size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

static char *map(size_t bytes) {
  void *address = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
  return address == MAP_FAILED ? NULL : address;
}

static void prefer_huge_pages(void *address, size_t bytes) {
#ifdef MADV_HUGEPAGE
  madvise(address, bytes, MADV_HUGEPAGE);
#endif
}

/* The system uses huge pages only at aligned addresses. */
static char *map_huge(size_t bytes) {
  char *start = map(bytes + HUGE_PAGE);
  if (!start) return NULL;
  size_t lead = round_up((uintptr_t)start, HUGE_PAGE) - (uintptr_t)start;
  if (lead) munmap(start, lead);
  munmap(start + lead + bytes, HUGE_PAGE - lead);
  prefer_huge_pages(start + lead, bytes);
  return start + lead;
}

static bool map_region(tw_region *region, int64_t bytes, PyObject *kernel) {
  *region = (tw_region){NULL, 0};
  if (bytes == 0) return true;
  if (bytes < 0) {
    PyErr_Format(tw_error, "%U needs more working memory than can be addressed", kernel);
    return false;
  }
  bool huge = bytes >= HUGE_PAGE / 2;
  size_t length = huge ? round_up((size_t)bytes, bytes < HUGE_PAGE ? HUGE_PAGE : LARGEST_PAGE) : (size_t)bytes;
  char *address = huge ? map_huge(length) : map(length);
  if (!address) {
    PyErr_Format(tw_error, "cannot allocate the %lld bytes of working memory that %U needs", (long long)bytes, kernel);
    return false;
  }
  *region = (tw_region){address, length};
  return true;
}

void tw_unmap_region(tw_region *region) {
  if (region->address) munmap(region->address, region->bytes);
  *region = (tw_region){NULL, 0};
}

/* Arrays */

static const char IN_FILE[] = "a mapped file";

static tw_region region_of(PyObject *owner) {
  return (tw_region){PyCapsule_GetPointer(owner, PyCapsule_GetName(owner)), (size_t)PyCapsule_GetContext(owner)};
}

static void free_region(PyObject *owner) {
  tw_region region = region_of(owner);
  tw_unmap_region(&region);
}

/* Returns an array of the first `bytes` of a region, which it takes over. */
static PyObject *array_in(tw_region region, npy_intp bytes, const char *kind) {
  PyObject *owner = PyCapsule_New(region.address, kind, free_region);
  if (!owner) {
    tw_unmap_region(&region);
    return NULL;
  }
  PyCapsule_SetContext(owner, (void *)region.bytes);
  int flags = kind == IN_FILE ? NPY_ARRAY_CARRAY_RO : NPY_ARRAY_CARRAY;
  PyObject *array = PyArray_New(&PyArray_Type, 1, &bytes, NPY_UINT8, NULL, region.address, 0, flags, NULL);
  if (!array)
    Py_DECREF(owner);
  else if (PyArray_SetBaseObject((PyArrayObject *)array, owner))
    Py_CLEAR(array);
  return array;
}

PyObject *tw_new_bytes(int64_t bytes, PyObject *kernel) {
  tw_region region;
  return map_region(&region, bytes ? bytes : 1, kernel) ? array_in(region, bytes, NULL) : NULL;
}

/* Python's own mmap would keep a descriptor open for each file. */
static PyObject *map_file(PyObject *Py_UNUSED(module), PyObject *args) {
  int descriptor;
  Py_ssize_t bytes;
  if (!PyArg_ParseTuple(args, "in", &descriptor, &bytes)) return NULL;
  tw_region region = {mmap(NULL, (size_t)bytes, PROT_READ, MAP_SHARED, descriptor, 0), (size_t)bytes};
  if (region.address == MAP_FAILED) return PyErr_SetFromErrno(PyExc_OSError);
  prefer_huge_pages(region.address, region.bytes);
  return array_in(region, bytes, IN_FILE);
}

static PyObject *drop_pages(PyObject *Py_UNUSED(module), PyObject *owner) {
  while (owner && PyArray_Check(owner)) owner = PyArray_BASE((PyArrayObject *)owner);
  if (PyCapsule_IsValid(owner, IN_FILE)) madvise(region_of(owner).address, region_of(owner).bytes, MADV_DONTNEED);
  return Py_NewRef(Py_None);
}

PyMethodDef tw_memory_functions[] = {
    {"map_file", map_file, METH_VARARGS, NULL},
    {"drop_pages", drop_pages, METH_O, NULL},
    {0},
};

/* Workspaces */

/* A packed panel on one huge page is spread evenly over the sets of a physically indexed cache. */
static int64_t workspace_size(int64_t bytes) {
  if (bytes < 0 || bytes > HUGE_PAGE) return bytes;
  return bytes > LARGE_WORKSPACE ? HUGE_PAGE : LARGE_WORKSPACE;
}

/* The workspace that was returned last is the likeliest to be in the caches still. */
bool tw_borrow_workspace(tw_region *region, int64_t bytes, PyObject *kernel) {
  if (bytes <= 0) return map_region(region, bytes, kernel);
  if (idle_count) {
    *region = idle[--idle_count];
    if (region->bytes >= (size_t)bytes) return true;
    tw_unmap_region(region);
  }
  return map_region(region, workspace_size(bytes), kernel);
}

void tw_return_workspace(tw_region *region) {
  if (region->address && idle_count < MAX_IDLE)
    idle[idle_count++] = *region;
  else
    tw_unmap_region(region);
}

void tw_drop_idle_workspaces(void) {
  while (idle_count) tw_unmap_region(&idle[--idle_count]);
}
