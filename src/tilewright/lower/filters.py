"""Speeds up a scalar loop that does something only where a condition on data holds, such as appending to a list.

Vectors test a strip of iterations, and set a bit for each that passes. The loop then visits just those, so it has no
branch to mispredict. If all that it does is to list values, vectors compute these too, and they are compressed. Any
other loop runs as written for a while after a strip in which nearly all iterations pass.
"""

from dataclasses import dataclass, replace

from tilewright.analysis.proofs import stays_inside
from tilewright.ir.accesses import Context, contexts, program_context
from tilewright.ir.bounds import interval
from tilewright.ir.buffer import LOCAL, Buffer
from tilewright.ir.dtypes import BOOL, DTYPES, INT64, DType
from tilewright.ir.expr import (
    FALSE,
    Cast,
    Exact,
    Load,
    Op,
    Within,
    at_least,
    can_fail,
    conjunction,
    const,
    disjunction,
    is_affine,
    less,
)
from tilewright.ir.index import ONE, ZERO, Compound, Expr, Index, data_index, has_data, index, least
from tilewright.ir.interning import immutable
from tilewright.ir.names import Names
from tilewright.ir.nests import has_data_bounds
from tilewright.ir.node import contains, find, node_count
from tilewright.ir.program import Program
from tilewright.ir.stmt import (
    Axis,
    Block,
    Body,
    If,
    Loop,
    Stmt,
    Store,
    While,
    map_bodies,
    measured_by,
    read_by,
    variables_of,
    written_by,
)
from tilewright.ir.substitute import replace_loads, substitute
from tilewright.lower.carries import assign, new_scalar
from tilewright.lower.storage import offset_of
from tilewright.lower.vectorize.obstacles import statement_obstacle
from tilewright.targets.base import Target

STRIP = 64
_DENSE = 60
_PLAIN = 32 * STRIP
"""So many iterations run as written after a strip in which at least `_DENSE` pass."""
_WORTH_COMPRESSING = {True: 4, False: 24}
"""How many must pass, on a target with and without an instruction for it."""
_MAX_NODES = 400
_BITS = DTYPES["uint64"]


@immutable
class BitCount(Expr):
    """Counts the bits of a uint64: its ones, or the zeros below the lowest of them."""

    bits: Expr
    counts_ones: bool

    @property
    def dtype(self) -> DType:
        return INT64


@immutable
class Compress(Store):
    """Stores those of the `STRIP` elements from `value` on whose bits are set, one behind the other. One must be."""

    bits: Expr = FALSE


def filter_in_vectors(program: Program, target: Target) -> Program:
    """Converts the long serial innermost loops of a flat program that hold just such a branch."""
    names = Names(program)
    places = contexts(program.body, program_context(program), _may_hold_filter)

    def visit(node: Stmt) -> Stmt:
        if not _may_hold_filter(node):
            return node
        _, context = next(places)
        if isinstance(node, Loop) and (found := _filter_of(node, context)):
            return found.by_strips(names, target)
        return map_bodies(node, lambda body: tuple(map(visit, body)))

    return replace(program, body=tuple(map(visit, program.body)))


def _may_hold_filter(node: Stmt) -> bool:
    return contains(Loop, node) and contains(If, node) and not (isinstance(node, Loop) and node.kind == "vector")


def _filter_of(loop: Loop, context: Context) -> "_Filter | None":
    """Takes a loop apart, if vectors can test its condition ahead of it."""
    if loop.kind != "serial" or len(loop.axes) > 1 or not loop.body or has_data_bounds(loop):
        return None
    *leading, branch = loop.body
    is_long = interval(loop.axes[0].extent, context.ranges)[1] >= 4 * STRIP
    is_small = node_count(loop) <= _MAX_NODES and not find(Loop, *loop.body) and not contains(While, loop)
    if not (isinstance(branch, If) and not branch.otherwise and is_long and is_small):
        return None
    for node in reversed(leading):
        if not isinstance(node, Store) or node.indices or node.buffer not in loop.temporaries or can_fail(node):
            return None
        if node.buffer.name in written_by(branch) or read_by(node) & written_by(branch):
            return None
        branch = _with_value(branch, node)
    test = branch.condition
    if can_fail(test) or read_by(test) & written_by(loop) or variables_of([test, *loop.axes]) & measured_by(loop):
        return None
    offsets = [offset_of(load) for load in find(Load, test) if loop.name in load.variables]
    is_dense = all(not has_data(each) and each.coefficient(loop.name) in (1, -1) for each in offsets)
    is_possible = offsets and is_dense and not statement_obstacle(If(test, ()), loop.names)
    return _Filter(loop, test, branch.then, context.inside(loop)) if is_possible else None


def _with_value(branch: If, assignment: Store) -> If:
    return replace_loads(branch, assignment.buffer.name, lambda _: assignment.value)


@dataclass(frozen=True)
class _Filter:
    """Holds a loop that runs `body` wherever `test` holds."""

    loop: Loop
    test: Expr
    body: Body
    context: Context

    def by_strips(self, names: Names, target: Target) -> Stmt:
        loop = self.loop
        (axis,) = loop.axes
        done, end, hit = (new_scalar(names, f"{axis.name}_{stem}", INT64) for stem in ("done", "end", "hit"))
        bits, is_dense = new_scalar(names, "bits", _BITS), new_scalar(names, "is_dense", BOOL)
        first, lane = data_index(done), Axis(names.value("lane"), ZERO, index(STRIP))
        in_lane = {axis.name: first + index(lane.name)}
        as_written = (
            assign(end, least(first + _PLAIN, axis.stop)),
            replace(loop, axes=(Axis(axis.name, first, data_index(end)),)),
            assign(done, end),
            assign(is_dense, FALSE),
        )
        bit = Op("lshift", (const(1, _BITS), Cast(_BITS, index(lane.name))))
        testing = If(substitute(self.test, in_lane), (assign(bits, Op("bitor", (bits, bit))),))
        body = tuple(substitute(node, {axis.name: data_index(hit)}) for node in self.body)
        visit = (
            assign(hit, Op("add", (done, BitCount(bits, False)))),
            assign(bits, Op("bitand", (bits, Op("sub", (bits, const(1, _BITS)))))),
            Block(names.block("passed"), (), body, temporaries=loop.temporaries),
        )
        visits = While(Op("ne", (bits, const(0, _BITS))), visit)
        passed = data_index(BitCount(bits, True))
        taking: Body = assign(is_dense, at_least(passed, _DENSE)), visits
        if counter := self._counter():
            stores = [substitute(node, in_lane) for node in self.body[:-1] if isinstance(node, Store)]
            place = data_index(counter)
            room = (at_least(store.buffer.shape[0], place + passed) for store in stores)
            pays = at_least(passed, _WORTH_COMPRESSING[target.has_mask_registers])
            compressing = (
                *(_compressed(store, lane, place, bits, names) for store in stores),
                assign(counter, place + passed),
            )
            taking = (If(conjunction([pays, at_least(place, 0), *room]), compressing, (visits,)),)
        strip = (
            assign(bits, const(0, _BITS)),
            Loop((lane,), (testing,), kind="vector"),
            *taking,
            assign(done, first + STRIP),
        )
        step = If(disjunction([is_dense, less(axis.stop, first + STRIP)]), as_written, strip)
        whole = assign(done, axis.start), assign(is_dense, FALSE), While(less(first, axis.stop), (step,))
        variables = tuple(each.buffer for each in (done, end, hit, bits, is_dense))
        return Block(names.block(axis.name), (), whole, temporaries=variables, origin=loop.origin)

    def _counter(self) -> Load | None:
        """Returns the variable `n`, if the body is like `A[n] = x; n += 1` and its values may be computed anywhere."""
        match self.body:
            case [_, *_, Store(_, (), Op("add", (counter, step)) | Exact("add", (counter, step))) as last]:
                stores = [node for node in self.body[:-1] if isinstance(node, Store) and _lists_at(node, last.target)]
            case _:
                return None
        values = [store.value for store in stores]
        is_plain = (counter, step) == (last.target, ONE) and len(written_by(*stores)) == len(self.body) - 1
        is_free = read_by(*values).isdisjoint(written_by(self.loop)) and not can_fail(*values)
        are_inside = (
            all(map(is_affine, each.indices)) and stays_inside(each, self.context) for each in find(Load, *values)
        )
        return last.target if is_plain and is_free and all(are_inside) else None


def _lists_at(store: Store, counter: Load) -> bool:
    """Tells whether a store goes to the element of a dense vector at which a variable points, after a check."""
    match store.indices:
        case [
            Index([(Compound("data", [Within(place, low, high) | Op("wrap", (Within(place, low, high), _))]), 1)], 0)
        ]:
            is_whole = high == store.buffer.shape[0] - 1 and low in (ZERO, -store.buffer.shape[0])
            return is_whole and place in (counter, data_index(counter)) and offset_of(store.target) == store.indices[0]
    return False


def _compressed(store: Store, lane: Axis, place: Index, bits: Load, names: Names) -> Stmt:
    values = Buffer(names.value(f"{store.buffer.name}_strip"), store.buffer.dtype, (lane.stop,), LOCAL, strides=(ONE,))
    computing = Loop((lane,), (Store(values, (index(lane.name),), store.value),), kind="vector")
    compressing = Compress(store.buffer, (place,), Load(values, (ZERO,)), bits=bits)
    return Block(names.block(values.name), (), (computing, compressing), temporaries=(values,))
