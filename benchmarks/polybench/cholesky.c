/* A = L L^T, with L in the lower triangle of A. */
#include "harness.h"

#define N_SIZE SIZED(1200)

static void kernel(int n, double A[N_SIZE][N_SIZE]) {
#pragma scop
  for (int i = 0; i < n; i++) {
    for (int j = 0; j < i; j++) {
      for (int k = 0; k < j; k++) A[i][j] -= A[i][k] * A[j][k];
      A[i][j] /= A[j][j];
    }
    for (int k = 0; k < i; k++) A[i][i] -= A[i][k] * A[i][k];
    A[i][i] = sqrt(A[i][i]);
  }
#pragma endscop
}

int main(void) {
  void *A = dominant(N_SIZE);
  MEASURE(kernel(N_SIZE, A));
}
