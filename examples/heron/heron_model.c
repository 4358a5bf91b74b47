/* A model of Heron for the host, written from heron.h alone.

   It holds all instructions back until a fence, and then runs the pipes in a random order that only the flags
   restrict. So code that lacks a flag gives wrong numbers here, and code that misuses one stops with a message. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "heron.h"

typedef struct {
  enum { MOVE, FILL, MULTIPLY, VECTOR, SET, WAIT } kind;
  struct place {
    char *start;
    int64_t step, stride;
    enum heron_type type;
  } to, a, b, c;
  int rows, count, size, operation;
  double value;
  int *flag;
} instruction;

static struct {
  instruction *items;
  size_t length, capacity, next;
} queues[PIPE_COUNT];

static const int64_t capacities[] = {64 << 10, 32 << 10, 48 << 10};
static const int sizes[] = {1, 1, 1, 4, 4};
static _Alignas(4) char memories[3][64 << 10];
static int flags[PIPE_COUNT][PIPE_COUNT][HERON_FLAGS];

static void require(int condition, const char *problem) {
  if (!condition) fprintf(stderr, "Heron: %s\n", problem), abort();
}

static struct place on_chip(enum heron_memory memory, heron_rows at, int rows, int count, int size) {
  require(rows > 0 && count > 0, "an instruction is empty");
  require(at.address % size == 0, "an address is not aligned");
  int64_t end = at.address + (rows - 1) * at.stride + (count - 1) * at.step + size;
  require(at.address >= 0 && end <= capacities[memory], "an access is outside its memory");
  return (struct place){memories[memory] + at.address, at.step, at.stride, at.type};
}

static struct place dense(enum heron_memory memory, int64_t address, int64_t stride, int rows, int count, int size) {
  return on_chip(memory, (heron_rows){address, size, stride, TYPE_int8}, rows, count, size);
}

static void enqueue(enum heron_pipe pipe, instruction item) {
  if (queues[pipe].length == queues[pipe].capacity) {
    queues[pipe].capacity = 2 * queues[pipe].capacity + 64;
    queues[pipe].items = realloc(queues[pipe].items, queues[pipe].capacity * sizeof item);
    require(queues[pipe].items != NULL, "the host is out of memory");
  }
  queues[pipe].items[queues[pipe].length++] = item;
}

static void move(enum heron_pipe pipe, struct place to, struct place from, int rows, int count, int size) {
  enqueue(pipe, (instruction){MOVE, to, from, .rows = rows, .count = count, .size = size});
}

static void fill(enum heron_pipe pipe, enum heron_memory memory, heron_rows to, double value, int rows, int count) {
  struct place place = on_chip(memory, to, rows, count, sizes[to.type]);
  enqueue(pipe, (instruction){FILL, place, .rows = rows, .count = count, .value = value});
}

void heron_load(enum heron_memory memory, int64_t to, int64_t to_stride, const void *from, int64_t from_step,
                int64_t from_stride, int rows, int count, int size) {
  struct place source = {(char *)from, from_step, from_stride, TYPE_int8};
  move(PIPE_load, dense(memory, to, to_stride, rows, count, size), source, rows, count, size);
}

void heron_pad(enum heron_memory memory, heron_rows to, double value, int rows, int count) {
  fill(PIPE_load, memory, to, value, rows, count);
}

void heron_multiply(int64_t sums, int64_t inputs, int64_t weights) {
  require(sums % 1024 == 0 && inputs % 256 == 0 && weights % 256 == 0, "an operand is not a tile");
  struct place a = dense(IN_Scratchpad, inputs, 16, 16, 16, 1), b = dense(IN_Scratchpad, weights, 16, 16, 16, 1);
  enqueue(PIPE_array, (instruction){MULTIPLY, dense(IN_Accumulators, sums, 64, 16, 16, 4), a, b, .rows = 16, .count = 16});
}

void heron_clear(int64_t to, int32_t value, int count) {
  fill(PIPE_array, IN_Accumulators, (heron_rows){to, 4, 0, TYPE_int32}, value, 1, count);
}

void heron_drain(int64_t to, int64_t to_stride, int64_t from, int64_t from_stride, int rows, int bytes) {
  struct place source = dense(IN_Accumulators, from, from_stride, rows, bytes, 1);
  move(PIPE_vector, dense(IN_Local, to, to_stride, rows, bytes, 1), source, rows, bytes, 1);
}

void heron_fill(heron_rows to, double value, int rows, int count) { fill(PIPE_vector, IN_Local, to, value, rows, count); }

void heron_vector(enum heron_operation operation, heron_rows to, heron_rows a, heron_rows b, heron_rows c, int rows,
                  int count) {
#define LOCAL(at) on_chip(IN_Local, at, rows, count, sizes[at.type])
  enqueue(PIPE_vector, (instruction){VECTOR, LOCAL(to), LOCAL(a), LOCAL(b), LOCAL(c), rows, count, .operation = operation});
}

void heron_store(void *to, int64_t to_stride, int64_t from, int64_t from_stride, int rows, int bytes) {
  struct place target = {to, 1, to_stride, TYPE_int8};
  move(PIPE_store, target, dense(IN_Local, from, from_stride, rows, bytes, 1), rows, bytes, 1);
}

void heron_set_flag(enum heron_pipe source, enum heron_pipe target, int id) {
  require(0 <= id && id < HERON_FLAGS, "there is no such flag");
  enqueue(source, (instruction){SET, .flag = &flags[source][target][id]});
}

void heron_wait_flag(enum heron_pipe source, enum heron_pipe target, int id) {
  require(0 <= id && id < HERON_FLAGS, "there is no such flag");
  enqueue(target, (instruction){WAIT, .flag = &flags[source][target][id]});
}

static char *element(struct place at, int row, int column) { return at.start + row * at.stride + column * at.step; }

/* A double holds a number of each type exactly. */
static double get(struct place at, int row, int column) {
  void *address = element(at, row, column);
  switch (at.type) {
    case TYPE_bool: return *(uint8_t *)address != 0;
    case TYPE_int8: return *(int8_t *)address;
    case TYPE_uint8: return *(uint8_t *)address;
    case TYPE_int32: return *(int32_t *)address;
    default: return *(float *)address;
  }
}

static void put(struct place at, int row, int column, double value) {
  void *address = element(at, row, column);
  if (at.type == TYPE_float32) *(float *)address = (float)value;
  else if (at.type == TYPE_int32) *(uint32_t *)address = (uint32_t)(int64_t)value;
  else *(uint8_t *)address = at.type == TYPE_bool ? value != 0 : (uint8_t)(int64_t)value;
}

static double computed(enum heron_operation operation, enum heron_type type, double a, double b, double c) {
  switch (operation) {
    case OP_neg: return -a;
    case OP_rint: return rint(a);
    case OP_add: return a + b;
    case OP_sub: return a - b;
    case OP_mul: return type == TYPE_float32 ? a * b : (int32_t)((int64_t)a * (int64_t)b);
    case OP_div: return a / b;
    case OP_min: return b < a ? b : a;
    case OP_max: return b > a ? b : a;
    case OP_minimum: return isnan(b) || b < a ? b : a;
    case OP_maximum: return isnan(b) || b > a ? b : a;
    case OP_fmin: return fmin(a, b);
    case OP_fmax: return fmax(a, b);
    case OP_rshift: return floor(ldexp(a, b < 0 ? -32 : -(int)fmin(b, 32)));
    case OP_bitxor: return (double)((int64_t)a ^ (int64_t)b);
    case OP_lt: return a < b;
    case OP_le: return a <= b;
    case OP_gt: return a > b;
    case OP_ge: return a >= b;
    case OP_eq: return a == b;
    case OP_ne: return a != b;
    case OP_select: return a ? b : c;
    default: return a;
  }
}

/* Runs an instruction, unless it has to wait. */
static int run(const instruction *it) {
  if (it->kind == WAIT && !*it->flag) return 0;
  require(it->kind != SET || !*it->flag, "a flag is set twice");
  if (it->flag) *it->flag = it->kind == SET;
  for (int i = 0; i < it->rows; i++)
    for (int j = 0; j < it->count; j++)
      if (it->kind == MOVE) memcpy(element(it->to, i, j), element(it->a, i, j), it->size);
      else if (it->kind == FILL) put(it->to, i, j, it->value);
      else if (it->kind == VECTOR)
        put(it->to, i, j, computed(it->operation, it->a.type, get(it->a, i, j), get(it->b, i, j), get(it->c, i, j)));
      else
        for (int k = 0; k < 16; k++)
          *(uint32_t *)element(it->to, i, j) += (uint32_t)(int32_t)(get(it->a, i, k) * get(it->b, k, j));
  return 1;
}

void heron_fence(void) {
  for (int is_moving = 1; is_moving;) {
    is_moving = 0;
    for (int n = 0, first = rand(); n < PIPE_COUNT && !is_moving; n++) {
      int pipe = (first % PIPE_COUNT + n) % PIPE_COUNT;
      while (queues[pipe].next < queues[pipe].length && run(&queues[pipe].items[queues[pipe].next]))
        queues[pipe].next++, is_moving = 1;
    }
  }
  for (int pipe = 0; pipe < PIPE_COUNT; pipe++) {
    require(queues[pipe].next == queues[pipe].length, "a pipe waits for a flag that is never set");
    queues[pipe].next = queues[pipe].length = 0;
  }
}
