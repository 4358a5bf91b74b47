/* G = (A B) (C D). */
#include "harness.h"

#define N_SIZE SIZED(500)
#define M_SIZE SIZED(550)
#define P_SIZE SIZED(600)
#define Q_SIZE SIZED(650)
#define R_SIZE SIZED(700)

static void kernel(int n, int m, int p, int q, int r, double E[N_SIZE][M_SIZE], double A[N_SIZE][P_SIZE],
                   double B[P_SIZE][M_SIZE], double F[M_SIZE][Q_SIZE], double C[M_SIZE][R_SIZE],
                   double D[R_SIZE][Q_SIZE], double G[N_SIZE][Q_SIZE]) {
#pragma scop
  for (int i = 0; i < n; i++)
    for (int j = 0; j < m; j++) {
      E[i][j] = 0;
      for (int k = 0; k < p; k++) E[i][j] += A[i][k] * B[k][j];
    }
  for (int i = 0; i < m; i++)
    for (int j = 0; j < q; j++) {
      F[i][j] = 0;
      for (int k = 0; k < r; k++) F[i][j] += C[i][k] * D[k][j];
    }
  for (int i = 0; i < n; i++)
    for (int j = 0; j < q; j++) {
      G[i][j] = 0;
      for (int k = 0; k < m; k++) G[i][j] += E[i][k] * F[k][j];
    }
#pragma endscop
}

int main(void) {
  void *E = reals(N_SIZE * M_SIZE);
  void *A = reals(N_SIZE * P_SIZE);
  void *B = reals(P_SIZE * M_SIZE);
  void *F = reals(M_SIZE * Q_SIZE);
  void *C = reals(M_SIZE * R_SIZE);
  void *D = reals(R_SIZE * Q_SIZE);
  void *G = reals(N_SIZE * Q_SIZE);
  MEASURE(kernel(N_SIZE, M_SIZE, P_SIZE, Q_SIZE, R_SIZE, E, A, B, F, C, D, G));
}
