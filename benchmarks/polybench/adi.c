/* The heat equation by alternating directions: a tridiagonal solve for each column, and then for each row. */
#include "harness.h"

#define STEPS_SIZE SIZED(30)
#define N_SIZE SIZED(1000)

static void kernel(int steps, int n, double r, double U[N_SIZE][N_SIZE], double V[N_SIZE][N_SIZE],
                   double P[N_SIZE][N_SIZE], double Q[N_SIZE][N_SIZE]) {
#pragma scop
  for (int t = 0; t < steps; t++) {
    for (int i = 1; i < n - 1; i++) {
      V[0][i] = V[n - 1][i] = Q[i][0] = 1;
      P[i][0] = 0;
      for (int j = 1; j < n - 1; j++) {
        P[i][j] = r / (1 + 2 * r - r * P[i][j - 1]);
        Q[i][j] = (r * U[j][i - 1] + (1 - 2 * r) * U[j][i] + r * U[j][i + 1] + r * Q[i][j - 1]) /
                  (1 + 2 * r - r * P[i][j - 1]);
      }
      for (int j = n - 2; j >= 1; j--) V[j][i] = P[i][j] * V[j + 1][i] + Q[i][j];
    }
    for (int i = 1; i < n - 1; i++) {
      U[i][0] = U[i][n - 1] = Q[i][0] = 1;
      P[i][0] = 0;
      for (int j = 1; j < n - 1; j++) {
        P[i][j] = r / (1 + 2 * r - r * P[i][j - 1]);
        Q[i][j] = (r * V[i - 1][j] + (1 - 2 * r) * V[i][j] + r * V[i + 1][j] + r * Q[i][j - 1]) /
                  (1 + 2 * r - r * P[i][j - 1]);
      }
      for (int j = n - 2; j >= 1; j--) U[i][j] = P[i][j] * U[i][j + 1] + Q[i][j];
    }
  }
#pragma endscop
}

int main(void) {
  void *U = reals(N_SIZE * N_SIZE);
  void *V = reals(N_SIZE * N_SIZE);
  void *P = reals(N_SIZE * N_SIZE);
  void *Q = reals(N_SIZE * N_SIZE);
  MEASURE(kernel(STEPS_SIZE, N_SIZE, 0.4, U, V, P, Q));
}
