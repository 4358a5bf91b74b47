"""Lowers an accelerator's instructions to calls of the C templates in its description."""
