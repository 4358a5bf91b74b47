"""The math functions on vectors, as straight-line C. Start at `definitions.py`."""
