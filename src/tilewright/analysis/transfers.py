"""Finds the elements of a program's arrays that have to be copied to a device, and those that have to come back."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from tilewright.analysis.dependences import primes_of
from tilewright.analysis.matching import coordinate_name
from tilewright.analysis.uninitialized import covering_conditions
from tilewright.ir.accesses import Access, accesses, by_buffer, program_context
from tilewright.ir.buffer import Buffer
from tilewright.ir.expr import FALSE, TRUE, Junction, equal, in_shape, is_affine
from tilewright.ir.index import Expr, has_data, index
from tilewright.ir.node import contains, find
from tilewright.ir.program import Program, ScalarParameter
from tilewright.ir.stmt import written_by
from tilewright.ir.substitute import substitute
from tilewright.polyhedra.sets import remainder

_MAX_COVERS = 16
"""How many writes each read is compared with. What only later ones cover travels although it need not."""
_MAX_OPERATIONS = 500_000
"""If the solver needs more, as it may for subscripts that a schedule has divided, the whole array travels."""
_MAX_ALTERNATIVES = 16
"""Facts about the sizes only simplify a condition, and the solver's time is exponential in their alternatives."""


@dataclass(frozen=True)
class Transfer:
    """A copy of the elements of a buffer that meet a condition, to the device or back."""

    buffer: Buffer
    direction: Literal["to_device", "from_device"]
    condition: Expr
    """Over the buffer's coordinates and the sizes."""

    @property
    def name(self) -> str:
        """Its name in reports."""
        return f"{self.direction}({self.buffer.name})"

    @property
    def link(self) -> str:
        """The memories that it copies from and to."""
        return "host->device" if self.direction == "to_device" else "device->host"


def by_value(program: Program) -> frozenset[str]:
    """Returns the scalar arguments that are passed with each launch."""
    buffers = (each.buffer for each in program.parameters if isinstance(each, ScalarParameter))
    return frozenset(buffer.name for buffer in buffers if not buffer.shape) - written_by(program)


def transfers(program: Program) -> list[Transfer]:
    """Lists the copies in of what is read before it is certainly written, and out of what may be written.

    An element that is written only for some data goes both ways, so that it comes back unchanged otherwise.
    """
    groups = by_buffer(accesses(program.body, program_context(program)))
    found = []
    for buffer in (buffer for buffer in program.arguments if buffer.name not in by_value(program)):
        group = groups.get(buffer.name, [])
        certain = [access for access in group if access.write and access.exact][:_MAX_COVERS]
        writes = [(_touching(access), list[list[Expr]]()) for access in group if access.write]
        needs = [
            (_touching(access), [_covering(write, access) for write in certain])
            for access in group
            if not (access.write and access.exact) and buffer in program.inputs
        ]
        sent, fetched = _elements(program, buffer, needs), _elements(program, buffer, writes)
        if sent is None or fetched is None:
            sent = TRUE if buffer in program.inputs else FALSE
        fetched = TRUE if fetched is None else fetched
        found += [Transfer(buffer, "to_device", sent), Transfer(buffer, "from_device", fetched)]
    return [transfer for transfer in found if transfer.condition != FALSE]


def _coordinates(buffer: Buffer) -> list[str]:
    return [coordinate_name(axis) for axis in range(len(buffer.shape))]


def _touching(access: Access) -> list[Expr]:
    places = zip(_coordinates(access.buffer), access.indices, strict=True)
    return [*(equal(index(name), value) for name, value in places if not has_data(value)), *access.context.constraints]


def _covering(write: Access, access: Access) -> list[Expr]:
    """Returns the conditions for a write to hit the element at the coordinates, and before the access if that reads."""
    if not access.write:
        return covering_conditions(replace(access, indices=tuple(map(index, _coordinates(access.buffer)))), write, 0)
    primes = primes_of(write.context.names)
    return [substitute(condition, primes) for condition in _touching(write)]


def _elements(program: Program, buffer: Buffer, parts: Sequence[tuple[list[Expr], list[list[Expr]]]]) -> Expr | None:
    names = _coordinates(buffer)
    context = program_context(program)
    known = [*in_shape(map(index, names), buffer.shape), *context.requirements, *context.constraints]
    if sum(len(junction.operands) for junction in find(Junction, *known)) > _MAX_ALTERNATIVES:
        known = [fact for fact in known if not contains(Junction, fact)]
    return remainder(parts, [*names, *program.hints], filter(is_affine, known), _MAX_OPERATIONS)
