"""Prints the use of the blocks that `lower/heap.py` plans and `runtime/native/heap.c` provides."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tilewright.codegen.c.names import c_type
from tilewright.codegen.c.writer import Writer
from tilewright.ir.buffer import Buffer
from tilewright.lower.heap import Reserve

BLOCK_TYPE = """struct tw_heap_block {
  void *address;
  double bytes;
  int (*grow)(struct tw_heap_block *, double bytes, int failure);
  void *allocation;
};
"""
BLOCKS_PARAMETER = "struct tw_heap_block *tw_blocks"


@dataclass
class Heap:
    """Holds the numbers of a kernel's blocks, by the names of their buffers. Each thread has a row of them."""

    numbers: Mapping[str, int] = field(default_factory=dict)
    is_used_by_tasks: bool = False

    @property
    def row(self) -> int:
        """The number of blocks that one thread has."""
        return max(self.numbers.values(), default=-1) + 1

    def declare(self, writer: Writer, buffer: Buffer) -> None:
        """Declares the pointer to a buffer, which starts at whatever its block has from earlier uses."""
        name = buffer.name
        writer.line(f"{c_type(buffer.dtype)} *{writer.names[name]} = tw_blocks[{self.numbers[name]}].address;")

    def reserve(self, writer: Writer, node: Reserve) -> None:
        """Writes the comparison that decides whether a block has to grow, and the call if it does."""
        block = f"tw_blocks[{self.numbers[node.buffer.name]}]"
        size = " * ".join([f"{node.buffer.dtype.itemsize}.0", *(f"({writer.text(n)})" for n in node.factors)])
        with writer.braces(f"if (__builtin_expect({size} > {block}.bytes, 0))"):
            writer.line(f"const int tw_status = {block}.grow(&{block}, {size}, {writer.printer.status(node.failure)});")
            writer.line(f"if (tw_status) return tw_status;\n{writer.names[node.buffer.name]} = {block}.address;")

    def count_function(self) -> str:
        """Defines the entry point that tells the launcher how many blocks to provide."""
        count = f"tw_threads * {self.row}" if self.is_used_by_tasks else self.row
        return f"int64_t tw_block_count(int tw_threads) {{ return {count}; }}\n"
