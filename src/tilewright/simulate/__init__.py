"""Simulators that run the code for a GPU or an accelerator on the host, and check it."""
