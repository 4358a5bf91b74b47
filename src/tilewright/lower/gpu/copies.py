"""Lowers `cp.async` so that it also serves runs that are padded, or whose alignment only the running kernel knows."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tilewright.analysis.matching import Match, coordinates_at, match
from tilewright.analysis.proofs import holds
from tilewright.ir.bounds import Ranges, ranges_of, simplify, size_ranges
from tilewright.ir.conditions import convex_parts, project_out
from tilewright.ir.expr import TRUE, Constraint, Select, conjunction, conjuncts, const, equal, less, negation, select
from tilewright.ir.index import ZERO, Expr, Index, greatest, index, least
from tilewright.ir.interning import immutable
from tilewright.ir.intrinsic import STEP
from tilewright.ir.nests import axes_of, has_data_bounds
from tilewright.ir.node import contains, find, splice
from tilewright.ir.program import Program
from tilewright.ir.stmt import Block, Body, If, Loop, Stmt, Store, map_bodies, statements
from tilewright.ir.substitute import substitute
from tilewright.lower.flatten import IntrinsicCall, when
from tilewright.targets.alignment import is_aligned, run_conditions
from tilewright.targets.gpu import THREAD_LEVEL
from tilewright.targets.intrinsics.tensor_cores import COPY_BYTES, cp_async, is_cp_async


@immutable
class AsyncCopy(IntrinsicCall):
    """Starts the copy of a run. It reads the elements that are `inside` their source, and zeroes the others."""

    inside: Expr = TRUE
    """The condition that is the same for all of them."""
    ends: tuple[Index, ...] = ()
    """The positions in the run from which on they are outside. These may lie beyond either end of it."""

    @property
    def length(self) -> int:
        """The number of elements that it writes."""
        return self.intrinsic.operands[0].lanes

    @property
    def arguments(self) -> tuple[Expr, ...]:
        count = greatest(least(self.length, *self.ends), 0)
        return (select(self.inside, count * self.elements[0].dtype.itemsize, ZERO),)


def with_zero_fill(program: Program) -> Program:
    """Replaces each block that runs on `cp.async` by the call."""

    def visit(node: Stmt) -> Stmt:
        if isinstance(node, Block) and node.intrinsic and is_cp_async(node.intrinsic):
            return replace(node, intrinsic=None, body=_started(node, size_ranges(program)))
        return map_bodies(node, partial(splice, change=visit))

    return map_bodies(program, partial(splice, change=visit))


def _started(block: Block, sizes: Ranges) -> Body:
    """Returns the call for a block. Its own loops remain for a run that is neither whole nor ends in zeros."""
    assert block.intrinsic
    found = match(block, block.intrinsic, False)
    assert isinstance(found, Match)
    inner = ranges_of(found.nest.axes)
    outer = {**sizes, **ranges_of(block.iterators)}
    length = block.intrinsic.operands[0].lanes
    guards, edges = _separated(found.nest.conditions, inner, outer, length)
    inside, borders = _separated(found.nest.assumed, inner, outer, length)
    ends = []
    if any(choice.otherwise != const(0, choice.dtype) for choice in find(Select, block)):
        edges += inside + borders
        inside = borders = []
    for border in borders:
        ((name, (first, _)),) = inner.items()
        if isinstance(border, Constraint) and not border.equality and border.index.coefficient(name) == -1:
            ends.append(substitute(border.index, {name: first}) + 1)
        else:
            edges.append(border)
    is_full = conjunction(negation(project_out(negation(condition), inner, outer)) for condition in edges)
    run = coordinates_at([index(STEP)])
    elements = tuple(substitute(found.elements[name], run) for name, _ in block.intrinsic.placeholders)
    call = AsyncCopy(block.intrinsic, elements, False, (), conjunction(inside), tuple(ends), origin=block.origin)
    return when(conjunction(guards), when(is_full, (call,), block.body))


def _separated(
    conditions: tuple[Expr, ...], inner: Ranges, outer: Ranges, length: int
) -> tuple[list[Expr], list[Expr]]:
    """Returns the conditions that are the same for all elements of a run, as those of its first, and the others."""
    firsts = {name: first for name, (first, _) in inner.items()}
    same = []
    others = []
    for condition in conjuncts(*(convex_parts(simplify(each, {**outer, **inner})) for each in conditions)):
        slopes = [condition.index.coefficient(name) for name in inner] if isinstance(condition, Constraint) else []
        is_even = False
        if isinstance(condition, Constraint) and not condition.equality and slopes in ([1], [-1]):
            is_even = is_aligned(substitute(condition.index, firsts) + (slopes == [-1]), length)
        if is_even or condition.variables.isdisjoint(inner):
            same.append(substitute(condition, firsts))
        else:
            others.append(condition)
    return same, others


def align_copies(program: Program) -> Program:
    """Gives each copy the widest accesses that are aligned. If symbolic strides decide that, its nest gets versions."""

    def visit(node: Stmt, ranges: Ranges) -> Stmt | Body:
        if not contains(AsyncCopy, node):
            return node
        *around, last = statements(node)
        if isinstance(last, AsyncCopy) and all(map(_only_leads_on, around)):
            axes = axes_of(each for each in around if isinstance(each, Loop))
            return _versions(node, last, last.length, {**ranges, **ranges_of(axes)})
        if isinstance(node, Loop) and not has_data_bounds(node):
            ranges = {**ranges, **ranges_of(node.axes)}
        return map_bodies(node, partial(splice, change=partial(visit, ranges=ranges)))

    return map_bodies(program, partial(splice, change=partial(visit, ranges=size_ranges(program))))


def _only_leads_on(node: Stmt) -> bool:
    if isinstance(node, Loop):
        is_plain = node.thread in (None, *THREAD_LEVEL) and not node.temporaries and not has_data_bounds(node)
        return is_plain and len(node.body) == 1
    return isinstance(node, If) and len(node.then) == 1 and not node.otherwise


def _versions(nest: Stmt, copy: AsyncCopy, length: int, ranges: Ranges) -> Body:
    """Returns a nest that moves `length` elements at a time if that is aligned, and else fewer."""
    starts = range(0, copy.length, length)
    if length * copy.elements[0].dtype.itemsize not in COPY_BYTES:
        return _replaced(nest, tuple(_element_copy(copy, n) for n in range(copy.length)))
    runs = (substitute(element, {STEP: index(STEP) + n}) for element in copy.elements for n in starts)
    if None in (tests := [run_conditions(run, length, ranges) for run in runs]):
        return _versions(nest, copy, length // 2, ranges)
    is_wide = conjunction(condition for test in tests for condition in test or ())
    even = [end for end in copy.ends if holds(equal(end % length, 0), ranges, conjuncts(is_wide))]
    wide = _replaced(nest, tuple(_part(copy, n, length, even) for n in starts))
    return when(is_wide, wide, () if is_wide == TRUE else _versions(nest, copy, length // 2, ranges))


def _part(copy: AsyncCopy, start: int, length: int, even: Sequence[Index]) -> AsyncCopy:
    """Returns the copy of some elements of a run. None of the `even` ends lies among them."""
    dtype = copy.elements[0].dtype
    return replace(
        copy,
        intrinsic=cp_async(dtype, length * dtype.itemsize),
        elements=tuple(substitute(element, {STEP: index(start)}) for element in copy.elements),
        inside=conjunction([copy.inside, *(less(start, end) for end in even)]),
        ends=tuple(end - start for end in copy.ends if end not in even),
    )


def _element_copy(copy: AsyncCopy, position: int) -> Store:
    target, source = (substitute(element, {STEP: index(position)}) for element in copy.elements)
    is_read = conjunction([copy.inside, *(less(position, end) for end in copy.ends)])
    return Store(target.buffer, target.indices, select(is_read, source, const(0, source.dtype)), origin=copy.origin)


def _replaced(node: Stmt, body: Body) -> Body:
    if isinstance(node, AsyncCopy):
        return body
    return (map_bodies(node, lambda inner: _replaced(inner[0], body) if inner else ()),)
