"""Runs the compiler's stages in order, from a program or a graph to loaded code."""
