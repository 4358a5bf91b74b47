"""Prints plain C for the control core of an accelerator."""
