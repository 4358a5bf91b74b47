/* Maxwell's equations on a staggered grid, driven along one edge. */
#include "harness.h"

#define STEPS_SIZE SIZED(100)
#define N_SIZE SIZED(1000)
#define M_SIZE SIZED(1200)

static void kernel(int steps, int n, int m, double Ex[N_SIZE][M_SIZE], double Ey[N_SIZE][M_SIZE],
                   double Hz[N_SIZE][M_SIZE], double source[STEPS_SIZE]) {
#pragma scop
  for (int t = 0; t < steps; t++) {
    for (int j = 0; j < m; j++) Ey[0][j] = source[t];
    for (int i = 1; i < n; i++)
      for (int j = 0; j < m; j++) Ey[i][j] -= 0.5 * (Hz[i][j] - Hz[i - 1][j]);
    for (int i = 0; i < n; i++)
      for (int j = 1; j < m; j++) Ex[i][j] -= 0.5 * (Hz[i][j] - Hz[i][j - 1]);
    for (int i = 0; i < n - 1; i++)
      for (int j = 0; j < m - 1; j++) Hz[i][j] -= 0.7 * (Ex[i][j + 1] - Ex[i][j] + Ey[i + 1][j] - Ey[i][j]);
  }
#pragma endscop
}

int main(void) {
  void *Ex = reals(N_SIZE * M_SIZE);
  void *Ey = reals(N_SIZE * M_SIZE);
  void *Hz = reals(N_SIZE * M_SIZE);
  void *source = reals(STEPS_SIZE);
  MEASURE(kernel(STEPS_SIZE, N_SIZE, M_SIZE, Ex, Ey, Hz, source));
}
