/* D = alpha A B C + beta D. */
#include "harness.h"

#define N_SIZE SIZED(600)
#define M_SIZE SIZED(650)
#define P_SIZE SIZED(700)
#define Q_SIZE SIZED(750)

static void kernel(int n, int m, int p, int q, double alpha, double beta, double T[N_SIZE][M_SIZE],
                   double A[N_SIZE][P_SIZE], double B[P_SIZE][M_SIZE], double C[M_SIZE][Q_SIZE],
                   double D[N_SIZE][Q_SIZE]) {
#pragma scop
  for (int i = 0; i < n; i++)
    for (int j = 0; j < m; j++) {
      T[i][j] = 0;
      for (int k = 0; k < p; k++) T[i][j] += alpha * A[i][k] * B[k][j];
    }
  for (int i = 0; i < n; i++)
    for (int j = 0; j < q; j++) {
      D[i][j] *= beta;
      for (int k = 0; k < m; k++) D[i][j] += T[i][k] * C[k][j];
    }
#pragma endscop
}

int main(void) {
  void *T = reals(N_SIZE * M_SIZE);
  void *A = reals(N_SIZE * P_SIZE);
  void *B = reals(P_SIZE * M_SIZE);
  void *C = reals(M_SIZE * Q_SIZE);
  void *D = reals(N_SIZE * Q_SIZE);
  MEASURE(kernel(N_SIZE, M_SIZE, P_SIZE, Q_SIZE, 1.5, 1.2, T, A, B, C, D));
}
