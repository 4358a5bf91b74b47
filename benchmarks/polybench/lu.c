/* A = L U in place, row by row. */
#include "harness.h"

#define N_SIZE SIZED(1000)

static void kernel(int n, double A[N_SIZE][N_SIZE]) {
#pragma scop
  for (int i = 0; i < n; i++) {
    for (int j = 0; j < i; j++) {
      for (int k = 0; k < j; k++) A[i][j] -= A[i][k] * A[k][j];
      A[i][j] /= A[j][j];
    }
    for (int j = i; j < n; j++)
      for (int k = 0; k < i; k++) A[i][j] -= A[i][k] * A[k][j];
  }
#pragma endscop
}

int main(void) {
  void *A = dominant(N_SIZE);
  MEASURE(kernel(N_SIZE, A));
}
