"""The text of one C function as it is written, and how its buffers are reached."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from tilewright.codegen.c.names import Identifiers
from tilewright.codegen.c.prelude import Prelude
from tilewright.codegen.c.scalar import ScalarPrinter, bare
from tilewright.codegen.c.vectors import Vectors
from tilewright.ir.bounds import Ranges, simplify
from tilewright.ir.expr import Load
from tilewright.ir.index import Index
from tilewright.ir.substitute import substitute
from tilewright.lower.storage import offset_of
from tilewright.targets.base import Target


class Spill(Exception):
    """A buffer that was given variables of its own is used in a way that needs an address."""


@dataclass(frozen=True)
class Variables:
    """A buffer that is held in C variables, each a scalar or a vector."""

    names: tuple[str, ...]
    lanes: int


@dataclass
class Writer:
    target: Target
    spilled: frozenset[str]
    """The buffers that have to be in memory."""
    names: Identifiers = field(default_factory=Identifiers)
    lines: list[str] = field(default_factory=list)
    depth: int = 1
    variables: dict[str, Variables] = field(default_factory=dict)
    ahead: dict[str, dict[str, Index]] = field(default_factory=dict)
    """For each buffer that is prefetched here, the values of the loop variables to fetch for."""

    def __post_init__(self) -> None:
        self.prelude = Prelude(self.target)
        self.scalar = ScalarPrinter(self.prelude, self.names, self.element)

    def line(self, text: str) -> None:
        self.lines += ["  " * self.depth + part for part in text.splitlines()]

    @contextmanager
    def braces(self, heading: str = "") -> Iterator[None]:
        if heading.startswith("else") and self.lines[-1].strip() == "}":
            self.lines[-1] += f" {heading} {{"
        else:
            self.line(f"{heading} {{".lstrip())
        self.depth += 1
        yield
        self.depth -= 1
        self.line("}")

    @contextmanager
    def collecting(self) -> Iterator[list[str]]:
        """Collects the body of another function."""
        outer, self.lines, self.depth = (self.lines, self.depth), [], 1
        yield self.lines
        self.lines, self.depth = outer

    @contextmanager
    def function(self) -> Iterator[list[str]]:
        """The same for one that returns a status."""
        with self.collecting() as lines:
            yield lines
            self.line("return 0;")

    @property
    def ranges(self) -> Ranges:
        return self.scalar.ranges

    @contextmanager
    def knowing(self, ranges: Ranges, forgetting: Collection[str] = ()) -> Iterator[None]:
        outer = self.ranges
        self.scalar.ranges = {name: bounds for name, bounds in {**outer, **ranges}.items() if name not in forgetting}
        yield
        self.scalar.ranges = outer

    def text(self, value: Index) -> str:
        return bare(self.scalar.index(simplify(value, self.ranges)))

    def offset(self, element: Load) -> Index:
        return simplify(offset_of(element), self.ranges)

    def element(self, element: Load) -> str:
        name, offset = element.buffer.name, self.offset(element)
        if (held := self.variables.get(name)) is None:
            return f"{self.names[name]}[{bare(self.scalar.index(offset))}]"
        if offset.constant not in range(len(held.names) * held.lanes):
            raise Spill(name)
        position, lane = divmod(offset.offset, held.lanes)
        return held.names[position] + (f"[{lane}]" if held.lanes > 1 else "")

    def prefetch(self, element: Load) -> None:
        if later := self.ahead.get(element.buffer.name):
            address = (
                f"{self.names[element.buffer.name]} + {self.scalar.index(substitute(self.offset(element), later))}"
            )
            self.line(f"__builtin_prefetch({address});")

    def pointer(self, element: Load) -> str:
        if element.buffer.name in self.variables:
            raise Spill(element.buffer.name)
        return f"&{self.element(element)}"

    def vector(self, element: Load, lanes: int) -> str:
        """The vector that starts at an element, which can be read or assigned."""
        if (held := self.variables.get(element.buffer.name)) is None:
            return Vectors(self.prelude, lanes).at(element.dtype, self.pointer(element))
        if held.lanes != lanes or (offset := self.offset(element)).constant not in range(
            0, len(held.names) * lanes, lanes
        ):
            raise Spill(element.buffer.name)
        return held.names[offset.offset // lanes]
