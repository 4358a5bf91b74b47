/* What the kernels share: inputs, timing and output.

   A program prints the seconds of its fastest run on a line, and then every array as doubles.
   Compile with -DSHRINK=n for sizes that are n times smaller. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#ifndef SHRINK
#define SHRINK 1
#endif
#define SIZED(n) ((n) / SHRINK + 3 * (SHRINK > 1))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

static struct {
  void *values, *saved;
  size_t count, width;
} arrays[16];
static int array_count;

static void *allocate(size_t count, size_t width) {
  arrays[array_count].count = count, arrays[array_count].width = width;
  return arrays[array_count++].values = malloc(count * width);
}

static double uniform(void) {
  static unsigned long long state = 1;
  state = state * 6364136223846793005ULL + 1442695040888963407ULL;
  return (double)(state >> 11) / 9007199254740992.0;
}

/* Numbers from 0 to 1. */
static inline void *reals(size_t count) {
  double *values = allocate(count, sizeof *values);
  for (size_t n = 0; n < count; n++) values[n] = uniform();
  return values;
}

/* Numbers from `low` up to `high`. */
static inline void *integers(size_t count, int low, int high) {
  int *values = allocate(count, sizeof *values);
  for (size_t n = 0; n < count; n++) values[n] = low + (int)(uniform() * (high - low));
  return values;
}

/* Symmetric and diagonally dominant, so that it factors without pivoting. */
static inline void *dominant(int side) {
  double *values = reals((size_t)side * side);
  for (int i = 0; i < side; i++) {
    for (int j = 0; j < i; j++) values[j * side + i] = values[i * side + j];
    values[i * side + i] += side;
  }
  return values;
}

static double now(void) {
  struct timespec time;
  timespec_get(&time, TIME_UTC);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

static void restore(void) {
  for (int n = 0; n < array_count; n++) {
    size_t bytes = arrays[n].count * arrays[n].width;
    if (!arrays[n].saved) arrays[n].saved = memcpy(malloc(bytes), arrays[n].values, bytes);
    memcpy(arrays[n].values, arrays[n].saved, bytes);
  }
}

static int report(double seconds) {
  printf("%.9f\n", seconds);
  for (int n = 0; n < array_count; n++)
    for (size_t i = 0; i < arrays[n].count; i++) {
      double value = arrays[n].width == sizeof(int) ? ((int *)arrays[n].values)[i] : ((double *)arrays[n].values)[i];
      fwrite(&value, sizeof value, 1, stdout);
    }
  return 0;
}

/* Runs a call up to five times, within about half a second. */
#define MEASURE(call)                                       \
  double best = INFINITY, spent = 0;                        \
  for (int round = 0; round < 5 && spent < 0.5; round++) {  \
    restore();                                              \
    double start = now();                                   \
    call;                                                   \
    double seconds = now() - start;                         \
    best = MIN(best, seconds), spent += seconds;            \
  }                                                         \
  return report(best)
