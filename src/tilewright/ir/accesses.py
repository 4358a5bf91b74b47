"""Lists the loads and stores under a statement, each with the loops and conditions around it.

Subscripts are in terms of the loop variables, with the blocks' bindings applied.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace

from tilewright.ir.bounds import Ranges, ranges_of
from tilewright.ir.buffer import Buffer
from tilewright.ir.calls import HostCall, Operand
from tilewright.ir.dtypes import INT64
from tilewright.ir.expr import Constraint, Junction, Load, Select, at_least, conjuncts, equal, is_affine, negation
from tilewright.ir.index import ZERO, Compound, Expr, Index, has_data, index
from tilewright.ir.inits import from_anchor, init_block, reducing_variables
from tilewright.ir.memoization import memoized, remembered
from tilewright.ir.node import N, Node, contains
from tilewright.ir.program import MAX_SIZE, Program
from tilewright.ir.reductions import reduction_of
from tilewright.ir.stmt import (
    Axis,
    Block,
    Body,
    If,
    Loop,
    Measure,
    Origin,
    Stmt,
    Store,
    While,
    bounds_of,
    jump_targets,
    measured_by,
    read_by,
)
from tilewright.ir.stmt import Iterator as BlockIterator
from tilewright.ir.substitute import substitute

Bindings = tuple[tuple[str, Index], ...]


@dataclass(frozen=True)
class Context:
    """The loops, conditions, blocks and declarations around a statement."""

    axes: tuple[Axis, ...] = ()
    """The loop variables around it, outermost first. A `while` counts as one without an upper bound."""
    time: tuple[Index, ...] = ()
    """Positions in statement lists and loop variables, outermost first; programs run in its lexicographic order."""
    conditions: tuple[Expr, ...] = ()
    """The affine conditions under which it runs, besides the loops' bounds."""
    certain: bool = True
    """Whether it runs whenever those hold."""
    blocks: tuple[Block, ...] = ()
    bindings: Bindings = ()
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
        """The innermost block around the statement."""
        return self.blocks[-1] if self.blocks else None

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the loop variables, outermost first."""
        return _names(self.axes)

    @property
    def ranges(self) -> Ranges:
        """The range of each size and of each loop variable."""
        return _ranges(self.sizes, self.axes)

    @property
    def constraints(self) -> tuple[Expr, ...]:
        """The affine conditions that hold where the statement runs, with the loops' bounds."""
        return _bounds(self.sizes, self.axes) + self.conditions

    def resolve(self, node: N) -> N:
        """Rewrites an expression over the innermost block's iterators in terms of the loop variables."""
        return _resolved(node, self.bindings) if self.bindings else node

    def _with(self, **changes: object) -> "Context":
        """Does what `dataclasses.replace` does, in a fifth of the time. A walk makes several for each statement."""
        other = object.__new__(Context)
        other.__dict__.update(self.__dict__, **changes)
        return other

    def given(self, *conditions: Expr) -> "Context":
        """Returns the context inside a branch that is taken if all the conditions hold."""
        if not conditions:
            return self
        known, is_complete = _affine_parts(conditions, self.bindings)
        return self._with(conditions=self.conditions + known, certain=self.certain and is_complete)

    def declaring(self, buffers: Sequence[Buffer]) -> "Context":
        """Returns the context in which these temporaries are private to the current iteration."""
        if not buffers:
            return self
        names = frozenset([buffer.name for buffer in buffers])
        inner = self._with(private=(*self.private, (names, len(self.axes))))
        if self.axes and not names.isdisjoint(self.sizes):  # Each iteration measures these anew.
            own = tuple(Axis(name, ZERO, index(MAX_SIZE + 1)) for name in self.sizes if name in names)
            sizes = tuple(name for name in self.sizes if name not in names)
            return inner._with(axes=self.axes + own, sizes=sizes, certain=False)
        return inner

    def forgetting(self, sizes: Set[str]) -> "Context":
        """Returns the context without what is known of some sizes, which are measured again."""
        return self._with(conditions=tuple(each for each in self.conditions if each.variables.isdisjoint(sizes)))

    def private_depth(self, buffer: str) -> int | None:
        """Counts the axes around a temporary's declaration. It is None unless an enclosing statement declares it."""
        for names, depth in self.private:
            if buffer in names:
                return depth
        return None

    def at(self, position: int) -> "Context":
        """Returns the context of one statement of a body, given that of the body."""
        return self._with(time=(*self.time, index(position)))

    def counting(self, axes: Sequence[Axis]) -> "Context":
        """Returns the context inside loops over these axes."""
        resolved, counters, are_affine = _counted(tuple(axes), self.bindings)
        return self._with(axes=self.axes + resolved, time=self.time + counters, certain=self.certain and are_affine)

    def inside(self, node: Loop | Block) -> "Context":
        """Returns the context of a loop's or a block's body, given that of the loop or block."""
        if isinstance(node, Loop):
            inner = self.counting(node.axes)._with(loops=(*self.loops, node))
        else:
            bindings = _bindings(node.iterators, self.bindings) or self.bindings
            inner = self.given(*node.predicate)._with(blocks=(*self.blocks, node), loops=(), bindings=bindings)
            inner = inner.given(*node.domain)
            if not node.store and any(node.name in jump_targets(child) for child in node.body):
                inner = inner._with(certain=False)
        return inner.declaring(node.temporaries)

    def of_init(self, block: Block) -> "Context":
        """Returns the context of a block's init, given that of the block."""
        skipped = from_anchor(block, self.loops)
        held = reducing_variables(block).intersection(name for loop in skipped for name in loop.names)
        axes = tuple(replace(axis, stop=axis.start + 1) if axis.name in held else axis for axis in self.axes)
        inner = self._with(axes=axes).inside(init_block(block, skipped, block.name))
        return inner._with(blocks=(*self.blocks, block), init=True).at(-1)


@memoized
def _names(axes: tuple[Axis, ...]) -> tuple[str, ...]:
    return tuple([axis.name for axis in axes])


@memoized
def _ranges(sizes: tuple[str, ...], axes: tuple[Axis, ...]) -> Ranges:
    return dict.fromkeys(sizes, (ZERO, index(MAX_SIZE))) | ranges_of(axes)


@memoized
def _bounds(sizes: tuple[str, ...], axes: tuple[Axis, ...]) -> tuple[Expr, ...]:
    return *(at_least(index(size), 0) for size in sizes), *filter(is_affine, bounds_of(axes))


@memoized
def _resolved(node: N, bindings: Bindings) -> N:
    return substitute(node, {name: value for name, value in bindings if value.name != name})


@memoized
def _bindings(iterators: tuple[BlockIterator, ...], outer: Bindings) -> Bindings:
    return tuple([(each.name, _resolved(each.binding, outer) if outer else each.binding) for each in iterators])


@memoized
def _counted(axes: tuple[Axis, ...], bindings: Bindings) -> tuple[tuple[Axis, ...], tuple[Index, ...], bool]:
    """Returns the axes in terms of loop variables, their variables, and whether all their bounds are affine."""
    axes = tuple([_resolved(axis, bindings) for axis in axes])
    are_affine = all(is_affine(axis.start) and is_affine(axis.stop) for axis in axes)
    return axes, tuple([index(axis.name) for axis in axes]), are_affine


@memoized
def _affine_parts(conditions: tuple[Expr, ...], bindings: Bindings) -> tuple[tuple[Expr, ...], bool]:
    """Returns the affine ones among the conditions, in terms of loop variables, and whether those are all."""
    parts = conjuncts(*[_resolved(condition, bindings) for condition in _tightest(conditions)])
    known = tuple(filter(is_affine, parts))
    return known, len(known) == len(parts)


def _tightest(conditions: Sequence[Expr]) -> Iterable[Expr]:
    """Drops the bounds that another one implies, of which a chain of `elif`s leaves many."""
    kept: dict[object, Expr] = {}
    for condition in conditions:
        if not isinstance(condition, Constraint) or condition.equality:
            kept[condition] = condition
            continue
        other = kept.get(condition.index.terms)
        if not isinstance(other, Constraint) or condition.index.offset < other.index.offset:
            kept[condition.index.terms] = condition
    return kept.values()


@dataclass(frozen=True, eq=False)
class Access:
    """One load or store of a statement, which stands for all the instances in its context."""

    buffer: Buffer
    indices: tuple[Index, ...]
    write: bool
    context: Context
    accumulates: str | None = None
    """The family of the reduction whose target this is."""
    is_ordered: bool = False
    """Whether that reduction keeps its order in any program."""

    @property
    def element(self) -> Load:
        """The element that it touches, as a load."""
        return Load(self.buffer, self.indices)

    @property
    def private_axes(self) -> tuple[Axis, ...]:
        """The loop variables that pick a private copy of the buffer."""
        return self.context.axes[: self.context.private_depth(self.buffer.name) or 0]

    @property
    def exact(self) -> bool:
        """Whether the elements that it touches are known exactly."""
        return self.context.certain and all(map(is_affine, self.indices))


def contexts(
    body: Sequence[Stmt], context: Context, enters: Callable[[Stmt], bool] = bool
) -> Iterator[tuple[Stmt, Context]]:
    """Yields each statement at or under a body with its context, parents first. It skips what `enters` rejects."""
    for position, node in enumerate(body):
        if enters(node):
            yield from contexts_of(node, context.at(position), enters)
        if contains(Measure, node):
            context = context.forgetting(measured_by(node)).given(*_facts(node))


def _facts(node: Stmt) -> list[Expr]:
    """Returns what a measurement shows of its size: its affine value or limit, or that it has grown."""
    if not isinstance(node, Measure):
        return []
    if node.size in node.value.variables:
        added = (node.value - index(node.size)).constant
        return [at_least(index(node.size), added)] if added else []
    if is_affine(node.value):
        return [equal(index(node.size), node.value)]
    match node.value:
        case Index([(Compound("min") as atom, 1)], 0):
            return [at_least(limit, index(node.size)) for limit in atom.indices if is_affine(limit)]
    return []


def contexts_of(node: Stmt, context: Context, enters: Callable[[Stmt], bool] = bool) -> Iterator[tuple[Stmt, Context]]:
    """Yields one statement and those under it, as `contexts` does."""
    if node.origin and node.origin is not context.origin:
        context = context._with(origin=node.origin)
    yield node, context
    if isinstance(node, Block) and node.init:
        yield from contexts_of(node.init, context.of_init(node))
    for body, inner in inner_contexts(node, context):
        yield from contexts(body, inner, enters)


def inner_contexts(node: Stmt, context: Context) -> list[tuple[Body, Context]]:
    """Returns each list of statements directly inside a statement, with its context."""
    if isinstance(node, Loop | While) and contains(Measure, node):
        context = context.forgetting(measured_by(node))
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
    """Lists the accesses of a body in program order, in which a store's loads come before it."""
    return [access for node, where in contexts(body, context or Context()) for access in own_accesses(node, where)]


def accesses_of(node: Stmt, context: Context) -> list[Access]:
    """Lists the accesses of one statement and of those under it."""
    return [access for inner, where in contexts_of(node, context) for access in own_accesses(inner, where)]


def own_accesses(node: Stmt, context: Context, only: Set[str] | None = None) -> list[Access]:
    """Lists the accesses of a statement's own expressions, without those of the statements inside it.

    With `only`, it lists just those to these buffers.
    """
    match node:
        case Store(buffer, indices, value):
            reduction = reduction_of(node)
            read = loads(context, reduction.term if reduction else value, *indices, only=only)
            if only is not None and buffer.name not in only:
                return read
            target = tuple(map(context.resolve, indices))
            family = reduction.family if reduction else None
            own = [Access(buffer, target, False, context, family, node.is_ordered)] if reduction else []
            return [*own, *read, Access(buffer, target, True, context, family, node.is_ordered)]
        case Loop(axes) if any(has_data(axis.start) or has_data(axis.stop) for axis in axes):
            return loads(context.at(-1), *axes, only=only)
        case Measure(size, value):
            return [*loads(context, value, only=only), *_stored(Buffer(size, INT64, ()), context, only)]
        case If(condition):
            return loads(context.at(-1), condition, only=only)
        case While(condition):
            return loads(_repeating(context).at(-1), condition, only=only)
        case HostCall(_, operands):
            return [access for operand in operands for access in _operand_accesses(operand, context, only)]
    return []


def _operand_accesses(operand: Operand, context: Context, only: Set[str] | None) -> list[Access]:
    """Lists the accesses to an operand of a call, which reads all that it reads before it writes anything."""
    axes = [Axis(name, ZERO, extent) for name, extent in zip(operand.subscripts, operand.shape, strict=True)]
    element = operand.element
    target = element if operand.role != "read" and isinstance(element, Load) else None
    read = target.indices if target and operand.role == "write" else (element,)
    found = loads(context.at(-1), *operand.shape, only=only) + loads(context.at(0).counting(axes), *read, only=only)
    if target and (only is None or target.buffer.name in only):
        indices = tuple(map(context.resolve, target.indices))
        found.append(Access(target.buffer, indices, True, context.at(1).counting(axes)))
    return found


def _stored(scalar: Buffer, context: Context, only: Set[str] | None) -> list[Access]:
    return [Access(scalar, (), True, context)] if only is None or scalar.name in only else []


def loads(context: Context, *roots: Node, only: Set[str] | None = None) -> list[Access]:
    """Lists the loads in some expressions, each under the conditions of the selects around it."""
    found: list[Access] = []
    for node in roots:
        if not _reads_any(node, only):
            continue
        match node:
            case Load(buffer, indices):
                found += loads(context, *indices, only=only)
                if only is None or buffer.name in only:
                    found.append(Access(buffer, tuple(map(context.resolve, indices)), False, context))
            case Select(condition, then, otherwise):
                found += loads(context, condition, only=only)
                for side, taken in (then, condition), (otherwise, negation(condition)):
                    if _reads_any(side, only):
                        found += loads(context.given(taken), side, only=only)
            case Junction(word, operands) if not is_affine(node):
                lazy = context
                for operand in operands:
                    found += loads(lazy, operand, only=only)
                    lazy = lazy.given(operand if word == "and" else negation(operand))
            case _:
                found += loads(context, *node.children(), only=only)
    return found


def _reads_any(node: Node, buffers: Set[str] | None) -> bool:
    read = read_by(node)
    return bool(read) if buffers is None else not read.isdisjoint(buffers)


def by_buffer(found: Iterable[Access]) -> Mapping[str, list[Access]]:
    """Groups accesses by the name of their buffer."""
    groups: dict[str, list[Access]] = {}
    for access in found:
        groups.setdefault(access.buffer.name, []).append(access)
    return groups


@remembered
def program_context(program: Program) -> Context:
    """Returns the context of a program's body."""
    requirements = conjuncts(*(requirement.condition for requirement in program.requirements))
    return Context(
        sizes=tuple(program.hints), requirements=tuple(filter(is_affine, requirements)), origin=program.origin
    )


def block_context(block: Block, outer: Context | None = None) -> Context:
    """Returns the context of a block's body as its signature sees it, where the iterators stand in for loops."""
    sizes, requirements = (outer.sizes, outer.requirements) if outer else ((), ())
    own = Context(blocks=(block,), origin=block.origin, sizes=sizes, requirements=requirements)
    own = own.counting([Axis(it.name, it.start, it.stop) for it in block.iterators])
    return own.given(*block.domain).declaring(block.temporaries)


def signature_accesses(block: Block, context: Context) -> list[Access]:
    """Lists a block's accesses to the buffers that exist outside it, given its `block_context`."""
    found = [*(own_accesses(block.init, context) if block.init else ()), *accesses(block.body, context)]
    return [access for access in found if access.context.private_depth(access.buffer.name) is None]
