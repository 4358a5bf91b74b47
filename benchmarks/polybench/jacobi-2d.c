/* Averaging each point with its four neighbours. */
#include "harness.h"

#define STEPS_SIZE SIZED(100)
#define N_SIZE SIZED(1300)

static void kernel(int steps, int n, double A[N_SIZE][N_SIZE], double B[N_SIZE][N_SIZE]) {
#pragma scop
  for (int t = 0; t < steps; t++) {
    for (int i = 1; i < n - 1; i++)
      for (int j = 1; j < n - 1; j++) B[i][j] = 0.2 * (A[i][j] + A[i][j - 1] + A[i][j + 1] + A[i + 1][j] + A[i - 1][j]);
    for (int i = 1; i < n - 1; i++)
      for (int j = 1; j < n - 1; j++) A[i][j] = 0.2 * (B[i][j] + B[i][j - 1] + B[i][j + 1] + B[i + 1][j] + B[i - 1][j]);
  }
#pragma endscop
}

int main(void) {
  void *A = reals(N_SIZE * N_SIZE);
  void *B = reals(N_SIZE * N_SIZE);
  MEASURE(kernel(STEPS_SIZE, N_SIZE, A, B));
}
