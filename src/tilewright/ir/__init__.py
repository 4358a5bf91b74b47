"""Defines the one intermediate representation: its nodes, index algebra, printer and reference interpreter."""

from tilewright.ir import printer as printer  # so that any program can be printed
