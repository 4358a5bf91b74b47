"""The statements that C and CUDA have in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from tilewright.codegen.c.scalar import bare
from tilewright.codegen.c.writer import Writer
from tilewright.ir.bounds import ranges_of
from tilewright.ir.buffer import Buffer
from tilewright.ir.index import Index, has_data
from tilewright.ir.stmt import Block, Body, Fail, If, Leave, Loop, Stmt, Store, While


class ControlFlow(ABC):
    def __init__(self, writer: Writer) -> None:
        self.writer = writer
        self._labels: dict[str, str] = {}

    @abstractmethod
    def _body(self, body: Body, temporaries: Sequence[Buffer] = ()) -> None: ...

    def _type(self, *values: Index) -> str:
        """Of a variable that takes these values."""
        return "int64_t"

    def _plain(self, node: Stmt) -> None:
        writer, value = self.writer, self.writer.scalar.value
        match node:
            case Store():
                writer.line(f"{writer.element(node.target)} = {bare(value(node.value))};")
            case Loop():
                self._serial(node, 0)
            case If(condition, then, otherwise):
                with writer.braces(f"if ({bare(value(condition))})"):
                    self._body(then)
                if otherwise:
                    with writer.braces("else"):
                        self._body(otherwise)
            case While(condition, body):
                with writer.braces(f"while ({bare(value(condition))})"):
                    self._body(body)
            case Block(name):
                self._labels.pop(name, None)
                with writer.braces():
                    self._body(node.body, node.temporaries)
                if name in self._labels:
                    writer.line(f"{self._labels[name]}:;")
            case Leave(name):
                self._labels[name] = self._labels.get(name) or writer.names.new(f"after_{name}")
                writer.line(f"goto {self._labels[name]};")
            case Fail(failure):
                writer.line(writer.scalar.stop(failure))

    def _serial(self, loop: Loop, depth: int) -> None:
        if depth == len(loop.axes):
            self._iteration(loop)
            return
        writer, axis = self.writer, loop.axes[depth]
        name, start, stop = writer.names[axis.name], writer.text(axis.start), writer.text(axis.stop)
        if has_data(axis.stop) or axis.stop.compounds:
            end = writer.names[f"{axis.name}'end"]
            start, stop = f"{start}, {end} = {stop}", end
        known = {} if has_data(axis.start) or has_data(axis.stop) else ranges_of([axis])
        heading = f"for ({self._type(axis.start, axis.stop)} {name} = {start}; {name} < {stop}; {name}++)"
        with writer.braces(heading), writer.knowing(known):
            self._serial(loop, depth + 1)

    def _iteration(self, loop: Loop) -> None:
        self._body(loop.body, loop.temporaries)
