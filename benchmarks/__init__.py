"""Tilewright beside the libraries that it competes with. Run `python -m benchmarks --help`."""
