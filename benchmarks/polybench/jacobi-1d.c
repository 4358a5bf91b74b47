/* Averaging each point with its two neighbours. */
#include "harness.h"

#define STEPS_SIZE SIZED(500)
#define N_SIZE SIZED(2000)

static void kernel(int steps, int n, double A[N_SIZE], double B[N_SIZE]) {
#pragma scop
  for (int t = 0; t < steps; t++) {
    for (int i = 1; i < n - 1; i++) B[i] = 0.33333 * (A[i - 1] + A[i] + A[i + 1]);
    for (int i = 1; i < n - 1; i++) A[i] = 0.33333 * (B[i - 1] + B[i] + B[i + 1]);
  }
#pragma endscop
}

int main(void) {
  void *A = reals(N_SIZE);
  void *B = reals(N_SIZE);
  MEASURE(kernel(STEPS_SIZE, N_SIZE, A, B));
}
