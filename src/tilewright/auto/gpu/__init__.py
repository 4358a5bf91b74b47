"""The rules that map a program to the blocks, warps and threads of a GPU."""
