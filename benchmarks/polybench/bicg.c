/* s = A^T r and q = A p, the products of a step of BiCGStab. */
#include "harness.h"

#define N_SIZE SIZED(2100)
#define M_SIZE SIZED(1900)

static void kernel(int n, int m, double A[N_SIZE][M_SIZE], double s[M_SIZE], double q[N_SIZE], double p[M_SIZE],
                   double r[N_SIZE]) {
#pragma scop
  for (int j = 0; j < m; j++) s[j] = 0;
  for (int i = 0; i < n; i++) {
    q[i] = 0;
    for (int j = 0; j < m; j++) {
      s[j] += r[i] * A[i][j];
      q[i] += A[i][j] * p[j];
    }
  }
#pragma endscop
}

int main(void) {
  void *A = reals(N_SIZE * M_SIZE);
  void *s = reals(M_SIZE);
  void *q = reals(N_SIZE);
  void *p = reals(M_SIZE);
  void *r = reals(N_SIZE);
  MEASURE(kernel(N_SIZE, M_SIZE, A, s, q, p, r));
}
