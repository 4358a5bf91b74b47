"""Turns vector loops into explicit vector IR, for CPUs and GPUs alike.

`obstacles` says which loops have vector code, `loops` divides their iterations into vectors, `widening` rewrites a
body for one of those, and `scalarize` breaks the result up again for a target whose vectors only move data.
"""
