"""Lowers a program with bound loops to kernels in which every thread runs the same code."""
