"""Complex numbers, which exist only while a Python function is translated.

The translation treats a complex type like any other, and builds the expressions of `expressions.py`. At its end
`splitting.py` replaces each complex value by two real ones, with the formulas of `arithmetic.py` and `elementary.py`.
"""
