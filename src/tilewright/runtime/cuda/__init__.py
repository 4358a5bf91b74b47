"""Compiles and runs CUDA through NVIDIA's own bindings, which are imported on first use."""
