"""C for processors with vector units, in the dialect that gcc and clang share."""
