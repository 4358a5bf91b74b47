"""Turns a front end's flat loops into the block program that schedules start from."""

from dataclasses import replace

from tilewright.analysis.kinds import with_kinds
from tilewright.analysis.uninitialized import unwritten_read
from tilewright.errors import Error
from tilewright.ir.bounds import ranges_of, size_ranges
from tilewright.ir.calls import HostCall
from tilewright.ir.conditions import convex_parts, unproven
from tilewright.ir.expr import conjunction, conjuncts, in_range, is_affine, negation
from tilewright.ir.index import ZERO, Compound, Expr, Index, index, of_atom
from tilewright.ir.inits import with_init
from tilewright.ir.measures import map_sections
from tilewright.ir.names import Names
from tilewright.ir.nests import bounding_axis, has_data_bounds, own_iterators
from tilewright.ir.node import splice
from tilewright.ir.program import MAX_SIZE, Program
from tilewright.ir.stmt import Axis, Block, Body, If, Loop, Stmt, Store, jumps_out, map_bodies
from tilewright.ir.substitute import substitute
from tilewright.normalize.branches import with_selects, without_constant_tests, without_jumps
from tilewright.normalize.counted_loops import with_counted_loops
from tilewright.normalize.outline import with_measured_counters
from tilewright.normalize.pairs import with_paired_stores
from tilewright.normalize.scalars import without_scalars
from tilewright.normalize.subscripts import with_corrected_subscripts
from tilewright.normalize.unroll_short import without_short_loops


def normalize(flat: Program) -> Program:
    """Makes each store a block inside box-shaped loops. What depends on data becomes an opaque block."""
    if flat.measured:
        return map_sections(with_measured_counters(flat), lambda section, _: _normalize(section, is_whole=False))
    return _normalize(flat, is_whole=True)


def _normalize(flat: Program, is_whole: bool) -> Program:
    program = without_scalars(
        replace(flat, body=with_selects(without_constant_tests(without_jumps(flat.body), size_ranges(flat))))
    )
    arrays = {name for name, buffer in program.buffers.items() if buffer.shape}
    if is_whole and (problem := unwritten_read(program, arrays)):
        raise Error(f"{problem}\nWrite it first, or make the array with np.zeros.")
    program = with_corrected_subscripts(with_counted_loops(program))
    program = without_short_loops(without_scalars(replace(program, body=with_selects(program.body))))
    program = without_scalars(replace(program, body=with_selects(program.body)))
    return replace(program, body=_Blocks(program).body(program.body, (), ()))


class _Blocks:
    """The pass that wraps statements in blocks, given the axes and the affine conditions around each."""

    def __init__(self, program: Program) -> None:
        self.names = Names(program)
        self.sizes = size_ranges(program)

    def body(self, body: Body, axes: tuple[Axis, ...], domain: tuple[Expr, ...]) -> Body:
        result: list[Stmt] = []
        for node in with_paired_stores(body, self.names):
            for new in self.statement(node, axes, domain):
                if result and (folded := with_init(result[-1], new)):
                    result[-1] = _with_kinds_in_nest(folded)
                else:
                    result.append(new)
        return tuple(result)

    def statement(self, node: Stmt, axes: tuple[Axis, ...], domain: tuple[Expr, ...]) -> Body:
        match node := self.sliding(node, axes):
            case If(condition, then, otherwise) if is_affine(condition):
                sides = (then, condition), (otherwise, negation(condition))
                return tuple(s for side, given in sides for s in self.body(side, axes, conjuncts(*domain, given)))
            case Loop() if boxed := self.box(node, axes):
                inner = self.body(node.body, (*axes, boxed[0]), conjuncts(*domain, *boxed[1]))
                return (replace(node, axes=(boxed[0],), body=inner),) if inner else ()
        if isinstance(node, Block):
            block = replace(node, body=self.opaque(node.body, axes, domain))
        else:
            stem = node.buffer.name if isinstance(node, Store) else type(node).__name__.lower() + "_block"
            stem = node.function.rpartition(".")[2] if isinstance(node, HostCall) else stem
            block = Block(self.names.block(stem), (), self.opaque((node,), axes, domain), origin=node.origin)
        return (with_kinds(replace(block, iterators=own_iterators(axes), domain=domain)),)

    def opaque(self, body: Body, axes: tuple[Axis, ...], domain: tuple[Expr, ...]) -> Body:
        """Treats the inside of an opaque block, where each nest that no jump leaves is schedulable again."""

        def visit(node: Stmt) -> Stmt | Body:
            if isinstance(node, Loop):
                if not (boxed := self.box(node, axes)):
                    return node
                if not jumps_out(node):
                    return self.statement(node, axes, domain)
                return replace(node, body=self.opaque(node.body, (*axes, boxed[0]), conjuncts(*domain, *boxed[1])))
            if isinstance(node, If):
                return replace(
                    node, then=side(node.then, node.condition), otherwise=side(node.otherwise, negation(node.condition))
                )
            return map_bodies(node, lambda inner: self.opaque(inner, axes, domain))

        def side(inner: Body, condition: Expr) -> Body:
            return self.opaque(inner, axes, conjuncts(*domain, *filter(is_affine, conjuncts(condition))))

        return splice(body, visit)

    def sliding(self, node: Stmt, axes: tuple[Axis, ...]) -> Stmt:
        """Makes a loop over a short window that moves with the outer loops count from the window's start."""
        if not isinstance(node, Loop) or not (boxed := self.box(node, axes)) or not boxed[1]:
            return node
        (axis,) = node.axes
        extent = boxed[0].extent.constant or MAX_SIZE
        windows = [
            (width, first)
            for first in _operands(axis.start, "max")
            for last in _operands(axis.stop, "min")
            if (width := (last - first).constant) and 0 < 2 * width <= extent and first.variables - self.sizes.keys()
        ]
        if not windows:
            return node
        width, first = min(windows, key=lambda window: window[0])
        own = Axis(axis.name, ZERO, index(width))
        place = first + index(axis.name)
        body = tuple(substitute(child, {axis.name: place}) for child in node.body)
        bounds = conjuncts(*map(convex_parts, in_range(place, axis.start, axis.stop)))
        inside = unproven(bounds, {**self.sizes, **ranges_of((*axes, own))})
        return replace(node, axes=(own,), body=(If(conjunction(inside), body, origin=node.origin),) if inside else body)

    def box(self, loop: Loop, axes: tuple[Axis, ...]) -> tuple[Axis, tuple[Expr, ...]] | None:
        return None if has_data_bounds(loop) else bounding_axis(loop.axes[0], ranges_of(axes), self.sizes)


def _with_kinds_in_nest(node: Stmt) -> Stmt:
    if isinstance(node, Block):
        return with_kinds(node)
    return map_bodies(node, lambda body: tuple(map(_with_kinds_in_nest, body)))


def _operands(bound: Index, form: str) -> list[Index]:
    for atom, factor in bound.terms:
        if isinstance(atom, Compound) and atom.form == form and factor == 1:
            return [bound - of_atom(atom) + operand for operand in atom.indices]
    return [bound]
