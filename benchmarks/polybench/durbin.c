/* Durbin's recursion for the Toeplitz system whose autocorrelations are r / n. */
#include "harness.h"

#define N_SIZE SIZED(2000)

static void kernel(int n, double r[N_SIZE], double y[N_SIZE]) {
  double next[N_SIZE], reflection, error = 1;
#pragma scop
  y[0] = reflection = -r[0] / n;
  for (int k = 1; k < n; k++) {
    error *= 1 - reflection * reflection;
    double sum = 0;
    for (int i = 0; i < k; i++) sum += r[k - i - 1] * y[i];
    reflection = -(r[k] + sum) / n / error;
    for (int i = 0; i < k; i++) next[i] = y[i] + reflection * y[k - i - 1];
    for (int i = 0; i < k; i++) y[i] = next[i];
    y[k] = reflection;
  }
#pragma endscop
}

int main(void) {
  void *r = reals(N_SIZE);
  void *y = reals(N_SIZE);
  MEASURE(kernel(N_SIZE, r, y));
}
