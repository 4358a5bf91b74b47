/* What the files that drive a GPU share. Everything declared here needs the GIL, unless it says otherwise. */
#ifndef TW_GPU_H
#define TW_GPU_H

#include "native.h"

/* dlpack.c */

/* The default stream, in the words of both the driver and DLPack. */
enum { TW_LEGACY_STREAM = 1 };

/* Where a call runs. Its first array on a GPU decides, and before that `owner` is NULL. */
typedef struct {
  PyObject *owner;
  int ordinal;
  uint64_t handle;
  bool waits; /* whether some array may be used next by something that does not wait for this stream */
} tw_stream;

/* One array or scalar of a call. */
typedef struct {
  void *address;
  PyObject *owner; /* the array if it is on a GPU, and NULL on the host */
} tw_argument;

/* Returns a NumPy array with the address and the geometry of an array on a GPU, which is then ready for the stream.
   For any other value it returns None. */
PyObject *tw_device_view(PyObject *value, tw_stream *stream);
/* The same for a trusted array, wherever it is. Returns what keeps the address valid. */
PyObject *tw_locate(PyObject *value, tw_stream *stream, tw_argument *argument);
/* Returns a new array of the library of the stream's owner, or else of NumPy. */
PyObject *tw_empty_like_owner(const tw_stream *stream, int rank, const npy_intp *shape, PyObject *dtype);
bool tw_mark_changed(PyObject *owner);

extern PyMethodDef tw_dlpack_functions[];

/* driver.c */

#define TW_ENTRY_POINTS(X)                                                                                            \
  X(cuCtxGetCurrent) X(cuCtxPushCurrent_v2) X(cuCtxPopCurrent_v2) X(cuStreamIsCapturing) X(cuStreamGetId)             \
  X(cuStreamSynchronize) X(cuMemAllocFromPoolAsync) X(cuMemFreeAsync) X(cuMemcpyHtoDAsync_v2) X(cuMemcpyDtoHAsync_v2) \
  X(cuMemcpyDtoDAsync_v2) X(cuMemcpy2DAsync_v2) X(cuTensorMapEncodeTiled) X(cuTensorMapEncodeIm2col)                  \
  X(cuLaunchKernel) X(cuGraphCreate) X(cuGraphAddKernelNode_v2) X(cuGraphInstantiateWithFlags)                        \
  X(cuGraphExecKernelNodeSetParams_v2) X(cuGraphLaunch) X(cuGraphExecDestroy) X(cuGraphDestroy)

#define TW_ENUMERATOR(name) name,
typedef enum { TW_ENTRY_POINTS(TW_ENUMERATOR) TW_ENTRY_COUNT } tw_entry;

enum { TW_MAX_WORDS = 15, TW_IDLE_BLOCKS = 16, TW_TENSOR_MAP_WORDS = 16 };

/* Memory on a GPU that was last used in the stream with this id. */
typedef struct {
  uint64_t stream_id, address, bytes;
} tw_block;

/* A GPU's context, which a capsule owns. Each entry point is native, or else a Python function. */
typedef struct {
  void *native[TW_ENTRY_COUNT];
  PyObject *python[TW_ENTRY_COUNT], *check; /* `check` raises for a status */
  uint64_t handle, pool;
  int is_simulated;
  tw_block idle[TW_IDLE_BLOCKS];
} tw_context;

/* One call's use of a stream. */
typedef struct {
  tw_context *context;
  uint64_t stream;
  bool is_pushed, is_captured;
  PyThreadState *released;
  tw_block block;
} tw_queue;

typedef struct {
  int64_t bytes, *address;
} tw_allocation;

/* Mirrors `StridedCopy` in runtime/cuda/copies.py. */
typedef struct {
  int64_t start, width, height, pitch;
} tw_strided_copy;

typedef enum { TW_TO_DEVICE, TW_TO_HOST, TW_ON_DEVICE } tw_direction;

/* All functions that return a bool raise if it is false. The driver takes only integers and pointers. */
bool tw_call(tw_queue *queue, tw_entry entry, const uint64_t *words, size_t count);
#define TW_CALL(queue, entry, ...) \
  tw_call(queue, entry, (uint64_t[TW_MAX_WORDS]){__VA_ARGS__}, sizeof((uint64_t[]){__VA_ARGS__}) / sizeof(uint64_t))
#define TW_AT(pointer) ((uint64_t)(uintptr_t)(pointer))

/* Calls that may block stand between these two, where `tw_call` needs no GIL. The second returns its argument. */
void tw_release_gil(tw_queue *queue);
bool tw_acquire_gil(tw_queue *queue, bool succeeded);

bool tw_open_queue(tw_queue *queue, tw_context *context, uint64_t stream);
bool tw_allocate(tw_queue *queue, const tw_allocation *allocations, int count);
/* Frees that memory and some `others` once the stream's work is done, and waits for that if asked to. It keeps an
   earlier exception. */
bool tw_close_queue(tw_queue *queue, const tw_allocation *allocations, int count, const uint64_t *others,
                    size_t other_count, bool waits);
bool tw_copy(tw_queue *queue, tw_direction direction, uint64_t target, uint64_t source, const tw_strided_copy *copy);
bool tw_wait(tw_queue *queue);
/* Encodes the tensor map whose formulas come next. */
bool tw_encode(tw_queue *queue, tw_formulas *formulas, uint64_t *map);

extern PyMethodDef tw_driver_functions[];

/* launches.c */

/* The words after it are its tensor maps and then its other parameters, of which a narrow one starts its word. */
typedef struct {
  uint64_t function, shape[6], shared_bytes, map_count, parameter_count, words[];
} tw_launch;

/* Launches that the driver has not got yet. `key` is a hash of all in them that tells them from the program's others. */
typedef struct {
  uint64_t *words, key;
  size_t length, capacity, count;
} tw_batch;

typedef struct {
  tw_context *context;
  tw_batch batch; /* what the graph launches now */
  uint64_t graph, executable, *nodes;
  bool is_busy;
} tw_graph;

enum { TW_KEPT_GRAPHS = 32 };

/* The CUDA graphs of one program. */
typedef struct {
  tw_graph kept[TW_KEPT_GRAPHS];
  unsigned next;
} tw_graphs;

static inline uint64_t tw_mix(uint64_t hash, uint64_t word) {
  return ((hash << 23 | hash >> 41) ^ word) * UINT64_C(0x9E3779B97F4A7C15);
}

tw_launch *tw_append_launch(tw_batch *batch, uint64_t map_count, uint64_t parameter_count);
/* Hands a batch to the driver, and empties it. */
bool tw_submit(tw_queue *queue, tw_batch *batch, tw_graphs *graphs);
void tw_drop_graph(tw_graph *graph);

/* host_program.c */

extern PyType_Spec tw_host_program_spec;
extern PyTypeObject *tw_host_program_type;

/* `seconds` may be NULL. */
bool tw_host_program_run(PyObject *program, const tw_argument *arguments, const int64_t *sizes, tw_stream *stream,
                         double *seconds);

#endif
