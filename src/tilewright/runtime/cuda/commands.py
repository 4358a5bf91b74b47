"""Encodes the host's control flow as commands, which `native/host_program.c` runs without entering Python.

Sizes, addresses, scalars, kernels and loop counters are all numbered variables, and operands are formulas over them.
Whatever is no formula, such as a condition on an array's elements or an error, is a question for Python.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tilewright.analysis.messages import message
from tilewright.codegen.cuda.kernels import Launch
from tilewright.codegen.cuda.module import CudaModule
from tilewright.errors import Error
from tilewright.ir.arguments import Array
from tilewright.ir.conditions import slack
from tilewright.ir.dtypes import BOOL, INT32, INT64
from tilewright.ir.evaluator import Evaluator, Points
from tilewright.ir.expr import Const, Constraint, Failure, Junction, Load, Op, conjunction, negation
from tilewright.ir.index import ONE, Atom, Compound, Expr, Index, greatest, product
from tilewright.ir.stmt import Axis, Block, Body, Fail, If, Leave, Loop, Stmt, While, read_by, statements
from tilewright.lower.gpu.launches import limit_problem
from tilewright.lower.gpu.tensor_maps import TensorMap
from tilewright.lower.storage import offset_of
from tilewright.runtime._native import HostProgram
from tilewright.runtime.cuda.device import Context, DeviceMemory
from tilewright.runtime.formulas import Formula, Opcode, constant, fold, formula, packed, variable
from tilewright.targets.gpu import AXIS_LIMITS, MAX_THREADS, THREAD_LEVEL

Fetch = Callable[[int, int], bytes]
"""Waits for the GPU, and returns some bytes from an address there."""
Question = Callable[[bytes, Fetch], int]
"""Takes the variables' values, and returns a number or raises."""

_ALWAYS = constant(-1)
_MAP_OF_TF32 = 11
_MAP_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}
"""The driver's type of unsigned integers for each item size."""
_MAP_SWIZZLES = (0, 32, 64, 128)


class Command(IntEnum):
    """Numbers the commands as the extension does. All but the first and the last have a number and a formula."""

    STOP = 0
    SET = 1
    """Sets a variable."""
    JUMP = 2
    """Goes to a position if the formula is negative."""
    ASK = 3
    """Sets a variable to the answer to a question."""
    CLEAR = 4
    """Clears the status at an address."""
    CLOCK = 5
    """Starts or stops the clock of a step, in a call that is timed."""
    ALLOCATE = 6
    """Sets a variable to the address of so many bytes, which last until the call ends."""
    COPY = 7
    """Copies from an address to that in a variable. A second formula gives the bytes."""
    LAUNCH = 8


class Use(IntEnum):
    """Says how a call's argument is used, as the extension numbers it."""

    UNUSED = 0
    BY_VALUE = 1
    READ = 2
    WRITTEN = 3


class Place(NamedTuple):
    """Says where an array is: at an offset from the address in a variable."""

    base: int
    offset: int = 0

    def address(self, values: Array) -> int:
        """Returns the address for some values of the variables."""
        return int(values[self.base]) + self.offset

    @property
    def formula(self) -> Formula:
        """Returns the formula of the address."""
        return [Opcode.ADD, *variable(self.base), *constant(self.offset)] if self.offset else variable(self.base)


class Symbols(NamedTuple):
    """Holds the handles of a module's kernels and its resident arrays, on one GPU."""

    context: Context
    kernels: Mapping[str, int]
    arrays: Mapping[str, DeviceMemory]


class Link(NamedTuple):
    """Says how a module is loaded on a GPU, and which variables its symbols then go to."""

    load: Callable[[int | None], Symbols]
    kernels: dict[str, int]
    arrays: dict[str, int]


class Commands:
    """Collects the commands of one host program. Its first variables are the arguments, and the sizes follow."""

    def __init__(self, argument_count: int, size_count: int) -> None:
        self.words: list[int] = []
        self.links: list[Link] = []
        self._size_count = size_count
        self._variable_count = argument_count + size_count
        self._questions: list[Question] = []
        self._temporaries: list[Formula] = []

    def new_variable(self) -> int:
        """Returns the number of another variable."""
        self._variable_count += 1
        return self._variable_count - 1

    def allocate(self, size: Formula) -> Place:
        """Reserves memory on the GPU for each call. The size is in terms of the arguments and the sizes."""
        base = self.new_variable()
        self._temporaries.append([*constant(base), *size])
        return Place(base)

    def add(self, command: Command, number: int, value: Formula) -> int:
        """Appends a command, and returns the position of its number."""
        position = len(self.words) + 1
        self.words += [command, number, *value]
        return position

    def ask(self, question: Question) -> Formula:
        """Appends a question, and returns the formula of its answer."""
        answer = self.new_variable()
        self.add(Command.ASK, answer, constant(len(self._questions)))
        self._questions.append(question)
        return variable(answer)

    def arrive(self, *jumps: int) -> None:
        """Makes some earlier jumps go to the next command."""
        for position in jumps:
            self.words[position] = len(self.words)

    @contextmanager
    def unless_negative(self, value: Formula) -> Iterator[None]:
        """Skips the commands that are added meanwhile if a formula is negative."""
        jump = self.add(Command.JUMP, 0, value)
        yield
        self.arrive(jump)

    @contextmanager
    def timed(self, step: int) -> Iterator[None]:
        """Counts the commands that are added meanwhile as one step of a timed call."""
        self.add(Command.CLOCK, step, constant(True))
        yield
        self.add(Command.CLOCK, step, constant(False))

    def finish(self, uses: Sequence[tuple[Use, int]], stage: Callable[[int, bytes], bytes]) -> HostProgram:
        """Returns the program. Each argument's use comes with its size if it is a value, or else with its alignment.

        Given an argument's number and the sizes, `stage` describes its copy on the GPU.
        """
        counts = self._size_count, self._variable_count, len(self._temporaries)
        commands = packed([self.words, [Command.STOP]])
        load = partial(_first_values, self.links, self._variable_count)
        questions = tuple(self._questions)
        return HostProgram(packed(uses), *counts, packed(self._temporaries), commands, questions, stage, load)


def _first_values(links: Sequence[Link], count: int, ordinal: int | None) -> tuple[object, bytes]:
    """Loads all modules on a GPU. Returns its context, and what the variables hold at the start of a call."""
    values = np.zeros(count, np.uint64)
    loaded = [link.load(ordinal) for link in links]
    for link, symbols in zip(links, loaded, strict=True):
        values[list(link.kernels.values())] = [symbols.kernels[name] for name in link.kernels]
        values[list(link.arrays.values())] = [symbols.arrays[name].address for name in link.arrays]
    return loaded[0].context.native, values.tobytes()


class Scope(NamedTuple):
    """Says where the names in a module's host code are found."""

    module: CudaModule
    places: Mapping[str, Place]
    """For each array and scalar."""
    numbers: Mapping[Atom, int]
    status: Place | None


class ModuleEncoder:
    """Appends the host code of one module to some commands.

    `places` has the module's arguments and temporaries, apart from the resident ones, which `load` gives.
    """

    def __init__(
        self,
        commands: Commands,
        module: CudaModule,
        load: Callable[[int | None], Symbols],
        places: Mapping[str, Place],
        sizes: Mapping[str, int],
    ) -> None:
        self._commands = commands
        self._link = Link(
            load, {}, {name: commands.new_variable() for name in arrays_in(module.host.body).difference(places)}
        )
        self._leaving: dict[str, list[int]] = {}
        commands.links.append(self._link)
        scalars = (buffer for buffer in module.host.arguments if buffer.name in module.scalars)
        numbers: dict[Atom, int] = {Compound("data", (Load(each, ()),)): places[each.name].base for each in scalars}
        numbers |= sizes.items()
        reports = any(isinstance(node, Launch) and node.reports for node in statements(module.host))
        status = commands.allocate(constant(INT32.itemsize)) if reports else None
        resident = {name: Place(base) for name, base in self._link.arrays.items()}
        self._scope = Scope(module, {**places, **resident}, numbers, status)

    def encode(self) -> None:
        """Appends the checks of the requirements, the statements, and the check of the kernels' status."""
        host, status = self._scope.module.host, self._scope.status
        if status:
            self._commands.add(Command.CLEAR, 0, status.formula)
        for required in host.requirements:
            self._statement(If(negation(required.condition), (Fail(required.failure),)))
        self._body(host.body)
        if status:
            self._commands.ask(partial(_check_status, self._scope))

    def _body(self, body: Body) -> None:
        for statement in body:
            self._statement(statement)

    def _statement(self, statement: Stmt) -> None:
        commands = self._commands
        match statement:
            case Launch():
                self._launch(statement)
            case Loop(axes, body):
                self._loop(axes, body)
            case Block(name, _, body, domain, predicate):
                self._leaving[name] = [commands.add(Command.JUMP, 0, self._test(conjunction((*predicate, *domain))))]
                self._body(body)
                commands.arrive(*self._leaving.pop(name))
            case Leave(name):
                self._leaving[name].append(commands.add(Command.JUMP, 0, _ALWAYS))
            case If(condition, then, otherwise):
                with commands.unless_negative(self._test(condition)):
                    self._body(then)
                    done = commands.add(Command.JUMP, 0, _ALWAYS)
                self._body(otherwise)
                commands.arrive(done)
            case While(condition, body):
                start = len(commands.words)
                with commands.unless_negative(self._test(condition)):
                    self._body(body)
                    commands.add(Command.JUMP, start, _ALWAYS)
            case Fail(failure):
                commands.ask(partial(_fail, failure))

    def _loop(self, axes: Sequence[Axis], body: Body) -> None:
        if not axes:
            self._body(body)
            return
        commands, outer = self._commands, self._scope
        counter, stop = commands.new_variable(), commands.new_variable()
        commands.add(Command.SET, counter, self._number(axes[0].start))
        commands.add(Command.SET, stop, self._number(axes[0].stop))
        start = len(commands.words)
        with commands.unless_negative([Opcode.ADD, *variable(stop), *_complement(variable(counter))]):
            self._scope = outer._replace(numbers={**outer.numbers, axes[0].name: counter})
            self._loop(axes[1:], body)
            self._scope = outer
            commands.add(Command.SET, counter, [Opcode.ADD, *variable(counter), *constant(1)])
            commands.add(Command.JUMP, start, _ALWAYS)

    def _number(self, value: Index) -> Formula:
        try:
            return formula(value, self._scope.numbers)
        except KeyError:
            return self._commands.ask(partial(_evaluate, self._scope, value))

    def _test(self, condition: Expr) -> Formula:
        """Returns a formula that is negative where a condition fails."""
        try:
            return self._slack(condition)
        except KeyError:
            return [Opcode.ADD, *self._commands.ask(partial(_evaluate, self._scope, condition)), *constant(-1)]

    def _slack(self, condition: Expr) -> Formula:
        match condition:
            case Const() | Constraint():
                return formula(slack(condition), self._scope.numbers)
            case Junction(word, operands):
                return fold(Opcode.LEAST if word == "and" else Opcode.GREATEST, list(map(self._slack, operands)))
            case Op("not", (operand,)):
                return _complement(self._slack(operand))
        return [Opcode.ADD, *variable(self._scope.numbers[Compound("data", (condition,))]), *constant(-1)]

    def _launch(self, launch: Launch) -> None:
        commands, scope = self._commands, self._scope
        extents = dict.fromkeys(AXIS_LIMITS, ONE) | dict(launch.extents)
        threads = product(extents[axis] for axis in THREAD_LEVEL)
        rooms = [limit - extents[axis] for axis, limit in AXIS_LIMITS.items()]
        if open_rooms := [self._number(room) for room in (*rooms, MAX_THREADS - threads) if room.terms]:
            with commands.unless_negative(_complement(fold(Opcode.LEAST, open_rooms))):
                commands.ask(partial(_refuse_launch, scope, launch))
        if launch.name not in self._link.kernels:
            self._link.kernels[launch.name] = commands.new_variable()
        varying = [scope.places[name].formula for name in (*launch.arrays, *launch.scalars)]
        parameters = [*varying, *(variable(scope.numbers[name]) for name in launch.numbers)]
        if scope.status and launch.reports:
            parameters.append(scope.status.formula)
        blocks = [self._number(extents[axis] - 1) for axis in AXIS_LIMITS if axis not in THREAD_LEVEL]
        with commands.unless_negative(fold(Opcode.LEAST, blocks)):
            operands = [
                *map(constant, (len(launch.tensor_maps), len(parameters), len(varying))),
                variable(self._link.kernels[launch.name]),
                *(self._number(greatest(extents[axis], 1)) for axis in AXIS_LIMITS),
                constant(launch.shared_bytes),
                *(part for tensor_map in launch.tensor_maps for part in self._tensor_map(tensor_map)),
                *parameters,
            ]
            commands.words += [Command.LAUNCH, *(word for operand in operands for word in operand)]

    def _tensor_map(self, tensor_map: TensorMap) -> Iterator[Formula]:
        yield [Opcode.ADD, *self._scope.places[tensor_map.array].formula, *self._number(tensor_map.offset)]
        yield constant(_MAP_OF_TF32 if tensor_map.rounds else _MAP_TYPES[tensor_map.dtype.itemsize])
        yield constant(_MAP_SWIZZLES.index(tensor_map.swizzle_bytes))
        yield constant(tensor_map.corners is not None)
        yield constant(len(tensor_map.extents))
        for axis, extent in enumerate(tensor_map.extents):
            yield self._number(extent)
            yield self._number(tensor_map.strides[axis]) if axis < len(tensor_map.strides) else constant(0)
            for numbers in tensor_map.box, tensor_map.steps, *(tensor_map.corners or ((), ())):
                yield constant(numbers[axis] if axis < len(numbers) else 0)


def arrays_in(body: Body) -> set[str]:
    """Returns the names of the arrays and scalars that the host's statements or their kernels use."""
    names = set(read_by(*body))
    for launch in (node for node in statements(*body) if isinstance(node, Launch)):
        names.update(launch.arrays, launch.scalars, (tensor_map.array for tensor_map in launch.tensor_maps))
    return names


def _complement(value: Formula) -> Formula:
    """Returns `-value - 1`, which is negative exactly where the value is not."""
    return [Opcode.ADD, Opcode.MULTIPLY, *constant(-1), *value, *constant(-1)]


class _HostEvaluator(Evaluator):
    """Evaluates an expression of the host, and fetches the elements that it needs from the GPU."""

    def __init__(self, scope: Scope, variables: bytes, fetch: Fetch) -> None:
        self._scope = scope
        self._variables = variables
        self._values = np.frombuffer(variables, INT64)
        self._fetch = fetch
        self.points = {name: self._values[number] for name, number in scope.numbers.items() if isinstance(name, str)}

    def load(self, load: Load, points: Points, active: Any) -> Any:
        place = self._scope.places[load.buffer.name]
        if load.buffer.name in self._scope.module.scalars:
            return np.frombuffer(self._variables, load.dtype, 1, place.base * INT64.itemsize)[0]
        _check_status(self._scope, self._variables, self._fetch)
        offset = int(self.value(offset_of(load), points)) * load.dtype.itemsize
        content = self._fetch(place.address(self._values) + offset, load.dtype.itemsize)
        return np.bool_(content[0]) if load.dtype == BOOL else np.frombuffer(content, load.dtype)[0]


def _evaluate(scope: Scope, expr: Expr, variables: bytes, fetch: Fetch) -> int:
    evaluator = _HostEvaluator(scope, variables, fetch)
    with np.errstate(all="ignore"):
        return int(evaluator.value(expr, evaluator.points))


def _check_status(scope: Scope, variables: bytes, fetch: Fetch) -> int:
    """Raises the failure that a kernel has reported, if one has."""
    if scope.status:
        content = fetch(scope.status.address(np.frombuffer(variables, INT64)), INT32.itemsize)
        if number := int.from_bytes(content, "little"):
            raise scope.module.failures[number - 1].exception()
    return 0


def _fail(failure: Failure, variables: bytes, fetch: Fetch) -> int:
    raise failure.exception()


def _refuse_launch(scope: Scope, launch: Launch, variables: bytes, fetch: Fetch) -> int:
    problem = limit_problem({axis: _evaluate(scope, extent, variables, fetch) for axis, extent in launch.extents})
    raise Error(message(f"cannot launch a kernel of {scope.module.host.name}: {problem}", launch.origin))
