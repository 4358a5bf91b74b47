"""Has the host make the copies from frozen arrays once, so that each tile that a link fetches is one contiguous run.

So the host also transposes, pads, gathers and converts whatever such a copy does.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilewright.ir.arguments import Array, dense_strides
from tilewright.ir.bounds import interval
from tilewright.ir.buffer import GLOBAL, Buffer
from tilewright.ir.evaluator import Evaluator, Points, grid
from tilewright.ir.expr import Load, can_fail, conjuncts
from tilewright.ir.index import ONE, ZERO, Atom, Expr, Index, atom_variables, has_data, index, of_atom, product
from tilewright.ir.nests import axes_of, own_iterators
from tilewright.ir.node import Node, find, rewrite
from tilewright.ir.program import ArrayParameter, Program
from tilewright.ir.sites import Site, sites
from tilewright.ir.stmt import Axis, Block, read_by
from tilewright.ir.substitute import bound_conditions, bound_store
from tilewright.lower.accelerator.boxes import flat_offset, rectangle

_MAX_GROWTH = 8
"""Padding and overlapping tiles may give an array this many times its elements."""
_SMALL = 1 << 16
"""Any array may grow to this many elements."""


@dataclass(frozen=True)
class Tiling:
    """Describes a packed array. Its leading axes count the tiles, and the others lie within one."""

    packed_shape: tuple[int, ...]
    element: Expr
    """Its value at the `position` along each axis, in terms of the one array that it is made of."""

    @staticmethod
    def position(axis: int) -> Index:
        """Returns the variable that runs along an axis of a packed array."""
        return index(f"axis {axis}")

    def pack(self, array: Array) -> Array:
        """Returns a packed copy of an array."""
        points = grid({str(self.position(axis).name): range(n) for axis, n in enumerate(self.packed_shape)})
        with np.errstate(all="ignore"):
            return np.ascontiguousarray(np.broadcast_to(_Reader(array).value(self.element, points), self.packed_shape))


Tilings = Mapping[str, Tiling]
"""How the frozen arrays of a lowered program are packed. Any other array stays as it is."""


@dataclass(frozen=True)
class _Reader(Evaluator):
    """Loads from one array. Zeros fill up the partial tiles."""

    array: Array

    def load(self, load: Load, points: Points, active: Any) -> Any:
        array = self.array.reshape([extent.offset for extent in load.buffer.shape])
        places = [self.value(at, points) for at in load.indices]
        nearest = tuple(np.clip(at, 0, extent - 1) for at, extent in zip(places, array.shape, strict=True))
        found = array[nearest]
        for at, inside in zip(places, nearest, strict=True):
            if np.any(at != inside):
                found = np.where(at == inside, found, array.dtype.type(0))
        return found


def pack_frozen(program: Program, frozen: Collection[str]) -> tuple[Program, Tilings]:
    """Makes a scheduled program read packed copies of those frozen arrays that it only copies, and all in one way."""
    tilings = {}
    for name in sorted(read_by(program).intersection(frozen)):
        readers = [site for site in sites(program, Block) if site.node.store and name in read_by(site.node)]
        copies = [copy for copy in map(packed_copy, readers) if copy]
        is_alike = len(copies) == len(readers) and len({copy.tiling for copy in copies}) == 1
        is_only_copied = is_read_only_in(program, name, *(site.node for site in readers))
        if is_alike and is_only_copied and any(copy.is_needed for copy in copies):
            tilings[name] = copies[0].tiling
            program = _with_copies(program, copies)
    return program, tilings


def is_read_only_in(program: Program, array: str, *parts: Node) -> bool:
    """Says whether some parts of a program hold all its loads from an array."""
    inside, everywhere = ([load.buffer.name for load in find(Load, *roots)] for roots in (parts, program.body))
    return inside.count(array) == everywhere.count(array)


@dataclass(frozen=True)
class PackedCopy:
    """Holds a copy that reads a packed array, and how that is made."""

    block: Block
    buffer: Buffer
    tiling: Tiling
    is_needed: bool
    """Whether the original array's tiles are anything but contiguous runs."""


def _with_copies(program: Program, copies: Sequence[PackedCopy]) -> Program:
    blocks, buffer = {copy.block.name: copy.block for copy in copies}, copies[0].buffer
    program = rewrite(program, lambda node: blocks.get(node.name, node) if isinstance(node, Block) else node)
    parameters = (ArrayParameter(own.name, buffer) if own.name == buffer.name else own for own in program.parameters)
    return replace(program, parameters=tuple(parameters))


def packed_copy(site: Site[Block]) -> PackedCopy | None:
    """Returns what a block becomes if the host packs its values, or None unless it copies one array to the chip.

    The packed array has an axis for each part of the subscripts that selects a tile, and then those of the tile.
    """
    if not (box := _box(site)):
        return None
    store = bound_store(site.node)
    (source, *others), names = {load.buffer for load in find(Load, store.value)}, {axis.name for axis in box}
    spans = {atom: interval(of_atom(atom), site.context.ranges) for atom in _atoms_without(store.value, names)}
    counts = {atom: high - low + 1 for atom, (low, high) in spans.items() if high != low}
    shape = *counts.values(), *(axis.stop.offset for axis in box)
    size = product(source.shape).constant or 0
    if others or min(size, *shape) < 1 or math.prod(shape) > max(_MAX_GROWTH * size, _SMALL):
        return None
    firsts = {atom: index(int(low)) for atom, (low, _) in spans.items()} | {axis.name: ZERO for axis in box}
    moving = [*counts, *(axis.name for axis in box)]
    positions = {atom: firsts[atom] + Tiling.position(n) for n, atom in enumerate(moving) if shape[n] > 1}
    tiling = Tiling(tuple(map(int, shape)), _with_atoms(store.value, firsts | positions))
    buffer = Buffer(source.name, store.value.dtype, tuple(map(index, tiling.packed_shape)))
    element = Load(buffer, tuple(of_atom(atom) - firsts[atom] if atom in positions else ZERO for atom in moving))
    body, domain = (replace(store, value=element),), conjuncts(*bound_conditions(site.node))
    block = replace(site.node, iterators=own_iterators(site.axes), body=body, domain=domain, predicate=())
    return PackedCopy(block, buffer, tiling, not _is_one_run(store.value, box))


def _box(site: Site[Block]) -> list[Axis] | None:
    """Returns the loop along each axis of a copy's target on the chip. An axis without one gets one of length 1."""
    block = site.node
    if not block.copy or not block.store or block.store.buffer.memory == GLOBAL or not read_by(block.store.value):
        return None
    loops = {axis.name: axis for axis in axes_of(site.private_loops)}
    store = bound_store(block)
    if can_fail(block) or any(map(has_data, find(Index, store))) or not (sides := rectangle(store.target, loops)):
        return None
    box = [loops[side.axis] if side.axis else Axis("", ZERO, ONE) for side in sides]
    return box if all(axis.start == ZERO and not axis.stop.terms for axis in box) else None


def _atoms_without(value: Any, names: Collection[str]) -> list[Atom]:
    """Lists the largest parts of a value's indices that do not depend on some variables."""
    if not isinstance(value, Index):
        return [atom for child in value.children() for atom in _atoms_without(child, names)]
    mixed = (part for atom in value.compounds if not atom.variables.isdisjoint(names) for part in atom.operands)
    whole = [atom for atom, _ in value.terms if atom_variables(atom).isdisjoint(names)]
    return whole + [atom for part in mixed for atom in _atoms_without(part, names)]


def _with_atoms(value: Any, new: Mapping[Atom, Index]) -> Any:
    if isinstance(value, Index):
        return value.replace_atoms(
            lambda atom: new[atom] if atom in new else of_atom(atom).map(lambda part: _with_atoms(part, new))
        )
    return value.map(lambda child: _with_atoms(child, new))


def _is_one_run(value: Expr, box: Sequence[Axis]) -> bool:
    """Says whether a value is a box of an array, whose elements follow each other in the order of some loops."""
    strides = zip(box, dense_strides(tuple(axis.stop for axis in box)), strict=True)
    steps = {axis.name: stride.offset for axis, stride in strides if axis.stop != ONE}
    if not isinstance(value, Load) or rectangle(value, steps) is None:
        return False
    return all(flat_offset(value, ()).coefficient(name) == step for name, step in steps.items())
