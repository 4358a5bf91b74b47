/* A += a b^T + c d^T; x += beta A^T y + z; w += alpha A x. */
#include "harness.h"

#define N_SIZE SIZED(2000)

static void kernel(int n, double alpha, double beta, double A[N_SIZE][N_SIZE], double a[N_SIZE], double b[N_SIZE],
                   double c[N_SIZE], double d[N_SIZE], double w[N_SIZE], double x[N_SIZE], double y[N_SIZE],
                   double z[N_SIZE]) {
#pragma scop
  for (int i = 0; i < n; i++)
    for (int j = 0; j < n; j++) A[i][j] = A[i][j] + a[i] * b[j] + c[i] * d[j];
  for (int i = 0; i < n; i++)
    for (int j = 0; j < n; j++) x[i] += beta * A[j][i] * y[j];
  for (int i = 0; i < n; i++) x[i] += z[i];
  for (int i = 0; i < n; i++)
    for (int j = 0; j < n; j++) w[i] += alpha * A[i][j] * x[j];
#pragma endscop
}

int main(void) {
  void *A = reals(N_SIZE * N_SIZE);
  void *a = reals(N_SIZE);
  void *b = reals(N_SIZE);
  void *c = reals(N_SIZE);
  void *d = reals(N_SIZE);
  void *w = reals(N_SIZE);
  void *x = reals(N_SIZE);
  void *y = reals(N_SIZE);
  void *z = reals(N_SIZE);
  MEASURE(kernel(N_SIZE, 1.5, 1.2, A, a, b, c, d, w, x, y, z));
}
