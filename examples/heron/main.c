/* Runs the exported network on each image of the standard input, and writes its scores to the standard output. */
#include <stdio.h>

#include "classify.h"

int main(void) {
  static float image[3 * 16 * 16], scores[10];
  while (fread(image, sizeof image, 1, stdin)) {
    int status = classify(image, scores);
    if (status) return fprintf(stderr, "%s\n", classify_error(status)), 1;
    fwrite(scores, sizeof scores, 1, stdout);
  }
  return 0;
}
