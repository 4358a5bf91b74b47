"""Computes the exact dataflow between the instances of a program's blocks."""

from collections.abc import Iterable

from tilewright.errors import Error
from tilewright.ir.dtypes import is_float
from tilewright.ir.inits import separate_inits
from tilewright.ir.names import Names
from tilewright.ir.program import Program
from tilewright.ir.sites import Site, sites
from tilewright.ir.stmt import Block, Loop, Store
from tilewright.polyhedra.remote import Limits, NoAnswer
from tilewright.polyhedra.scop import Dataflow, Statement, exact_dataflow

_LIMITS = Limits(operations=0, cpu_seconds=60)


def as_statements(blocks: Iterable[Site[Block]]) -> list[Statement]:
    """Describes blocks for isl. They must have no inits, and lie in one scope.

    Only a reduction over several loops is relaxed, since only that is held back by its own order.
    """
    statements = []
    for site in blocks:
        block = site.node
        store = site.node.store
        reducing = sum(iterator.kind == "reduce" and iterator.extent.constant != 1 for iterator in block.iterators)
        free = store is not None and not (site.program.strict and is_float(store.buffer.dtype))
        relaxed = free and reducing > 1 and all(iterator.kind != "ordered" for iterator in block.iterators)
        statements.append(Statement(block.name, site.context.inside(block), site.accesses, relaxed))
    return statements


def program_dataflow(program: Program) -> Dataflow:
    """Computes the flow, anti and output dependences of a program, and its live-in and live-out elements."""
    program = separate_inits(program, Names(program))
    outermost = [site for site in sites(program, Block) if all(isinstance(s.node, Loop) for s in site.path[:-1])]
    stray = (site for site in sites(program, Store) if not any(s.node is b.node for b in outermost for s in site.path))
    if not outermost or any(stray):
        raise Error(f"dataflow is between blocks, but {program.name} has none, or has a store or a branch outside them")
    try:
        return exact_dataflow(as_statements(outermost), _LIMITS)
    except NoAnswer as error:
        raise Error(f"cannot analyze {program.name}: {error}") from None
