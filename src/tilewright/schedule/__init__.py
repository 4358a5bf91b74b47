"""Checked schedule primitives and the traces that record them."""
