/* B = alpha A^T B, where A is lower triangular with a unit diagonal. */
#include "harness.h"

#define N_SIZE SIZED(700)
#define M_SIZE SIZED(800)

static void kernel(int n, int m, double alpha, double A[N_SIZE][N_SIZE], double B[N_SIZE][M_SIZE]) {
#pragma scop
  for (int i = 0; i < n; i++)
    for (int j = 0; j < m; j++) {
      for (int k = i + 1; k < n; k++) B[i][j] += A[k][i] * B[k][j];
      B[i][j] *= alpha;
    }
#pragma endscop
}

int main(void) {
  void *A = reals(N_SIZE * N_SIZE);
  void *B = reals(N_SIZE * M_SIZE);
  MEASURE(kernel(N_SIZE, M_SIZE, 1.5, A, B));
}
