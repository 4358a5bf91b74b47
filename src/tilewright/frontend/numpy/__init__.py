"""NumPy's functions of whole arrays, as formulas for one element and as loops."""
