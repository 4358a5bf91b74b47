/* C = alpha A B + beta C. */
#include "harness.h"

#define N_SIZE SIZED(800)
#define M_SIZE SIZED(900)
#define P_SIZE SIZED(1000)

static void kernel(int n, int m, int p, double alpha, double beta, double C[N_SIZE][M_SIZE], double A[N_SIZE][P_SIZE],
                   double B[P_SIZE][M_SIZE]) {
#pragma scop
  for (int i = 0; i < n; i++) {
    for (int j = 0; j < m; j++) C[i][j] *= beta;
    for (int k = 0; k < p; k++)
      for (int j = 0; j < m; j++) C[i][j] += alpha * A[i][k] * B[k][j];
  }
#pragma endscop
}

int main(void) {
  void *C = reals(N_SIZE * M_SIZE);
  void *A = reals(N_SIZE * P_SIZE);
  void *B = reals(P_SIZE * M_SIZE);
  MEASURE(kernel(N_SIZE, M_SIZE, P_SIZE, 1.5, 1.2, C, A, B));
}
