"""Holds the built-in intrinsics, which describe hardware instructions by the loops that they compute."""
