/* Averaging each point with its eight neighbours, in place. */
#include "harness.h"

#define STEPS_SIZE SIZED(16)
#define N_SIZE SIZED(2000)

static void kernel(int steps, int n, double A[N_SIZE][N_SIZE]) {
#pragma scop
  for (int t = 0; t < steps; t++)
    for (int i = 1; i < n - 1; i++)
      for (int j = 1; j < n - 1; j++)
        A[i][j] = (A[i - 1][j - 1] + A[i - 1][j] + A[i - 1][j + 1] + A[i][j - 1] + A[i][j] + A[i][j + 1] +
                   A[i + 1][j - 1] + A[i + 1][j] + A[i + 1][j + 1]) / 9;
#pragma endscop
}

int main(void) {
  void *A = reals(N_SIZE * N_SIZE);
  MEASURE(kernel(STEPS_SIZE, N_SIZE, A));
}
