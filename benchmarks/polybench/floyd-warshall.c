/* The shortest paths between all pairs. */
#include "harness.h"

#define N_SIZE SIZED(900)

static void kernel(int n, int D[N_SIZE][N_SIZE]) {
#pragma scop
  for (int k = 0; k < n; k++)
    for (int i = 0; i < n; i++)
      for (int j = 0; j < n; j++) D[i][j] = MIN(D[i][j], D[i][k] + D[k][j]);
#pragma endscop
}

int main(void) {
  void *D = integers(N_SIZE * N_SIZE, 1, 1000);
  MEASURE(kernel(N_SIZE, D));
}
