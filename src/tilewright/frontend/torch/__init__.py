"""Turns PyTorch's graphs of ATen operators into graphs of ours."""
