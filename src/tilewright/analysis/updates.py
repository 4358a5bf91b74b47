"""Finds the buffers that a loop only updates, in ways that let its iterations run at once: by atomics, or as a scan."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from tilewright.analysis.slices import flow_into, sliced
from tilewright.ir.accesses import Context
from tilewright.ir.buffer import Buffer
from tilewright.ir.calls import HostCall
from tilewright.ir.dtypes import is_float
from tilewright.ir.expr import Load, Op, constant_value
from tilewright.ir.index import Expr
from tilewright.ir.node import find
from tilewright.ir.reductions import Reduction, keeps_order, update_of
from tilewright.ir.stmt import Block, Loop, Stmt, Store, read_by, temporaries_of, written_by


def stores_to(loop: Loop, name: str) -> list[Store]:
    """Lists a loop's stores to a buffer."""
    return [store for store in find(Store, loop) if store.buffer.name == name]


def is_observed(loop: Loop, name: str) -> bool:
    """Tells whether a loop reads a buffer other than as the target of an update."""
    updates = sum(update_of(store) is not None for store in stores_to(loop, name))
    return sum(load.buffer.name == name for load in find(Load, loop)) > updates


def outputs_of(loop: Loop) -> list[str]:
    """Returns the buffers that a loop writes and does not declare, except those of inits, intrinsics and calls."""
    excluded = {buffer.name for buffer in temporaries_of(loop)}
    excluded |= written_by(*(block for block in find(Block, loop) if block.init or block.intrinsic))
    excluded |= written_by(*find(HostCall, loop))
    return sorted(written_by(loop) - excluded)


def atomic_family(store: Store, strict: bool) -> str | Expr | None:
    """Returns what a store shares with those that give the same bits in any order: an operator, or a constant."""
    if constant_value(store.value) is not None:
        return store.value
    update = update_of(store)
    if not update or keeps_order(store, strict) or (is_float(store.buffer.dtype) and update.family in ("add", "mul")):
        return None
    return update.family


def atomic_buffers(loop: Loop, strict: bool) -> set[str]:
    """Returns the buffers on which a loop's iterations may meet in any order, provided that each store is atomic."""
    families = {name: {atomic_family(store, strict) for store in stores_to(loop, name)} for name in outputs_of(loop)}
    return {name for name, own in families.items() if len(own) == 1 and None not in own and not is_observed(loop, name)}


@dataclass(frozen=True)
class Total:
    """A scalar that a loop changes only by combining terms with it, which may be grouped in any way."""

    buffer: Buffer
    combiner: str
    is_running: bool
    """Whether the loop also reads it, which makes the loop a scan."""

    @property
    def element(self) -> Load:
        """The scalar, as a load."""
        return Load(self.buffer, ())

    @property
    def identity(self) -> Expr:
        """The term that leaves it as it is."""
        return Reduction(self.combiner, self.element).identity


def totals_of(loop: Loop, strict: bool) -> list[Total]:
    """Lists the totals of a loop. A product of floats is none, since it keeps its order."""
    found = []
    for name in outputs_of(loop):
        stores = stores_to(loop, name)
        buffer = stores[0].buffer
        updates = [None if keeps_order(store, strict) else update_of(store) for store in stores]
        family, *others = {update and update.family for update in updates}
        if family and not others and not buffer.shape and not (family == "mul" and is_float(buffer.dtype)):
            found.append(Total(buffer, str(family), is_observed(loop, name)))
    return found


def terms_only(loop: Loop, parts: Mapping[Buffer, Load]) -> Loop:
    """Returns the slice of a loop that combines the terms of some totals, each into a part of its own."""

    def replacement(node: Stmt) -> list[Stmt] | None:
        if not isinstance(node, Store) or node.buffer not in parts or not (update := update_of(node)):
            return None
        part = parts[node.buffer]
        return [replace(node, buffer=part.buffer, value=Op(update.combiner, (part, update.term)))]

    return sliced(loop, replacement)


def scanned_totals(loop: Loop, context: Context, strict: bool) -> list[Total]:
    """Lists the running totals of a loop, if all their terms can be computed before it. Otherwise it lists none."""
    totals = [total for total in totals_of(loop, strict) if total.is_running]
    if not totals:
        return []
    part = terms_only(loop, {t.buffer: Load(replace(t.buffer, name=f"{t.buffer.name}'"), ()) for t in totals})
    is_fed_back = any(total.buffer.name in read_by(part) for total in totals) or flow_into(part, loop, context)
    return [] if is_fed_back else totals
