"""From blocks on an accelerator's units to instructions on its pipes."""
