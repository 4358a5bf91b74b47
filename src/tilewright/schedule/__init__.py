"""Defines the checked primitives of schedules, and the traces that record them."""
