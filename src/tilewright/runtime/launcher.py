"""Describes a program's calling convention to the extension, which then checks calls without entering Python."""

import sys
from collections.abc import Iterable, Iterator
from enum import IntEnum
from importlib import import_module
from typing import NamedTuple

from tilewright.ir.arguments import GENERATOR_MODULES, argument_strides, scalar_type
from tilewright.ir.buffer import Buffer
from tilewright.ir.conditions import slack
from tilewright.ir.expr import Junction, constant_value
from tilewright.ir.index import Atom, Expr, Index, index
from tilewright.ir.interleaved import as_passed
from tilewright.ir.program import (
    ArrayParameter,
    FixedParameter,
    GeneratorParameter,
    Parameter,
    Program,
    Result,
    ScalarParameter,
)
from tilewright.runtime._native import HostProgram, Launcher, Library
from tilewright.runtime.captures import Magnitude, Place
from tilewright.runtime.formulas import formula, packed
from tilewright.runtime.interface import Interface
from tilewright.runtime.tuples import Path

NONE = -1


class CheckKind(IntEnum):
    """Numbers the kinds of checks as the extension does."""

    ARRAY = 0
    REPEATED_ARRAY = 1
    SCALAR = 2
    INTEGER_SIZE = 3
    NEGATED_SIZE = 4
    FIXED = 5
    GUARD = 6
    BOUNDED_INTEGER = 7
    GENERATOR = 8


RESULT_FORMS = ("array", "numpy", "python", "flag", "constant")


class LauncherCheck(NamedTuple):
    """Describes a parameter or a guard. Its value is the argument at `position`, or else `name` in `owner`."""

    kind: CheckKind
    position: int
    owner: object
    name: str
    expected: object = None
    """An array's dtype, a scalar's type, or the value itself."""
    slot: int = NONE
    """Which of `Program.arguments` it is."""
    written: bool = False
    geometry: bytes = b""
    """Formulas for an array's rank, and then for each axis's extent and stride in bytes; or an integer's bounds."""
    path: Path = ()
    """Where the value lies inside the argument, if that is a tuple. An earlier check has made sure of its form."""


class SizeSource(NamedTuple):
    """Says where a symbolic size is read: an integer argument, or an array's extent or stride along `axis`."""

    check: int
    axis: int = NONE
    is_stride: bool = False


class ResultSlot(NamedTuple):
    """Says where a result is found or allocated, and how it is returned."""

    form: int
    slot: int
    check: int
    """The parameter that holds it, if one does; otherwise it is allocated."""
    content: object
    """Its dtype, or the constant itself."""
    shape: bytes | None
    """Formulas for its rank and its extents, or None if the kernel allocates it."""
    geometry: int = NONE
    """For a view, the slot in which the kernel describes it."""
    geometry_length: int = 0


def make_launcher(
    program: Program, written: frozenset[str], interface: Interface, library: Library | HostProgram, condition: Expr
) -> Launcher | None:
    """Returns a program's launcher. Without one, as if it returns a scalar parameter, all calls go through Python."""
    scalars = [parameter.buffer for parameter in program.parameters if isinstance(parameter, ScalarParameter)]
    if any(buffer in scalars for result in program.results for buffer in result.buffers):
        return None
    checks = [_check(program, parameter, written, interface) for parameter in program.parameters]
    checks += [LauncherCheck(CheckKind.GUARD, *_at(guard.place), guard.value) for guard in interface.guards]
    sources = size_sources(program)
    sizes = tuple(sources[size.name] for size in program.sizes)
    results = tuple(slot for result in program.results for slot in _result_slots(program, result))
    return Launcher(
        library,
        len(program.arguments),
        tuple(checks),
        sizes,
        results,
        program.returns_tuple,
        _choice(condition, program),
        interface.result_form,
    )


def size_sources(program: Program) -> dict[str, SizeSource]:
    """Finds each size as `bind` does: in an integer argument, or else in the first extent or stride that is it."""
    sources: dict[str, SizeSource] = {}
    for number, parameter in enumerate(program.parameters):
        if isinstance(parameter, ArrayParameter):
            passed = as_passed(parameter.buffer)
            for is_stride, symbols in (False, passed.shape), (True, passed.strides or ()):
                for axis, symbol in enumerate(symbols):
                    if symbol.name:
                        sources.setdefault(symbol.name, SizeSource(number, axis, is_stride))
        elif not isinstance(parameter, ScalarParameter | FixedParameter | GeneratorParameter):
            sources[parameter.name] = SizeSource(number)
    return sources


def _at(place: Place) -> tuple[int, object, str]:
    return NONE, place.owner, sys.intern(place.name)


def _check(program: Program, parameter: Parameter, written: frozenset[str], interface: Interface) -> LauncherCheck:
    place = interface.places.get(parameter.name)
    given = interface.magnitudes.get(parameter.name, Magnitude(parameter.name, int, 1))
    items = {item: (name, path) for name, own in interface.tuple_items.items() for path, item in own.items()}
    argument, path = items.get(given.parameter, (given.parameter, ()))
    source = _at(place) if place else (list(interface.signature.parameters).index(argument), None, "")
    return _check_at(source, program, parameter, written, given)._replace(path=path)


def _check_at(
    source: tuple[int, object, str], program: Program, parameter: Parameter, written: frozenset[str], given: Magnitude
) -> LauncherCheck:
    match parameter:
        case ArrayParameter(name, buffer):
            kind = CheckKind.ARRAY if name == buffer.name else CheckKind.REPEATED_ARRAY
            slot = program.arguments.index(buffer)
            geometry = _encode(_geometry(passed := as_passed(buffer)), program)
            return LauncherCheck(kind, *source, passed.dtype, slot, buffer.name in written, geometry)
        case ScalarParameter(_, buffer, bounds=tuple(bounds)):
            limits = _encode(map(index, bounds), program)
            return LauncherCheck(
                CheckKind.BOUNDED_INTEGER, *source, int, program.arguments.index(buffer), geometry=limits
            )
        case ScalarParameter(_, buffer):
            return LauncherCheck(CheckKind.SCALAR, *source, scalar_type(parameter), program.arguments.index(buffer))
        case FixedParameter(_, value):
            return LauncherCheck(CheckKind.FIXED, *source, value)
        case GeneratorParameter(name, kind):
            expected = getattr(import_module(GENERATOR_MODULES[kind]), kind)
            return LauncherCheck(CheckKind.GENERATOR, *source, expected)
    return LauncherCheck(CheckKind.INTEGER_SIZE if given.sign > 0 else CheckKind.NEGATED_SIZE, *source, given.type)


def _result_slots(program: Program, result: Result) -> Iterator[ResultSlot]:
    for flag, other in result.alternatives:
        yield _result_slot(program, Result(flag, "array"))._replace(form=RESULT_FORMS.index("flag"))
        if isinstance(other, Result):
            yield _result_slot(program, other)
        else:
            yield ResultSlot(RESULT_FORMS.index("constant"), NONE, NONE, constant_value(other), b"")
    yield _result_slot(program, result)


def _result_slot(program: Program, result: Result) -> ResultSlot:
    buffer = result.buffer
    holders = (n for n, p in enumerate(program.parameters) if isinstance(p, ArrayParameter) and p.buffer == buffer)
    passed = as_passed(buffer)
    shape = None if program.has_measured_shape(buffer) else _encode((index(len(passed.shape)), *passed.shape), program)
    form = RESULT_FORMS.index(result.form)
    slot = ResultSlot(form, program.arguments.index(buffer), next(holders, NONE), passed.dtype, shape)
    if not (own := result.geometry):
        return slot
    return slot._replace(geometry=program.arguments.index(own), geometry_length=own.shape[0].offset)


def _geometry(buffer: Buffer) -> Iterator[Index]:
    yield index(len(buffer.shape))
    for extent, stride in zip(buffer.shape, argument_strides(buffer), strict=True):
        yield from (extent, stride * buffer.dtype.itemsize)


def _choice(condition: Expr, program: Program) -> bytes:
    """Encodes a condition as a count and that many formulas, of which one must not be negative."""
    options = condition.operands if isinstance(condition, Junction) and condition.word == "or" else (condition,)
    return _encode([index(len(options)), *map(slack, options)], program)


def _encode(values: Iterable[Index], program: Program) -> bytes:
    sizes = {size.name: number for number, size in enumerate(program.sizes)}
    return packed(formula(value, dict[Atom, int](sizes.items())) for value in values)
