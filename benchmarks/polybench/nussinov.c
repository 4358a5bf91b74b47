/* The most base pairs that each stretch of an RNA strand can form. */
#include "harness.h"

#define N_SIZE SIZED(1100)

static void kernel(int n, int base[N_SIZE], int S[N_SIZE][N_SIZE]) {
#pragma scop
  for (int i = n - 1; i >= 0; i--)
    for (int j = i + 1; j < n; j++) {
      S[i][j] = MAX(S[i][j], S[i][j - 1]);
      S[i][j] = MAX(S[i][j], S[i + 1][j]);
      if (i < j - 1) S[i][j] = MAX(S[i][j], S[i + 1][j - 1] + (base[i] + base[j] == 3));
      for (int k = i + 1; k < j; k++) S[i][j] = MAX(S[i][j], S[i][k] + S[k + 1][j]);
    }
#pragma endscop
}

int main(void) {
  void *base = integers(N_SIZE, 0, 4);
  void *S = integers(N_SIZE * N_SIZE, 0, 1);
  MEASURE(kernel(N_SIZE, base, S));
}
