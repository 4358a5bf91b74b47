"""Prints lowered programs as C."""
