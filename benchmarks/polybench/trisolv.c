/* Solves L x = b. */
#include "harness.h"

#define N_SIZE SIZED(2000)

static void kernel(int n, double L[N_SIZE][N_SIZE], double x[N_SIZE], double b[N_SIZE]) {
#pragma scop
  for (int i = 0; i < n; i++) {
    x[i] = b[i];
    for (int j = 0; j < i; j++) x[i] -= L[i][j] * x[j];
    x[i] /= L[i][i];
  }
#pragma endscop
}

int main(void) {
  void *L = dominant(N_SIZE);
  void *x = reals(N_SIZE);
  void *b = reals(N_SIZE);
  MEASURE(kernel(N_SIZE, L, x, b));
}
