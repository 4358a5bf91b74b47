"""Prints JAX Pallas kernels for a TPU."""
