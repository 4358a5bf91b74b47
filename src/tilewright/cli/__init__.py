"""Implements the `tilewright` command."""
