"""Rules that choose a schedule. They decide what pays; the primitives decide what is legal."""
