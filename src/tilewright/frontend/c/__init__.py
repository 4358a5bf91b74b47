"""The regions of a C file between `#pragma scop` and `#pragma endscop`."""
