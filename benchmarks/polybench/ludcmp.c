/* Solves A x = b by factoring A in place and substituting twice. */
#include "harness.h"

#define N_SIZE SIZED(1000)

static void kernel(int n, double A[N_SIZE][N_SIZE], double b[N_SIZE], double x[N_SIZE], double y[N_SIZE]) {
  double rest;
#pragma scop
  for (int i = 0; i < n; i++) {
    for (int j = 0; j < i; j++) {
      rest = A[i][j];
      for (int k = 0; k < j; k++) rest -= A[i][k] * A[k][j];
      A[i][j] = rest / A[j][j];
    }
    for (int j = i; j < n; j++) {
      rest = A[i][j];
      for (int k = 0; k < i; k++) rest -= A[i][k] * A[k][j];
      A[i][j] = rest;
    }
  }
  for (int i = 0; i < n; i++) {
    rest = b[i];
    for (int j = 0; j < i; j++) rest -= A[i][j] * y[j];
    y[i] = rest;
  }
  for (int i = n - 1; i >= 0; i--) {
    rest = y[i];
    for (int j = i + 1; j < n; j++) rest -= A[i][j] * x[j];
    x[i] = rest / A[i][i];
  }
#pragma endscop
}

int main(void) {
  void *A = dominant(N_SIZE);
  void *b = reals(N_SIZE);
  void *x = reals(N_SIZE);
  void *y = reals(N_SIZE);
  MEASURE(kernel(N_SIZE, A, b, x, y));
}
