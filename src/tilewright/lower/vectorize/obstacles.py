"""Decides which loops have vector code, and says why the others do not. The rules and the pass both ask here."""

from collections.abc import Collection

from tilewright.ir.calls import HostCall
from tilewright.ir.dtypes import BOOL
from tilewright.ir.expr import Exact
from tilewright.ir.index import Expr, Index, of_atom
from tilewright.ir.inlining_limits import has_complex_index
from tilewright.ir.nests import unrolled_variables
from tilewright.ir.node import contains, find
from tilewright.ir.reductions import reduction_of
from tilewright.ir.stmt import (
    Axis,
    Block,
    Fail,
    If,
    Leave,
    Loop,
    Stmt,
    Store,
    While,
    read_by,
    statements,
    temporaries_of,
    written_by,
)
from tilewright.lower.storage import element_count
from tilewright.targets.base import Target

MAX_LANE_ARRAY = 4096
"""The most elements of an array of which each lane has a copy."""

_MAX_SCALARIZED = 32
"""The most lanes that are written out one by one, on a target without vector arithmetic."""


def statement_obstacle(root: Stmt, varying: Collection[str], has_masks: bool = False) -> str | None:
    """Says why a statement has no vector code when the `varying` variables differ between lanes, or returns None.

    The statement may be a block of a schedule, or flat. Only lanes that compute under masks can part ways.
    """
    if not has_masks and contains(Exact, root):
        return "its Python integers are checked for overflow"
    for node in statements(root):
        if not has_masks and isinstance(node, While):
            return "it contains a while loop"
        if isinstance(node, HostCall):
            return f"it calls {node.function}"
        if not has_masks and isinstance(node, Leave):
            return "it contains a break, a continue or a return"
        if not isinstance(node, Store | If | Loop | Block | Fail | While | Leave) or getattr(node, "thread", None):
            return "it contains an intrinsic or the work of several threads"
    if has_complex_index(root) and any(has_complex_index(value.part(varying)) for value in find(Index, root)):
        return "an index has too many divisions, remainders and extrema"
    return None


def loop_obstacle(loop: Loop, target: Target) -> str | None:
    """Says why a vector loop of a flat program stays scalar, or returns None if it becomes vector code."""
    has_masks = target.has_vector_arithmetic
    if not has_masks and not 0 < (loop.axes[0].extent.constant or 0) <= _MAX_SCALARIZED:
        return f"its extent is not a constant of at most {_MAX_SCALARIZED}"
    if reason := statement_obstacle(loop, loop.names, has_masks):
        return reason
    for buffer in temporaries_of(loop):
        if buffer.shape and (not has_masks or (element_count(buffer).constant or 0) > MAX_LANE_ARRAY):
            return f"each iteration has {'a large' if has_masks else 'an'} array of its own, {buffer.name}"
    if not read_by(*loop.axes).isdisjoint(written_by(loop)):
        return "it writes the data that its bounds come from"
    private = private_scalars(loop)
    for node in statements(*loop.body):
        if isinstance(node, Loop) and len(node.axes) > 1:
            return f"loop {node.name} inside it is a fused one"
        if isinstance(node, Loop) and not has_masks and varies(node.axes[0], loop.name, private):
            return f"the bounds of loop {node.name} differ between its iterations"
        if isinstance(node, Store) and is_shared(node, loop.name, private) and not _accumulates(loop, node):
            return f"its iterations write the same element of {node.buffer.name}"
    return None


def private_scalars(loop: Loop) -> frozenset[str]:
    """Returns the names of the temporaries that each iteration of a loop has its own copy of."""
    return frozenset(buffer.name for buffer in temporaries_of(loop))


def varies(node: Expr | Axis, name: str, private: Collection[str]) -> bool:
    """Tells whether a value may differ between the iterations of the loop over `name`."""
    return name in node.variables or not read_by(node).isdisjoint(private)


def has_varying_data(value: Index, name: str, private: Collection[str]) -> bool:
    """Tells whether an index depends on contents of memory that differ between the iterations of a loop."""
    for atom in value.compounds:
        if atom.form == "data":
            if varies(of_atom(atom), name, private):
                return True
        elif any(has_varying_data(operand, name, private) for operand in atom.indices):
            return True
    return False


def is_shared(store: Store, name: str, private: Collection[str]) -> bool:
    """Tells whether all iterations of a loop store to the same element."""
    return not varies(store.target, name, private)


def _accumulates(loop: Loop, store: Store) -> bool:
    """Tells whether the loop only reduces into the target of a store, so that each lane can have a partial result."""
    reduction = reduction_of(store)
    inner = {axis.name for axis in find(Axis, loop)}.difference(unrolled_variables(loop))
    if not reduction or store.target.variables & inner or (store.buffer.dtype, reduction.family) == (BOOL, "bitxor"):
        return False
    others = [reduction_of(other) for other in find(Store, loop) if other.target == store.target]
    return all(other and other.family == reduction.family for other in others)
