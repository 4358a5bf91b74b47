"""An accelerator on the host, driven by its description."""
