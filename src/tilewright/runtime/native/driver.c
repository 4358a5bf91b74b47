/* Calls of CUDA's driver, or of the simulator in its place: contexts, memory, copies and tensor maps. */

#include "gpu.h"

#include <string.h>

#define NAME(name) #name,
static const char *const names[] = {TW_ENTRY_POINTS(NAME)};

enum { ALIGNMENT = 256, HOST_MEMORY = 1, DEVICE_MEMORY = 2, PROMOTE_128_BYTES = 2 };

/* A stream keeps a block of up to this size between calls. A larger one goes back to the pool. */
#define MAX_IDLE_BYTES (UINT64_C(32) << 20)

/* Calls */

void tw_release_gil(tw_queue *queue) {
  if (queue->context->native[cuLaunchKernel]) queue->released = PyEval_SaveThread();
}

bool tw_acquire_gil(tw_queue *queue, bool succeeded) {
  if (queue->released) PyEval_RestoreThread(queue->released);
  queue->released = NULL;
  return succeeded;
}

static int call_python(PyObject *function, const uint64_t *words, size_t count) {
  PyObject *args = PyTuple_New((Py_ssize_t)count);
  for (size_t n = 0; args && n < count; n++) {
    PyObject *word = PyLong_FromUnsignedLongLong(words[n]);
    if (!word || PyTuple_SetItem(args, (Py_ssize_t)n, word)) Py_CLEAR(args);
  }
  PyObject *result = args ? PyObject_CallObject(function, args) : NULL;
  int status = !result ? -1 : result == Py_None ? 0 : (int)PyLong_AsLong(result);
  Py_XDECREF(args);
  Py_XDECREF(result);
  return status;
}

/* On Linux each integer argument has a register or a word of the stack, and a callee ignores those it lacks. */
bool tw_call(tw_queue *queue, tw_entry entry, const uint64_t *w, size_t count) {
  typedef uint64_t word;
  int (*native)(word, word, word, word, word, word, word, word, word, word, word, word, word, word, word) =
      queue->context->native[entry];
  int status = native ? native(w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7], w[8], w[9], w[10], w[11], w[12], w[13], w[14])
                      : call_python(queue->context->python[entry], w, count);
  if (!status) return true;
  tw_acquire_gil(queue, false);
  if (!PyErr_Occurred()) Py_XDECREF(PyObject_CallFunction(queue->context->check, "si", names[entry], status));
  return false;
}

static bool can_reach_host(const tw_queue *queue) {
  if (queue->is_captured)
    PyErr_SetString(tw_error, "a CUDA graph cannot capture this call, since it has to wait for the GPU. That is so if "
                              "an array or a result is on the host, a run-time check can fail, or control flow depends "
                              "on an array's elements.");
  return !queue->is_captured;
}

bool tw_wait(tw_queue *queue) {
  if (!can_reach_host(queue)) return false;
  tw_release_gil(queue);
  return tw_acquire_gil(queue, TW_CALL(queue, cuStreamSynchronize, queue->stream));
}

/* Contexts and memory */

bool tw_open_queue(tw_queue *queue, tw_context *context, uint64_t stream) {
  *queue = (tw_queue){context, stream};
  uint64_t current = 0;
  int capture = 0;
  if (!TW_CALL(queue, cuCtxGetCurrent, TW_AT(&current))) return false;
  if (current != context->handle && !(queue->is_pushed = TW_CALL(queue, cuCtxPushCurrent_v2, context->handle))) return false;
  bool succeeded = TW_CALL(queue, cuStreamIsCapturing, stream, TW_AT(&capture));
  queue->is_captured = capture;
  return succeeded;
}

/* A call has its block to itself, since another thread's launches in the same stream may come between its own.
   A captured call's memory belongs to the graph. */
static bool take_block(tw_queue *queue, uint64_t bytes) {
  tw_block *block = &queue->block, *idle = queue->context->idle;
  if (!queue->is_captured) {
    if (!TW_CALL(queue, cuStreamGetId, queue->stream, TW_AT(&block->stream_id))) return false;
    for (int n = 0; n < TW_IDLE_BLOCKS && !block->address && bytes <= MAX_IDLE_BYTES; n++) {
      if (!idle[n].address || idle[n].stream_id != block->stream_id) continue;
      *block = idle[n];
      idle[n].address = 0;
    }
    if (block->bytes >= bytes) return true;
    if (block->address && !TW_CALL(queue, cuMemFreeAsync, block->address, queue->stream)) return false;
  }
  *block = (tw_block){block->stream_id, 0, bytes};
  return TW_CALL(queue, cuMemAllocFromPoolAsync, TW_AT(&block->address), bytes, queue->context->pool, queue->stream);
}

static bool return_block(tw_queue *queue) {
  tw_block *idle = queue->context->idle;
  if (!queue->block.address) return true;
  for (int n = 0; n < TW_IDLE_BLOCKS && !queue->is_captured && queue->block.bytes <= MAX_IDLE_BYTES; n++) {
    if (idle[n].address) continue;
    idle[n] = queue->block;
    return true;
  }
  return TW_CALL(queue, cuMemFreeAsync, queue->block.address, queue->stream);
}

/* The simulator gets each array by itself so that it can check bounds. */
bool tw_allocate(tw_queue *queue, const tw_allocation *allocations, int count) {
  const tw_allocation *each, *end = allocations + count;
  if (queue->context->is_simulated) {
    for (each = allocations; each < end; each++)
      if (!TW_CALL(queue, cuMemAllocFromPoolAsync, TW_AT(each->address), each->bytes, 0, queue->stream))
        return false;
    return true;
  }
  int64_t bytes = 0;
  for (each = allocations; each < end; each++) {
    *each->address = bytes;
    if (__builtin_add_overflow(bytes, (each->bytes | (ALIGNMENT - 1)) + UINT64_C(1), &bytes)) return PyErr_NoMemory();
  }
  if (count && !take_block(queue, (uint64_t)bytes)) return false;
  for (each = allocations; each < end; each++) *each->address += (int64_t)queue->block.address;
  return true;
}

static void keep_first_error(PyObject **error) {
  if (error[0])
    PyErr_Clear();
  else
    PyErr_Fetch(&error[0], &error[1], &error[2]);
}

bool tw_close_queue(tw_queue *queue, const tw_allocation *allocations, int count, const uint64_t *others,
                    size_t other_count, bool waits) {
  PyObject *error[3] = {0};
  uint64_t popped;
  keep_first_error(error);
  for (int n = 0; n < count && queue->context->is_simulated; n++)
    if (*allocations[n].address && !TW_CALL(queue, cuMemFreeAsync, *allocations[n].address, queue->stream))
      keep_first_error(error);
  for (size_t n = 0; n < other_count; n++)
    if (!TW_CALL(queue, cuMemFreeAsync, others[n], queue->stream)) keep_first_error(error);
  if (!return_block(queue)) keep_first_error(error);
  if (waits && !tw_wait(queue)) keep_first_error(error);
  if (queue->is_pushed && !TW_CALL(queue, cuCtxPopCurrent_v2, TW_AT(&popped))) keep_first_error(error);
  PyErr_Restore(error[0], error[1], error[2]);
  return !error[0];
}

/* Copies */

/* One half of a CUDA_MEMCPY2D. The driver reads the address that goes with the memory's type. */
typedef struct {
  uint64_t x, y, memory, host, device, array, pitch;
} copy_side;

bool tw_copy(tw_queue *queue, tw_direction direction, uint64_t target, uint64_t source, const tw_strided_copy *copy) {
  static const tw_entry entries[] = {cuMemcpyHtoDAsync_v2, cuMemcpyDtoHAsync_v2, cuMemcpyDtoDAsync_v2};
  if (direction != TW_ON_DEVICE && !can_reach_host(queue)) return false;
  target += copy->start;
  source += copy->start;
  struct {
    copy_side source, target;
    uint64_t width, height;
  } request = {
      {0, 0, direction == TW_TO_DEVICE ? HOST_MEMORY : DEVICE_MEMORY, source, source, 0, copy->pitch},
      {0, 0, direction == TW_TO_HOST ? HOST_MEMORY : DEVICE_MEMORY, target, target, 0, copy->pitch},
      copy->width,
      copy->height,
  };
  tw_release_gil(queue);
  bool succeeded = copy->height == 1 ? TW_CALL(queue, entries[direction], target, source, copy->width, queue->stream)
                                     : TW_CALL(queue, cuMemcpy2DAsync_v2, TW_AT(&request), queue->stream);
  return tw_acquire_gil(queue, succeeded);
}

/* Tensor maps */

/* The driver refuses an empty array. No kernel uses the map of one, so that is left zero. */
bool tw_encode(tw_queue *queue, tw_formulas *formulas, uint64_t *map) {
  _Alignas(128) uint64_t encoded[TW_TENSOR_MAP_WORDS] = {0};
  int64_t address = tw_evaluate(formulas), type = tw_evaluate(formulas), swizzle = tw_evaluate(formulas);
  int64_t has_patches = tw_evaluate(formulas), rank = tw_evaluate(formulas), extents[rank], strides[rank];
  int32_t box[rank], steps[rank], corners[2][rank];
  bool is_empty = false;
  for (int axis = 0; axis < rank; axis++) {
    is_empty |= (extents[axis] = tw_evaluate(formulas)) <= 0;
    strides[axis] = tw_evaluate(formulas);
    box[axis] = (int32_t)tw_evaluate(formulas);
    steps[axis] = (int32_t)tw_evaluate(formulas);
    corners[0][axis] = (int32_t)tw_evaluate(formulas);
    corners[1][axis] = (int32_t)tw_evaluate(formulas);
  }
  bool succeeded = true;
  if (!is_empty && has_patches)
    succeeded = TW_CALL(queue, cuTensorMapEncodeIm2col, TW_AT(encoded), type, rank, address, TW_AT(extents), TW_AT(strides),
                        TW_AT(corners[0]), TW_AT(corners[1]), box[0], box[1], TW_AT(steps), 0, swizzle, PROMOTE_128_BYTES, 0);
  else if (!is_empty)
    succeeded = TW_CALL(queue, cuTensorMapEncodeTiled, TW_AT(encoded), type, rank, address, TW_AT(extents), TW_AT(strides),
                        TW_AT(box), TW_AT(steps), 0, swizzle, PROMOTE_128_BYTES, 0);
  memcpy(map, encoded, sizeof encoded);
  return succeeded;
}

/* The module's function */

static void free_context(PyObject *capsule) {
  tw_context *context = PyCapsule_GetPointer(capsule, NULL);
  for (int entry = 0; entry < TW_ENTRY_COUNT; entry++) Py_XDECREF(context->python[entry]);
  Py_DECREF(context->check);
  PyMem_Free(context);
}

static PyObject *native_context(PyObject *Py_UNUSED(module), PyObject *args) {
  PyObject *entry_point;
  tw_context given = {0};
  if (!PyArg_ParseTuple(args, "OOKKp", &entry_point, &given.check, &given.handle, &given.pool, &given.is_simulated))
    return NULL;
  tw_context *context = PyMem_Malloc(sizeof given);
  if (!context) return PyErr_NoMemory();
  *context = given;
  Py_INCREF(context->check);
  PyObject *capsule = PyCapsule_New(context, NULL, free_context);
  for (int entry = 0; capsule && entry < TW_ENTRY_COUNT; entry++) {
    if (!(context->python[entry] = PyObject_CallFunction(entry_point, "s", names[entry])))
      Py_CLEAR(capsule);
    else if (PyLong_Check(context->python[entry]))
      context->native[entry] = PyLong_AsVoidPtr(context->python[entry]);
  }
  return capsule;
}

PyMethodDef tw_driver_functions[] = {{"native_context", native_context, METH_VARARGS, NULL}, {0}};
