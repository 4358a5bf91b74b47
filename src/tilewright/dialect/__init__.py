"""The parser of the block dialect, which is the IR written in Python syntax. `parser.py` is the entry point."""
