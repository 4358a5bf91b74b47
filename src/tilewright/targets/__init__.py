"""Hardware as data: memories, vector units and intrinsics."""
