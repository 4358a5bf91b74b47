"""Defines when a block's init runs, and converts between an init and a block of its own.

The init runs once for each value of the iterators that do not reduce, just before the outermost loop
that feeds a reducing one (its *anchor*). So it runs even if the reduction is empty or skips its first
step. Conditions that involve the reduction do not apply to it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from tilewright.ir.expr import Load, conjuncts, in_range
from tilewright.ir.index import Index, has_data, index
from tilewright.ir.names import Names
from tilewright.ir.nests import axes_of, perfect_nest
from tilewright.ir.node import N, find, splice
from tilewright.ir.program import Program
from tilewright.ir.reductions import reduction_of
from tilewright.ir.stmt import Axis, Block, Body, Loop, Stmt, read_by, variables_of
from tilewright.ir.substitute import substitute


def reducing_variables(block: Block) -> frozenset[str]:
    """Returns the loop variables that a block's reducing iterators are bound to."""
    return variables_of(iterator.binding for iterator in block.iterators if iterator.kind == "reduce")


def from_anchor(block: Block, loops: Sequence[Loop]) -> Sequence[Loop]:
    """Returns those of the loops around a block that its init runs before: its anchor, and the loops inside that."""
    reducing = reducing_variables(block)
    return loops[next((n for n, loop in enumerate(loops) if reducing.intersection(loop.names)), len(loops)) :]


def spatial_block(block: Block, body: Body, name: str, reducing: Iterable[str]) -> Block:
    """Builds a block with this body that runs once where `block` runs for all values of the `reducing` variables."""
    dropped = {iterator.name for iterator in block.iterators if iterator.kind == "reduce"}
    return Block(
        name,
        tuple(iterator for iterator in block.iterators if iterator.name not in dropped),
        body,
        tuple(condition for condition in block.domain if condition.variables.isdisjoint(dropped)),
        tuple(condition for condition in block.predicate if condition.variables.isdisjoint(reducing)),
        origin=body[0].origin or block.origin,
    )


def clone_loops(block: Block, loops: Sequence[Loop], names: Names) -> Stmt:
    """Puts an init's block inside renamed copies of those axes of `loops` that it uses."""
    used = block.variables
    renamed = {name: names.value(f"{name}_init") for loop in loops for name in loop.names if name in used}
    nest: Stmt = substitute(block, {old: index(new) for old, new in renamed.items()})
    for loop in reversed(loops):
        if axes := tuple(replace(axis, name=renamed[axis.name]) for axis in loop.axes if axis.name in used):
            nest = replace(loop, axes=axes, body=(nest,), temporaries=())
    return nest


def init_block(block: Block, loops: Sequence[Loop], name: str) -> Block:
    """Makes a block of an init. It is still bound to the `loops` from the anchor down."""
    assert block.init
    reducing = reducing_variables(block).intersection(name for loop in loops for name in loop.names)
    result = spatial_block(block, (block.init,), name, reducing)
    # A loop that the block ignores decides only whether it runs at all.
    idle = [axis for loop in loops for axis in loop.axes if axis.name not in reducing | result.variables]
    nonempty = (condition for axis in idle for condition in in_range(axis.start, axis.start, axis.stop))
    return replace(result, predicate=conjuncts(*result.predicate, *nonempty))


def separate_inits(root: N, names: Names, only: str | None = None, keep_intrinsics: bool = False) -> N:
    """Turns every init, or that of the block named `only`, into a block before its anchor."""
    before: dict[str, list[Stmt]] = {}

    def visit(node: Any, loops: tuple[Loop, ...]) -> Any:
        if isinstance(node, Loop):
            inner = replace(node, body=splice(node.body, lambda child: visit(child, (*loops, node))))
            return (*before.pop(node.name, ()), inner)
        if isinstance(node, Block) and node.init and only in (None, node.name):
            skipped = from_anchor(node, loops)
            nest = clone_loops(init_block(node, skipped, names.block(f"{node.name}_init")), skipped, names)
            if not skipped:
                return nest, replace(node, init=None)
            before.setdefault(skipped[0].name, []).append(nest)
            return replace(node, init=None)
        if isinstance(node, Block) and node.intrinsic and keep_intrinsics:
            return node
        return node.map(lambda child: visit(child, ())) if isinstance(node, Stmt | Program) else node

    return root.map(lambda child: visit(child, ()))


def with_init(first: Stmt, second: Stmt) -> Stmt | None:
    """Makes one nest the init of the next, if it sets exactly the elements that the next accumulates into.

    The kinds of the iterators that do not reduce are left to be derived again.
    """
    (setting_loops, setting), (loops, updating) = perfect_nest(first), perfect_nest(second)
    match setting, updating:
        case [Block(init=None) as setter], [Block(init=None) as block] if setter.store and block.store:
            init, store = setter.store, block.store
        case _:
            return None
    reduction = reduction_of(store)
    own = axes_of(loops)
    if not reduction or init.buffer != store.buffer or store.buffer.name in read_by(reduction.term):
        return None
    if any(load.buffer == init.buffer and load != init.target for load in find(Load, init.value)):
        return None
    kinds = {iterator.name: iterator.kind for iterator in block.iterators}
    reducing = {axis.name for axis in own if axis.name not in variables_of(store.indices)}
    spatial = [axis for axis in own if axis.name not in reducing]
    if not reducing or not store.indices or any(kinds[axis.name] != "spatial" for axis in spatial):
        return None
    renaming = _matching_axes(axes_of(setting_loops), spatial, init.indices, store.indices)
    if renaming is None or any(loop.temporaries for loop in setting_loops):
        return None
    domain = {condition for condition in block.domain if condition.variables.isdisjoint(reducing)}
    if domain != {substitute(condition, renaming) for condition in setter.domain}:
        return None
    iterators = tuple(replace(it, kind="reduce" if it.name in reducing else "ordered") for it in block.iterators)
    folded: Stmt = replace(block, name=setter.name, iterators=iterators, init=substitute(init, renaming))
    for loop in reversed(loops):
        folded = replace(loop, body=(folded,))
    return folded


def _matching_axes(
    old: Sequence[Axis], new: Sequence[Axis], old_indices: Sequence[Index], new_indices: Sequence[Index]
) -> dict[str, Index] | None:
    """Finds the renaming of axes under which two subscripts are the same, if there is one."""

    def role(axis: Axis, indices: Sequence[Index]) -> tuple[object, ...]:
        return axis.start, axis.stop, *(value.coefficient(axis.name) for value in indices)

    partners = {role(axis, new_indices): axis.name for axis in new}
    renaming = {axis.name: index(partners.get(role(axis, old_indices), "")) for axis in old}
    one_to_one = sorted(str(value.name) for value in renaming.values()) == sorted(axis.name for axis in new)
    same = [substitute(value, renaming) for value in old_indices] == list(new_indices)
    return renaming if one_to_one and same and not any(map(has_data, old_indices)) else None
