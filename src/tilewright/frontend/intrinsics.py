"""Checks a user's declaration of an instruction, and turns it into an intrinsic of the IR."""

import inspect
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from os import PathLike
from pathlib import Path
from textwrap import dedent
from typing import Any, Literal

from tilewright.analysis.flat_nests import FlatNest, composed_nest, single_nest
from tilewright.codegen.c.names import c_type
from tilewright.errors import Error, ScheduleError
from tilewright.ir import intrinsic as ir
from tilewright.ir.bounds import coordinate_ranges, symbolic_bound
from tilewright.ir.buffer import GLOBAL, REGISTER, SHARED, Buffer, Layout, addresses, coordinate
from tilewright.ir.expr import Load, can_fail
from tilewright.ir.index import Index, evaluate, index
from tilewright.ir.node import find
from tilewright.ir.program import Program, ScalarParameter
from tilewright.ir.sites import sites
from tilewright.ir.stmt import Block, Loop, touched_by
from tilewright.ir.substitute import bound_store, substitute
from tilewright.schedule.handles import parse_indices
from tilewright.schedule.storage import checked_memory
from tilewright.schedule.trace import plain
from tilewright.targets.gpu import WARP
from tilewright.targets.intrinsics.catalog import builtin_intrinsic

Words = Iterable[str | PathLike[str]]

_STRIDE = re.compile(r"\$\{(\w+)\.stride\[(\d+)\]\}")
_HEADER = re.compile(r'<[\w./+-]+>|"[^"\\\n]+"')


@dataclass(frozen=True, kw_only=True)
class Operand:
    """Says what an instruction asks of one of its arrays, beyond the shape and the type."""

    memory: str = GLOBAL
    contiguous: int | None = None
    """How many trailing axes are dense and row-major. By default all are."""
    layout: Callable[..., Any] | None = None
    """From coordinates to stored ones, such as `lambda k, j: (k // 4, j, k % 4)`."""
    lanes: int = 1
    """With more than one, `${A[...]}` is the vector that starts at those coordinates."""


def declare_intrinsic(
    meaning: Program, operands: Mapping[str, Operand], extents: Mapping[str, tuple[str, int]], cycles: float | None
) -> ir.Intrinsic:
    """Returns the intrinsic with a meaning, as yet without code."""
    if cycles is not None and not (isinstance(cycles, int | float) and 0 < cycles < math.inf):
        raise Error(f"cycles must be a positive number, but it is {cycles!r}")
    nest = _checked_meaning(meaning)
    arrays = [meaning.buffers[each.name] for each in meaning.parameters if not isinstance(each, ScalarParameter)]
    if unknown := operands.keys() - {buffer.name for buffer in arrays}:
        raise Error(f"its meaning has no array {min(unknown)}")
    given = tuple(_extent(meaning, nest, name, place) for name, place in extents.items())
    loops = [loop for extent in given for loop in extent.loops]
    if len(set(loops)) < len(loops):
        raise Error("two of its extents are those of the same loop")
    varying = _axes_along(meaning, set(loops))
    own = (_operand(meaning, buffer, operands.get(buffer.name, Operand()), varying) for buffer in arrays)
    instances = max(math.prod(axis.extent.offset for axis in site.axes) for site in sites(meaning, Block))
    return ir.Intrinsic(meaning.name, meaning, tuple(own), "", cycles or 1 + instances / 16, extents=given)


def with_code(declared: ir.Intrinsic, code: str, setup: str, release: str, definitions: str) -> ir.Intrinsic:
    """Adds an intrinsic's code, once that is found to fit its meaning."""
    strided = {found[1] for found in _STRIDE.finditer(code + setup)}
    for found in _STRIDE.finditer(code + setup):
        if int(found[2]) >= len(_shape(declared, found[1])):
            raise Error(f"{found[1]} has no axis {found[2]}")
    if wide := [operand.name for operand in declared.operands if operand.name in strided and operand.lanes > 1]:
        raise Error(f"the lanes of {wide[0]} must be a power of two along a contiguous axis, without a stride")
    code = _STRIDE.sub(lambda found: _stride(declared, found[1], int(found[2])), dedent(code))
    declared = replace(
        declared,
        operands=tuple(replace(operand, strided=operand.name in strided) for operand in declared.operands),
        code=ir.PLACEHOLDER.sub(lambda found: _by_value(declared, found), code),
        setup=ir.PLACEHOLDER.sub(lambda found: _by_value(declared, found), dedent(setup)),
        release=dedent(release),
        definitions=dedent(definitions),
    )
    _check_code(declared)
    return declared


def with_build_options(
    declared: ir.Intrinsic, features: Words, include: Words, flags: Words, link: Words
) -> ir.Intrinsic:
    """Adds what an intrinsic needs of the processor, the C compiler and the linker."""
    return replace(
        declared,
        features=_words(features),
        headers=tuple(map(_header, _words(include))),
        flags=_words(flags),
        link=tuple(word if word.startswith("-") else str(Path(word).resolve()) for word in _words(link)),
    )


def for_gpu(declared: ir.Intrinsic, scope: Literal["thread", "warp"]) -> ir.Intrinsic:
    """Makes an intrinsic one for a thread or a warp of a GPU."""
    if declared.headers or declared.flags or declared.link:
        raise Error("CUDA code takes no include, flags or link. Put what it needs into definitions")
    if declared.values or declared.setup or not single_nest(declared.meaning):
        raise Error("on a GPU, the meaning must be one nest on arrays, without extents or a setup")
    operands = tuple(_gpu_operand(declared, operand, scope == "warp") for operand in declared.operands)
    return replace(declared, operands=operands, scope=scope, is_cuda=True)


def _gpu_operand(declared: ir.Intrinsic, operand: ir.Operand, is_warp: bool) -> ir.Operand:
    buffer, layout = declared.meaning.buffers[operand.name], operand.layout
    if operand.memory not in (GLOBAL, SHARED, REGISTER):
        raise Error(f"{buffer.name} must be in {GLOBAL}, {SHARED} or {REGISTER} memory")
    if operand.lanes > 1 and operand.lanes * buffer.dtype.itemsize not in (4, 8, 16):
        raise Error(f"the lanes of {buffer.name} must make up 4, 8 or 16 bytes")
    if not is_warp or operand.memory != REGISTER:
        return operand
    if not layout or symbolic_bound(layout.indices[0], coordinate_ranges(buffer), {}, True) != index(WARP - 1):
        raise Error(f"{buffer.name} is in a warp's registers, so its layout must start with one of {WARP} lanes")
    if any(name == buffer.name and position is not None for name, position in declared.placeholders):
        raise Error(f"each lane has only its own elements of {buffer.name}, so the code must use ${buffer.name}")
    return replace(operand, layout=Layout(layout.indices, ("warp", *layout.roles[1:])))


def _words(given: Words) -> tuple[str, ...]:
    words = [given] if isinstance(given, str | PathLike) or not isinstance(given, Iterable) else list(given)
    if wrong := [word for word in words if not isinstance(word, str | PathLike)]:
        raise Error(f"expected strings or paths, but got {wrong[0]!r}")
    return tuple(map(str, words))


def _header(name: str) -> str:
    text = name if name.startswith("<") else f'"{Path(name).resolve()}"'
    if not _HEADER.fullmatch(text) or not (name.startswith("<") or Path(name).is_file()):
        raise Error(f"{name!r} is neither a header file nor a system header such as '<math.h>'")
    return text


def _checked_meaning(loops: Program) -> FlatNest:
    """Refuses a meaning that no block could match, and returns what it computes."""
    if builtin_intrinsic(loops.name):
        raise Error("a built-in one has that name")
    if can_fail(loops) or loops.requirements:
        raise Error("its meaning must need no checks at run time")
    nest = single_nest(loops) or composed_nest(loops)
    if nest is None or not find(Loop, loops) or nest.conditions or nest.assumed or loops.results:
        raise Error(
            "its meaning must store to its arrays in one rectangular nest of loops, or in several such nests of "
            "which each reads whole what the earlier ones have finished"
        )
    if len(loops.inputs) < len(loops.parameters) or any(buffer.strides for buffer in loops.inputs):
        raise Error("each argument of its meaning must be a dense array of its own, or a float, or a NumPy scalar")
    if unused := [
        buffer.name for buffer in loops.inputs if buffer.name not in touched_by(*nest.stores, *filter(None, nest.inits))
    ]:
        raise Error(f"its meaning does not use {unused[0]}")
    return nest


def _subscripts(meaning: Program) -> Iterator[tuple[tuple[str, int], Index]]:
    """Yields each subscript of a meaning in terms of its loops, after its buffer and its axis."""
    for block in find(Block, meaning):
        store = bound_store(block)
        for load in store.target, *find(Load, store, *([substitute(block.init, block.bindings)] if block.init else [])):
            yield from (((load.buffer.name, axis), value) for axis, value in enumerate(load.indices))


def _axes_along(meaning: Program, loops: set[str]) -> set[tuple[str, int]]:
    return {place for place, value in _subscripts(meaning) if value.variables & loops}


def _extent(meaning: Program, nest: FlatNest, name: str, place: tuple[str, int]) -> ir.Extent:
    """Finds the loops that run along an axis of an array, and along the axes that those index."""
    if not isinstance(name, str) or not re.fullmatch(r"[^\W\d]\w*", name) or name in meaning.buffers:
        raise Error(f"an extent needs a name that no array has, not {name!r}")
    places = [place]
    loops: list[str] = []
    for each in places:
        loops += [value.name for own, value in _subscripts(meaning) if own == each and value.name]
        places += {own for own, value in _subscripts(meaning) if value.name in loops and own not in places}
    axes = [axis for axis in nest.axes if axis.name in loops]
    if len(axes) != 1 or axes[0].start != index(0):
        raise Error(f'the extent {name} must be an array and an axis along which one loop runs from 0, as ("A", 0)')
    return ir.Extent(name, tuple(dict.fromkeys(loops)), axes[0].extent.offset, tuple(sorted(places)))


def _operand(loops: Program, buffer: Buffer, given: Operand, varying: set[tuple[str, int]]) -> ir.Operand:
    if not isinstance(given, Operand):
        raise Error(f"operand {buffer.name} must be described by a tw.Operand, not by {given!r}")
    rank = len(buffer.shape)
    cut = [axis for name, axis in varying if name == buffer.name]
    most = rank - max(cut, default=0)
    contiguous = most if given.contiguous is None else given.contiguous
    if contiguous not in range(rank + 1) or (given.layout and contiguous < rank):
        raise Error(f"{buffer.name} has {rank} axes, all contiguous if it has a layout, but not {contiguous!r}")
    if contiguous > most or (cut and (given.layout or given.memory == REGISTER)):
        problem = f"no layout, no place in registers and at most {most} contiguous axes"
        raise Error(f"axis {max(cut)} of {buffer.name} has an extent that calls give, so it can have {problem}")
    if given.lanes not in (1, 2, 4, 8, 16, 32, 64) or (given.lanes > 1 and not contiguous):
        raise Error(f"the lanes of {buffer.name} must be a power of two along a contiguous axis, without a stride")
    layout = _layout(loops, buffer, given.layout) if given.layout else None
    return ir.Operand(buffer.name, contiguous, checked_memory(given.memory), given.lanes, False, layout)


def _layout(loops: Program, buffer: Buffer, function: Callable[..., Any]) -> Layout:
    shape = [extent.offset for extent in buffer.shape]
    if not inspect.isfunction(function) or len(inspect.signature(function).parameters) != len(shape) or 1 in shape:
        raise ScheduleError(f"the layout of {buffer.name} must be a lambda of its {len(shape)} axes, none of length 1")
    formals, values = parse_indices(loops, plain(function), ())
    points = [dict(zip(formals, point, strict=True)) for point in product(*map(range, shape))]
    stored = [tuple(evaluate(value, point) for value in values) for point in points]
    if (
        any(stored[0])
        or set(stored) != set(product(*(range(max(axis) + 1) for axis in zip(*stored, strict=True))))
        or len(set(stored)) < len(stored)
    ):
        raise Error(
            f"the layout of {buffer.name} must fill a box, one element to a place, and keep the first one first"
        )
    names = {name: coordinate(axis) for axis, name in enumerate(formals)}
    return Layout(tuple(substitute(value, names) for value in values), addresses(len(values)))


def _shape(declared: ir.Intrinsic, name: str) -> Sequence[int]:
    if name not in (operand.name for operand in declared.operands):
        raise Error(f"its code mentions ${name}, which is not an array of its meaning")
    return [extent.offset for extent in declared.meaning.buffers[name].shape]


def _stride(declared: ir.Intrinsic, name: str, axis: int) -> str:
    first, second = (", ".join(map(str, end)) for end in declared.stride_ends(name, axis))
    distance = f"(&${{{name}[{second}]}} - &${{{name}[{first}]}})"
    if extent := declared.extent_along(name, axis):  # A library may check the stride even of a single row.
        return f"(${{{extent.name}}} > 1 ? {distance} : {math.prod(_shape(declared, name)[axis + 1 :])})"
    return distance


def _by_value(declared: ir.Intrinsic, found: re.Match[str]) -> str:
    """Spells the address of a scalar, or its only element, in terms of its value."""
    name = found["pointer"] or found["name"]
    if name not in declared.scalars or found["coordinates"]:
        return found[0]
    kind = c_type(declared.meaning.buffers[name].dtype)
    return f"(&({kind}){{${{{name}}}}})" if found["pointer"] else f"${{{name}}}"


def _check_code(declared: ir.Intrinsic) -> None:
    if ir.PLACEHOLDER.search(declared.setup):
        raise Error("its setup can use only extents, scalars and strides, each as ${...}")
    if declared.release and (not declared.setup or re.search(r"\$(\{|[^\W\d])", declared.release)):
        raise Error("a release needs a setup, and can use no placeholders")
    text = f"{declared.code}\n{declared.setup}"
    if unknown := [each[0] for each in ir.VALUE.finditer(text) if not each["axis"] and each[1] not in declared.values]:
        raise Error(f"its code mentions {unknown[0]}, which is neither an extent nor a scalar")
    if stray := re.search(r"\$\{.*", ir.VALUE.sub("", ir.PLACEHOLDER.sub("", text))):
        raise Error(f"cannot read {stray[0].strip()}: coordinates must be plain numbers")
    for name, position in declared.placeholders:
        if name in declared.values:
            raise Error(f"{name} is not an array, so its code must write ${{{name}}}")
        shape = _shape(declared, name)
        if position is not None and (len(position) != len(shape) or any(map(int.__ge__, position, shape))):
            raise Error(f"its code mentions {name}{list(position)}, but the shape is {tuple(shape)}")
