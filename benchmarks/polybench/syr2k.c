/* The lower triangle of C = alpha (A B^T + B A^T) + beta C. */
#include "harness.h"

#define N_SIZE SIZED(800)
#define M_SIZE SIZED(700)

static void kernel(int n, int m, double alpha, double beta, double C[N_SIZE][N_SIZE], double A[N_SIZE][M_SIZE],
                   double B[N_SIZE][M_SIZE]) {
#pragma scop
  for (int i = 0; i < n; i++) {
    for (int j = 0; j <= i; j++) C[i][j] *= beta;
    for (int k = 0; k < m; k++)
      for (int j = 0; j <= i; j++) C[i][j] += alpha * B[i][k] * A[j][k] + alpha * A[i][k] * B[j][k];
  }
#pragma endscop
}

int main(void) {
  void *C = reals(N_SIZE * N_SIZE);
  void *A = reals(N_SIZE * M_SIZE);
  void *B = reals(N_SIZE * M_SIZE);
  MEASURE(kernel(N_SIZE, M_SIZE, 1.5, 1.2, C, A, B));
}
