"""The reference interpreter: slow, literal, and strict about what compiled code takes on trust."""

from collections import Counter
from typing import Any, cast

import numpy as np

from tilewright.errors import Error
from tilewright.ir.arguments import Array, allocate, bind, return_value, with_defaults
from tilewright.ir.buffer import Buffer
from tilewright.ir.callees import in_python
from tilewright.ir.calls import HostCall, Operand
from tilewright.ir.evaluator import Evaluator, Points
from tilewright.ir.expr import Load, Op
from tilewright.ir.index import Index, evaluate
from tilewright.ir.inits import separate_inits
from tilewright.ir.interleaved import as_passed, as_stored
from tilewright.ir.names import Names
from tilewright.ir.operators import OPERATORS
from tilewright.ir.program import Program
from tilewright.ir.stmt import Axis, Block, Body, Fail, If, Leave, Loop, Measure, Stmt, Store, While, variables_of

Values = dict[str, int]


def interpret(program: Program, *args: Any, traffic: Counter[str] | None = None) -> Any:
    """Runs a program on its arguments, one iteration after another, and returns its results.

    `traffic` counts the bytes that copy blocks read, by `source->destination` memory.
    """
    values = with_defaults(program, args, {})
    arrays, sizes = bind(program, values)
    sizes |= dict.fromkeys(program.measured, 0)
    results = program.arguments[len(program.inputs) :]
    arrays |= {buffer.name: allocate(as_passed(buffer), sizes) for buffer in results}
    machine = Interpreter(
        {name: as_stored(array) for name, array in arrays.items()}, sizes, Counter() if traffic is None else traffic
    )
    machine.generators = {p.name: value for p, value in zip(program.parameters, values, strict=True)}
    with np.errstate(all="ignore"):
        for requirement in program.requirements:
            if not machine.value(requirement.condition, sizes):
                raise requirement.failure.exception()
        machine.written.update({buffer.name: set() for buffer in results})
        machine.declared.update({buffer.name: buffer for buffer in results})
        machine.declare(program.temporaries)
        machine.run(separate_inits(program, Names(program)).body, sizes)
    moved = {buffer.name: machine.arrays[buffer.name] for buffer in results if program.has_measured_shape(buffer)}
    return return_value(program, arrays | moved)


class Interpreter(Evaluator):
    """Runs statements on NumPy arrays, one element at a time."""

    def __init__(self, arrays: dict[str, Array], sizes: Values, traffic: Counter[str]) -> None:
        self.traffic = traffic
        self.destination: str | None = None
        """The memory that the running copy block writes."""
        self.arrays = arrays
        self.sizes = sizes
        self.written: dict[str, set[tuple[int, ...]]] = {}
        self.declared: dict[str, Buffer] = {}
        self.measured: Values = {}
        self.generators: dict[str | None, Any] = {}

    def declare(self, buffers: tuple[Buffer, ...]) -> None:
        """Gives each of some buffers a fresh array, of which nothing is written yet."""
        for buffer in buffers:
            self.arrays[buffer.name] = allocate(buffer, self.sizes)
            self.written[buffer.name] = set()
            self.declared[buffer.name] = buffer

    def measure(self, size: str, value: int) -> None:
        """Gives a size its value. The arrays whose shapes use it keep the memory that both shapes have."""
        self.sizes[size] = self.measured[size] = value
        for name, buffer in self.declared.items():
            if size in variables_of(buffer.shape):
                old, new = self.arrays[name], allocate(buffer, self.sizes)
                new.flat[: min(old.size, new.size)] = old.flat[: new.size]
                self.arrays[name] = new

    def run(self, body: Body, values: Values) -> str | None:
        """Runs statements, and returns the name of the block that control is leaving, if it is leaving one."""
        for statement in body:
            if leaving := self.step(statement, values):
                return leaving
        return None

    def step(self, statement: Stmt, values: Values) -> str | None:
        """Runs one statement, as `run` does."""
        values = values | self.measured if self.measured else values
        match statement:
            case Measure(size, value):
                self.measure(size, self.number(value, values))
            case Store(buffer, _, value):
                assert value.dtype == buffer.dtype, f"{value.dtype} is stored into {buffer.name}"
                self._store(statement.target, self.value(value, values), values)
            case HostCall():
                self._call(statement, values)
            case Loop(axes):
                return self.iterate(statement, axes, values)
            case Block():
                return self.enter(statement, values)
            case If(condition, then, otherwise):
                return self.run(then if self.value(condition, values) else otherwise, values)
            case While(condition, body):
                while self.value(condition, values | self.measured):
                    if leaving := self.run(body, values):
                        return leaving
            case Leave(block):
                return block
            case Fail(failure):
                raise failure.exception()
        return None

    def _store(self, target: Load, value: Any, values: Values) -> None:
        position = self._position(target.buffer, target.indices, values)
        self.arrays[target.buffer.name][position] = value
        self.written.get(target.buffer.name, set()).add(position)

    def _call(self, call: HostCall, values: Values) -> None:
        """Runs a call's meaning on copies of its operands."""

        def points(operand: Operand, shape: tuple[int, ...]) -> list[tuple[tuple[int, ...], Values]]:
            return [(at, values | dict(zip(operand.subscripts, at, strict=True))) for at in np.ndindex(shape)]

        copies, given = [], []
        for operand, formal in zip(call.passed, call.callee.formals, strict=True):
            copy = np.zeros([max(self.number(extent, values), 0) for extent in operand.shape], operand.element.dtype)
            for at, point in points(operand, copy.shape) if operand.role != "write" else ():
                copy[at] = self.value(operand.element, point)
            copies.append(copy)
            array = copy.view(formal.dtype)[..., 0] if operand.is_complex else copy
            given.append(array if array.ndim or operand.role != "read" else array.item())
        if made := in_python(call.callee)(self.generators.get(call.generator), *given):
            self.generators[call.generator] = made
        for operand, copy in zip(call.passed, copies, strict=True):
            for at, point in points(operand, copy.shape) if operand.role != "read" else ():
                self._store(cast(Load, operand.element), copy[at], point)

    def iterate(self, loop: Loop, axes: tuple[Axis, ...], values: Values) -> str | None:
        """Runs a loop's body for all values of the axes that have none yet."""
        if not axes:
            self.declare(loop.temporaries)
            return self.run(loop.body, values)
        for number in range(self.number(axes[0].start, values), self.number(axes[0].stop, values)):
            if leaving := self.iterate(loop, axes[1:], {**values, axes[0].name: number}):
                return leaving
        return None

    def enter(self, block: Block, values: Values) -> str | None:
        """Runs a block, if its predicate and its domain hold."""
        if not all(self.value(condition, values) for condition in block.predicate):
            return None
        inner = values | {name: self.number(binding, values) for name, binding in block.bindings.items()}
        if not all(self.value(condition, inner) for condition in block.domain):
            return None
        self.declare(block.temporaries)
        self.destination = block.store.buffer.memory if block.copy and block.store else None
        leaving = self.run(block.body, inner)
        self.destination = None
        return None if leaving == block.name else leaving

    def number(self, value: Index, values: Points) -> int:
        """Evaluates an index."""
        return evaluate(value, values, lambda data: int(self.value(data, values)))

    def _position(self, buffer: Buffer, indices: tuple[Index, ...], values: Points) -> tuple[int, ...]:
        position = tuple(self.number(value, values) for value in indices)
        if not all(0 <= n < extent for n, extent in zip(position, self.arrays[buffer.name].shape, strict=True)):
            raise Error(f"invalid program: {buffer.name}{list(position)} is out of bounds")
        return position

    def load(self, load: Load, points: Points, active: Any) -> Any:
        buffer = load.buffer
        position = self._position(buffer, load.indices, points)
        if buffer.name in self.written and position not in self.written[buffer.name]:
            raise Error(f"invalid program: {buffer.name}{list(position)} is read before it is written")
        if self.destination:
            self.traffic[f"{buffer.memory}->{self.destination}"] += buffer.dtype.itemsize
        return self.arrays[buffer.name][position]

    def apply(self, op: Op, operands: list[Any]) -> Any:
        dtype = op.operands[0].dtype
        assert all(operand.dtype == dtype for operand in op.operands), f"{op.name} mixes types"
        assert dtype.kind in OPERATORS[op.name].kinds, f"{op.name} of {dtype}"
        return super().apply(op, operands)
