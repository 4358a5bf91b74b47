/* y = alpha A x + beta B x. */
#include "harness.h"

#define N_SIZE SIZED(1300)

static void kernel(int n, double alpha, double beta, double A[N_SIZE][N_SIZE], double B[N_SIZE][N_SIZE],
                   double t[N_SIZE], double x[N_SIZE], double y[N_SIZE]) {
#pragma scop
  for (int i = 0; i < n; i++) {
    t[i] = y[i] = 0;
    for (int j = 0; j < n; j++) {
      t[i] += A[i][j] * x[j];
      y[i] += B[i][j] * x[j];
    }
    y[i] = alpha * t[i] + beta * y[i];
  }
#pragma endscop
}

int main(void) {
  void *A = reals(N_SIZE * N_SIZE);
  void *B = reals(N_SIZE * N_SIZE);
  void *t = reals(N_SIZE);
  void *x = reals(N_SIZE);
  void *y = reals(N_SIZE);
  MEASURE(kernel(N_SIZE, 1.5, 1.2, A, B, t, x, y));
}
