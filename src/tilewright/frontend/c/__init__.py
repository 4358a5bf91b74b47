"""The C front end, for regions between `#pragma scop` and `#pragma endscop`.

`scop.py` translates a region into a program, and `rewrite.py` writes the C that replaces it.
"""
