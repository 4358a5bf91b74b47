"""Keeps a quantized graph in integers, by algebra on its formulas. `passes.py` has the steps in order."""
