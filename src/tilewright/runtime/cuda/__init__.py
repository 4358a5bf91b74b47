"""Compiling and running CUDA through NVIDIA's own bindings, which are imported on first use."""
