"""Decides which temporaries of a CPU's lowered program are held in C variables, and so can live in registers."""

from collections.abc import Collection, Iterator

from tilewright.ir.buffer import REGISTER, Buffer
from tilewright.ir.calls import Operand
from tilewright.ir.expr import Load
from tilewright.ir.index import ONE
from tilewright.ir.node import find
from tilewright.ir.program import Program
from tilewright.ir.stmt import Loop, Stmt, Store, temporaries_of, touched_by
from tilewright.lower.flatten import IntrinsicCall, is_task, written_in
from tilewright.lower.storage import element_count, offset_of
from tilewright.lower.vectorize.nodes import Gather, Misalignment, Scatter, VectorLoad, VectorStore, shape_of
from tilewright.targets.base import Target

_MAX_VARIABLES = 64


def held_in_variables(program: Program, target: Target) -> dict[str, int]:
    """Maps each temporary that needs no address to the lanes of each of its variables, which is 1 for scalars."""
    held = {}
    for buffer in (*program.temporaries, *temporaries_of(program)):
        count = element_count(buffer).constant or 0
        lanes = target.lanes(buffer.dtype)
        lanes = lanes if buffer.shape and count % lanes == 0 else 1
        if not buffer.shape or (buffer.memory == REGISTER and 0 < count <= _MAX_VARIABLES * lanes):
            held[buffer.name] = lanes
    for name in list(_addressed(program, held)):
        held.pop(name, None)
    return held


def needed_by_address(node: Stmt, variables: Collection[str]) -> set[str]:
    """Returns the variables that a statement could not use from another function, which only gets copies of scalars."""
    outer = touched_by(node).intersection(variables).difference(buffer.name for buffer in temporaries_of(node))
    arrays = {load.buffer.name for load in find(Load, node) if load.indices} if outer else set()
    return (written_in(node) | arrays) & outer if outer else set()


def _addressed(program: Program, held: dict[str, int]) -> Iterator[str]:
    """Yields the candidates that are used in a way that needs an address."""
    accesses: list[Load | Store] = [*find(Load, program), *find(Store, program)]
    for access in accesses:
        if access.buffer.name in held and not _is_direct(access, held[access.buffer.name]):
            yield access.buffer.name
    for call in find(IntrinsicCall, program):
        for (operand, position), element in zip(call.intrinsic.placeholders, call.elements, strict=True):
            name, lanes = element.buffer.name, call.intrinsic.operand(operand).lanes
            if name in held and (position is None or (lanes > 1 and not _fills(element, lanes, 1, held[name]))):
                yield name
    for passed in find(Operand, program):
        if not passed.is_uniform and isinstance(passed.element, Load):
            yield passed.element.buffer.name
    for loop in find(Loop, program):
        if is_task(loop):
            yield from needed_by_address(loop, held)
    yield from (node.element.buffer.name for node in find(Misalignment, program))


def _is_direct(access: Load | Store, lanes: int) -> bool:
    """Tells whether an access is to whole variables, or to a lane of one, that are known when compiling."""
    element = Load(access.buffer, access.indices)
    if isinstance(access, VectorLoad | VectorStore):
        shape = shape_of(access.value if isinstance(access, Store) else access)
        assert shape
        return access.stride == ONE and not access.mask and _fills(element, shape.lanes, shape.count, lanes)
    return not isinstance(access, Gather | Scatter) and offset_of(element).constant in range(_size(access.buffer))


def _fills(first: Load, lanes: int, count: int, own_lanes: int) -> bool:
    """Tells whether `count` vectors from an element on are exactly some of its buffer's variables."""
    starts = range(0, _size(first.buffer) - (count - 1) * lanes, lanes)
    return lanes == own_lanes and lanes > 1 and offset_of(first).constant in starts


def _size(buffer: Buffer) -> int:
    return element_count(buffer).offset
