/* The covariances of the columns of X. */
#include "harness.h"

#define N_SIZE SIZED(900)
#define M_SIZE SIZED(800)

static void kernel(int n, int m, double X[N_SIZE][M_SIZE], double C[M_SIZE][M_SIZE], double mean[M_SIZE]) {
#pragma scop
  for (int j = 0; j < m; j++) {
    mean[j] = 0;
    for (int i = 0; i < n; i++) mean[j] += X[i][j];
    mean[j] /= n;
  }
  for (int i = 0; i < n; i++)
    for (int j = 0; j < m; j++) X[i][j] -= mean[j];
  for (int a = 0; a < m; a++)
    for (int b = a; b < m; b++) {
      C[a][b] = 0;
      for (int i = 0; i < n; i++) C[a][b] += X[i][a] * X[i][b];
      C[a][b] /= n - 1;
      C[b][a] = C[a][b];
    }
#pragma endscop
}

int main(void) {
  void *X = reals(N_SIZE * M_SIZE);
  void *C = reals(M_SIZE * M_SIZE);
  void *mean = reals(M_SIZE);
  MEASURE(kernel(N_SIZE, M_SIZE, X, C, mean));
}
