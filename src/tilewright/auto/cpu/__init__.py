"""Rules for a CPU: cache blocks, packing, vectors and threads."""
