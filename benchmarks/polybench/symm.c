/* C = alpha A B + beta C, where A is symmetric and only its lower triangle is read. */
#include "harness.h"

#define N_SIZE SIZED(600)
#define M_SIZE SIZED(700)

static void kernel(int n, int m, double alpha, double beta, double C[N_SIZE][M_SIZE], double A[N_SIZE][N_SIZE],
                   double B[N_SIZE][M_SIZE]) {
#pragma scop
  for (int i = 0; i < n; i++)
    for (int j = 0; j < m; j++) {
      double below = 0;
      for (int k = 0; k < i; k++) {
        C[k][j] += alpha * B[i][j] * A[i][k];
        below += B[k][j] * A[i][k];
      }
      C[i][j] = beta * C[i][j] + alpha * B[i][j] * A[i][i] + alpha * below;
    }
#pragma endscop
}

int main(void) {
  void *C = reals(N_SIZE * M_SIZE);
  void *A = reals(N_SIZE * N_SIZE);
  void *B = reals(N_SIZE * M_SIZE);
  MEASURE(kernel(N_SIZE, M_SIZE, 1.5, 1.2, C, A, B));
}
