/* The correlations of the columns of X. */
#include "harness.h"

#define N_SIZE SIZED(900)
#define M_SIZE SIZED(800)

static void kernel(int n, int m, double X[N_SIZE][M_SIZE], double C[M_SIZE][M_SIZE], double mean[M_SIZE],
                   double spread[M_SIZE]) {
#pragma scop
  for (int j = 0; j < m; j++) {
    mean[j] = 0;
    for (int i = 0; i < n; i++) mean[j] += X[i][j];
    mean[j] /= n;
  }
  for (int j = 0; j < m; j++) {
    spread[j] = 0;
    for (int i = 0; i < n; i++) spread[j] += (X[i][j] - mean[j]) * (X[i][j] - mean[j]);
    spread[j] = sqrt(spread[j] / n);
    spread[j] = spread[j] <= 0.1 ? 1 : spread[j];
  }
  for (int i = 0; i < n; i++)
    for (int j = 0; j < m; j++) X[i][j] = (X[i][j] - mean[j]) / (sqrt(n) * spread[j]);
  for (int a = 0; a < m; a++) {
    C[a][a] = 1;
    for (int b = a + 1; b < m; b++) {
      C[a][b] = 0;
      for (int i = 0; i < n; i++) C[a][b] += X[i][a] * X[i][b];
      C[b][a] = C[a][b];
    }
  }
#pragma endscop
}

int main(void) {
  void *X = reals(N_SIZE * M_SIZE);
  void *C = reals(M_SIZE * M_SIZE);
  void *mean = reals(M_SIZE);
  void *spread = reals(M_SIZE);
  MEASURE(kernel(N_SIZE, M_SIZE, X, C, mean, spread));
}
