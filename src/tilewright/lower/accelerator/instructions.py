"""Instruction selection: each block goes to the link or unit that can reach its buffers.

The instruction takes in as many of the loops around the block as it can.
"""

from collections.abc import Sequence
from dataclasses import replace

from tilewright.analysis.dependences import carried_dependence
from tilewright.analysis.flat_nests import FlatNest, composed_nest, single_nest
from tilewright.analysis.messages import message
from tilewright.errors import Error
from tilewright.ir.accesses import Context, accesses
from tilewright.ir.bounds import ranges_of, simplify
from tilewright.ir.buffer import Buffer
from tilewright.ir.conditions import unproven
from tilewright.ir.expr import (
    Fold,
    Load,
    Op,
    Select,
    can_fail,
    conjunction,
    conjuncts,
    constant_value,
    is_affine,
    negation,
)
from tilewright.ir.index import ZERO, Expr, Index, index
from tilewright.ir.nests import axes_of, has_data_bounds, nest, perfect_nest
from tilewright.ir.node import Node, contains, find, walk
from tilewright.ir.program import Program, ScalarParameter
from tilewright.ir.reductions import reduction_of
from tilewright.ir.stmt import Axis, Block, Body, If, Loop, Stmt, Store, statements, temporaries_of, variables_of
from tilewright.ir.substitute import substitute
from tilewright.lower.accelerator.boxes import copy_needs, padded_source, rectangle
from tilewright.lower.accelerator.nodes import Instruction, ScalarCode
from tilewright.lower.flatten import flatten
from tilewright.targets.accelerator import Accelerator, Link, MatrixUnit, VectorUnit

_ADVICE = "Python's floats and the functions of math are float64. Use np.float32(x) and NumPy's functions."


def scalars_of(program: Program) -> frozenset[Buffer]:
    """Returns the scalar parameters. Any instruction can read them, and values that are computed from them alone."""
    return frozenset(parameter.buffer for parameter in program.parameters if isinstance(parameter, ScalarParameter))


def is_uniform(value: Node, scalars: frozenset[Buffer]) -> bool:
    """Tells whether a value is the same throughout a call, because it depends only on scalar parameters."""
    return not value.variables and all(load.buffer in scalars for load in find(Load, value))


def operands_of(root: Node, scalars: frozenset[Buffer]) -> list[Buffer]:
    """Returns the buffers that a piece of IR accesses, apart from scalar parameters."""
    return list(dict.fromkeys(n.buffer for n in walk(root) if isinstance(n, Load | Store) and n.buffer not in scalars))


def vector_problem(block: Block, unit: VectorUnit, scalars: frozenset[Buffer]) -> str | None:
    """Returns why the vector unit cannot run a block wherever its operands are, or None if it can."""

    def types(value: Node) -> list[str]:
        """Returns the types that a value computes in. Affine indices and uniform values need none."""
        if isinstance(value, Expr) and (is_uniform(value, scalars) or is_affine(value)):
            return []
        own = [value.dtype.name] if isinstance(value, Expr) else []
        compared = [value.operands[0].dtype.name] if isinstance(value, Op) else []
        return [*own, *compared, *(name for child in value.children() for name in types(child))]

    if not (store := block.store):
        return "its control flow depends on data"
    if can_fail(block) or not all(map(is_affine, (*find(Index, block), *block.domain, *block.predicate))):
        return "it has an index that depends on data, or needs a check at run time"
    if lacked := [op.name for op in find(Op, block) if op.name in unit.lacks and not is_uniform(op, scalars)]:
        return f"it needs {lacked[0]}"
    used = [store.buffer.dtype.name, *types(store.value), *(types(block.init.value) if block.init else ())]
    return next((f"it computes in {name}" for name in used if name not in unit.dtypes), None)


class InstructionSelector:
    """Replaces the blocks of a program by instructions and scalar code."""

    def __init__(self, program: Program, target: Accelerator) -> None:
        self.program = program
        self.target = target
        self.scalars = scalars_of(program)

    def body(self, body: Body, context: Context) -> Body:
        """Selects the instructions for a list of statements."""
        return tuple(new for node in body for new in self.statement(node, context))

    def statement(self, node: Stmt, context: Context) -> Body:
        """Selects the instructions for one statement. What no link or other unit can run goes to the scalar unit."""
        blocks = [block for block in statements(node) if isinstance(block, Block) and (block.store or block.intrinsic)]
        if not any(map(self.place_of, blocks)):
            return (self.serial(node),)
        match node, perfect_nest(node):
            case _, (loops, [Block() as block]) if place := self.place_of(block):
                return self.instruction(loops, block, place, context)
            case Loop(), _ if not has_data_bounds(node):
                return (replace(node, body=self.body(node.body, context.inside(node))),)
            case If(condition, then, otherwise), _ if is_affine(condition) or is_uniform(condition, self.scalars):
                sides = (condition, then), (negation(condition), otherwise)
                return tuple(If(c, self.body(side, context.given(c)), origin=node.origin) for c, side in sides if side)
        return (self.serial(node),)

    def place_of(self, block: Block) -> Link | VectorUnit | MatrixUnit | None:
        """Returns the link, the vector unit or the matrix unit that can run a block, or None."""
        target, store = self.target, block.store
        if block.intrinsic:
            return target.matrix_unit(block.intrinsic)
        if not store:
            return None
        memories = {buffer.memory for buffer in operands_of(block, self.scalars)}
        if memories == {target.vector.memory}:
            return None if vector_problem(block, target.vector, self.scalars) else target.vector
        if block.copy and len(memories) == 2 and (source := padded_source(store.value)):
            return target.link(source.buffer.memory, store.buffer.memory)
        owners = (each for each in target.intrinsics for own in each.operands if {own.memory} == memories)
        return next(map(target.matrix_unit, owners), None) if _is_constant(store.value) else None

    def serial(self, node: Stmt) -> ScalarCode:
        """Gives a statement to the scalar unit, or raises an error that says why nothing can run it."""
        target = self.target
        own = temporaries_of(node)
        buffers = [buffer for buffer in operands_of(node, self.scalars) if buffer not in own]
        if target.scalar and all(target.named(buffer.memory) in target.scalar.memories for buffer in buffers):
            return ScalarCode(target.scalar.pipe, flatten(replace(self.program, body=(node,))).body, origin=node.origin)
        blocks = [block for block in find(Block, node) if not self.place_of(block)]
        places = ", ".join(f"{buffer.name} is in {target.named(buffer.memory)}" for buffer in buffers)
        problems = ((block, vector_problem(block, target.vector, self.scalars)) for block in blocks)
        block, problem = next((pair for pair in problems if pair[1]), (next(iter(blocks), node), places))
        advice = _ADVICE if str(problem).endswith("float64") else ""
        raise Error(message(f"{target.name} has no unit or link for this, since {problem}", block.origin, advice))

    def instruction(
        self, loops: Sequence[Loop], block: Block, place: Link | VectorUnit | MatrixUnit, context: Context
    ) -> Body:
        """Makes one instruction of a block and as many of its innermost loops as possible. The other loops remain."""
        own, store, conditions = _flattened(block)
        count = len(loops)
        while count and self.can_take(
            loops[count - 1 :], place, own, store, conditions, _inside(context, loops, count - 1)
        ):
            count -= 1
        outer = _inside(context, loops, count)
        axes, store, conditions = _coalesced([*axes_of(loops[count:]), *own], store, conditions, outer)
        if isinstance(place, Link):
            needs = copy_needs(store, axes, conditions) or frozenset()
            if (copy := place.copy(needs)) is None:
                problem = f"no instruction of the link {place} has {' and '.join(sorted(needs))}"
                raise Error(message(problem, block.origin, "Rearrange the data on the vector unit."))
            name = copy.name
        elif block.intrinsic:
            if contains(Fold, store) and self.target.language != "pipes":
                raise Error(message(f"a kernel for JAX only accumulates, but {block.name} does more", block.origin))
            name = block.intrinsic.name
        else:
            name = "clear" if isinstance(place, MatrixUnit) else "vector"
        body: Body = (Instruction(name, place, axes, conditions, (store,), origin=block.origin),)
        for loop in reversed(loops[:count]):
            body = (replace(loop, body=body),)
        return body

    def can_take(
        self,
        loops: Sequence[Loop],
        place: Link | VectorUnit | MatrixUnit,
        own: Sequence[Axis],
        store: Store,
        conditions: Sequence[Expr],
        context: Context,
    ) -> bool:
        """Tells whether one instruction of a link or a unit can do a store for all iterations of these loops."""
        axes = [*axes_of(loops), *own]
        if loops[0].temporaries or contains(Fold, store) or any(axis.variables for axis in axes):
            return False
        found = accesses(nest(axes, If(conjunction(conditions), (store,))), context)
        if carried_dependence(
            found, len(context.axes), [a.name for a in axes], lambda pair: pair.commutes(self.program.strict)
        ):
            return False
        short, store, conditions = _coalesced(axes, store, conditions, context)
        if isinstance(place, Link):
            return place.copy(copy_needs(store, short, conditions) or frozenset()) is not None
        names = [axis.name for axis in short]
        is_whole = bool(reduction_of(store)) or store.target.variables.issuperset(names)
        return is_whole and all(rectangle(load, names) is not None for load in (store.target, *find(Load, store)))


def _is_constant(value: Expr) -> bool:
    if isinstance(value, Select) and is_affine(value.condition):
        return _is_constant(value.then) and _is_constant(value.otherwise)
    return constant_value(value) is not None


def _inside(context: Context, loops: Sequence[Loop], count: int) -> Context:
    for loop in loops[:count]:
        context = context.inside(loop)
    return context


def _flattened(block: Block) -> tuple[list[Axis], Store, tuple[Expr, ...]]:
    """Returns the loops inside a block, its store and all its conditions, with iterators replaced by their bindings."""
    if block.store:
        axes: list[Axis] = []
        store = block.store
        inner = tuple[Expr, ...]()
    elif (plain := single_nest(block)) and len(plain.stores) == 1 and not any(plain.inits):
        loops, (body,) = perfect_nest(block.body[0])
        assert isinstance(body, Block)
        axes, store, inner = _flattened(body)
        axes = [*axes_of(loops), *axes]
    else:
        whole = _formula(block)
        axes, (store,), inner = list(whole.axes), whole.stores, whole.conditions
    conditions = (*block.predicate, *(substitute(c, block.bindings) for c in (*block.domain, *inner)))
    return axes, substitute(store, block.bindings), conjuncts(*conditions)


def _formula(block: Block) -> FlatNest:
    """Describes a block with an init or an epilogue as one store, whose value has a `Fold`."""
    whole = composed_nest(block)
    folds = set(find(Fold, *whole.stores)) if whole else set()
    if not whole or len(whole.stores) > 1 or len(folds) > 1:
        raise Error(message(f"a matrix unit has one result and one sum, but block {block.name} has more", block.origin))
    steps = variables_of(axis for fold in folds for axis in fold.axes)
    ranges = {**ranges_of(block.iterators), **ranges_of(whole.axes)}
    first = {axis.name: axis.start for axis in whole.axes if axis.name in steps}
    if unproven([*whole.assumed, *(substitute(c, first) for c in whole.conditions if c.variables & steps)], ranges):
        problem = f"a matrix unit runs all of block {block.name} or nothing, but its statements have other conditions"
        raise Error(message(problem, block.origin))
    return whole


def _coalesced(
    axes: Sequence[Axis], store: Store, conditions: Sequence[Expr], context: Context
) -> tuple[tuple[Axis, ...], Store, tuple[Expr, ...]]:
    """Rewrites a store over the fewest axes, each counting from zero.

    Two axes become one if they occur only as `high * extent + low`.
    """
    moved = {axis.name: axis.start + (0 if axis.extent.constant == 1 else index(axis.name)) for axis in axes}
    extents = {axis.name: axis.extent for axis in axes if axis.extent.constant != 1}

    def box() -> tuple[Axis, ...]:
        return tuple(Axis(name, ZERO, extent) for name, extent in extents.items())

    whole = simplify(substitute(If(conjunction(conditions), (store,)), moved), {**context.ranges, **ranges_of(box())})
    for high, low in [(high, low) for low in extents for high in extents if high != low]:
        if high in extents and low in extents and low in whole.variables:
            merged = substitute(whole, {high: ZERO})
            if substitute(merged, {low: index(high) * extents[low] + index(low)}) == whole:
                whole = merged
                extents[low] *= extents.pop(high)
    assert isinstance(whole.then[0], Store)
    return box(), whole.then[0], unproven([whole.condition], {**context.ranges, **ranges_of(box())})
