/* u += A x and v += A^T y. */
#include "harness.h"

#define N_SIZE SIZED(2000)

static void kernel(int n, double u[N_SIZE], double v[N_SIZE], double x[N_SIZE], double y[N_SIZE],
                   double A[N_SIZE][N_SIZE]) {
#pragma scop
  for (int i = 0; i < n; i++)
    for (int j = 0; j < n; j++) u[i] += A[i][j] * x[j];
  for (int i = 0; i < n; i++)
    for (int j = 0; j < n; j++) v[i] += A[j][i] * y[j];
#pragma endscop
}

int main(void) {
  void *u = reals(N_SIZE);
  void *v = reals(N_SIZE);
  void *x = reals(N_SIZE);
  void *y = reals(N_SIZE);
  void *A = reals(N_SIZE * N_SIZE);
  MEASURE(kernel(N_SIZE, u, v, x, y, A));
}
