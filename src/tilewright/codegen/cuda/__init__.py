"""Prints CUDA, in the part of the language that is also C, so that the simulator can run the same text."""
