"""The one intermediate representation: nodes, index algebra, printer and reference interpreter."""
