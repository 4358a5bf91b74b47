/* A = Q R by modified Gram-Schmidt. */
#include "harness.h"

#define N_SIZE SIZED(700)
#define M_SIZE SIZED(600)

static void kernel(int n, int m, double A[N_SIZE][M_SIZE], double R[M_SIZE][M_SIZE], double Q[N_SIZE][M_SIZE]) {
#pragma scop
  for (int k = 0; k < m; k++) {
    double square = 0;
    for (int i = 0; i < n; i++) square += A[i][k] * A[i][k];
    R[k][k] = sqrt(square);
    for (int i = 0; i < n; i++) Q[i][k] = A[i][k] / R[k][k];
    for (int j = k + 1; j < m; j++) {
      R[k][j] = 0;
      for (int i = 0; i < n; i++) R[k][j] += Q[i][k] * A[i][j];
      for (int i = 0; i < n; i++) A[i][j] -= Q[i][k] * R[k][j];
    }
  }
#pragma endscop
}

int main(void) {
  void *A = reals(N_SIZE * M_SIZE);
  void *R = reals(M_SIZE * M_SIZE);
  void *Q = reals(N_SIZE * M_SIZE);
  MEASURE(kernel(N_SIZE, M_SIZE, A, R, Q));
}
