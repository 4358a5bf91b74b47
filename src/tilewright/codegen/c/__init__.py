"""Prints C for CPUs, in the dialect that gcc and clang share."""
