"""Every load and store of a subtree, in terms of the loops around it, with the blocks' bindings applied."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tilewright.ir.bounds import Ranges, ranges_of
from tilewright.ir.buffer import Buffer
from tilewright.ir.expr import Constraint, Junction, Load, Select, at_least, conjuncts, in_range, is_affine, negation
from tilewright.ir.index import ZERO, Expr, Index, has_data, index
from tilewright.ir.inits import from_anchor, init_block, reducing_variables
from tilewright.ir.node import Node, remembered
from tilewright.ir.program import MAX_SIZE, Program
from tilewright.ir.reductions import reduction_of
from tilewright.ir.stmt import Axis, Block, Body, If, Loop, Origin, Stmt, Store, While, jump_targets
from tilewright.ir.substitute import substitute


@dataclass(frozen=True)
class Context:
    """Where a statement stands."""

    axes: tuple[Axis, ...] = ()
    """The loop variables around it, outermost first. A `while` counts as one without an upper bound."""
    time: tuple[Index, ...] = ()
    """Positions in statement lists and loop variables, outermost first; programs run in its lexicographic order."""
    conditions: tuple[Expr, ...] = ()
    """The affine conditions under which it runs, besides the loops' bounds."""
    certain: bool = True
    """Whether it runs whenever those hold."""
    blocks: tuple[Block, ...] = ()
    bindings: tuple[tuple[str, Index], ...] = ()
    """The innermost block's iterators in terms of the loop variables."""
    loops: tuple[Loop, ...] = ()
    """The loops inside that block."""
    private: tuple[tuple[frozenset[str], int], ...] = ()
    """The temporaries of each loop and block around it, with how many of the `axes` lie around their declaration."""
    origin: Origin | None = None
    init: bool = False
    """Whether it is a block's init. The reducing loops are then held at their first value."""
    sizes: tuple[str, ...] = ()
    requirements: tuple[Expr, ...] = ()
    """What the program assumes of its sizes."""

    @property
    def block(self) -> Block | None:
        return self.blocks[-1] if self.blocks else None

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(axis.name for axis in self.axes)

    @cached_property
    def ranges(self) -> Ranges:
        return dict.fromkeys(self.sizes, (ZERO, index(MAX_SIZE))) | ranges_of(self.axes)

    @cached_property
    def constraints(self) -> tuple[Expr, ...]:
        """All that is known of the loop variables where the statement runs."""
        bounds = (c for axis in self.axes for c in in_range(index(axis.name), axis.start, axis.stop))
        return (*(at_least(index(size), 0) for size in self.sizes), *filter(is_affine, bounds), *self.conditions)

    @cached_property
    def _values(self) -> dict[str, Index]:
        """The bindings but for those of an iterator to the loop of its own name, which are the most."""
        return {name: value for name, value in self.bindings if value.name != name}

    def resolve(self, expr: Expr) -> Expr:
        return substitute(expr, self._values)

    def resolve_index(self, value: Index) -> Index:
        return substitute(value, self._values)

    def given(self, *conditions: Expr) -> "Context":
        if not conditions:
            return self
        parts = conjuncts(*map(self.resolve, _tightest(conditions)))
        known = tuple(filter(is_affine, parts))
        return replace(self, conditions=self.conditions + known, certain=self.certain and len(known) == len(parts))

    def declaring(self, buffers: Sequence[Buffer]) -> "Context":
        if not buffers:
            return self
        names = frozenset([buffer.name for buffer in buffers])
        return replace(self, private=(*self.private, (names, len(self.axes))))

    def private_depth(self, buffer: str) -> int | None:
        """How many axes lie around a temporary's declaration. None unless a statement around this one declares it."""
        return next((depth for names, depth in self.private if buffer in names), None)

    def at(self, position: int) -> "Context":
        return replace(self, time=(*self.time, index(position)))

    def counting(self, axes: Sequence[Axis]) -> "Context":
        axes = [Axis(axis.name, self.resolve_index(axis.start), self.resolve_index(axis.stop)) for axis in axes]
        return replace(
            self,
            axes=(*self.axes, *axes),
            time=(*self.time, *(index(axis.name) for axis in axes)),
            certain=self.certain and all(is_affine(axis.start) and is_affine(axis.stop) for axis in axes),
        )

    def inside(self, node: Loop | Block) -> "Context":
        """The context of a loop's or a block's body, given that of the loop or block."""
        if isinstance(node, Loop):
            inner = replace(self.counting(node.axes), loops=(*self.loops, node))
        else:
            bindings = tuple((name, self.resolve_index(binding)) for name, binding in node.bindings.items())
            inner = replace(self.given(*node.predicate), blocks=(*self.blocks, node), loops=())
            inner = replace(inner, bindings=bindings or self.bindings)
            inner = inner.given(*node.domain)
            if not node.store and any(node.name in jump_targets(inner) for inner in node.body):
                inner = replace(inner, certain=False)
        return inner.declaring(node.temporaries)

    def of_init(self, block: Block) -> "Context":
        """The context of a block's init, given that of the block."""
        skipped = from_anchor(block, self.loops)
        held = reducing_variables(block).intersection(name for loop in skipped for name in loop.names)
        axes = tuple(replace(axis, stop=axis.start + 1) if axis.name in held else axis for axis in self.axes)
        inner = replace(self, axes=axes).inside(init_block(block, skipped, block.name))
        return replace(inner, blocks=(*self.blocks, block), init=True).at(-1)


def _tightest(conditions: Sequence[Expr]) -> Iterable[Expr]:
    """Without the bounds that another one implies, of which a chain of `elif`s leaves many."""
    kept: dict[object, Expr] = {}
    for condition in conditions:
        if not isinstance(condition, Constraint) or condition.equality:
            kept[condition] = condition
        elif not isinstance(other := kept.get(terms := condition.index.terms), Constraint) or (
            condition.index.offset < other.index.offset
        ):
            kept[terms] = condition
    return kept.values()


@dataclass(frozen=True, eq=False)
class Access:
    buffer: Buffer
    indices: tuple[Index, ...]
    write: bool
    context: Context
    accumulates: str | None = None
    """The family of the reduction whose target this is."""
    is_ordered: bool = False
    """Whether that reduction keeps its order in any program."""

    @property
    def shared_axes(self) -> tuple[Axis, ...]:
        """The loop variables that pick a private copy of the buffer."""
        return self.context.axes[: self.context.private_depth(self.buffer.name) or 0]

    @property
    def exact(self) -> bool:
        """Whether the elements that it touches are known exactly."""
        return self.context.certain and all(map(is_affine, self.indices))


def contexts(
    body: Sequence[Stmt], context: Context, enters: Callable[[Stmt], bool] = bool
) -> Iterator[tuple[Stmt, Context]]:
    """Every statement of a body and below it with its context, parents first. What `enters` rejects is skipped."""
    for position, node in enumerate(body):
        if enters(node):
            yield from contexts_of(node, context.at(position), enters)


def contexts_of(node: Stmt, context: Context, enters: Callable[[Stmt], bool] = bool) -> Iterator[tuple[Stmt, Context]]:
    if node.origin and node.origin is not context.origin:
        context = replace(context, origin=node.origin)
    yield node, context
    if isinstance(node, Block) and node.init:
        yield from contexts_of(node.init, context.of_init(node))
    for body, inner in inner_contexts(node, context):
        yield from contexts(body, inner, enters)


def inner_contexts(node: Stmt, context: Context) -> list[tuple[Body, Context]]:
    match node:
        case Loop() | Block():
            return [(node.body, context.inside(node))]
        case If(condition, then, otherwise):
            return [(then, context.given(condition).at(0)), (otherwise, context.given(negation(condition)).at(1))]
        case While(_, body):
            return [(body, _repeating(context))]
    return []


def _repeating(context: Context) -> Context:
    counter = Axis(f"while{len(context.axes)}'", index(0), index(1 << 62))
    return replace(context.counting([counter]), certain=False)


def accesses(body: Sequence[Stmt], context: Context | None = None) -> list[Access]:
    """In program order; a store's loads come before it."""
    return [access for node, where in contexts(body, context or Context()) for access in own_accesses(node, where)]


def accesses_of(node: Stmt, context: Context) -> list[Access]:
    return [access for inner, where in contexts_of(node, context) for access in own_accesses(inner, where)]


def own_accesses(node: Stmt, context: Context) -> list[Access]:
    """The accesses of a statement's own expressions, without those of the statements inside it."""
    match node:
        case Store(buffer, indices, value):
            target = tuple(map(context.resolve_index, indices))
            reduction = reduction_of(node)
            family = reduction.family if reduction else None
            own = [Access(buffer, target, False, context, family, node.is_ordered)] if reduction else []
            read = loads(context, reduction.term if reduction else value, *indices)
            return [*own, *read, Access(buffer, target, True, context, family, node.is_ordered)]
        case Loop(axes):
            return loads(context.at(-1), *axes) if any(has_data(a.start) or has_data(a.stop) for a in axes) else []
        case If(condition):
            return loads(context.at(-1), condition)
        case While(condition):
            return loads(_repeating(context).at(-1), condition)
    return []


def loads(context: Context, *roots: Node) -> list[Access]:
    found: list[Access] = []
    for node in roots:
        match node:
            case Load(buffer, indices):
                found += loads(context, *indices)
                found.append(Access(buffer, tuple(map(context.resolve_index, indices)), False, context))
            case Select(condition, then, otherwise):
                found += loads(context, condition)
                found += loads(context.given(condition), then)
                found += loads(context.given(negation(condition)), otherwise)
            case Junction(word, operands) if not is_affine(node):
                lazy = context
                for operand in operands:
                    found += loads(lazy, operand)
                    lazy = lazy.given(operand if word == "and" else negation(operand))
            case _:
                found += loads(context, *node.children())
    return found


def by_buffer(found: Iterable[Access]) -> Mapping[str, list[Access]]:
    groups: dict[str, list[Access]] = {}
    for access in found:
        groups.setdefault(access.buffer.name, []).append(access)
    return groups


@remembered
def program_context(program: Program) -> Context:
    requirements = conjuncts(*(requirement.condition for requirement in program.requirements))
    return Context(
        sizes=tuple(program.hints), requirements=tuple(filter(is_affine, requirements)), origin=program.origin
    )


def block_context(block: Block, outer: Context | None = None) -> Context:
    """The context of a block's body, seen from its signature: the iterators stand in for loops."""
    own = Context(sizes=outer.sizes, requirements=outer.requirements) if outer else Context()
    own = own.counting([Axis(it.name, it.start, it.stop) for it in block.iterators])
    return replace(own, blocks=(block,), origin=block.origin).given(*block.domain).declaring(block.temporaries)
