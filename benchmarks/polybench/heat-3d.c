/* The heat equation in three dimensions, by explicit steps. */
#include "harness.h"

#define STEPS_SIZE SIZED(60)
#define N_SIZE SIZED(120)

static void kernel(int steps, int n, double A[N_SIZE][N_SIZE][N_SIZE], double B[N_SIZE][N_SIZE][N_SIZE]) {
#pragma scop
  for (int t = 0; t < steps; t++) {
    for (int i = 1; i < n - 1; i++)
      for (int j = 1; j < n - 1; j++)
        for (int k = 1; k < n - 1; k++)
          B[i][j][k] = A[i][j][k] + 0.125 * (A[i + 1][j][k] - 2 * A[i][j][k] + A[i - 1][j][k]) +
                       0.125 * (A[i][j + 1][k] - 2 * A[i][j][k] + A[i][j - 1][k]) +
                       0.125 * (A[i][j][k + 1] - 2 * A[i][j][k] + A[i][j][k - 1]);
    for (int i = 1; i < n - 1; i++)
      for (int j = 1; j < n - 1; j++)
        for (int k = 1; k < n - 1; k++)
          A[i][j][k] = B[i][j][k] + 0.125 * (B[i + 1][j][k] - 2 * B[i][j][k] + B[i - 1][j][k]) +
                       0.125 * (B[i][j + 1][k] - 2 * B[i][j][k] + B[i][j - 1][k]) +
                       0.125 * (B[i][j][k + 1] - 2 * B[i][j][k] + B[i][j][k - 1]);
  }
#pragma endscop
}

int main(void) {
  void *A = reals(N_SIZE * N_SIZE * N_SIZE);
  void *B = reals(N_SIZE * N_SIZE * N_SIZE);
  MEASURE(kernel(STEPS_SIZE, N_SIZE, A, B));
}
