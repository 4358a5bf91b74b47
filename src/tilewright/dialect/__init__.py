"""The block dialect: the IR written in Python syntax, which is read and never run."""
