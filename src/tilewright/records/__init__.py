"""Stores the results of tuning, and finds the tuned schedule of a program."""
