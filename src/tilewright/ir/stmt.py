"""Defines the statements: stores, loops, blocks, and the control flow inside opaque blocks."""

from collections.abc import Callable, Iterable, Sequence
from collections.abc import Iterator as Stream
from dataclasses import field, replace
from typing import Any, Literal, cast

from tilewright.ir.buffer import Buffer
from tilewright.ir.calls import HostCall
from tilewright.ir.expr import Failure, Load, in_range
from tilewright.ir.index import Expr, Index, index
from tilewright.ir.interning import Interned, immutable
from tilewright.ir.intrinsic import Intrinsic
from tilewright.ir.memoization import lazy_property, remembered
from tilewright.ir.node import N, Node, union
from tilewright.ir.stmt_base import Body as Body
from tilewright.ir.stmt_base import Measure as Measure
from tilewright.ir.stmt_base import Origin as Origin
from tilewright.ir.stmt_base import Stmt as Stmt
from tilewright.ir.stmt_base import measured_by as measured_by
from tilewright.ir.stmt_base import temporaries_of as temporaries_of


@immutable
class Store(Stmt):
    """An assignment to one element of a buffer."""

    buffer: Buffer
    indices: tuple[Index, ...]
    value: Expr
    is_ordered: bool = False
    """Whether it is a step of a reduction that no schedule may reorder, even without `strict`."""
    is_array_sum: bool = field(default=False, kw_only=True)
    """Whether it is a step of an array operation. If that is a sum, it has no order for `strict` to keep."""

    @lazy_property
    def target(self) -> Load:
        """The element that it writes, as a load."""
        return Load(self.buffer, self.indices)


@immutable
class Axis(Interned, Node):
    """A loop variable that counts from `start` up to, but not including, `stop`."""

    name: str
    start: Index
    stop: Index

    @lazy_property
    def extent(self) -> Index:
        """The number of its values, if that is not negative."""
        return self.stop - self.start


LoopKind = Literal["serial", "parallel", "vector", "unrolled", "thread", "guarded"]
"""A `guarded` loop is a serial one inside which lowering leaves all bounds as they are."""


@immutable
class Loop(Stmt):
    """A loop over the product of its axes, the last one fastest. Only a fused loop has several.

    Each iteration has its own uninitialized copy of the `temporaries`. Bounds are evaluated on entry.
    """

    axes: tuple[Axis, ...]
    body: Body
    kind: LoopKind = "serial"
    thread: str | None = None
    """The hardware axis of a `thread` loop, such as `threadIdx.x`."""
    temporaries: tuple[Buffer, ...] = ()
    prefetches: tuple[tuple[str, int], ...] = ()
    """Hints: what vectors in the body read of an argument is fetched this many iterations ahead."""
    grain: int = field(default=1, kw_only=True)
    """A hint for a parallel loop: a task takes up to so many values of the first variable, for one of each other."""
    part: str | None = field(default=None, kw_only=True)
    """For reports: which part of a peeled or separated loop this is."""

    @property
    def name(self) -> str:
        """The name of its first variable, by which schedules know it."""
        return self.axes[0].name

    @lazy_property
    def names(self) -> tuple[str, ...]:
        """The names of all its variables."""
        return tuple(axis.name for axis in self.axes)

    def _find_variables(self) -> frozenset[str]:
        return variables_of((*self.axes, *self.body)).difference(self.names)


IteratorKind = Literal["spatial", "reduce", "ordered"]


@immutable
class Iterator(Interned, Node):
    """A block's own variable, with its range and its value in terms of the enclosing loops.

    Instances that differ in a `spatial` iterator never conflict. Those that differ in a `reduce`
    one conflict only by accumulating into one element. Nothing is promised of an `ordered` one.
    """

    name: str
    start: Index
    stop: Index
    binding: Index
    kind: IteratorKind = "ordered"

    def bound_to(self, binding: Index) -> "Iterator":
        """Returns this iterator with another binding."""
        return Iterator(self.name, self.start, self.stop, binding, self.kind)

    def of_kind(self, kind: IteratorKind) -> "Iterator":
        """Returns this iterator with another kind."""
        return Iterator(self.name, self.start, self.stop, self.binding, kind)

    @lazy_property
    def extent(self) -> Index:
        """The number of its values, if that is not negative."""
        return self.stop - self.start


@immutable
class Block(Stmt):
    """A computation behind a signature, as in TensorIR: its body sees its iterators and the sizes, but no outer loop.

    It runs wherever `predicate` (over the enclosing loops) and `domain` (over the iterators) hold. The predicate keeps
    the iterators inside their ranges. `init` is described in `inits.py`. A block without iterators hides nothing, and
    only groups statements.
    """

    name: str
    iterators: tuple[Iterator, ...]
    body: Body
    domain: tuple[Expr, ...] = ()
    predicate: tuple[Expr, ...] = ()
    init: Store | None = None
    temporaries: tuple[Buffer, ...] = ()
    copy: bool = False
    """Whether it only moves data, which leaves its loops to the movement scheduler."""
    intrinsic: Intrinsic | None = None
    """The instruction that does what the body says."""

    @property
    def bindings(self) -> dict[str, Index]:
        """The value of each iterator, in terms of the enclosing loops."""
        return {iterator.name: iterator.binding for iterator in self.iterators}

    @lazy_property
    def store(self) -> Store | None:
        """The body, if it is a single store."""
        return self.body[0] if len(self.body) == 1 and isinstance(self.body[0], Store) else None

    def _find_variables(self) -> frozenset[str]:
        inside = variables_of((*self.body, *self.domain, *filter(None, [self.init]))).difference(self.bindings)
        return inside | variables_of((*self.iterators, *self.predicate))


@immutable
class If(Stmt):
    """A branch on a run-time condition: data-dependent control flow, or two versions of a subtree."""

    condition: Expr
    then: Body
    otherwise: Body = ()


@immutable
class While(Stmt):
    """A loop that runs for as long as a run-time condition holds."""

    condition: Expr
    body: Body


@immutable
class Leave(Stmt):
    """A jump to the end of an enclosing block: `break`, `continue` or an early `return`."""

    block: str


@immutable
class Fail(Stmt):
    """A statement that stops the kernel with an error."""

    failure: Failure


def variables_of(nodes: Iterable[Node]) -> frozenset[str]:
    """Returns the names of the free variables of some nodes."""
    return union([node.variables for node in nodes])


def bounds_of(axes: Iterable[Axis | Iterator]) -> list[Expr]:
    """Builds the conditions for some loop variables or iterators to be inside their ranges."""
    return [bound for axis in axes for bound in in_range(index(axis.name), axis.start, axis.stop)]


def bodies(node: Node) -> tuple[Body, ...]:
    """Returns the lists of statements directly inside a node. A block's init is not among them."""
    if isinstance(node, If):
        return node.then, node.otherwise
    return (getattr(node, "body", ()),)


def map_bodies(node: N, change: Callable[[Body], Body]) -> N:
    """Applies `change` to each list of statements directly inside a statement or a program."""
    changed = {}
    for name in ("then", "otherwise") if isinstance(node, If) else ("body",):
        old = getattr(node, name, None)
        if old is not None and (new := change(old)) is not old:
            changed[name] = new
    return cast(N, replace(cast(Any, node), **changed)) if changed else node


def with_body(node: N, branch: int, body: Body) -> N:
    """Replaces one of the `bodies` of a statement or a program."""
    name = ("then", "otherwise")[branch] if isinstance(node, If) else "body"
    return cast(N, replace(cast(Any, node), **{name: body}))


def header(node: Stmt) -> Stmt:
    """Returns a statement without the statements inside it."""
    return map_bodies(node, lambda _: ())


def statements(*roots: Node) -> Stream[Stmt]:
    """Yields every statement at or under the roots, in program order, without entering expressions."""
    pending = list(reversed(roots))
    while pending:
        node = pending.pop()
        if isinstance(node, Stmt):
            yield node
        if isinstance(node, Block) and node.init:
            yield node.init
        for body in reversed(bodies(node)):
            pending += reversed(body)


@remembered
def jump_targets(root: Node) -> frozenset[str]:
    """Returns the names of the blocks around a statement to whose ends it can jump."""
    if isinstance(root, Leave):
        return frozenset([root.block])
    inner = union([jump_targets(node) for body in bodies(root) for node in body])
    return inner - {root.name} if inner and isinstance(root, Block) else inner


def jumps_out(*roots: Stmt) -> bool:
    """Tells whether control can jump from inside some statements to somewhere outside them."""
    return any(map(jump_targets, roots))


@remembered
def _written(node: Node) -> frozenset[str]:
    if isinstance(node, Store):
        return frozenset([node.buffer.name])
    if isinstance(node, HostCall):
        return frozenset([target.buffer.name for target in node.targets])
    if isinstance(node, Measure):
        return frozenset([node.size])
    inner = [_written(child) for body in bodies(node) for child in body]
    return union([_written(node.init), *inner] if isinstance(node, Block) and node.init else inner)


def written_by(*roots: Node) -> frozenset[str]:
    """Returns the names of the buffers that some statements store to."""
    return _written(roots[0]) if len(roots) == 1 else union(list(map(_written, roots)))


@remembered
def _read(node: Node) -> frozenset[str]:
    inner = union(list(map(_read, node.children())))
    return inner | {node.buffer.name} if isinstance(node, Load) else inner


def read_by(*roots: Node) -> frozenset[str]:
    """Returns the names of the buffers that some statements or expressions load from."""
    return _read(roots[0]) if len(roots) == 1 else union(list(map(_read, roots)))


@remembered
def _touched(node: Node) -> frozenset[str]:
    return union([_written(node), _read(node)])


def touched_by(*roots: Node) -> frozenset[str]:
    """Returns the names of the buffers that some statements load from or store to."""
    return _touched(roots[0]) if len(roots) == 1 else union(list(map(_touched, roots)))


def are_independent(first: Sequence[Node], second: Sequence[Node]) -> bool:
    """Returns whether neither of two lists of statements uses a buffer that the other writes."""
    return written_by(*first).isdisjoint(touched_by(*second)) and written_by(*second).isdisjoint(read_by(*first))
