"""Python loops and the block dialect, read into programs."""
