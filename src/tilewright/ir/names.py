"""Chooses names for new variables, buffers and blocks that nothing in a program has yet."""

from collections.abc import Container, Iterable

from tilewright.ir.memoization import remembered
from tilewright.ir.node import Node
from tilewright.ir.program import Program
from tilewright.ir.stmt import Block, Loop, bodies


class Namespace:
    """A source of names that are not taken: the stem itself, or else the stem with the lowest free number."""

    def __init__(self, taken: Iterable[str] = (), reserved: Container[str] = ()) -> None:
        """Starts from the names in use. The `reserved` ones count too, but are not copied, so there may be many."""
        self.taken = set(taken)
        self._reserved = reserved
        self._numbers: dict[str, int] = {}
        """Where the last search for each stem ended."""

    def new(self, stem: str) -> str:
        """Takes a new name that starts with a stem."""
        number = self._numbers.get(stem, 0)
        while (name := f"{stem}_{number}" if number else stem) in self.taken or name in self._reserved:
            number += 1
        self._numbers[stem] = number
        self.taken.add(name)
        return name


@remembered
def defined_names(root: Node) -> tuple[frozenset[str], frozenset[str]]:
    """Returns the names of the loop variables and iterators under a node, and those of the blocks."""
    inner = [defined_names(node) for body in bodies(root) for node in body]
    variables = root.names if isinstance(root, Loop) else root.bindings if isinstance(root, Block) else ()
    blocks = [root.name] if isinstance(root, Block) else []
    return frozenset(variables).union(*[own for own, _ in inner]), frozenset(blocks).union(*[own for _, own in inner])


def taken_names(program: Program) -> tuple[frozenset[str], frozenset[str]]:
    """Returns the names of a program's variables, buffers, sizes and parameters, and those of its blocks."""
    variables, blocks = defined_names(program)
    return variables.union(program.buffers, program.hints, (each.name for each in program.parameters)), blocks


class Names:
    """A source of names that nothing in a program has. Blocks have a namespace of their own."""

    def __init__(self, program: Program) -> None:
        self._values, self._blocks = map(Namespace, taken_names(program), program.reserved)

    def value(self, stem: str) -> str:
        """Takes a new name for a variable or a buffer."""
        return self._values.new(stem)

    def block(self, stem: str) -> str:
        """Takes a new name for a block."""
        return self._blocks.new(stem)
