"""Lowering for accelerators, from blocks to instructions on pipes. `pipeline.py` lists the passes."""
