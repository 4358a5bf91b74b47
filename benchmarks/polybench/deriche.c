/* Deriche's recursive smoothing: a causal and an anticausal filter along the rows, and then along the columns. */
#include "harness.h"

#define N_SIZE SIZED(2048)
#define M_SIZE SIZED(1080)

static void kernel(int n, int m, double X[N_SIZE][M_SIZE], double Y[N_SIZE][M_SIZE], double F[N_SIZE][M_SIZE],
                   double G[N_SIZE][M_SIZE]) {
  double e = exp(-0.25), b1 = 2 * e, b2 = -e * e, a0 = (1 - e) * (1 - e) / (1 + 0.5 * e - e * e);
  double a1 = -0.75 * a0 * e, a2 = 1.25 * a0 * e, a3 = a0 * b2, x1, x2, y1, y2;
#pragma scop
  for (int i = 0; i < n; i++) {
    x1 = y1 = y2 = 0;
    for (int j = 0; j < m; j++) {
      F[i][j] = a0 * X[i][j] + a1 * x1 + b1 * y1 + b2 * y2;
      x1 = X[i][j], y2 = y1, y1 = F[i][j];
    }
  }
  for (int i = 0; i < n; i++) {
    x1 = x2 = y1 = y2 = 0;
    for (int j = m - 1; j >= 0; j--) {
      G[i][j] = a2 * x1 + a3 * x2 + b1 * y1 + b2 * y2;
      x2 = x1, x1 = X[i][j], y2 = y1, y1 = G[i][j];
    }
  }
  for (int i = 0; i < n; i++)
    for (int j = 0; j < m; j++) Y[i][j] = F[i][j] + G[i][j];
  for (int j = 0; j < m; j++) {
    x1 = y1 = y2 = 0;
    for (int i = 0; i < n; i++) {
      F[i][j] = a0 * Y[i][j] + a1 * x1 + b1 * y1 + b2 * y2;
      x1 = Y[i][j], y2 = y1, y1 = F[i][j];
    }
  }
  for (int j = 0; j < m; j++) {
    x1 = x2 = y1 = y2 = 0;
    for (int i = n - 1; i >= 0; i--) {
      G[i][j] = a2 * x1 + a3 * x2 + b1 * y1 + b2 * y2;
      x2 = x1, x1 = Y[i][j], y2 = y1, y1 = G[i][j];
    }
  }
  for (int i = 0; i < n; i++)
    for (int j = 0; j < m; j++) Y[i][j] = F[i][j] + G[i][j];
#pragma endscop
}

int main(void) {
  void *X = reals(N_SIZE * M_SIZE);
  void *Y = reals(N_SIZE * M_SIZE);
  void *F = reals(N_SIZE * M_SIZE);
  void *G = reals(N_SIZE * M_SIZE);
  MEASURE(kernel(N_SIZE, M_SIZE, X, Y, F, G));
}
