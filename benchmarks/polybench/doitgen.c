/* Each fibre of A is multiplied by the matrix C. */
#include "harness.h"

#define N_SIZE SIZED(100)
#define M_SIZE SIZED(110)
#define P_SIZE SIZED(160)

static void kernel(int n, int m, int p, double A[N_SIZE][M_SIZE][P_SIZE], double C[P_SIZE][P_SIZE],
                   double fibre[P_SIZE]) {
#pragma scop
  for (int a = 0; a < n; a++)
    for (int b = 0; b < m; b++) {
      for (int j = 0; j < p; j++) {
        fibre[j] = 0;
        for (int k = 0; k < p; k++) fibre[j] += A[a][b][k] * C[k][j];
      }
      for (int j = 0; j < p; j++) A[a][b][j] = fibre[j];
    }
#pragma endscop
}

int main(void) {
  void *A = reals(N_SIZE * M_SIZE * P_SIZE);
  void *C = reals(P_SIZE * P_SIZE);
  void *fibre = reals(P_SIZE);
  MEASURE(kernel(N_SIZE, M_SIZE, P_SIZE, A, C, fibre));
}
