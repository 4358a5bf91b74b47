"""The one intermediate representation: nodes, index algebra, printer and reference interpreter."""

from tilewright.ir import printer as printer  # so that any program can be printed
