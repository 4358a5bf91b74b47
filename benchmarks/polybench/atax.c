/* y = A^T A x. */
#include "harness.h"

#define N_SIZE SIZED(1900)
#define M_SIZE SIZED(2100)

static void kernel(int n, int m, double A[N_SIZE][M_SIZE], double x[M_SIZE], double y[M_SIZE], double t[N_SIZE]) {
#pragma scop
  for (int j = 0; j < m; j++) y[j] = 0;
  for (int i = 0; i < n; i++) {
    t[i] = 0;
    for (int j = 0; j < m; j++) t[i] += A[i][j] * x[j];
    for (int j = 0; j < m; j++) y[j] += A[i][j] * t[i];
  }
#pragma endscop
}

int main(void) {
  void *A = reals(N_SIZE * M_SIZE);
  void *x = reals(M_SIZE);
  void *y = reals(M_SIZE);
  void *t = reals(N_SIZE);
  MEASURE(kernel(N_SIZE, M_SIZE, A, x, y, t));
}
