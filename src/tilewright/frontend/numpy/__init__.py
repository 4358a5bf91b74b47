"""NumPy's functions inside a kernel: each adapts arguments, views and type promotion to an operator of `arrays`."""
