"""Finds contractions: reductions that use the elements of an operand several times, so that tiling them pays.

Matrix products, convolutions and min-plus products are examples. The operators do not matter, and neither do the
bounds of the loops or their order. A loop gets its role only from the operands that it indexes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.ir.accesses import Context, contexts_of
from tilewright.ir.expr import Load, Select, conjuncts, constant_value, distinct_loads, negation
from tilewright.ir.index import Expr, atom_variables
from tilewright.ir.reductions import reduction_of
from tilewright.ir.sites import Site
from tilewright.ir.stmt import Axis, Block, Stmt, Store
from tilewright.ir.substitute import bound_store, substitute


@dataclass(frozen=True)
class Contraction:
    """The loops of a contraction by their roles: b, i, j and k in `C[b, i, j] += A[b, i, k] * B[b, k, j]`."""

    operands: tuple[Load, ...]
    """The loads that change along the reduction."""
    batch: tuple[str, ...]
    """The loops that index the result and every operand."""
    rows: tuple[str, ...]
    """The loops that index the result, and are neither batch nor column loops."""
    columns: tuple[str, ...]
    """The last loop of the result that some operand lacks, and all others that index the same operands."""
    reducing: tuple[str, ...]
    """The loops that do not index the result."""

    @property
    def is_two_sided(self) -> bool:
        """Whether operands are reused along both rows and columns, as in a product of two matrices."""
        return bool(self.rows and self.columns)


def find_contraction(term: Expr, spatial: Sequence[str], reducing: Sequence[str]) -> Contraction | None:
    """Classifies the loops of a reduction of `term`, or returns None if it uses each element only once.

    `spatial` are the loops that index the result, in the order of its axes.
    """
    operands = tuple(load for load in distinct_loads(term) if not load.variables.isdisjoint(reducing))
    indexed = {name: [indexes(name, load) for load in operands] for name in (*spatial, *reducing)}
    is_reused = len(operands) > 1 and not all(map(all, indexed.values()))
    if not is_reused and not any(_slides(load, spatial, reducing) for load in operands):
        return None
    sides = [name for name in spatial if not all(indexed[name])]
    batch = tuple(name for name in spatial if name not in sides)
    columns = tuple(name for name in sides if indexed[name] == indexed[sides[-1]])
    rows = tuple(name for name in sides if name not in columns)
    return Contraction(operands, batch, rows, columns, tuple(reducing))


def store_contraction(store: Store, axes: Sequence[Axis], context: Context) -> Contraction | None:
    """Finds the contraction that a store computes in some loops. Its context says which have a target of their own."""
    if not (reduction := reduction_of(store)):
        return None
    loops = [axis.name for axis in axes if axis.extent.constant != 1]
    private = context.names[: context.private_depth(store.buffer.name) or 0]
    along_target = [name for value in store.indices for name in loops if name in value.variables]
    spatial = list(dict.fromkeys([*(name for name in loops if name in private), *along_target]))
    return find_contraction(reduction.term, spatial, [name for name in loops if name not in spatial])


def block_contraction(site: Site[Block], loops: Sequence[str] | None = None) -> Contraction | None:
    """Finds the contraction that a block computes in some of the loops around it, by default in all of them."""
    if not site.node.store:
        return None
    axes = [axis for axis in site.axes if loops is None or axis.name in loops]
    return store_contraction(bound_store(site.node), axes, site.context)


def contractions_under(site: Site[Stmt], depth: int = 0) -> list[Contraction]:
    """Finds the contraction of each store under a statement, in the loops around it but the `depth` outermost."""
    found = []
    for node, context in contexts_of(site.node, site.context):
        if isinstance(node, Store) and not context.init:
            found.append(store_contraction(substitute(node, dict(context.bindings)), context.axes[depth:], context))
    return [contraction for contraction in found if contraction]


def masked_term(store: Store, strict: bool) -> tuple[tuple[Expr, ...], Expr]:
    """Splits the term of a reduction into the conditions under which it changes the result, and its value there.

    Unless the program is `strict`, a sum ignores zeros of either sign.
    """
    if not (reduction := reduction_of(store)):
        return (), store.value

    def is_ignored(value: Expr) -> bool:
        return value == reduction.identity or (reduction.family == "add" and not strict and constant_value(value) == 0)

    masks: list[Expr] = []
    term = reduction.term
    while isinstance(term, Select) and (is_ignored(term.otherwise) or is_ignored(term.then)):
        if is_ignored(term.otherwise):
            masks.append(term.condition)
            term = term.then
        else:
            masks.append(negation(term.condition))
            term = term.otherwise
    return conjuncts(*masks), term


def indexes(loop: str, load: Load) -> bool:
    """Says whether a load changes with each step of a loop. In `X[co // 4]` it does not."""
    atoms = (atom for value in load.indices for atom, _ in value.terms if loop in atom_variables(atom))
    return any(isinstance(atom, str) or atom.form != "//" for atom in atoms)


def _slides(load: Load, spatial: Sequence[str], reducing: Sequence[str]) -> bool:
    """Whether a load is a sliding window, such as `X[i + r]`."""
    used = (value.variables for value in load.indices)
    return any(not names.isdisjoint(spatial) and not names.isdisjoint(reducing) for names in used)
