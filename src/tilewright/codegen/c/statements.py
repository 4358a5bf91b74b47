"""Prints the statements that C and CUDA have in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from tilewright.codegen.c.scalar import bare
from tilewright.codegen.c.writer import Writer
from tilewright.ir.bounds import ranges_of
from tilewright.ir.buffer import Buffer
from tilewright.ir.index import Index, has_data
from tilewright.ir.node import contains
from tilewright.ir.stmt import Axis, Block, Body, Fail, If, Leave, Loop, Stmt, Store, While


class StatementWriter(ABC):
    """Writes scalar stores and control flow. A subclass declares the temporaries, and adds its own statements."""

    def __init__(self, writer: Writer) -> None:
        self.writer = writer
        self._labels: dict[str, str] = {}

    @abstractmethod
    def _body(self, body: Body, temporaries: Sequence[Buffer] = ()) -> None: ...

    def _type(self, *values: Index) -> str:
        """Returns the type of a variable that takes these values."""
        return "int64_t"

    def _condition(self, branch: If) -> str:
        return bare(self.writer.printer.value(branch.condition))

    def _statement(self, node: Stmt) -> None:
        writer, printer = self.writer, self.writer.printer
        match node:
            case Store():
                writer.line(f"{printer.element(node.target)} = {bare(printer.value(node.value))};")
            case Loop():
                self._serial(node, node.axes)
            case If(_, then, otherwise):
                with writer.braces(f"if ({self._condition(node)})"):
                    self._scope(then)
                if otherwise:
                    with writer.braces("else"):
                        self._scope(otherwise)
            case While(condition, body):
                with writer.braces(f"while ({bare(printer.value(condition))})"):
                    self._body(body)
            case Block():
                self._block(node)
            case Leave(name):
                self._labels[name] = self._labels.get(name) or writer.names.new(f"after_{name}")
                writer.line(f"goto {self._labels[name]};")
            case Fail(failure):
                writer.line(printer.stop(failure))
            case _:
                raise TypeError(f"cannot print {node!r}")

    def _scope(self, body: Body, temporaries: Sequence[Buffer] = ()) -> None:
        """Writes all that stands between two braces, where a lone block needs none of its own."""
        match body:
            case [Block() as block] if not contains(Leave, block):
                self._scope(block.body, (*temporaries, *block.temporaries))
            case _:
                self._body(body, temporaries)

    def _block(self, block: Block) -> None:
        self._labels.pop(block.name, None)
        if block.temporaries:
            with self.writer.braces():
                self._body(block.body, block.temporaries)
        else:
            self._body(block.body)
        if block.name in self._labels:
            self.writer.line(f"{self._labels[block.name]}:;")

    def _serial(self, loop: Loop, axes: Sequence[Axis]) -> None:
        if not axes:
            self._scope(loop.body, loop.temporaries)
            return
        axis = axes[0]
        known = {} if has_data(axis.start) or has_data(axis.stop) else ranges_of([axis])
        with self.writer.braces(self._heading(axis.name, axis.start, axis.stop)), self.writer.knowing(known):
            self._serial(loop, axes[1:])

    def _heading(self, variable: str, start: Index, stop: Index, step: int = 1) -> str:
        """Returns the heading of a `for` loop that evaluates its bounds once."""
        writer, name = self.writer, self.writer.names[variable]
        first, limit = writer.text(start), writer.text(stop)
        if stop.compounds:
            end = writer.names[f"{variable}'end"]
            first = f"{first}, {end} = {limit}"
            limit = end
        increment = f"{name}++" if step == 1 else f"{name} += {step}"
        return f"for ({self._type(start, stop)} {name} = {first}; {name} < {limit}; {increment})"
