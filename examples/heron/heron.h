/* The calls by which a control core drives Heron, an imaginary chip with a 16 x 16 systolic array.

   Each call but the last only queues an instruction on one pipe. Addresses on the chip, steps and strides are in bytes.

   Scratchpad     64 KiB   tiles of 16 x 16 int8
   Accumulators   32 KiB   tiles of 16 x 16 int32
   Local          48 KiB   the vector unit's operands */
#pragma once

#include <stdint.h>

enum heron_pipe { PIPE_load, PIPE_array, PIPE_vector, PIPE_store, PIPE_COUNT };
enum heron_memory { IN_Scratchpad, IN_Accumulators, IN_Local };
enum heron_type { TYPE_bool, TYPE_int8, TYPE_uint8, TYPE_int32, TYPE_float32 };
enum heron_operation {
  OP_copy, OP_cast, OP_neg, OP_rint, OP_add, OP_sub, OP_mul, OP_div, OP_min, OP_max, OP_minimum, OP_maximum,
  OP_fmin, OP_fmax, OP_rshift, OP_bitxor, OP_lt, OP_le, OP_gt, OP_ge, OP_eq, OP_ne, OP_select,
};
enum { HERON_FLAGS = 4 };

/* Rows of elements. The step leads to the next element, and the stride to the next row. */
typedef struct {
  int64_t address, step, stride;
  enum heron_type type;
} heron_rows;

/* Pipe load: gathers elements of `size` bytes from DRAM into contiguous rows, or sets such rows to a number. */
void heron_load(enum heron_memory memory, int64_t to, int64_t to_stride, const void *from, int64_t from_step,
                int64_t from_stride, int rows, int count, int size);
void heron_pad(enum heron_memory memory, heron_rows to, double value, int rows, int count);

/* Pipe array: adds the product of two tiles of the scratchpad to a tile of accumulators, or sets accumulators. */
void heron_multiply(int64_t sums, int64_t inputs, int64_t weights);
void heron_clear(int64_t to, int32_t value, int count);

/* Pipe vector: moves accumulators to the local memory, and computes there. Unused operands are ignored. */
void heron_drain(int64_t to, int64_t to_stride, int64_t from, int64_t from_stride, int rows, int bytes);
void heron_fill(heron_rows to, double value, int rows, int count);
void heron_vector(enum heron_operation operation, heron_rows to, heron_rows a, heron_rows b, heron_rows c, int rows,
                  int count);

/* Pipe store: copies rows of the local memory to DRAM. */
void heron_store(void *to, int64_t to_stride, int64_t from, int64_t from_stride, int rows, int bytes);

/* The source sets a flag when its earlier instructions are done. The target stalls until then, and clears it. */
void heron_set_flag(enum heron_pipe source, enum heron_pipe target, int id);
void heron_wait_flag(enum heron_pipe source, enum heron_pipe target, int id);

/* Returns when all pipes are empty. */
void heron_fence(void);
