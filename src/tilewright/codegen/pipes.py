"""Prints a listing of an accelerator's instructions."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from textwrap import indent

from tilewright.ir.bounds import Ranges, ranges_of, simplify
from tilewright.ir.buffer import Buffer
from tilewright.ir.expr import conjunction
from tilewright.ir.expr_printer import expr_text, index_text
from tilewright.ir.index import index
from tilewright.ir.names import Namespace
from tilewright.ir.node import N, find
from tilewright.ir.printer import statement_text
from tilewright.ir.program import Program
from tilewright.ir.spelling import identifier
from tilewright.ir.stmt import Axis, Body, If, Loop, Stmt, Store
from tilewright.ir.substitute import substitute
from tilewright.lower.accelerator.boxes import box_bounds
from tilewright.lower.accelerator.nodes import Allocation, CoreTasks, Flag, Instruction, ScalarCode
from tilewright.lower.accelerator.packing import Tilings, pack_frozen
from tilewright.lower.accelerator.pipeline import lower_for_accelerator
from tilewright.lower.accelerator.three_address import SCRATCH
from tilewright.lower.accelerator.useful_work import MatrixWork, useful_work
from tilewright.targets.accelerator import Accelerator


@dataclass(frozen=True)
class PipesModule:
    """Holds the lowered program that the simulator runs."""

    program: Program
    target: Accelerator
    work: tuple[MatrixWork, ...] = ()
    tilings: Tilings = field(default_factory=dict)

    @property
    def source(self) -> str:
        """Returns the listing, which has a line for each statement."""
        program, target = self.program, self.target
        arrays = (f"{_declared(b)} in {target.memories[0].name}" for b in (*program.arguments, *program.temporaries))
        text = "\n".join([f"# {program.name} for {target.name}", *arrays, *_body(program.body, {}, target), ""])
        for name in {store.buffer.name for store in find(Store, program) if store.buffer.name.startswith(SCRATCH)}:
            text = text.replace(identifier(name), name)
        return text


def emit_pipes(program: Program, target: Accelerator, original: Program, frozen: Collection[str] = ()) -> PipesModule:
    """Lowers a scheduled program for an accelerator. Its useful work is counted in `original`, its unscheduled form."""
    packed, tilings = pack_frozen(program, frozen)
    return PipesModule(lower_for_accelerator(packed, target), target, useful_work(program, original), tilings)


def _declared(buffer: Buffer) -> str:
    return f"{buffer.name}: {buffer.dtype}[{', '.join(map(index_text, buffer.shape))}]"


def _room(room: Allocation, target: Accelerator) -> str:
    memory = target.memory(room.buffer.memory)
    layout = ", in fractals of {} x {}".format(*memory.tile(room.buffer.dtype.itemsize)) if memory.rows > 1 else ""
    return f"{_declared(room.buffer)} in {memory.name} at {room.address}, {room.size} bytes{layout}"


def _ranges(axes: Sequence[Axis]) -> str:
    return ", ".join(f"{axis.name} in {index_text(axis.start)}:{index_text(axis.stop)}" for axis in axes)


def _nested(heading: str, lines: Iterator[str] | Sequence[str]) -> list[str]:
    return [heading, *(indent(line, "    ") for line in lines)]


def _body(body: Body, ranges: Ranges, target: Accelerator) -> Iterator[str]:
    return (line for node in body for line in _statement(node, ranges, target))


def _statement(node: Stmt, ranges: Ranges, target: Accelerator) -> list[str]:
    match node:
        case CoreTasks(axes, body, rooms):
            inside = [*(_room(room, target) for room in rooms), *_body(body, {**ranges, **ranges_of(axes)}, target)]
            return _nested(f"on the cores, for {_ranges(axes)}:" if axes else "on one core:", inside)
        case Loop(axes, body):
            return _nested(f"for {_ranges(axes)}:", _body(body, {**ranges, **ranges_of(axes)}, target))
        case If(condition, then, otherwise):
            rest = _nested("else:", _body(otherwise, ranges, target)) if otherwise else []
            return [*_nested(f"if {expr_text(condition)}:", _body(then, ranges, target)), *rest]
        case Flag(word, source, other, number):
            return [f"{node.pipe:5} {word}_flag {source}->{other}, {index_text(number)}"]
        case ScalarCode(pipe, body):
            return _nested(f"{pipe:5} element by element:", list(map(statement_text, body)))
        case Instruction():
            return [_instruction(node, ranges)]
    return ["barrier"]


def _instruction(node: Instruction, ranges: Ranges) -> str:
    letters = {name: Namespace(ranges).new("xyzuvw"[n % 6] + "_" * (n // 6)) for n, name in enumerate(node.names)}
    inside = {**ranges, **ranges_of(node.axes)}
    bounds = box_bounds(node.axes, node.conditions)

    def tidy(part: N) -> N:
        return substitute(simplify(part, inside), {name: index(letter) for name, letter in letters.items()})

    axes = [Axis(letters[axis.name], tidy(axis.start), tidy(axis.stop)) for axis in bounds.axes]
    rest = [*bounds.guards, *bounds.mask]
    clauses = [f"for {_ranges(axes)}"] if axes else []
    if rest:
        clauses.append(f"if {expr_text(tidy(conjunction(rest)))}")
    return "  ".join([f"{node.pipe:5} {node.name:13} {statement_text(tidy(node.store))}", *clauses])
