"""Lowers blocks to flat loops and vectors over flat storage. `pipeline` lists the passes."""
